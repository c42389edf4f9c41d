"""Time Newton-Schulz, the optimizer step, training and sampling on this machine.

python bench.py [--device=cpu] [--json=results.json]

It also counts a GPU step's launches, on any machine. For a bug report, run
`python -m nanokimi check`.
"""

import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import torch
from tabulate import tabulate
from torch import Tensor, nn

from model import Kimi, largest_logits
from nanokimi import launches, settings
from nanokimi.backend import why_no_kernel
from nanokimi.device import (
    device_name,
    keep_freed_memory,
    pick_device,
    pick_dtype,
    synchronize,
    total_memory,
)
from nanokimi.errors import UserError, plain_errors
from nanokimi.notes import note
from nanokimi.plugins import models, optimizers
from nanokimi.run.metrics import read_metrics
from nanokimi.settings import Config, checks
from nanokimi.settings.training import configure
from optimizer import Muon, newton_schulz
from train import Settings, train

Row = dict[str, Any]  # a line of a table, by column
Jobs = dict[str, Callable[[], Any]]

VOCAB_SIZE = 65  # tiny Shakespeare's characters


@dataclass
class BenchSettings:
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    json: str = ""  # a file to write the figures to


def seconds(jobs: Jobs, device: torch.device, budget: float = 0.5) -> dict[str, float]:
    """Each job's median time. They take turns, so that a noisy machine slows them all alike."""

    def take_turns() -> list[float]:
        times = []
        for job in jobs.values():
            synchronize(device)
            start = time.perf_counter()
            job()
            synchronize(device)
            times.append(time.perf_counter() - start)
        return times

    take_turns()  # to warm up
    rounds = [take_turns()]
    while True:
        totals = [sum(times) for times in zip(*rounds)]
        too_few = len(rounds) < 3 and min(totals) < 2 * budget  # unless every job is slow
        if not too_few and sum(totals) >= budget * len(jobs):
            return {name: statistics.median(times) for name, times in zip(jobs, zip(*rounds))}
        rounds.append(take_turns())


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return total_memory(device) / 2
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def if_it_fits(
    name: str, needed_bytes: int, device: torch.device, measure: Callable[[], list[Row]]
) -> list[Row]:
    """Ask first, because on Windows a full card borrows the host's memory, and crawls."""
    try:
        if needed_bytes <= free_bytes(device):
            return measure()
    except torch.OutOfMemoryError:
        pass
    note(f"skipping {name}: it needs about {needed_bytes / 1e9:.1f} GB of free memory")
    return []


@cache
def emulates_bf16(device: torch.device) -> bool:
    """Many CPUs do, and are then dozens of times slower in it than in fp32."""
    if device.type != "cpu":
        return False
    A = torch.randn(256, 256)
    jobs: Jobs = {str(X.dtype): partial(torch.mm, X, X) for X in (A, A.bfloat16())}
    fp32, bf16 = seconds(jobs, device, 0.05).values()
    return bf16 > 4 * fp32


# ---- The baselines ----


def plain_newton_schulz(G: Tensor) -> Tensor:
    """The textbook iteration on one matrix, in the precision that it is given."""
    X = G.T if G.size(0) > G.size(1) else G
    X = X / (X.norm() + 1e-7)
    for _ in range(5):
        A = X @ X.T
        X = 3.4445 * X + (-4.7750 * A + 2.0315 * A @ A) @ X
    return X.T if G.size(0) > G.size(1) else X


def one_by_one(stack: Tensor) -> list[Tensor]:
    return [plain_newton_schulz(G) for G in stack]


@torch.no_grad()
def plain_muon_step(params: list[nn.Parameter], momenta: list[Tensor]) -> None:
    for p, momentum in zip(params, momenta):
        assert p.grad is not None
        momentum.lerp_(p.grad, 0.05)
        update = plain_newton_schulz(p.grad.lerp(momentum, 0.95))
        p.mul_(1 - 1e-4)
        p.add_(update, alpha=-1e-3 * 0.2 * max(p.shape) ** 0.5)


