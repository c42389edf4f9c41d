"""Redraw the pictures of docs/k3.md from the real code, on a CPU and offline.

python docs/k3_figures.py                         also prints the numbers that the page quotes
python docs/k3_figures.py --timing                draws nothing: times a step of K2 and of K3
"""

import sys
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

# ruff: noqa: E402
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import Tensor, nn

from config.models import k3
from data import load_dataset
from data.batches import train_batch
from docs.drawing import IMAGES, panels
from model import Kimi, ModelConfig, rope_turns
from nanokimi import plots, settings
from nanokimi.device import keep_freed_memory
from nanokimi.errors import plain_errors
from nanokimi.settings import checks
from optimizer import create_optimizer, newton_schulz

CONFIG = k3.ModelConfig(vocab_size=257, n_layer=4, n_head=4, n_experts=8, attn_res_layers=1)


@dataclass
class FigureSettings:
    to: str = IMAGES  # the folder for the pictures
    dataset: str = "python"  # the text to train on
    max_iters: int = 200  # steps of the one training run
    timing: bool = False  # time steps instead


def trained(cfg: FigureSettings) -> tuple[k3.Model, Tensor]:
    """A model, and a new batch whose gradients it holds."""
    data = load_dataset(cfg.dataset, "byte", val_split="end")
    torch.manual_seed(1337)
    model = k3.Model(CONFIG)
    optimizer = create_optimizer(model, learning_rate=0.01, weight_decay=0.03, momentum=0.85)
    for step in range(1, cfg.max_iters + 1):
        rows = torch.tensor(train_batch(data.train, 64, 16, 1337, step))
        training_step(model, optimizer, rows)
    rows = torch.tensor(train_batch(data.train, 64, 64, 1337, cfg.max_iters + 1))
    model.eval()(rows[:, :-1], rows[:, 1:])[1].backward()
    return model, rows[:, :-1]


def training_step(model: Kimi, optimizer: torch.optim.Optimizer, rows: Tensor) -> None:
    model(rows[:, :-1], rows[:, 1:])[1].backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    model.after_step(qk_clip=100, balance_rate=0.005)


def with_inputs(model: k3.Model, idx: Tensor, kind: type) -> list[tuple]:
    """Each module of this kind, with the first argument that it gets, in the order of the calls."""
    calls = []
    hooks = [
        module.register_forward_pre_hook(lambda module, args: calls.append((module, args[0])))
        for module in model.modules()
        if isinstance(module, kind)
    ]
    model(idx)
    for hook in hooks:
        hook.remove()
    return calls


def delta(model: k3.Model, idx: Tensor) -> Figure:
    figure, (memory, cache_size) = panels(2)
    for number, (layer, x) in enumerate(with_inputs(model, idx, k3.DeltaAttention), 1):
        half_life = (torch.tensor(0.5).log() / layer.log_decay(x).mean((0, 1))).flatten()
        memory.semilogy(half_life.sort().values, ".", label=f"layer {number}")
        print(f"layer {number}: half-lives of {half_life.min():.1f} to {half_life.max():.0f}")
    memory.set(xlabel="key channels, sorted", ylabel="tokens until half is forgotten")
    memory.yaxis.set_major_formatter("{x:g}")
    memory.legend()

    lengths = [1, 8, 16, 32, 64, 128]
    caches: list[list[list[Tensor]]] = [[[] for _ in model.blocks] for _ in lengths]
    for length, cache in zip(lengths, caches):
        model(idx.reshape(1, -1)[:, :length], cache=cache)
    for layer, label in [(0, "a delta layer"), (-1, "a latent attention layer")]:
        sizes = [sum(tensor.numel() for tensor in cache[layer]) for cache in caches]
        cache_size.plot(lengths, sizes, "o-", label=label)
        print(f"{label} caches {sizes} numbers at {lengths} tokens")
    cache_size.set(xlabel="tokens read", ylabel="numbers cached")
    cache_size.legend()
    return figure


def gate(model: k3.Model, idx: Tensor) -> Figure:
    attention, x = with_inputs(model, idx, k3.GatedAttention)[0]
    gates = attention.gate(x).sigmoid()
    print(f"the gate's mean is {gates.mean():.2f}; {(gates < 0.1).float().mean():.0%} below 0.1")
    figure, axes = panels(1)
    image = axes.imshow(gates[0].T, vmin=0, vmax=1, aspect="auto")
    figure.colorbar(image, label="gate")
    letters = [chr(byte) if 32 <= byte < 127 else "\u00b6" for byte in idx[0].tolist()]
    axes.set_xticks(range(len(letters)), letters, family="monospace", size=8, parse_math=False)
    axes.set(ylabel="channel of the heads' output", yticks=range(0, 64, 16))
    return figure


def residuals(model: k3.Model, idx: Tensor) -> Figure:
    mixes = with_inputs(model, idx, k3.DepthAttention)
    layers = range(1, CONFIG.n_layer + 1)
    table = torch.full((1 + len(layers), len(mixes)), torch.nan)
    for column, (mix, sources) in enumerate(mixes):
        table[: len(sources), column] = mix.weights(sources).mean((1, 2))
    figure, axes = panels(1)
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.3, aspect="auto")
    for row, column in table.isfinite().nonzero().tolist():
        axes.text(column, row, f"{table[row, column]:.2f}", ha="center", va="center")
    readers = [f"{kind} {layer}" for layer in layers for kind in ("attn", "mlp")]
    axes.set_xticks(range(len(mixes)), [*readers[1:], "head"])
    axes.set_yticks(range(len(table)), ["embedding", *(f"layer {layer}" for layer in layers)])
    axes.set(xlabel="the sublayer that reads", ylabel="source")
    return figure


