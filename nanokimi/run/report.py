"""What a run shows: its opening lines, the progress bar, the summary and loss.png."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from nanokimi import scale
from nanokimi.backend import why_no_kernel
from nanokimi.device import device_name

Metrics = dict[str, Any]


def print_header(run: Any, model: Any, optimizer: Any, data: Any) -> None:
    cfg, world = run.cfg, run.world
    total = sum(p.numel() for p in model.parameters())
    routed = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    active = total - routed + routed * cfg.experts_per_token // max(1, cfg.n_experts)
    split: dict[str, int] = {}
    chosen = "Muon" if cfg.optimizer == "muon" else cfg.optimizer
    for group in optimizer.param_groups:
        name = chosen if group.get("use_muon", True) else "AdamW"
        split[name] = split.get(name, 0) + sum(p.numel() for p in group["params"])
    backend = "torch" if why_no_kernel(world.device) else world.backend
    precision = str(world.dtype).removeprefix("torch.")
    origin = f", from {run.source.path}" if run.source else ""
    print(f"run        {run.dir}{origin}")
    print(f"device     {device_name(world.device)}, {precision}, {backend} back end")
    if scale.under_torchrun():
        print(f"ranks      {world.size}, at ZeRO stage {cfg.zero_stage}")
    print(f"data       {cfg.dataset}, {len(data.train):,} + {len(data.val):,} tokens", end=", ")
    print(f"{data.tokenizer.name} vocabulary of {data.tokenizer.vocab_size:,}")
    print(f"model      {total:,} parameters, {active:,} active for a token")
    print("optimizer  " + ", ".join(f"{name} on {n:,}" for name, n in split.items()), flush=True)


class Progress(tqdm):
    """A bar in a terminal, and plain lines when the output is piped."""

    def __init__(self, run: Any) -> None:
        self.speaks, self.max_iters = run.speaks, run.cfg.max_iters
        super().__init__(
            total=self.max_iters,
            initial=run.step,
            file=sys.stdout,
            disable=not (run.speaks and sys.stdout.isatty()),
            bar_format="{n}/{total} |{bar}| {remaining} left{postfix}",
            dynamic_ncols=True,
        )

    def show(self, line: Metrics) -> None:
        if "loss" not in line or not self.speaks:
            return
        text = f"loss {line['loss']:.3f}, {line['tokens'] / line['train_seconds']:,.0f} tokens/s"
        self.set_postfix_str(text, refresh=False)
        text += f", max logit {line['max_logit']:.1f}"
        if "expert_load" in line:
            text += f", busiest expert {max(map(max, line['expert_load'])):.0%}"
        if "val_loss" in line:
            text += f", val loss {line['val_loss']:.4f}"
        if self.disable:
            left = line["train_seconds"] * (self.max_iters / line["step"] - 1)
            print(f"step {line['step']}: {text}, {self.format_interval(left)} left", flush=True)
        elif "val_loss" in line:
            self.write(f"step {line['step']}: {text}")


def print_summary(run: Any, line: Metrics) -> None:
    print(
        f"val loss {line['val_loss']:.4f} ({line['val_bpb']:.3f} bits a byte) after "
        f"{line['step']} steps and {line['train_seconds']:.1f} s; see {run.dir / 'loss.png'}"
    )
    if (best := run.state["best"])["step"] != line["step"]:
        print(f"step {best['step']} had {best['val_loss']:.4f}: sample it with --checkpoint=best")
    print(flush=True)


def state_bytes(optimizer: Any) -> int:
    def size(value: Any) -> int:
        if isinstance(value, dict | list | tuple):
            return sum(map(size, value.values() if isinstance(value, dict) else value))
        return scale.local(value).nbytes if torch.is_tensor(value) else 0

    return sum(size(part.state) for part in scale.parts(optimizer))


def read_metrics(run: Path) -> list[Metrics]:
    lines = []
    with suppress(FileNotFoundError):
        for text in (run / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a kill can cut the last line short
                lines.append(json.loads(text))
    return lines


def plot_loss(lines: list[Metrics], path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and needed only now

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, style in [("loss", "training batch", "-"), ("val_loss", "validation", "o-")]:
        points = [line for line in lines if key in line]
        axes.plot([p["step"] for p in points], [p[key] for p in points], style, label=label)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