# ---- Newton-Schulz ----


def bench_newton_schulz(device: torch.device) -> list[Row]:
    shapes = [(64, 48, 96), (4, 384, 384), (2, 384, 1536)]
    if device.type == "cuda":
        shapes += [(32, 64, 64), (32, 128, 128), (3, 192, 384)]  # the fused kernel's
        shapes += [(8, 1024, 1024), (8, 1024, 4096), (2, 2048, 8192), (1, 4096, 4096)]
    peak = peak_flops(device)
    table = []
    for shape in shapes:
        name = " x ".join(map(str, shape))
        measure = partial(time_newton_schulz, shape, device, peak)
        table += if_it_fits(name, 48 * math.prod(shape), device, measure)  # for the float64 answer
    return table


def peak_flops(device: torch.device) -> float:
    """The best rate of a plain matrix product, in the precision that Newton-Schulz gets."""
    shapes = [(8, 256, 256), (2, 512, 512), (1, 1024, 1024)]
    dtype = torch.float32
    if device.type == "cuda":
        shapes = [(1, 2048, 2048), (1, 4096, 4096), (1, 8192, 8192)]
        dtype = torch.float16 if torch.cuda.get_device_capability(device) >= (8, 0) else dtype
    rates: list[float] = []
    for shape in shapes:
        if 2 * math.prod(shape) * dtype.itemsize <= free_bytes(device) / 2 or not rates:
            A = torch.randn(shape, device=device, dtype=dtype)
            took = seconds({"bmm": partial(torch.bmm, A, A)}, device)["bmm"]
            rates.append(2 * A.numel() * A.size(1) / took)
    return max(rates)


def like_a_gradient(rows: int, cols: int) -> Tensor:
    """With singular values from 1 to 1e-4. Gaussian matrices hide rounding."""
    U = torch.linalg.qr(torch.randn(rows, rows)).Q
    V = torch.linalg.qr(torch.randn(cols, rows)).Q
    return U * torch.logspace(0, -4, rows) @ V.T


def time_newton_schulz(shape: tuple[int, int, int], device: torch.device, peak: float) -> list[Row]:
    count, rows, cols = shape
    G = like_a_gradient(rows, cols)
    has_float64 = device.type != "mps"
    exact = plain_newton_schulz(G.to(device if has_float64 else "cpu").double()).cpu()
    stack = G.to(device).repeat(count, 1, 1)

    backends = ["torch"] if kernel_problem(device) else ["torch", "triton", "auto"]
    jobs: Jobs = {name: partial(newton_schulz, stack, backend=name) for name in backends}
    if cols < 2048:
        jobs["plain fp32"] = partial(one_by_one, stack)
        if not emulates_bf16(device):  # what torch.optim.Muon does
            jobs["plain bf16"] = partial(one_by_one, stack.bfloat16())

    flops = count * (20 * rows**2 * cols + 10 * rows**3)  # the plain iteration's
    table = []
    for name, took in seconds(jobs, device, 0.2).items():
        result = jobs[name]()[0].cpu()
        row = {
            "shape": f"{count} x {rows} x {cols}",
            "back end": name,
            "ms": took * 1e3,
            "error": float((result - exact).norm() / exact.norm()),
            "% of matmul peak": 100 * flops / took / peak,
        }
        table.append(row)
    return table


