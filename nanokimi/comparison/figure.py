"""compare.png. A comparison has its curves, its final gaps and its loss by learning rate.
Under --across the panels show, at each value, the gap, the tokens, the best rate and the loss."""

import math
from collections import defaultdict
from pathlib import Path
from statistics import mean, median
from typing import TYPE_CHECKING

from nanokimi import plots
from nanokimi.comparison.arms import Record
from nanokimi.comparison.results import UNITS, best_rate, spectrum, values_of
from nanokimi.comparison.text import NAME_WIDTH, printable
from nanokimi.run.curves import draw_spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.gridspec import SubplotSpec

LEGEND_WIDTH = 125  # characters
SPECTRA_IN_A_ROW = 4
DODGE = 0.07  # between neighbouring arms at one value, so that their bars do not overlap


def draw(results: Record, path: Path) -> None:
    rows = [row for entry in values_of(results) for row in entry["arms"]]
    names = [row["name"] for row in values_of(results)[0]["arms"]]
    if "across" in results:
        panels = [gaps_by_value] if len(names) > 1 else []
        panels += [tokens_by_value] if any("speedup" in row for row in rows) else []
        panels += [rates_by_value, losses_by_value]
    else:
        panels = [loss_by_step, loss_by_time, gaps_by_arm, loss_by_rate]

    is_square = len(panels) == 4
    heights = [max(7.5, 0.8 * len(names)) if is_square else 4.2]
    if any(map(spectrum, rows)):
        heights.append(2.8 * math.ceil(len(rows) / SPECTRA_IN_A_ROW))
    figure = plots.new_figure((11, sum(heights)))
    parts = figure.add_gridspec(len(heights), height_ratios=heights)
    parts[0].subgridspec(*((2, 2) if is_square else (1, len(panels)))).subplots()
    for panel, axes in zip(panels, figure.axes):
        panel(axes, results)
    if len(heights) > 1:
        draw_spectra(figure, parts[1], rows)
    for axes in figure.axes:
        axes.grid(alpha=0.3)

    labels = list(map(short_name, names))
    if len(labels) > 1:
        labels[0] += " (baseline)"
    add_legend(figure, labels)
    plots.save(figure, path)


# The panels of one comparison.


def loss_by_step(axes: "Axes", results: Record) -> None:
    draw_curves(axes, results, "step")
    axes.set(title="Loss by step", xlabel="step")


def loss_by_time(axes: "Axes", results: Record) -> None:
    draw_curves(axes, results, "train_seconds")
    axes.set(title="Loss by time", xlabel="seconds of training")


def draw_curves(axes: "Axes", results: Record, x_name: str) -> None:
    """The mean over the fresh seeds, shaded from the lowest to the highest."""
    for i, row in enumerate(results["arms"]):
        lines_by_step = defaultdict(list)
        for run in row["finals"]:
            if run["loss"] < math.inf:
                for line in run["curve"]:
                    lines_by_step[line["step"]].append(line)
        if not lines_by_step:
            continue
        xs = [median(line[x_name] for line in lines) for lines in lines_by_step.values()]
        losses = [[line[results["metric"]] for line in lines] for lines in lines_by_step.values()]
        axes.plot(xs, list(map(mean, losses)), "o-", color=color(i), markevery=[-1])
        lowest = list(map(min, losses))
        highest = list(map(max, losses))
        axes.fill_between(xs, lowest, highest, color=color(i), alpha=0.2, linewidth=0)
    finish_loss_axis(axes, results)


def gaps_by_arm(axes: "Axes", results: Record) -> None:
    """The final losses differ by too little to be seen on the curves' axis."""
    rows = results["arms"]
    for i, row in enumerate(rows):
        difference = row.get("difference", 0)
        label = row.get("verdict", "baseline")
        if "difference" in row:
            label = f"{difference:+.4f}"
            by_seed = [loss - base for loss, base in zip(row["losses"], rows[0]["losses"])]
            axes.plot(by_seed, [i] * len(by_seed), "|", color=color(i), markersize=10)
        if "difference" in row or i == 0:
            axes.plot(difference, i, "o", color=color(i))
        if "interval" in row:
            axes.plot(row["interval"], [i, i], color=color(i), linewidth=2)
        write_above(axes, label, difference, i)

    axes.set_yticks(range(len(rows)), [short_name(row["name"]) for row in rows], parse_math=False)
    axes.axvline(0, color="black", linewidth=0.8, zorder=1)
    axes.set(title="Final loss minus the baseline's", ylim=(len(rows) - 0.5, -0.7))
    axes.set_xlabel(f"{UNITS[results['metric']]} (bar: 95% interval; ticks: seeds)")
    axes.margins(x=0.15)
    axes.locator_params("x", nbins=6)


