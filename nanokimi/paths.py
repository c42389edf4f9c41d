"""Each path that a device can take, beside the plain fp32 result of the CPU.

`nanokimi check` and bench.py both go through this list.
"""

import math
import tempfile
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

from nanokimi import sampling
from nanokimi.backend import MAX_FUSED_SIDE, why_no_kernel
from nanokimi.device import relative_error, synchronize
from nanokimi.loader import top_level
from nanokimi.notes import muted
from nanokimi.plugins import models
from nanokimi.plugins.models import seeded
from nanokimi.run import checkpoint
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
class DevicePath:
    name: str
    prepare: Callable[[], Test]
    limit: float
    avoided_by: str
    why_skipped: str | None = None


def world_for(device: str, dtype: str = "auto") -> World:
    machine = Machine(device=device, dtype=dtype)  # type: ignore[arg-type]
    return World(machine, seed=0, tokens_per_pass=math.prod(BATCH))


def all_paths(world: World) -> list[DevicePath]:
    limit = LIMITS[world.dtype]
    fp32 = LIMITS[torch.float32]
    fp16 = LIMITS[torch.float16]
    safer = "--device=cpu" if world.dtype == torch.float32 else "--dtype=float32"
    paths = []

    def add(name: str, prepare: Callable[..., Test], limit: float, flag: str) -> None:
        paths.append(DevicePath(name, partial(prepare, world), limit, flag))

    for name in ("k2", "k3", "speedrun"):
        title = name.capitalize()
        add(f"{title} forward and backward", partial(passes, name=name), limit, safer)
        add(f"{title} causality", partial(causality, name=name), limit, safer)
        add(f"{title} cached sampling", partial(cached, name=name), fp32, "--use_cache=false")
    add("padded experts", experts, limit, "--n_experts=0")
    add("sparse tables", table, fp32, "--ngram_orders=[]")
    in_torch = partial(newton_schulz, backend="torch", rows=2 * MAX_FUSED_SIDE)
    add("Newton-Schulz, torch", in_torch, fp16, "--ns_dtype=float32")
    for name, rows in [("fused", MAX_FUSED_SIDE // 2), ("symmetric", 2 * MAX_FUSED_SIDE)]:
        in_triton = partial(newton_schulz, backend="triton", rows=rows)
        add(f"Newton-Schulz, {name} kernel", in_triton, fp16, "--ns_backend=torch")
        paths[-1].why_skipped = why_no_kernel(world.device)
    add("save and resume", resuming, 0.05, "--device=cpu")
    add("CUDA graph", graph, limit, "--cuda_graph=false")  # last: a failure may spoil what follows
    paths[-1].why_skipped = graphs.why_no_graph(world)
    return paths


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


def plain_newton_schulz(G: Tensor) -> Tensor:
    """The textbook iteration on one matrix, in the precision that it is given."""
    X = G.T if G.size(0) > G.size(1) else G
    X = X / (X.norm() + 1e-7)
    for _ in range(5):
        A = X @ X.T
        X = 3.4445 * X + (-4.7750 * A + 2.0315 * A @ A) @ X
    return X.T if G.size(0) > G.size(1) else X


def newton_schulz(world: World, backend: str, rows: int) -> Test:
    """On singular values from 1 to 1e-4, as a gradient has. Gaussian matrices hide rounding."""
    U = torch.linalg.qr(torch.randn(rows, rows)).Q
    V = torch.linalg.qr(torch.randn(2 * rows, rows)).Q
    G = U * torch.logspace(0, -4, rows) @ V.T
    stack = G.to(world.device).repeat(4, 1, 1)
    job = partial(top_level("optimizer").newton_schulz, stack, backend=backend)
    return job, plain_newton_schulz(G.double()).expand_as(stack)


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


# ---- Measuring ----


def measure(path: DevicePath, device: torch.device, budget: float = 0) -> tuple[float, float]:
    """Its error, and its seconds once it is compiled."""
    with seeded(0), muted():
        job, expected = path.prepare()
        [took] = seconds([job], device, budget)
        return relative_error(job(), expected), took


def seconds(jobs: list[Callable[[], object]], device: torch.device, budget: float) -> list[float]:
    """Each job's median time. They take turns, so that a noisy machine slows them all alike."""

    def timed(job: Callable[[], object]) -> float:
        synchronize(device)
        start = time.perf_counter()
        job()
        synchronize(device)
        return time.perf_counter() - start

    for job in jobs:  # the first call compiles
        job()
    rounds = [list(map(timed, jobs))]
    while sum(map(sum, rounds)) < budget * len(jobs):
        rounds.append(list(map(timed, jobs)))
    return [median(times) for times in zip(*rounds)]
