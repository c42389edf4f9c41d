"""Refuse, before any work and by name, settings that cannot train."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import nn

from nanokimi.backend import why_no_kernel
from nanokimi.device import total_memory
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins import models, optimizers
from nanokimi.scale import World
from nanokimi.scale.sparse import Embedding, sparse_embeddings
from nanokimi.settings.config import Config

ABOVE_ZERO = {
    "block_size", "n_layer", "n_head", "n_embd", "rope_theta", "batch_size",
    "gradient_accumulation_steps", "ns_steps", "short_context_factor", "num_samples", "top_p",
}  # fmt: skip
ZERO_OR_MORE = {
    "vocab_size", "head_dim", "rope_dim", "kv_rank", "q_rank", "mlp_dim", "n_dense_layers",
    "n_experts", "experts_per_token", "expert_dim", "dropout", "embed_std", "seed", "max_iters",
    "learning_rate", "adamw_learning_rate", "weight_decay", "momentum", "beta1", "beta2",
    "grad_clip", "qk_clip", "balance_rate", "warmup_iters", "decay_fraction", "min_lr_fraction",
    "short_context_fraction", "log_interval", "eval_interval", "eval_tokens", "final_eval_tokens",
    "checkpoint_interval", "sample_tokens", "max_new_tokens", "temperature", "top_k",
    "inspect_interval", "sparse_learning_rate",
}  # fmt: skip
BELOW_ONE = {"dropout", "momentum", "beta1", "beta2"}
AT_MOST = {
    **dict.fromkeys(["decay_fraction", "short_context_fraction", "min_lr_fraction", "top_p"], 1),
    # The rest are far above real use. Beyond them, even refusing would take long.
    "ns_steps": 100,
    "n_layer": 1000,
    "n_head": 2**12,
    "n_experts": 2**16,
    **dict.fromkeys(["n_embd", "head_dim", "kv_rank", "q_rank", "mlp_dim", "expert_dim"], 2**20),
    "block_size": 2**24,
    "num_samples": 10**6,
    "sample_tokens": 10**6,
    "max_new_tokens": 10**9,
    "max_iters": 10**12,
}
SAMPLING = {"num_samples", "top_p", "max_new_tokens", "temperature", "top_k", "repetition_penalty"}
SHRINK = (
    "lower batch_size (and raise gradient_accumulation_steps, which keeps the result), "
    "or block_size, n_embd, n_layer or n_experts; activation_checkpointing and zero_stage "
    "save memory too (docs/scaling.md)"
)


def check_ranges(settings: Mapping) -> None:
    for name, value in settings.items():
        if isinstance(value, int | float) and (rule := broken_rule(name, value)):
            raise UserError(f"{name} must be {rule}, not {value}")


def check_storable(settings: Mapping) -> None:
    for name, value in settings.items():
        try:
            json.dumps(value)
        except TypeError:
            raise UserError(
                f"{name}={value!r} cannot be stored with the run: a setting may hold numbers, "
                "text and None, and lists, tuples and dicts of them"
            ) from None


def broken_rule(name: str, value: float) -> str | None:
    if name in ABOVE_ZERO and not value > 0:
        return "above 0"
    if name in ZERO_OR_MORE and not value >= 0:
        return "0 or more"
    if name == "repetition_penalty" and not 1 <= value <= 100:
        return "from 1, which is off, to 100"
    if name in BELOW_ONE and not value < 1:
        return "below 1"
    if name in AT_MOST and not value <= AT_MOST[name]:
        return f"at most {AT_MOST[name]:,}"
    if name in ABOVE_ZERO | ZERO_OR_MORE and not value < 2**63:
        return "finite and below 2^63"
    return None


def checked(cfg: Config) -> Config:
    # A plug-in's `top_k` need not mean what the sampler's does.
    check_ranges({name: value for name, value in cfg.values.items() if name not in SAMPLING})
    check_storable(with_widths(cfg).values)
    note_idle_widths(cfg)
    if not cfg.init_from:
        raise UserError("init_from is empty: give scratch, resume or a run's folder")
    if cfg.tensorboard and not find_spec("tensorboard"):
        raise UserError("tensorboard=true needs a package: pip install tensorboard")
    return with_whole_short_context(cfg)


def with_widths(cfg: Config) -> Config:
    """With those filled in that the model's config works out."""
    try:
        arguments = models.arguments_for(models.load(cfg.model).ModelConfig, cfg.values)
    except ValueError as error:  # sizes that do not fit together
        raise UserError(error) from None
    return replace(cfg, values=cfg.values | arguments)


def with_whole_short_context(cfg: Config) -> Config:
    """A config's short_context_factor need not divide the block_size that a flag gives."""
    factor = cfg.short_context_factor
    if not cfg.short_context_fraction or cfg.block_size % factor == 0:
        return cfg
    fit = max(n for n in range(1, 17) if cfg.block_size % n == 0 and n < factor)
    if not cfg.quiet:
        note(f"using short_context_factor={fit}, which divides block_size={cfg.block_size}")
    return cfg.replace(short_context_factor=fit)


