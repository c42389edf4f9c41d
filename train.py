"""Train a small Kimi K2 with Muon.

python train.py                                 a minute on Python's own library
python train.py --dataset=book.txt --minutes=5  your text, for five minutes
python train.py config/shakespeare_cpu.py       config files layer in order
python train.py --size=2 --n_layer=4            flags come last
python train.py --model=gpt2                    another model, or a FILE.py
python train.py --init_from=resume              continue the newest run
"""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from data import Dataset, DataSettings, dataset_for, train_batch, val_windows
from nanokimi import loader, scale, start
from nanokimi.plugins import models, optimizers
from nanokimi.run import Config, Run, model_metrics
from sample import closing_sample


@dataclass(kw_only=True)
class OptimizerSettings:
    optimizer: str = "muon"  # or "adamw", "soap", "sgd", ..., a package.Class or a FILE.py
    optimizer_args: dict = field(default_factory=dict)  # its own, as --optimizer_args.KEY=VALUE
    learning_rate: float = 0.02  # the peak rate (adamw has its own, in per_optimizer)
    adamw_learning_rate: float = 0.0  # for the embeddings, head and norms (0: learning_rate)
    sparse_learning_rate: float = 0.07  # of row-wise Adagrad, for embeddings with sparse=True
    weight_decay: float = 0.03  # decoupled, on matrices only
    momentum: float = 0.85  # Muon's, and that of any other optimizer that takes it
    beta1: float = 0.85  # decay of AdamW's average gradient
    beta2: float = 0.95  # decay of AdamW's average squared gradient
    # The defaults of the rest stand in optimizer.py. Muon's other arguments are optimizer_args.
    nesterov: bool  # Muon looks one momentum step ahead
    ns_steps: int  # Newton-Schulz iterations
    ns_coefficients: str  # or "polar_express": a row of optimizer.py's COEFFICIENTS
    ns_backend: Literal["auto", "torch", "triton"]  # their implementation
    ns_dtype: Literal["auto", "float32", "bfloat16", "float16"]  # their precision


@dataclass(kw_only=True)
class Settings:
    """The run's. Each field here, in `groups` or in the model's ModelConfig is a flag.

    A small text gets fewer steps and more decay than these defaults, unless you give them.
    """

    model: str = "k2"  # model.py; or "k3", "gpt2" or a FILE.py, with settings of its own
    size: int = 0  # 1 to 12: sets the shape, the steps, the batch and the rates together (0: off)
    minutes: float = 0.0  # pick the size and the steps that take this long here (0: off)
    out_dir: str = ""  # the run's folder ("": a new one under out/)
    init_from: str = "scratch"  # or "resume", or another run's folder to fine-tune from
    overwrite: bool = False  # replace a run that is already in out_dir
    accept_code_change: bool = False  # go on although the model or the optimizer is edited
    # a step
    seed: int = 1337  # of the initial weights, the batches and dropout
    max_iters: int = 800  # optimizer steps
    batch_size: int = 16  # sequences in one forward pass
    gradient_accumulation_steps: int = 1  # forward passes in one step, on all devices together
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
    eval_tokens: int = 32768  # most tokens scored in one of them
    final_eval_tokens: int = 0  # most tokens in the last one (0: the whole split)
    eval_overlap: bool = True  # score each token after half a context or more (false: as nanoGPT)
    checkpoint_interval: int = 200  # steps between saves (0: only the best and the last)
    inspect_interval: int = 0  # steps between lines on each matrix in inspect.jsonl (0: off)
    sample_tokens: int = 250  # length of the closing sample
    tensorboard: bool = False  # also write the metrics as TensorBoard's event files
    quiet: bool = False  # print nothing

    groups: ClassVar = (OptimizerSettings, DataSettings, scale.Machine)
    # What changes with the choice of optimizer. A config file can have a table like this too.
    per_optimizer: ClassVar = {"adamw": {"learning_rate": 0.008}}