def kernel_problem(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run here. Only a launch finds a missing compiler."""
    reason = why_no_kernel(device)
    if reason:
        return reason
    try:
        newton_schulz(torch.ones(2, 2, device=device), backend="triton")
    except UserError as error:
        return str(error).splitlines()[0]
    return None


# ---- One optimizer step ----


def bench_optimizers(device: torch.device) -> list[Row]:
    attention = [(96, 96), (64, 96), (144, 48), (96, 96)] * 4
    experts = [(48, 96), (48, 96), (96, 48)] * 27
    dense = [(192, 96), (192, 96), (96, 192)]
    models = {"small, with experts": attention + experts + dense}
    for C in (384, 1024, 2048) if device.type == "cuda" else (384,):
        models[f"6 GPT-2 blocks of {C}"] = [(3 * C, C), (C, C), (4 * C, C), (C, 4 * C)] * 6

    table = []
    for name, shapes in models.items():
        # fp32 weights and gradients, up to seven moments among the rivals, and a batch's scratch.
        elements = sum(map(math.prod, shapes))
        needed_bytes = 4 * (9 * elements + 5 * min(elements, 2**25))
        measure = partial(time_optimizers, name, shapes, device)
        table += if_it_fits(name, needed_bytes, device, measure)
    return table


def time_optimizers(model: str, shapes: list[tuple[int, int]], device: torch.device) -> list[Row]:
    params = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for p in params:
        p.grad = torch.randn_like(p)

    jobs: Jobs = {"Muon": Muon(params).step}
    if not kernel_problem(device):
        jobs["Muon, torch back end"] = Muon(params, backend="torch").step
    if device.type == "cpu" and not emulates_bf16(device):
        jobs["Muon, ns_dtype=bfloat16"] = Muon(params, ns_dtype="bfloat16").step
    jobs["plain Muon"] = partial(plain_muon_step, params, [torch.zeros_like(p) for p in params])
    jobs["fused AdamW"] = torch.optim.AdamW(params, fused=True).step
    # torch's Muon is always bf16. A CPU that emulates it can take a minute a step on the
    # larger model, so there it is timed on three of the smallest matrices alone.
    if "GPT-2" in model and emulates_bf16(device):
        jobs["torch.optim.Muon, on 3 matrices of 24"] = torch.optim.Muon(params[1:12:4]).step
    else:
        jobs["torch.optim.Muon"] = torch.optim.Muon(params).step

    times = seconds(jobs, device)
    return [
        {"model": model, "optimizer": name, "ms": took * 1e3, "times ours": took / times["Muon"]}
        for name, took in times.items()
    ]


# ---- Training and sampling ----


def build_kimi(cfg: Config) -> Kimi:
    return cast(Kimi, models.build(cfg.values, VOCAB_SIZE))


def bench_training(device: torch.device) -> list[Row]:
    """train() itself, on this file's text, with the sizes of a shipped config."""
    config = "shakespeare_gpu" if device.type == "cuda" else "shakespeare_cpu"
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text(Path(__file__).read_text(encoding="utf-8") * 4, encoding="utf-8")
        out_dir = Path(folder, "run")
        flags = dict(
            dataset=str(text),
            out_dir=str(out_dir),
            device=str(device),
            quiet=True,
            max_iters=40 if device.type == "cuda" else 14,
            log_interval=4,
            eval_interval=0,
            short_context_fraction=0,
        )
        cfg = checks.with_widths(configure(Settings, [f"config/{config}.py"], flags))
        last = train(cfg)
        warm = read_metrics(out_dir)[1]
    step_seconds = (last["train_seconds"] - warm["train_seconds"]) / (last["step"] - warm["step"])

    model = build_kimi(cfg).to(device)
    q = torch.randn(cfg.batch_size, cfg.block_size, cfg.n_head, cfg.head_dim, device=device)
    q = q.to(pick_dtype(cfg.dtype, device)).transpose(1, 2)

    def qk_clip() -> None:
        for attention in model.attentions:
            attention.max_logit.clamp_(min=largest_logits(q, q))
            attention.qk_clip(cfg.qk_clip)

    qk_clip_seconds = seconds({"qk_clip": qk_clip}, device)["qk_clip"]
    row = {
        "config": config,
        "tokens/s": last["tokens"] / last["step"] / step_seconds,
        "ms a step": step_seconds * 1e3,
        "% QK-Clip": 100 * qk_clip_seconds / step_seconds,
        "peak MB": peak_mb(device),
    }
    return [row]


def peak_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) / 1e6
    if sys.platform == "win32":
        return float("nan")
    import resource

    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes / 1e6


