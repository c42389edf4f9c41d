"""Redraw the pictures of docs/tour.md from the real code, on a CPU and offline.

python docs/figures.py                            also prints the numbers that the tour quotes
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
os.environ["TRITON_INTERPRET"] = "1"  # kernels run on the CPU; torch's import of Triton reads it

# ruff: noqa: E402
import numpy as np
import torch
from matplotlib.figure import Figure

from data import load_dataset
from data.batches import train_batch
from docs.drawing import IMAGES, panels
from nanokimi import plots, settings
from nanokimi.backend import why_no_kernel
from nanokimi.errors import plain_errors
from nanokimi.inspection.figures import draw_load, draw_logits
from nanokimi.plugins import models, optimizers
from nanokimi.run.metrics import read_metrics
from nanokimi.settings import Config
from nanokimi.settings.training import configure
from optimizer import newton_schulz
from train import Settings, train

TOUR: dict[str, Any] = dict(
    tokenizer="byte", block_size=64, batch_size=16, seed=1337,
    n_layer=2, n_head=2, n_embd=64, head_dim=32, rope_dim=16, kv_rank=32, q_rank=0, mlp_dim=128,
    n_dense_layers=1, n_experts=8, experts_per_token=2, expert_dim=32, dropout=0.0, embed_std=0.3,
    rope_theta=10000.0, beta1=0.9, beta2=0.95,
    optimizer="muon", learning_rate=0.02, adamw_learning_rate=0.0, weight_decay=0.05,
    momentum=0.85, ns_steps=5, ns_coefficients="jordan", qk_clip=100.0, balance_rate=0.003,
    schedule="wsd", warmup_iters=20, decay_fraction=0.2, min_lr_fraction=0.0,
    log_interval=1, eval_interval=0, checkpoint_interval=0, quiet=True, device="cpu",
)  # fmt: skip


@dataclass
class FigureSettings:
    to: str = IMAGES  # the folder for the pictures
    dataset: str = "python"  # the text to train on
    max_iters: int = 400  # steps in each of the training runs, 8 at least


def metrics(cfg: Config, **changes: Any) -> list[dict[str, Any]]:
    """Train, and return the line that each step logged."""
    with TemporaryDirectory() as folder:
        train(cfg.replace(out_dir=folder, **changes))
        return read_metrics(Path(folder))


def singular_values(cfg: Config) -> Figure:
    torch.manual_seed(cfg.seed)
    U, V = (torch.linalg.qr(torch.randn(200, 200)).Q for _ in range(2))
    G = U * torch.logspace(0, -4, 200) @ V.T
    before = (U.T @ G @ V).diagonal() / G.norm()
    figure, (axes, zoom) = panels(2)
    axes.loglog(before, before, "k:", label="0")
    for steps in range(1, 6):
        after = (U.T @ newton_schulz(G, steps) @ V).diagonal()  # U and V stay, so this is S
        axes.loglog(before, after, label=str(steps))
    for name, color in [("jordan", "C4"), ("polar_express", "C9")]:
        after = (U.T @ newton_schulz(G, coefficients=name) @ V).diagonal()
        zoom.semilogx(before, after, color, label=name)
        band = after[before > 0.002]
        print(f"{name}: values above 0.002 end from {band.min():.2f} to {band.max():.2f}")
    axes.set(title="Step by step", xlabel="singular value before", ylabel="singular value after")
    zoom.set(title="After five steps", xlabel="singular value before")
    axes.legend(title="steps", ncols=2)
    zoom.legend()
    return figure


def last_update(cfg: Config) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient and the change of one hidden matrix, at the last step of a bare loop."""
    data = load_dataset(cfg.dataset, cfg.tokenizer, val_split=cfg.val_split)
    model = models.build(cfg.values, data.tokenizer.vocab_size)
    optimizer = optimizers.build(model, cfg.values)
    W = model.get_parameter("blocks.0.mlp.up")
    for step in range(1, cfg.max_iters + 1):
        rows = torch.tensor(train_batch(data.train, cfg.block_size, cfg.batch_size, cfg.seed, step))
        optimizer.zero_grad()
        model(rows[:, :-1], rows[:, 1:])[1].backward()
        before = W.detach().clone()
        optimizer.step()
        model.after_step(cfg.qk_clip, cfg.balance_rate)
    assert W.grad is not None
    return W.grad, W.detach() - before


