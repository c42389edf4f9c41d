"""Hold each path that this machine would take to the plain fp32 result of the CPU.

nanokimi check [--device=cpu] [--dtype=float16]

It takes about a minute on a GPU, and prints a report to paste into a bug report.
"""

import math
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import torch
from torch import Tensor, nn

from nanokimi import settings
from nanokimi.backend import MAX_FUSED_SIDE, why_no_kernel
from nanokimi.device import device_name, relative_error, synchronize, total_memory
from nanokimi.errors import UserError, plain_errors
from nanokimi.loader import top_level
from nanokimi.notes import muted
from nanokimi.plugins import models
from nanokimi.plugins.models import seeded
from nanokimi.run import checkpoint, sampling
from nanokimi.run.watch import unwatched
from nanokimi.scale import Machine, World, graphs, sparse
from nanokimi.settings import Config
from nanokimi.settings.checks import checked
from nanokimi.settings.training import configure

if TYPE_CHECKING:
    from model import Kimi

Job = Callable[[], Tensor]
Test = tuple[Job, Tensor]  # what to run on the device, and what it should give

BATCH = (4, 96)  # sequences, and the tokens in each
WIDTH = 64
SHAPE = dict(n_embd=WIDTH, batch_size=BATCH[0], block_size=BATCH[1], tokenizer="byte")
OWN = {"speedrun": {"ngram_rows": 1024}}
VOCAB_SIZE = 257
# Several times the error of rounding, and far below that of a wrong result.
LIMITS = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.1}


@dataclass
class CheckSettings:
    device: str = "auto"  # or "cpu", "mps", "cuda", "cuda:1"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # as in train.py


@dataclass
class Check:
    name: str
    prepare: Callable[[], Test]
    limit: float
    avoided_by: str
    why_skipped: str | None = None