@loader.one_command()  # reads each source file once, so you can edit the code while it trains
def train(config: Config) -> dict:
    """Train, and return the last line of the run's metrics.jsonl."""
    cfg = config.part(Settings)  # `config` has every setting, as in config.n_layer
    block_size = config.block_size
    world = scale.join(config.part(scale.Machine), cfg.seed, cfg.batch_size * block_size)
    run = Run(config, world, script=__file__)  # the folder, with the log and the checkpoints
    data = dataset_for(config.part(DataSettings), run.vocabulary, run.trained_on)
    run.check_fit(data)  # is there enough text, and enough memory?

    # `world` is the device or, under torchrun, all of them. On one, place() is model.to(device).
    model = world.place(models.build(config.values, data.tokenizer.vocab_size))  # model.py
    optimizer = world.place_optimizer(optimizers.build(model, config.values))  # optimizer.py
    run.load_weights(model)  # if it resumes or fine-tunes
    if config.compile:
        model.compile()
    scaler = world.scaler  # torch's GradScaler, which acts only in fp16
    mixed_precision = world.dtype != torch.float32
    tokens_per_step = cfg.gradient_accumulation_steps * cfg.batch_size * block_size

    # What a checkpoint holds. Add a module, a tensor or a list, and it is saved and restored too.
    state = {"model": model, "optimizer": optimizer}
    product = model  # the weights that are validated, sampled and exported
    validate = partial(evaluate, product, data, world, block_size, overlap=cfg.eval_overlap)

    with run.open(state, product, data, validate):  # if it resumes, this restores the state
        for step in range(run.step + 1, cfg.max_iters + 1):
            # 1. The learning rate, the batch and dropout depend on the seed and the step alone,
            # so a resumed run repeats an unbroken one.
            lr_scale = lr_factor(step, cfg)
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_scale
            context = context_length(step, block_size, cfg)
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
            grad_norm = scale.clip_grad_norm_(model.parameters(), cfg.grad_clip or math.inf)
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
                "lr": config.learning_rate * lr_scale,
                "grad_norm": grad_norm,
                **stats,
            }
            if run.is_due(step, cfg.eval_interval):
                with run.off_the_clock():
                    metrics |= validate(cfg.eval_tokens)
            run.record(step, batch[:, 1:].size, metrics)  # it also stops on Ctrl-C or divergence

        result = run.finish(validate(cfg.final_eval_tokens))

    if cfg.sample_tokens and run.verbose:
        closing_sample(run.dir, cfg.model, config.device, cfg.sample_tokens, data)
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


def context_length(step: int, block_size: int, cfg: Settings) -> int:
    """Attention is cheaper on short sequences, so a run with a long context may start on them."""
    is_short = step <= cfg.short_context_fraction * cfg.max_iters
    return block_size // cfg.short_context_factor if is_short else block_size


@torch.no_grad()
def evaluate(
    model: nn.Module,
    data: Dataset,
    world: scale.World,
    context: int,
    max_tokens: int = 0,
    overlap: bool = False,
) -> dict[str, float]:
    """The validation loss in nats per token, and in bits per byte, which suits any tokenizer.

    With overlap, the first half of a window is only context: the window before it scored that.
    """
    n_shared = context // 2 if overlap else 0
    windows = val_windows(data.val, context, max_tokens, n_shared)  # the last is padded with -1
    mixed_precision = world.dtype != torch.float32
    nats = torch.zeros((), device=world.device)
    model.eval()
    for rows, first in [(windows[:1], 0), (windows[1:], n_shared)]:
        for x, y in world.micro_batches(rows) if len(rows) else ():
            with torch.autocast(world.device.type, world.dtype, enabled=mixed_precision):
                logits, _ = model(x)  # the model's own loss may hold more than the cross-entropy
            logits = logits[:, first:].flatten(0, 1).float()
            y = y[:, first:].flatten()
            nats += F.cross_entropy(logits, y, ignore_index=-1, reduction="sum")
    model.train()

    total_nats = world.sum(nats).item()
    targets = np.append(windows[0, 1:], windows[1:, 1 + n_shared :])
    targets = targets[targets >= 0]
    n_bytes = max(1, data.n_bytes(targets))
    return {"val_loss": total_nats / len(targets), "val_bpb": total_nats / math.log(2) / n_bytes}


if __name__ == "__main__":
    start.main(Settings, __doc__, train)