def bench_sampling(device: torch.device) -> list[Row]:
    """The last 32 tokens of a context of 256, reading the prompt included."""
    prompt = torch.randint(VOCAB_SIZE, (224,)).tolist()

    def generate(model: Kimi, use_cache: bool) -> list[int]:
        return list(model.generate(prompt, 32, use_cache=use_cache))

    table = []
    for config in ("shakespeare_cpu", "shakespeare_gpu"):
        cfg = configure(Settings, [f"config/{config}.py"], {"block_size": 256})
        model = build_kimi(cfg).to(device).eval()
        jobs: Jobs = {"on": partial(generate, model, True), "off": partial(generate, model, False)}
        times = seconds(jobs, device)
        row = {
            "config": config,
            "tokens/s": 32 / times["on"],
            "without the cache": 32 / times["off"],
            "speed-up": times["off"] / times["on"],
        }
        table.append(row)
    return table


# ---- Launches ----


def bench_launches(device: torch.device) -> list[Row]:
    """What a step of the GPU config asks of a card. It needs none, so `device` changes nothing."""
    cfg = configure(Settings, ["config/shakespeare_gpu.py"], {})
    with torch.device("meta"):
        model = build_kimi(cfg)
        tokens = torch.zeros(cfg.batch_size, cfg.block_size, dtype=torch.long)
    for p in model.parameters():
        p.grad = torch.empty_like(p)

    def forward_and_backward() -> None:
        model.zero_grad()
        _, loss = model(tokens, tokens)
        loss.backward()

    with_kernels = optimizers.build(model, cfg.values | {"ns_backend": "triton"})
    without = optimizers.build(model, cfg.values | {"ns_backend": "torch"})
    for group in without.param_groups:
        group["ns_dtype"] = "float16"  # as on a card
    jobs: Jobs = {
        "optimizer": with_kernels.step,
        "optimizer, torch back end": without.step,
        "QK-Clip and balancing": partial(model.after_step, cfg.qk_clip, cfg.balance_rate),
        "forward and backward": forward_and_backward,
    }

    table = []
    for name, job in jobs.items():
        try:
            with launches.stand_in_kernels():
                if name.startswith("optimizer"):
                    job()  # the first step also makes the optimizer's state
                with launches.Counter() as counter:
                    job()
        except RuntimeError as error:  # an edited model may need values, which meta tensors lack
            note(f"cannot count the launches of {name}: {str(error).splitlines()[0]}")
        else:
            table.append({"part": name, "launches": counter.launches, "reads": counter.reads})
    return table


# ---- The tables ----


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def print_table(title: str, rows: list[Row]) -> None:
    if not rows:
        return
    lines = [list(rows[0])]
    lines += [list(map(cell, row.values())) for row in rows]
    table = tabulate(lines, tablefmt="plain", disable_numparse=True)
    print(f"\n{title}\n{table}", flush=True)


def bench(cfg: BenchSettings) -> None:
    device = pick_device(cfg.device)
    if cfg.json:  # fail before the work, not after it
        Path(cfg.json).parent.mkdir(parents=True, exist_ok=True)
        if Path(cfg.json).is_dir():
            raise UserError(f"--json={cfg.json} is a folder: name a file")
    results: Row = {"device": device_name(device), "torch": torch.__version__}
    print(f"{results['device']}, torch {results['torch']}")

    # Training goes first, so that the peak memory is its own.
    parts = (bench_training, bench_sampling, bench_newton_schulz, bench_optimizers, bench_launches)
    for part in parts:
        title = part.__name__.removeprefix("bench_")
        results[title] = part(device)
        print_table(title, results[title])
    if cfg.json:
        Path(cfg.json).write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        bench(settings.from_command_line(BenchSettings, __doc__))