def experts(model: k3.Model, idx: Tensor) -> Figure:
    figure, (cost, curve) = panels(2)
    visits = [2, 4, 8, 16]
    for fraction in (0, 0.5, 0.25):
        weights = []
        for top_k in visits:
            config = k3.ModelConfig(
                vocab_size=1, n_experts=32, experts_per_token=top_k, expert_latent_fraction=fraction
            )
            moe = k3.Model(config).moes[0]
            routed = sum(p.numel() for p in moe.experts.parameters())
            others = sum(p.numel() for p in moe.parameters()) - routed
            weights.append((others + routed * top_k / config.n_experts) / 1000)
        cost.plot(visits, weights, "o-", label=str(fraction or "0 (K2)"))
    cost.set(xlabel="experts per token, of 32", ylabel="thousands of weights per token")
    cost.set(xticks=visits, ylim=0)
    cost.legend(title="expert_latent_fraction")

    x = torch.linspace(-10, 60, 300)
    curve.plot(x, F.silu(x) * x, label="SwiGLU")
    curve.plot(x, k3.situ(x, x), label="SiTU-GLU")
    curve.axhline(100, color="k", linestyle=":")
    curve.set(xlabel="input of both branches", ylabel="hidden activation", ylim=(-5, 160))
    curve.legend()
    return figure


def balancing(model: k3.Model, idx: Tensor) -> Figure:
    original, x = with_inputs(model, idx, k3.BalancedMoE)[0]
    figure, axes = panels(1)
    rules = [("quantiles", True, 1.0), *((f"nudges of {r}", False, r) for r in (0.005, 0.05))]
    for label, uses_quantiles, rate in rules:
        moe = deepcopy(original).train()
        moe.uses_quantiles = uses_quantiles
        moe.router_bias.zero_()
        peaks = []
        for _ in range(31):
            moe(x)
            peaks.append(float(moe.load.max() / moe.load.float().mean()))
            moe.balance(rate)
            moe.load.zero_()
        axes.plot(peaks, ".-", label=label)
        print(f"{label}:", ", ".join(f"{peaks[n]:.2f} after {n}" for n in (0, 1, 3, 5, 30)))
    axes.set(xlabel="updates of the bias", ylabel="busiest expert's load / mean load")
    axes.legend()
    return figure


def per_head(model: k3.Model, idx: Tensor) -> Figure:
    gradient = model.get_parameter("blocks.3.attn.q_up.weight").grad  # (H, D, C)
    assert gradient is not None
    directions = {
        "gradient": gradient,
        "Muon on the whole matrix": newton_schulz(gradient.flatten(0, 1)).view_as(gradient),
        "Muon head by head": newton_schulz(gradient),
    }
    figure, three = panels(3, sharey=True)
    for axes, (title, stack) in zip(three, directions.items()):
        values = torch.linalg.svdvals(stack)  # (H, D)
        axes.plot(range(1, values.size(1) + 1), (values / values.max()).T, ".-")
        axes.set(title=title, xlabel="a head's singular values", ylim=(0, 1.05))
        norms = stack.norm(dim=(1, 2))
        print(f"{title}: largest / smallest head {norms.max() / norms.min():.2f}")
    three[0].set_ylabel("fraction of the largest")
    return figure


def median_times(jobs: dict[str, Callable[[], None]], repeats: int) -> str:
    """The jobs take turns, so that a busy moment falls on all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(2 + repeats):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            seconds[name].append(time.perf_counter() - start)
    return ", ".join(f"{name} {1000 * median(times[2:]):.1f} ms" for name, times in seconds.items())


def attend(layer: nn.Module, x: Tensor, turns: Tensor) -> None:
    layer(x, turns).sum().backward()


def time_steps() -> None:
    print(f"four layers of the default width, on {torch.get_num_threads()} threads")
    for batch_size, context in [(24, 64), (16, 256), (4, 1024), (2, 2048), (1, 4096)]:
        torch.manual_seed(1337)
        rows = torch.randint(1024, (batch_size, context + 1))
        x = torch.randn(batch_size, context, ModelConfig.n_embd, requires_grad=True)
        models = {
            "K2": Kimi(ModelConfig(vocab_size=1024, n_layer=4)),
            "K3": k3.Model(k3.ModelConfig(vocab_size=1024, n_layer=4)),
        }
        jobs: dict[str, Callable[[], None]] = {}
        for name, model in models.items():
            jobs[f"{name} step"] = partial(training_step, model, create_optimizer(model), rows)
        for name, model in zip(["latent layer", "delta layer"], models.values()):
            layer = deepcopy(model.get_submodule("blocks.0.attn"))
            jobs[name] = partial(attend, layer, x, rope_turns(torch.arange(context), model.config))
        print(f"{batch_size} x {context} tokens:", median_times(jobs, 21 if context == 64 else 5))


def main(cfg: FigureSettings) -> None:
    checks.check_ranges(vars(cfg))
    if cfg.timing:
        return time_steps()
    Path(cfg.to).mkdir(parents=True, exist_ok=True)
    model, idx = trained(cfg)
    with torch.no_grad():
        for draw in (delta, gate, residuals, experts, balancing, per_head):
            plots.save(draw(model, idx), Path(cfg.to, f"k3_{draw.__name__}.png"))


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        main(settings.from_command_line(FigureSettings, __doc__))
