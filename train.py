"""Train a small Kimi K2 with Muon.

python train.py                                 a minute on Python's own library
python train.py --dataset=book.txt --minutes=5  your text, for five minutes
python train.py config/shakespeare_cpu.py       config files layer in order
python train.py --size=2 --n_layer=4            flags come last
python train.py --model=gpt2                    another model, or a FILE.py
python train.py --init_from=resume              continue the newest run
"""

import math
from dataclasses import dataclass, field, fields
from functools import partial
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import nn

from data import Dataset, dataset_for
from data.batches import train_batch, val_windows
from model import Kimi, ModelConfig
from nanokimi import plugins, scale
from nanokimi.commands.start import read_settings
from nanokimi.device import keep_freed_memory
from nanokimi.errors import plain_errors
from nanokimi.plugins import models
from nanokimi.run import Run
from nanokimi.run.metrics import model_metrics
from nanokimi.run.warm_up import warm_up
from nanokimi.scale.sparse import clip_grad_norm_  # torch's, for sparse gradients too
from nanokimi.settings import checks
from nanokimi.util.once import one_command
from optimizer import create_optimizer
from sample import SampleSettings, closing_sample


@dataclass(kw_only=True)
class Settings(ModelConfig):
    """Every setting, the model's included. `--help` prints these lines."""

    model: str = "k2"  # model.py; or "k3", "gpt2" or a FILE.py, with settings of its own
    size: int = 0  # 1 to 12: sets the shape, the steps, the batch and the rates together (0: off)
    minutes: float = 0.0  # pick the size and the steps that take this long here (0: off)
    # data
    dataset: str = "python"  # a text, a table or records; a folder; "shakespeare" or "python"
    tokenizer: Literal["byte", "char", "bpe", "gpt2"] = "bpe"  # how text becomes tokens
    vocab_size: int = 1024  # tokens for bpe to learn; the other tokenizers fix their own
    encoding: str = "auto"  # of the text files, where it is not detected rightly
    text_field: str = "text"  # the column or field that holds a record's text
    documents: Literal["auto", "lines", "whole"] = "auto"  # lines: each is one; auto: if sorted
    val_split: Literal["spread", "end"] = "spread"  # validate on a fair sample, or the last 10%
    # the run
    out_dir: str = ""  # the run's folder ("": a new one under out/)
    init_from: str = "scratch"  # or "resume", or another run's folder to fine-tune from
    overwrite: bool = False  # replace a run that is already in out_dir
    accept_code_change: bool = False  # resume although the model's code has changed
    seed: int = 1337  # of the initial weights, the batches and dropout
    max_iters: int = 400  # optimizer steps
    batch_size: int = 24  # sequences in one forward pass
    gradient_accumulation_steps: int = 1  # forward passes in one step, on all devices together
    # the optimizer
    optimizer: str = "muon"  # or "adamw", "soap", "sgd", ..., a package.Class or a FILE.py
    optimizer_args: dict = field(default_factory=dict)  # its own, as --optimizer_args.KEY=VALUE
    learning_rate: float = 0.02  # the peak rate
    adamw_learning_rate: float = 0.0  # for the embeddings, head and norms (0: learning_rate)
    sparse_learning_rate: float = 0.07  # of row-wise Adagrad, for embeddings with sparse=True
    weight_decay: float = 0.03  # decoupled, on matrices only
    momentum: float = 0.85  # Muon's, and that of any other optimizer that takes it
    nesterov: bool = True  # Muon looks one momentum step ahead
    ns_steps: int = 5  # Newton-Schulz iterations
    ns_coefficients: str = "jordan"  # or "polar_express": a row of optimizer.py's COEFFICIENTS
    ns_backend: Literal["auto", "torch", "triton"] = "auto"  # their implementation
    ns_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # their precision
    beta1: float = 0.85  # decay of AdamW's average gradient
    beta2: float = 0.95  # decay of AdamW's average squared gradient
    grad_clip: float = 1.0  # largest gradient norm (0: off)
    qk_clip: float = 100.0  # tau: a head whose attention logits pass it is shrunk (0: off)
    balance_rate: float = 0.005  # step of the routers' bias (0: off)
    # the schedule
    schedule: Literal["wsd", "linear", "cosine"] = "wsd"  # wsd: warm up, stay, decay linearly
    warmup_iters: int = 10  # steps of linear warm-up
    decay_fraction: float = 0.6  # the part of the steps after warm-up over which wsd decays
    min_lr_fraction: float = 0.0  # where the decay ends, as a fraction of the peak rate
    short_context_fraction: float = 0.0  # the part of the steps, at the start, with less context
    short_context_factor: int = 4  # how many times less; a step keeps its number of tokens
    # what is shown and kept
    log_interval: int = 10  # steps between lines of metrics.jsonl
    eval_interval: int = 200  # steps between evaluations (0: only at the end)
    eval_tokens: int = 131072  # most tokens in one of them
    final_eval_tokens: int = 0  # most tokens in the last one (0: the whole split)
    checkpoint_interval: int = 200  # steps between saves (0: only the best and the last)
    inspect_interval: int = 0  # steps between lines on each matrix in inspect.jsonl (0: off)
    sample_tokens: int = 250  # length of the closing sample
    tensorboard: bool = False  # also write the metrics as TensorBoard's event files
    quiet: bool = False  # print nothing
    # the machine
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the matrix products
    compile: bool = False  # use torch.compile
    cuda_graph: bool = False  # replay the forward and backward passes as CUDA graphs
    # more devices and less memory: see docs/scaling.md
    zero_stage: Literal[0, 1, 2, 3] = 0  # under torchrun, shard state (1), gradients, weights (3)
    master_weights: bool = False  # bf16 weights, with fp32 copies for the optimizer
    first_moment_dtype: Literal["float32", "bfloat16", "float8"] = "float32"  # of the momentum
    second_moment_dtype: Literal["float32", "bfloat16"] = "float32"  # of AdamW's squares
    offload: Literal["none", "first", "second", "both"] = "none"  # moments kept in host memory
    activation_checkpointing: bool = False  # run each block again instead of keeping its results

    # What changes with the choice of optimizer. A config file can have a table like this too.
    per_optimizer: ClassVar = {"adamw": {"learning_rate": 0.008}}


