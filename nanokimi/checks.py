"""Refuse, before any work and by name, settings that cannot train."""

from dataclasses import asdict
from typing import Any

import torch

from nanokimi.device import total_memory
from nanokimi.errors import UserError

# Any number that is not named here may be 0 or more.
ABOVE_ZERO = """block_size n_layer n_head rope_theta batch_size gradient_accumulation_steps
    ns_steps short_context_factor num_samples top_p""".split()  # noqa: SIM905
BELOW_ONE = ["dropout", "momentum", "beta1", "beta2"]
UP_TO_ONE = ["decay_fraction", "short_context_fraction", "min_lr_fraction", "top_p"]
SHRINK = (
    "lower batch_size (and raise gradient_accumulation_steps, which keeps the result), "
    "or block_size, n_embd, n_layer or n_experts; activation_checkpointing and zero_stage "
    "save memory too (docs/scaling.md)"
)


def check_ranges(cfg: Any) -> None:
    for name, value in asdict(cfg).items():
        if not isinstance(value, int | float):
            continue
        for fine, rule in [
            (value > 0 or name not in ABOVE_ZERO, "above 0"),
            (value >= 0, "0 or more"),
            (value < 1 or name not in BELOW_ONE, "below 1"),
            (value <= 1 or name not in UP_TO_ONE, "at most 1"),
            (value < 2**63, "finite and below 2^63"),
        ]:
            if not fine:
                raise UserError(f"{name} must be {rule}, not {value}")


def checked(cfg: Any) -> Any:
    """The training settings with the model's widths filled in."""
    check_ranges(cfg)
    factor = cfg.short_context_factor
    if cfg.short_context_fraction and cfg.block_size % factor:
        fit = max(n for n in range(1, 17) if cfg.block_size % n == 0 and n < factor)
        raise UserError(
            f"short_context_factor={factor} must divide block_size={cfg.block_size}; "
            f"short_context_factor={fit} would, or set short_context_fraction=0"
        )
    return cfg.resolved()


def check_fit(cfg: Any, data: Any, world: Any) -> None:
    """The text must be long enough, and the machine large enough."""
    if len(data.train) <= cfg.block_size or len(data.val) < 2:
        fits = len(data.train) > 1 and len(data.val) > 1
        raise UserError(
            f"{cfg.dataset} is too short for block_size={cfg.block_size}: {len(data.train)} "
            f"tokens train and {len(data.val)} validate. Bring more text"
            + (f", or set block_size={len(data.train) - 1} or less" if fits else "")
        )
    # A low estimate, so that nothing that fits is refused.
    C, heads, vocab = cfg.n_embd, cfg.n_head * cfg.head_dim, data.tokenizer.vocab_size
    n_dense = min(cfg.n_dense_layers, cfg.n_layer) if cfg.n_experts else cfg.n_layer
    dense, expert = n_dense * cfg.mlp_dim, (cfg.n_layer - n_dense) * cfg.expert_dim
    attention = cfg.n_layer * heads * (C + (cfg.q_rank or C) + cfg.kv_rank)
    parameters = 2 * vocab * C + attention + 3 * C * (dense + expert * (cfg.n_experts + 1))
    hidden = dense + expert * (cfg.experts_per_token + 1)
    per_token = 3 * vocab + cfg.n_layer * (6 * C + 5 * heads) + 4 * hidden
    batch = 8 * cfg.batch_size * cfg.gradient_accumulation_steps * cfg.block_size
    needed = batch + world.memory_needed(parameters, cfg.batch_size * cfg.block_size * per_token)
    check_memory(world.device, needed, SHRINK)
    # The ranks of one machine share its memory, and each first builds the whole model there.
    each = max(4 * parameters, needed) if world.device.type == "cpu" else 4 * parameters
    remedy = f"{SHRINK}; or lower --nproc_per_node" if world.ranks_here > 1 else SHRINK
    check_memory(torch.device("cpu"), world.ranks_here * each, remedy)


def check_memory(device: torch.device, needed: int, remedy: str) -> None:
    if needed > (total := total_memory(device)):
        raise UserError(
            f"these sizes need over {needed / 1e9:,.1f} GB and the {device.type} has "
            f"{total / 1e9:.1f} GB: {remedy}"
        )
