"""Draw the metrics of one run or several: the loss, and a small panel for every other value."""

import math
from typing import TYPE_CHECKING

import numpy as np

from nanokimi import plots
from nanokimi.run.metrics import Metrics, numbers_in

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Runs = dict[str, list[Metrics]]  # the lines of each run's metrics.jsonl, by the run's name

X_LABELS = {"step": "step", "tokens": "tokens", "train_seconds": "training time (s)"}
LOSS_LABELS = {"val_loss": "loss (nats per token)", "val_bpb": "validation loss (bits per byte)"}
NO_PANEL = {*X_LABELS, *LOSS_LABELS, "loss", "baseline_bpb", "is_causal", "optimizer_bytes"}
COLUMNS = 2
MOST_PANELS = 40
MOST_LINES = 8  # a longer list of values is drawn as the band from its least to its greatest


def draw(runs: Runs, x: str = "step", loss: str = "val_loss") -> "Figure":
    names = other_values(runs)[:MOST_PANELS]
    n_rows = math.ceil(len(names) / COLUMNS)
    figure = plots.new_figure((8, 4 + 1.7 * n_rows))
    grid = figure.add_gridspec(1 + n_rows, COLUMNS, height_ratios=[2.6] + [1] * n_rows)

    top = figure.add_subplot(grid[0, :])
    draw_losses(top, runs, x, loss)
    for i, name in enumerate(names):
        axes = figure.add_subplot(grid[1 + i // COLUMNS, i % COLUMNS], sharex=top)
        axes.set_title(plots.label(name), fontsize="medium", parse_math=False)
        for color, lines in enumerate(runs.values()):
            draw_value(axes, lines, x, name, f"C{color}")

    for axes in figure.axes:
        axes.grid(alpha=0.3)
        axes.locator_params(axis="x", nbins=6, integer=x != "train_seconds")
    top.xaxis.set_major_formatter(lambda value, _: short_number(value))
    for axes in [top, *figure.axes[-COLUMNS:]]:
        axes.set_xlabel(X_LABELS[x])
    return figure


def short_number(value: float) -> str:
    """700k for 700000, which would run into its neighbours under a panel."""
    for unit, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= unit:
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def other_values(runs: Runs) -> list[str]:
    """The names of all that holds numbers, in the order in which they were first logged."""
    names: dict[str, None] = {}
    for lines in runs.values():
        for line in lines:
            for name, value in line.items():
                if name not in names and name not in NO_PANEL and numbers_in(value):
                    names[name] = None
    return list(names)


def series(lines: list[Metrics], x: str, name: str) -> tuple[list[float], list[list[float]]]:
    """Where a value was logged, and its numbers there."""
    positions = []
    values = []
    for line in lines:
        numbers = list(numbers_in(line.get(name)).values())
        if numbers and isinstance(line.get(x), int | float):
            positions.append(line[x])
            values.append(numbers)
    return positions, values


def draw_losses(axes: "Axes", runs: Runs, x: str, loss: str) -> None:
    handles = []
    labels = []
    for i, (name, lines) in enumerate(runs.items()):
        color = f"C{i}"
        if loss == "val_loss":  # the training loss is logged in nats alone
            axes.plot(*first_numbers(lines, x, "loss"), color=color, alpha=0.45, linewidth=1)
        positions, values = first_numbers(lines, x, loss)
        handles += axes.plot(positions, values, "o-", color=color, markersize=4)
        labels.append(f"{plots.label(name)}: {values[-1]:.3f}" if values else plots.label(name))

    levels = {round(level, 3) for lines in runs.values() for level in baselines(lines, loss)}
    for level in sorted(levels):
        handles.append(axes.axhline(level, color="gray", linestyle="--", linewidth=1))
        labels.append(f"counting n-grams: {level:.3f}")

    title = "pale: training batches" if loss == "val_loss" else None
    legend = axes.legend(handles, labels, title=title, loc="best")
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set_ylabel(LOSS_LABELS[loss])


def baselines(lines: list[Metrics], loss: str) -> list[float]:
    """The last line's, if it has one, in the units of the loss."""
    ends = [line for line in lines if line.get("baseline_bpb") and line.get("val_bpb")]
    return [line["baseline_bpb"] * line[loss] / line["val_bpb"] for line in ends[-1:]]


def first_numbers(lines: list[Metrics], x: str, name: str) -> tuple[list[float], list[float]]:
    positions, values = series(lines, x, name)
    return positions, [numbers[0] for numbers in values]


def draw_value(axes: "Axes", lines: list[Metrics], x: str, name: str, color: str) -> None:
    positions, values = series(lines, x, name)
    lengths = set(map(len, values))
    if len(lengths) == 1 and max(lengths) <= MOST_LINES:
        marker = "." if len(positions) < 5 else ""  # a lone point draws no line
        axes.plot(positions, values, color=color, linewidth=1, marker=marker)
    elif values:
        least = [min(numbers) for numbers in values]
        greatest = [max(numbers) for numbers in values]
        axes.fill_between(positions, least, greatest, color=color, alpha=0.4)


def draw_spectrum(axes: "Axes", quartiles: list[list[float]], color: str, label: str = "") -> None:
    """The median as a line and, if there are three, the other two as a band."""
    if quartiles:
        shares = np.maximum(quartiles, 1e-6)  # a logarithmic axis has no 0
        ranks = np.linspace(0, 100, shares.shape[1])
        axes.plot(ranks, shares[len(shares) // 2], color=color, label=label)
        axes.fill_between(ranks, shares[0], shares[-1], color=color, alpha=0.2, linewidth=0)
    axes.set(yscale="log", ylim=(0.003, 1.3), xlim=(0, 100), ylabel="share of the largest")
    axes.set_xlabel("singular values, largest first (%)")
    axes.yaxis.set_major_formatter("{x:g}")