def loss_by_rate(axes: "Axes", results: Record) -> None:
    for i, row in enumerate(results["arms"]):
        losses = dict(row["by_rate"])
        draw_losses(axes, list(losses), list(losses.values()), color(i) + ".-")
        chosen = row["best"]["learning_rate"]
        axes.plot(chosen, losses[chosen], color(i) + "*", markersize=13)
    axes.set(title="Final loss by learning rate", xscale="log")
    axes.set_xlabel("learning rate (★ chosen, × diverged)")
    label_rates(axes.xaxis)
    finish_loss_axis(axes, results)


def draw_spectra(figure: "Figure", place: "SubplotSpec", rows: list[Record]) -> None:
    n_columns = min(len(rows), SPECTRA_IN_A_ROW)
    grid = place.subgridspec(math.ceil(len(rows) / n_columns), n_columns)
    for i, row in enumerate(rows):
        axes = figure.add_subplot(grid[i])
        draw_spectrum(axes, spectrum(row), color(i))
        axes.set_title(f"A step of {short_name(row['name'])}", parse_math=False)


# The panels of --across.


def series(axes: "Axes", results: Record) -> list[tuple[list[float], list[Record], str]]:
    """Label the values, evenly spaced. Returns each arm's places, rows, and colour and line."""
    values = results["values"]
    labels = [short_name(str(entry["value"])) for entry in values]
    axes.set_xticks(range(len(labels)), labels, parse_math=False)
    if len(labels) * max(map(len, labels)) > 40:
        for label in axes.get_xticklabels():
            label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
    axes.set_xlim(-0.5, len(labels) - 0.5)
    axes.set_xlabel(short_name(results["across"]), parse_math=False)

    is_ordered = not any(isinstance(entry["value"], str) for entry in values)
    line = "-" if is_ordered else ""  # nothing lies between two tokenizers
    n_arms = len(values[0]["arms"])
    arms = []
    for i in range(n_arms):
        shift = min(DODGE, 0.6 / n_arms) * (i - (n_arms - 1) / 2)
        xs = [place + shift for place in range(len(values))]
        arms.append((xs, [entry["arms"][i] for entry in values], f"{color(i)}o{line}"))
    return arms


def gaps_by_value(axes: "Axes", results: Record) -> None:
    for xs, rows, style in series(axes, results)[1:]:
        (line,) = axes.plot(xs, [row.get("difference", math.nan) for row in rows], style)
        for x, row in zip(xs, rows):
            if "interval" in row:
                axes.plot([x, x], row["interval"], "_-", color=line.get_color())
    axes.axhline(0, color="C0", linewidth=1)
    axes.set_title("Final loss minus the baseline's")
    axes.set_ylabel(f"{UNITS[results['metric']]} (bars: joint 95% intervals)")


def tokens_by_value(axes: "Axes", results: Record) -> None:
    rivals = series(axes, results)[1:]
    for xs, rows, style in rivals:
        ratios = [row["speedup"]["tokens"] if "speedup" in row else math.nan for row in rows]
        (line,) = axes.plot(xs, ratios, style, markersize=0)
        for x, ratio, row in zip(xs, ratios, rows):
            if "speedup" not in row:
                continue
            bound = "^" if row["difference"] < 0 else "v"
            marker = "o" if row["speedup"]["reached"] else bound
            face = None if row["verdict"] in ("better", "worse") else "white"
            axes.plot(x, ratio, marker, color=line.get_color(), markerfacecolor=face)
            if len(rivals) == 1:
                write_above(axes, f"{ratio:.2f}", x, ratio)
    axes.axhline(1, color="C0", linewidth=1)
    axes.set_title("Tokens that the baseline needs for the same loss")
    axes.set_ylabel("times (triangle: bound; hollow: unclear)")
    axes.margins(y=0.15)