@one_command()  # reads each source file once, so you can edit the code while it trains
def train(cfg: Settings) -> dict:
    """Train, and return the last line of the run's metrics.jsonl."""
    cfg = checks.checked(cfg)
    world = scale.join(cfg)  # the device or, under torchrun, all of them
    run = Run(cfg, world)  # the folder, with the log and the checkpoints
    data = dataset_for(cfg, run.vocabulary, run.trained_on)  # an earlier run may settle those
    checks.check_fit(cfg, data, world)  # is there enough text, and enough memory?

    # On one device, place() is model.to(device), and place_optimizer() changes nothing.
    model = world.place(build_model(cfg, data.tokenizer.vocab_size))
    optimizer = world.place_optimizer(build_optimizer(model, cfg))
    if cfg.compile:
        model.compile()
    scaler = world.scaler  # torch's GradScaler, which acts only in fp16
    mixed_precision = world.dtype != torch.float32
    tokens_per_step = cfg.gradient_accumulation_steps * cfg.batch_size * cfg.block_size
    validate = partial(evaluate, model, data, world, cfg.block_size)

    with run.open(model, optimizer, data, validate):  # restores a checkpoint, if there is one
        warm_up(run, build_model, build_optimizer)  # compiles off the clock, and changes nothing
        for step in range(run.step + 1, cfg.max_iters + 1):
            # 1. The learning rate, the batch and dropout depend on the seed and the step alone,
            # so a resumed run repeats an unbroken one.
            lr_scale = lr_factor(step, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_scale
            context = context_length(step, cfg)
            n_sequences = tokens_per_step // context
            batch = train_batch(data.train, context, n_sequences, cfg.seed, step)
            world.seed_dropout(step)

            # 2. Forward and backward, one micro-batch at a time. The gradients add up,
            # under torchrun over the ranks too.
            batch_loss = torch.zeros((), device=world.device)
            for x, y in world.micro_batches(batch):  # inputs and next tokens, both (B, T)
                with torch.autocast(world.device.type, world.dtype, enabled=mixed_precision):
                    _, loss = model(x, y)
                micro_loss = loss * (len(x) / len(batch))
                scaler.scale(micro_loss).backward()
                batch_loss += micro_loss.detach()

            # 3. Clip the gradient and update the weights.
            scaler.unscale_(optimizer)
            grad_norm = clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

            # 4. Kimi's two updates that need no gradient: QK-Clip and expert balancing.
            stats: dict[str, torch.Tensor] = {}
            if hasattr(model, "after_step"):
                stats = model_metrics(model.after_step(cfg.qk_clip, cfg.balance_rate))

            # 5. Evaluate, log and save, each when it is due. Values stay on the device until
            # a line is written, because reading one stalls a GPU.
            metrics = {
                "loss": world.sum(batch_loss),
                "lr": cfg.learning_rate * lr_scale,
                "grad_norm": grad_norm,
                **stats,
            }
            if run.is_due(step, cfg.eval_interval):
                with run.off_the_clock():
                    metrics |= validate(cfg.eval_tokens)
            run.record(step, metrics)  # it also stops on Ctrl-C or divergence

        result = run.finish(validate(cfg.final_eval_tokens))

    if cfg.sample_tokens and run.verbose:
        sampling = SampleSettings(
            out_dir=str(run.dir),
            model=cfg.model,
            device=cfg.device,
            max_new_tokens=cfg.sample_tokens,
        )
        closing_sample(sampling, data)
    return result


def lr_factor(step: int, cfg: Settings) -> float:
    """The fraction of its peak rate that each group gets at a step, from 1 to max_iters."""
    if step <= cfg.warmup_iters:
        return step / cfg.warmup_iters
    remaining = (cfg.max_iters - step + 1) / (cfg.max_iters - cfg.warmup_iters)  # from 1 to 0
    if cfg.schedule == "cosine":
        factor = (1 - math.cos(math.pi * remaining)) / 2
    elif cfg.schedule == "wsd":
        factor = remaining / cfg.decay_fraction if remaining < cfg.decay_fraction else 1
    else:
        factor = remaining
    return cfg.min_lr_fraction + (1 - cfg.min_lr_fraction) * factor


def context_length(step: int, cfg: Settings) -> int:
    """Attention is cheaper on short sequences, so a run with a long context may start on them."""
    is_short = step <= cfg.short_context_fraction * cfg.max_iters
    return cfg.block_size // cfg.short_context_factor if is_short else cfg.block_size


def build_model(cfg: Settings, vocab_size: int) -> nn.Module:
    torch.manual_seed(cfg.seed)
    if cfg.model != "k2":
        return models.build_plugin(cfg, vocab_size)
    sizes = {f.name: getattr(cfg, f.name) for f in fields(ModelConfig)}
    sizes["vocab_size"] = vocab_size  # the tokenizer's
    return Kimi(ModelConfig(**sizes))


def build_optimizer(model: nn.Module, cfg: Settings) -> torch.optim.Optimizer:
    create = plugins.builder(cfg.optimizer, create_optimizer)  # or your copy of optimizer.py's
    ours = create(
        model,  # Muon takes its hidden matrices, and AdamW the rest
        "adamw" if cfg.optimizer.lower() == "adamw" else "muon",
        learning_rate=cfg.learning_rate,
        adamw_learning_rate=cfg.adamw_learning_rate or None,
        weight_decay=cfg.weight_decay,
        betas=(cfg.beta1, cfg.beta2),
        momentum=cfg.momentum,
        nesterov=cfg.nesterov,
        ns_steps=cfg.ns_steps,
        ns_coefficients=cfg.ns_coefficients,
        backend=cfg.ns_backend,
        ns_dtype=cfg.ns_dtype,
    )
    optimizer = plugins.customize(ours, cfg, model)  # if you brought your own, it takes over
    for group in optimizer.param_groups:
        group["peak_lr"] = group["lr"]
    return optimizer


@torch.no_grad()
def evaluate(
    model: nn.Module, data: Dataset, world: scale.World, context: int, max_tokens: int = 0
) -> dict[str, float]:
    """The validation loss in nats per token, and in bits per byte, which suits any tokenizer."""
    windows = val_windows(data.val, context, max_tokens)  # the last one is padded with -1
    mixed_precision = world.dtype != torch.float32
    nats = torch.zeros((), device=world.device)
    model.eval()
    for x, y in world.micro_batches(windows):
        with torch.autocast(world.device.type, world.dtype, enabled=mixed_precision):
            logits, _ = model(x)  # the model's own loss may hold more than the cross-entropy
        logits = logits.flatten(0, 1).float()
        nats += F.cross_entropy(logits, y.flatten(), ignore_index=-1, reduction="sum")
    model.train()

    total_nats = world.sum(nats).item()
    targets = windows[:, 1:]
    targets = targets[targets >= 0]
    n_bytes = max(1, data.n_bytes(targets))
    return {"val_loss": total_nats / len(targets), "val_bpb": total_nats / math.log(2) / n_bytes}


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors(), scale.main_process_reports():
        cfg = read_settings(Settings, __doc__, train)  # --minutes times a few steps of train
        train(cfg)