def note_idle_widths(cfg: Config) -> None:
    """Before the widths that were left at 0 are filled in."""
    values = cfg.values
    if cfg.init_from != "scratch" or cfg.quiet or "n_dense_layers" not in values:
        return
    n_dense = min(cfg.n_dense_layers, cfg.n_layer) if values.get("n_experts") else cfg.n_layer
    if values.get("expert_dim") and n_dense == cfg.n_layer:
        note("no effect: expert_dim (with no expert layer)")
    if values.get("mlp_dim") and n_dense == 0:
        note("no effect: mlp_dim (with no dense layer)")


def note_idle_settings(cfg: Config, model: nn.Module, n_ranks: int) -> None:
    """One line for the settings that were changed, but that the others leave without effect."""
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    reasons = {f"optimizer={cfg.optimizer}": optimizers.unused_settings(rule, cfg.optimizer_args)}
    if cfg.schedule != "wsd":
        reasons[f"schedule={cfg.schedule}"] = ["decay_fraction"]
    if not cfg.short_context_fraction:
        reasons["short_context_fraction=0"] = ["short_context_factor"]
    for name, reason in models.unused_settings(cfg.values).items():
        if name != "balance_rate" or cfg.balance_rate:  # 0 turns off any kind of balancing
            reasons.setdefault(reason, []).append(name)
    if getattr(model, "moes", None) == []:
        reasons["no expert layer"] = ["experts_per_token", "balance_rate"]
        if cfg.n_experts:
            reasons["no expert layer"].append("n_experts")
    if not sparse_embeddings(model):
        is_chosen = cfg.init_from != "scratch"  # fine-tuning lowers all the rates
        reasons["no sparse embedding"] = [] if is_chosen else ["sparse_learning_rate"]
    if not cfg.eval_interval:
        reasons["eval_interval=0"] = ["eval_tokens"]
    if cfg.inspect_interval > cfg.max_iters:
        reasons[f"max_iters={cfg.max_iters}"] = ["inspect_interval"]
    if cfg.warmup_iters >= cfg.max_iters:
        reasons["nothing but warm-up"] = ["schedule", "decay_fraction", "min_lr_fraction"]
    if n_ranks == 1:
        reasons["one process"] = ["zero_stage"]
    if cfg.init_from == "resume":
        reasons = {"init_from=resume": ["overwrite"]}  # the first start has named the others
    elif cfg.init_from == "scratch":
        reasons["a new run"] = ["accept_code_change"]

    changed = {name for name, setting in cfg.schema.items() if cfg.values[name] != setting.default}
    clauses = []
    for reason, names in reasons.items():
        if idle := [name for name in names if name in changed]:
            clauses.append(f"{', '.join(idle)} (with {reason})")
    if clauses:
        note(f"no effect: {'; '.join(clauses)}")


def check_fit(cfg: Config, n_train: int, n_val: int, vocab_size: int, world: World) -> None:
    """The text must be long enough, and the machine large enough."""
    if n_train <= cfg.block_size or n_val < 2:
        fits = n_train > 1 and n_val > 1
        raise UserError(
            f"{cfg.dataset} is too short for block_size={cfg.block_size}: {n_train} "
            f"tokens train and {n_val} validate. Bring more text"
            + (f", or set block_size={n_train - 1} or less" if fits else "")
        )

    if cfg.ns_backend == "triton" and (reason := why_no_kernel(world.device)):
        raise UserError(f"ns_backend=triton cannot run: {reason}. Use auto or torch")

    # A low estimate, so that nothing that fits is refused.
    parameters, per_token = measure_model(cfg, vocab_size)
    tokens_per_pass = cfg.batch_size * cfg.block_size
    batch_bytes = 8 * cfg.tokens_per_step
    n_layer = cfg.values.get("n_layer", 1)
    needed = batch_bytes + world.memory_needed(parameters, tokens_per_pass * per_token, n_layer)
    check_memory(world.device, needed, SHRINK)

    # The ranks of one machine share its memory, and each first builds the whole model there.
    per_rank = max(4 * parameters, needed) if world.device.type == "cpu" else 4 * parameters
    remedy = f"{SHRINK}; or lower --nproc_per_node" if world.ranks_here > 1 else SHRINK
    check_memory(torch.device("cpu"), world.ranks_here * per_rank, remedy)


def measure_model(cfg: Config, vocab_size: int) -> tuple[int, int]:
    """Its parameters, and the activations that a token leaves: at least each matrix's outputs."""
    try:
        with torch.device("meta"):  # shapes alone, in no memory
            model = models.new_model(cfg.model, cfg.values | {"vocab_size": vocab_size})
    except (NotImplementedError, RuntimeError) as error:
        if "overflow" in str(error):
            raise UserError(f"these sizes are beyond any machine: {SHRINK}") from None
        return 0, 0  # it needs real values. If it is broken instead, the real build will show that
    parameters = list(model.parameters())
    tables = {module.weight for module in model.modules() if isinstance(module, Embedding)}
    outputs = sum(p.size(-2) for p in parameters if p.ndim >= 2 and p not in tables)
    return sum(p.numel() for p in parameters), outputs + 2 * vocab_size  # with the softmax's


def check_memory(device: torch.device, needed: int, remedy: str) -> None:
    total = total_memory(device)
    if needed > total:
        raise UserError(
            f"these sizes need over {needed / 1e9:,.1f} GB and the {device.type} has "
            f"{total / 1e9:.1f} GB: {remedy}"
        )