def all_checks(world: World) -> list[Check]:
    limit = LIMITS[world.dtype]
    fp32 = LIMITS[torch.float32]
    fp16 = LIMITS[torch.float16]
    safer = "--device=cpu" if world.dtype == torch.float32 else "--dtype=float32"
    checks = []
    for model in ("k2", "k3", "speedrun"):
        name = model.capitalize()
        checks += [
            Check(f"{name} forward and backward", partial(passes, world, model), limit, safer),
            Check(f"{name} causality", partial(causality, world, model), limit, safer),
            Check(
                f"{name} cached sampling", partial(cached, world, model), fp32, "--use_cache=false"
            ),
        ]
    checks.append(Check("padded experts", partial(experts, world), limit, "--n_experts=0"))
    checks.append(Check("sparse tables", partial(table, world), fp32, "--ngram_orders=[]"))
    for backend, name, rows, flag in [
        ("torch", "torch", 2 * MAX_FUSED_SIDE, "--ns_dtype=float32"),
        ("triton", "fused kernel", MAX_FUSED_SIDE // 2, "--ns_backend=torch"),
        ("triton", "symmetric kernel", 2 * MAX_FUSED_SIDE, "--ns_backend=torch"),
    ]:
        prepare = partial(newton_schulz, world, backend, rows)
        reason = why_no_kernel(world.device) if backend == "triton" else None
        checks.append(Check(f"Newton-Schulz, {name}", prepare, fp16, flag, reason))
    checks.append(Check("save and resume", partial(resuming, world), 0.05, "--device=cpu"))
    # Last, since a failed capture may spoil what follows.
    reason = graphs.why_no_graph(world)
    checks.append(Check("CUDA graph", partial(graph, world), limit, "--cuda_graph=false", reason))
    return checks


# ---- The paths ----


def settings_for(**values: object) -> Config:
    return checked(configure(top_level("train").Settings, [], SHAPE | values))


def random_model(world: World, name: str) -> tuple["Kimi", Tensor]:
    """A model on the CPU, and tokens. The world gets a copy of it."""
    model = cast(
        "Kimi", models.build(settings_for(model=name, **OWN.get(name, {})).values, VOCAB_SIZE)
    )
    for p in model.parameters():  # a weight that starts at zero would hide all before it
        p.detach().add_(torch.randn_like(p), alpha=0.03)
    for moe in model.moes:  # the bias alone picks the experts, or rounding would pick others
        moe.router_bias += 2 * torch.arange(len(moe.router_bias))
    world.place(deepcopy(model))
    return model, torch.randint(8, BATCH)  # few kinds, so that the copy head finds repeats


def gradients(model: nn.Module, loss: Tensor) -> Tensor:
    model.zero_grad()
    (1024 * loss).backward()  # or fp16 would round the small ones to zero
    grads = [
        torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in model.parameters()
    ]
    return torch.cat([grad.flatten() for grad in grads])


def passes(world: World, name: str) -> Test:
    model, tokens = random_model(world, name)
    expected = gradients(model, model(tokens, tokens.roll(1))[1])
    x = tokens.to(world.device)
    return lambda: gradients(world.model, world.forward(x, x.roll(1))[1]), expected


def graph(world: World) -> Test:
    test = passes(world, "k2")
    zeros = torch.zeros(BATCH, device=world.device).long()
    graphs.Graphs(world).capture(zeros, zeros + 1)
    return test


def causality(world: World, name: str) -> Test:
    """The first few logits must be those of a model that was never shown the later tokens."""
    model, tokens = random_model(world, name)
    x = tokens.to(world.device)
    return lambda: world.forward(x, x)[0][:, :5], model(tokens[:, :5])[0]


def cached(world: World, name: str) -> Test:
    model, tokens = random_model(world, name)
    tokens = tokens[:1, :24]
    job = partial(sampling.cached_logits, world.model.eval(), tokens.to(world.device))
    return job, model.eval()(tokens)[0]


def experts(world: World) -> Test:
    model, _ = random_model(world, "k2")
    counts = torch.tensor([37, 0, 1, 90])
    x = torch.randn(128, WIDTH)
    stack = deepcopy(model.moes[0].experts).to(world.device)
    padded = partial(top_level("model").run_padded, stack, room=16)

    def job() -> Tensor:
        with world.autocast():
            return padded(x.to(world.device), counts.to(world.device))

    return job, model.moes[0].run_experts(x, counts)


def table(world: World) -> Test:
    """A step on rows that are read several times, against that from a dense gradient."""
    rows = torch.randint(100, (400,))
    slopes = torch.randn(400, 64)

    def step(device: torch.device, is_sparse: bool) -> Tensor:
        weight = torch.zeros(1000, 64, device=device, requires_grad=True)
        read = nn.functional.embedding(rows.to(device), weight, sparse=is_sparse)
        read.backward(slopes.to(device))
        norm = sparse.clip_grad_norm_([weight], 1.0)
        sparse.RowAdagrad([weight], lr=1.0).step()
        return norm * weight

    return partial(step, world.device, not world.why_dense()), step(rows.device, False)


def newton_schulz(world: World, backend: str, rows: int) -> Test:
    bench = top_level("bench")
    G = bench.like_a_gradient(rows, 2 * rows)
    stack = G.to(world.device).repeat(4, 1, 1)
    job = partial(top_level("optimizer").newton_schulz, stack, backend=backend)
    return job, bench.plain_newton_schulz(G).expand_as(stack)


def resuming(world: World) -> Test:
    """How far the last two of four steps move the weights, with a stop before them and without."""
    train = top_level("train").train
    cfg = settings_for(dataset=__file__, quiet=True, warmup_iters=0, min_lr_fraction=1)
    cfg = cfg.replace(dtype="float32", ns_dtype="float32", ns_backend="torch")

    def weights_after(device: str, *stops: int) -> Tensor:
        with tempfile.TemporaryDirectory() as folder, unwatched():
            for stop in stops:
                init_from = "scratch" if stop == stops[0] else "resume"
                train(
                    cfg.replace(device=device, out_dir=folder, init_from=init_from, max_iters=stop)
                )
            weights = checkpoint.find(Path(folder)).weights()
            return torch.cat([weights[name].flatten() for name in sorted(weights)])

    halfway = weights_after("cpu", 2)
    unbroken = weights_after("cpu", 4)
    return lambda: weights_after(str(world.device), 2, 4) - halfway, unbroken - halfway


# ---- The report ----


def verdict(check: Check, device: torch.device) -> tuple[bool, str]:
    """Whether all is well, and the rest of the line."""
    if check.why_skipped:
        return True, f"skipped: {check.why_skipped}"
    remedy = f"Avoid it with {check.avoided_by}"
    try:
        with seeded(0), muted():
            job, expected = check.prepare()
            job()  # the first call compiles
            synchronize(device)
            start = time.perf_counter()
            found = job()
            synchronize(device)
            seconds = time.perf_counter() - start
            error = relative_error(found, expected)
    except Exception as failure:
        reason = str(failure).strip().partition("\n")[0]
        return False, f"FAILED: {type(failure).__name__}: {reason.rstrip('.')}. {remedy}"
    figures = f"error {error:.1e}, {seconds * 1e3:,.1f} ms"
    if error < check.limit:
        return True, f"ok: {figures}"
    return False, f"FAILED: {figures}; the limit is {check.limit:g}. {remedy}"


def print_machine(world: World) -> None:
    wanted = ("nanokimi", "triton", "triton-windows")
    found = {package for name in wanted for package in metadata.distributions(name=name)}
    versions = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    versions += [f"CUDA {torch.version.cuda}"] if torch.version.cuda else []
    versions += sorted({f"{package.name} {package.version}" for package in found})
    print(f"{', '.join(versions)}\n{platform.platform()}")
    memory = f"{total_memory(world.device) / 1e9:.1f} GB"
    print(f"{device_name(world.device)}, {memory}, {str(world.dtype).removeprefix('torch.')}\n")


def main(cfg: CheckSettings) -> None:
    world = World(
        Machine(device=cfg.device, dtype=cfg.dtype), seed=0, tokens_per_pass=math.prod(BATCH)
    )
    print_machine(world)
    failed = []
    for check in all_checks(world):
        print(f"{check.name:33}", end="", flush=True)  # if the process dies, this says where
        is_fine, text = verdict(check, world.device)
        print(text)
        if not is_fine:
            failed.append(check.name)
    if failed:
        sys.stdout.flush()
        raise UserError(f"these failed: {'; '.join(failed)}")


if __name__ == "__main__":
    with plain_errors():
        main(settings.from_command_line(CheckSettings, __doc__))