def rates_by_value(axes: "Axes", results: Record) -> None:
    axes.set_yscale("log")
    for xs, rows, style in series(axes, results):
        rates = [best_rate(row) or math.nan for row in rows]
        axes.plot(xs, rates, style, markerfacecolor="white")
        axes.plot(xs, rates, style, markevery=[row["bracketed"] for row in rows], linewidth=0)
    axes.set(title="Best learning rate", ylabel="learning rate (hollow: not bracketed)")
    label_rates(axes.yaxis)


def losses_by_value(axes: "Axes", results: Record) -> None:
    for xs, rows, style in series(axes, results):
        draw_losses(axes, xs, [row["loss"] for row in rows], style)
    axes.set_title("Final loss (× diverged)")
    finish_loss_axis(axes, results)


# What the panels share.


def color(arm_index: int) -> str:
    return f"C{arm_index % 10}"


def draw_losses(axes: "Axes", xs: list[float], losses: list[float], style: str) -> None:
    (line,) = axes.plot(xs, losses, style)
    diverged = [x for x, loss in zip(xs, losses) if loss == math.inf]
    near_the_top = [0.97] * len(diverged)
    transform = axes.get_xaxis_transform()
    axes.plot(diverged, near_the_top, "x", color=line.get_color(), transform=transform)


def finish_loss_axis(axes: "Axes", results: Record) -> None:
    """Label it, and add Kneser-Ney's level unless that would squash the arms' losses."""
    axes.set_ylabel(f"validation loss ({UNITS[results['metric']]})")
    low, high = axes.get_ylim()
    span = high - low
    values = values_of(results)
    for place, entry in enumerate(values):
        level = entry.get("kneser_ney", {}).get("loss", math.nan)
        if low - span < level < high + span:
            xs = [place / len(values), (place + 1) / len(values)]  # as parts of the panel's width
            axes.axhline(level, *xs, color="dimgray", linestyle="--", label="Kneser-Ney")
            axes.update_datalim([(1, level)], updatex=False)
            axes.autoscale(axis="y")


def write_above(axes: "Axes", label: str, x: float, y: float) -> None:
    axes.annotate(
        label,
        (x, y),
        xytext=(0, 8),
        textcoords="offset points",
        horizontalalignment="center",
        fontsize="small",
        bbox={"facecolor": "white", "edgecolor": "none", "pad": 0.5},
    )


def add_legend(figure: "Figure", names: list[str]) -> None:
    """Above the panels, where it hides nothing."""
    handles = [figure.axes[0].plot([], [], color(i) + "o-")[0] for i in range(len(names))]
    if any(line.get_label() == "Kneser-Ney" for axes in figure.axes for line in axes.lines):
        handles += figure.axes[0].plot([], [], "--", color="dimgray")
        names = [*names, "Kneser-Ney"]

    widths = [len(name) + 8 for name in names]  # with the sample line
    columns = len(names) if sum(widths) <= LEGEND_WIDTH else LEGEND_WIDTH // max(widths)
    # Matplotlib reads $...$ as mathematics, and hides a label that starts with an underscore.
    placeholders = ["name"] * len(names)
    legend = figure.legend(handles, placeholders, loc="outside upper center", ncols=columns)
    for label, name in zip(legend.get_texts(), names):
        label.set(text=name, parse_math=False)


def label_rates(axis: "Axis") -> None:
    """Plain numbers on a logarithmic axis, and enough of them when its range is narrow."""
    from matplotlib.ticker import LogLocator  # slow to import, and needed only now

    axis.set(major_formatter="{x:g}", minor_formatter="")
    low, high = axis.get_view_interval()
    if high < 10 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    elif high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    elif high < 500 * low:
        axis.set_major_locator(LogLocator(subs=(1, 3)))


def short_name(name: str) -> str:
    """Both ends stay, since names tend to differ in one of them."""
    name = printable(name)
    half = NAME_WIDTH // 2
    return name if len(name) <= NAME_WIDTH else f"{name[:half]}…{name[-half:]}"