def spectrum(cfg: Config) -> Figure:
    cfg = cfg.replace(max_iters=cfg.max_iters // 4, learning_rate=0.005, weight_decay=0.0)
    gradient, muon = last_update(cfg)
    _, adamw = last_update(cfg.replace(optimizer="adamw"))
    figure, axes = panels(1)
    curves = {"Muon's update": muon, "AdamW's update": adamw, "gradient (Muon's run)": gradient}
    for label, matrix in curves.items():
        values = torch.linalg.svdvals(matrix)
        axes.semilogy(range(1, len(values) + 1), values / values[0], ".-", label=label)
        print(f"{label}: largest / median singular value {values[0] / values.median():.1f}")
    axes.set(xlabel="singular values, largest first", ylabel="share of the largest")
    axes.set_title(f"A {len(muon)} x {muon.size(1)} matrix at step {cfg.max_iters}")
    axes.legend()
    return figure


def qk_clip(cfg: Config) -> Figure:
    figure, (calm, hard) = panels(2)
    for axes, rate, decay in [(calm, cfg.learning_rate, cfg.weight_decay), (hard, 0.06, 0.0)]:
        runs = {}
        for tau in (0, cfg.qk_clip) if axes is hard else (0,):
            lines = metrics(cfg, learning_rate=rate, weight_decay=decay, qk_clip=tau)
            runs[f"qk_clip={tau:g}"] = lines
            peak, loss = max(line["max_logit"] for line in lines), lines[-1]["val_loss"]
            print(f"rate {rate}, tau {tau:g}: peak logit {peak:.0f}, val loss {loss:.3f}")
        draw_logits(axes, runs, cfg.qk_clip)
        axes.set_title(f"learning_rate={rate}, weight_decay={decay:g}")
    return figure


def expert_load(cfg: Config) -> Figure:
    figure, both = panels(2, sharey=True)
    for axes, rate in zip(both, (0, cfg.balance_rate)):
        lines = metrics(cfg, balance_rate=rate)
        load = np.array([line["expert_load"][0] for line in lines])  # (steps, experts)
        draw_load(axes, [line["step"] for line in lines], load)
        axes.set_title(f"balance_rate={rate}")
        late, loss = 100 * load[-50:].mean(0), lines[-1]["val_loss"]
        print(f"balance {rate}: loads {late.min():.1f}% to {late.max():.1f}%, val loss {loss:.3f}")
    return figure


def latent_cache(cfg: Config) -> Figure:
    k2 = cfg.replace(n_head=64, head_dim=192, rope_dim=64, kv_rank=512)
    figure, both = panels(2)
    cases = [("The tour's model", cfg, cfg.head_dim), ("K2's attention sizes", k2, 128)]
    for axes, (title, shape, value_dim) in zip(both, cases):
        cache: list[list[torch.Tensor]] = [[] for _ in range(shape.n_layer)]
        models.build(shape.values, vocab_size=1).eval()(torch.tensor([[0]]), cache=cache)
        latent = sum(tensor.numel() for tensor in cache[0])
        ordinary = shape.n_head * (shape.head_dim + value_dim)
        names = ["every head's\nkey and value", "latent and\nrotary key"]
        axes.bar_label(axes.bar(names, [ordinary, latent], color=["C1", "C0"]), fmt="{:,.0f}")
        axes.set(title=title, ymargin=0.1)
    both[0].set_ylabel("numbers cached per token and layer")
    return figure


def triangle(cfg: Config) -> Figure:
    from nanokimi.kernel import symmetric_product

    # Break the kernel's promise: in this A B, each tile holds its own number.
    tiles, size = 5, 64  # the kernel's tile for small fp32 matrices
    index = (torch.arange(tiles * size) // size).float()
    A = torch.stack([index * tiles + 1, torch.ones_like(index)], 1)
    B = torch.stack([torch.ones_like(index), index])
    products = {"torch": A @ B, "the kernel": symmetric_product(A[None], B[None])[0]}
    print(f"the kernel computes {len(products['the kernel'].unique())} of {tiles**2} tiles")
    figure, both = panels(2)
    for axes, (name, product) in zip(both, products.items()):
        axes.imshow(product, cmap="YlGnBu", vmin=0, vmax=2 * tiles**2)
        for i, j in np.ndindex(tiles, tiles):
            y, x = i * size + size // 2, j * size + size // 2
            style = "bold" if product[y, x] == products["torch"][y, x] else "normal"
            axes.text(x, y, f"{product[y, x]:.0f}", ha="center", va="center", weight=style)
        edges = range(0, len(product) + 1, size)
        axes.set(title=f"{name}: {len(product.unique())} tiles", xticks=edges, yticks=edges)
        axes.grid(color="white")
    return figure


def main(options: FigureSettings) -> None:
    cfg = configure(
        Settings, [], TOUR | dict(dataset=options.dataset, max_iters=max(8, options.max_iters))
    )
    Path(options.to).mkdir(parents=True, exist_ok=True)
    for draw in (singular_values, spectrum, qk_clip, expert_load, latent_cache, triangle):
        if draw is triangle and (reason := why_no_kernel(torch.device("cpu"))):
            print(f"triangle.png stays as it is: {reason}")
        else:
            plots.save(draw(cfg), Path(options.to, f"{draw.__name__}.png"))


if __name__ == "__main__":
    with plain_errors():
        main(settings.from_command_line(FigureSettings, __doc__))
