"""What a run shows: its opening lines, the progress bar, the summary and loss.png."""

import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer
from tqdm import tqdm

from nanokimi import plots, scale
from nanokimi.backend import why_no_kernel
from nanokimi.device import device_name
from nanokimi.plugins import models
from nanokimi.run import curves, groups
from nanokimi.run.metrics import Metrics
from nanokimi.settings import Config, sizes

if TYPE_CHECKING:
    from data import Dataset
    from data.baseline import Baseline
    from data.text import Text


def print_header(
    cfg: Config, title: str, world: scale.World, data: "Dataset", trained: list[groups.Group]
) -> None:
    print_row("run", title)
    backend = "torch" if why_no_kernel(world.device) else cfg.ns_backend
    precision = str(world.dtype).removeprefix("torch.")
    print_row("device", f"{device_name(world.device)}, {precision}, {backend} back end")
    if scale.under_torchrun():
        print_row("ranks", f"{world.size}, at ZeRO stage {cfg.zero_stage}")

    print_row("data", f"{cfg.dataset}: {description(data.text)}" if data.text else cfg.dataset)
    vocabulary = f"{data.tokenizer.name} vocabulary of {data.tokenizer.vocab_size:,}"
    passes = cfg.max_iters * cfg.tokens_per_step / len(data.train)
    print_row(
        "tokens", f"{len(data.train):,} + {len(data.val):,}, {vocabulary}, {passes:,.2f} passes"
    )

    total, active = models.count_parameters(world.model)
    name = Path(cfg.model).name
    print_row("model", f"{name}, {total:,} parameters, {active:,} active per token")

    for i, group in enumerate(trained):
        print_row("" if i else "optimizer", f"{group['rule']} {groups.summary(group)}")
    if cfg.size:
        size = f"{cfg.size} (extrapolated)" if cfg.size > sizes.LARGEST_FITTED else cfg.size
        print_row("size", f"{size}, {cfg.max_iters:,} steps at a rate of {cfg.learning_rate:g}")
    for heading, remark in cfg.remarks.items():
        print_row(heading, remark)


def description(text: "Text") -> str:
    found = f"{counted(text.n_files, 'file')}, {counted(text.n_documents, 'document')}"
    if text.n_sorted:
        found += ", since each line of a sorted list is one (--documents=whole joins them)"
    return f"{found}; validating on {text.held_out}"


def print_row(name: str, text: str) -> None:
    """Within 80 columns, but a long path stays whole, so that it can be copied."""
    lines = textwrap.wrap(text, 69, break_long_words=False, break_on_hyphens=False)
    print(f"{name:11}" + f"\n{'':11}".join(lines), flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


class Progress(tqdm):
    """A bar in a terminal or a notebook, and plain lines when the output is piped."""

    def __init__(self, step: int, max_iters: int, verbose: bool) -> None:
        self.verbose = verbose
        self.max_iters = max_iters
        in_notebook = "ipykernel" in sys.modules
        super().__init__(
            total=self.max_iters,
            initial=step,
            file=sys.stdout,
            disable=not (verbose and (in_notebook or sys.stdout.isatty())),
            bar_format="{n}/{total} |{bar}| {remaining} left{postfix}",
            ncols=79 if in_notebook else None,
            dynamic_ncols=not in_notebook,
            mininterval=0.5 if in_notebook else 0.1,
        )

    def show(self, line: Metrics) -> None:
        if "loss" not in line or not self.verbose:
            return
        text = f"loss {line['loss']:.3f}"
        if "val_loss" in line:
            text += f", val loss {line['val_loss']:.4f}"
        if line["train_seconds"]:  # none are counted while it compiles
            text += f", {line['tokens'] / line['train_seconds']:,.0f} tokens/s"
        self.set_postfix_str(text, refresh=False)
        text = f"step {line['step']}: {text}"
        if self.disable:
            left = line["train_seconds"] * (self.max_iters / line["step"] - 1)
            print(f"{text}, {self.format_interval(left)} left" if left else text, flush=True)
        elif "val_loss" in line:
            self.write(text)


def print_summary(run: Path, line: Metrics, best: dict, baseline: "Baseline") -> None:
    print(
        f"val loss {line['val_loss']:.4f} ({line['val_bpb']:.3f} bits per byte) after "
        f"{line['step']} steps and {line['train_seconds']:.1f} s"
    )
    ratio = line["val_bpb"] / baseline.bits_per_byte
    remark = f", {baseline.remark}" if baseline.remark else ""
    print(
        f"that is {ratio:.2f} times the baseline of counting n-grams "
        f"({baseline.bits_per_byte:.3f} bits per byte{remark})"
    )
    if best["step"] != line["step"]:
        print(f"step {best['step']} had {best['val_loss']:.4f}, so that is the model that you get")
    print(f"see {run / 'loss.png'}\n", flush=True)


def state_bytes(optimizer: Optimizer) -> int:
    def size(value: object) -> int:
        if isinstance(value, dict):
            return sum(map(size, value.values()))
        if isinstance(value, list | tuple):
            return sum(map(size, value))
        return scale.local(value).nbytes if isinstance(value, torch.Tensor) else 0

    return sum(size(part.state) for part in scale.parts(optimizer))


def plot_loss(lines: list[Metrics], path: Path) -> None:
    plots.save(curves.draw({"validation": lines}), path)
