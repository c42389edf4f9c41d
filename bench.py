"""Time training, the optimizer step and each of this machine's paths.

python bench.py [--device=cpu] [--json=results.json]

For a bug report, run `python -m nanokimi check`.
"""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from tabulate import tabulate
from torch import Tensor, nn

from nanokimi import backend, paths, settings
from nanokimi.device import device_name, keep_freed_memory, total_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.notes import muted
from nanokimi.run.metrics import read_metrics
from nanokimi.scale import World
from nanokimi.settings.training import configure
from optimizer import Muon
from train import Settings, train

Row = dict[str, str | float]  # a line of a table, by column

BUDGET = 0.5  # seconds for each job


@dataclass
class BenchSettings:
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    json: str = ""  # a file to write the figures to


def bench_training(world: World) -> Iterator[Row]:
    """train() itself, on this file's text, with the sizes of a shipped config."""
    config = "shakespeare_gpu" if world.device.type == "cuda" else "shakespeare_cpu"
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_bytes(Path(__file__).read_bytes() * 8)
        run = Path(folder, "run")
        flags = dict(dataset=str(text), out_dir=str(run), device=str(world.device), quiet=True)
        steps = dict(max_iters=12 if world.device.type == "cpu" else 40, log_interval=4)
        whole_context = dict(short_context_fraction=0)
        cfg = configure(Settings, [f"config/{config}.py"], flags | steps | whole_context)
        with muted():  # that the text repeats itself
            train(cfg)
        clock = [line["train_seconds"] for line in read_metrics(run)[1:]]
    took = median(end - start for start, end in pairwise(clock)) / cfg.log_interval
    yield {"config": config, "tokens/s": cfg.tokens_per_step / took, "ms a step": took * 1e3}


def bench_optimizers(world: World) -> Iterator[Row]:
    attention = [(96, 96), (64, 96), (144, 48), (96, 96)] * 4
    experts = [(48, 96), (48, 96), (96, 48)] * 27
    dense = [(192, 96), (192, 96), (96, 192)]
    models = {"small, with experts": attention + experts + dense}
    for C in (384, 1024, 2048) if world.device.type == "cuda" else (384,):
        models[f"6 GPT-2 blocks of {C}"] = [(3 * C, C), (C, C), (4 * C, C), (C, 4 * C)] * 6

    for model, shapes in models.items():
        # Weights, gradients and the rivals' moments. On Windows a full card would not fail, but
        # borrow the host's memory and crawl.
        if 4 * 14 * sum(map(math.prod, shapes)) > total_memory(world.device) / 2:
            continue
        steps = rival_steps(shapes, world.device)
        if world.device.type == "cpu" and "GPT-2" in model:
            del steps["torch.optim.Muon"]  # always in bf16, which takes some CPUs a minute
        times = paths.seconds(list(steps.values()), world.device, BUDGET)
        for name, took in zip(steps, times):
            yield {"model": model, "step": name, "ms": took * 1e3, "times ours": took / times[0]}


def rival_steps(
    shapes: list[tuple[int, int]], device: torch.device
) -> dict[str, Callable[[], object]]:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)
    steps: dict[str, Callable[[], object]] = {"Muon": Muon(params).step}
    if backend.can_launch(device):
        steps["Muon, torch back end"] = Muon(params, backend="torch").step
    steps["plain Muon"] = partial(plain_muon_step, params, [torch.zeros_like(p) for p in params])
    steps["torch.optim.Muon"] = torch.optim.Muon(params).step
    steps["fused AdamW"] = torch.optim.AdamW(params, fused=True).step
    return steps


@torch.no_grad()
def plain_muon_step(params: list[nn.Parameter], momenta: list[Tensor]) -> None:
    for p, momentum in zip(params, momenta):
        assert p.grad is not None
        momentum.lerp_(p.grad, 0.05)
        update = paths.plain_newton_schulz(p.grad.lerp(momentum, 0.95))
        p.mul_(1 - 1e-4)
        p.add_(update, alpha=-1e-3 * 0.2 * max(p.shape) ** 0.5)


def bench_paths(world: World) -> Iterator[Row]:
    has_kernel = backend.can_launch(world.device)  # only a launch finds a missing compiler
    for path in paths.all_paths(world):
        if not path.why_skipped and (has_kernel or "kernel" not in path.name):
            error, took = paths.measure(path, world.device, BUDGET)
            yield {"path": path.name, "ms": took * 1e3, "error": error}


def cell(value: str | float) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def bench(cfg: BenchSettings) -> None:
    world = paths.world_for(cfg.device)
    if cfg.json:  # fail before the work, not after it
        Path(cfg.json).parent.mkdir(parents=True, exist_ok=True)
        if Path(cfg.json).is_dir():
            raise UserError(f"--json={cfg.json} is a folder: name a file")
    results: dict[str, object] = {"device": device_name(world.device), "torch": torch.__version__}
    print(f"{results['device']}, torch {results['torch']}")

    for part in (bench_training, bench_optimizers, bench_paths):
        title = part.__name__.removeprefix("bench_")
        results[title] = rows = list(part(world))
        cells = [{column: cell(value) for column, value in row.items()} for row in rows]
        print(f"\n{title}\n{tabulate(cells, 'keys', 'plain', disable_numparse=True)}", flush=True)
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        bench(settings.from_command_line(BenchSettings, __doc__))
