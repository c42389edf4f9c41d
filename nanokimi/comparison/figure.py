"""compare.png and compare.svg."""

import io
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from nanokimi import plots
from nanokimi.comparison.arms import Arm, Comparison
from nanokimi.run.curves import draw_spectrum

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

LEGEND_WIDTH = 120  # characters
SPECTRA_IN_A_ROW = 4
# Names stay text: $x$ is no formula, and an SVG holds letters, not their outlines.
STYLE = {"text.parse_math": False, "svg.fonttype": "none", "axes.grid": True, "grid.alpha": 0.3}


def pictures(comparison: Comparison) -> dict[str, bytes]:
    figure = plots.new_figure((11, 7.5))
    from matplotlib import rc_context  # slow to import, and needed only now

    svg = io.BytesIO()
    with rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        draw(figure, comparison)
        png = plots.png(figure)
        figure.set_layout_engine("none")  # it has been laid out
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"compare.png": png, "compare.svg": svg.getvalue()}


def draw(figure: "Figure", comparison: Comparison) -> None:
    arms = comparison.tables[0].arms
    panels = [loss_by_step, loss_by_time, gaps_by_arm, loss_by_rate]
    if comparison.across:
        has_speedup = any(arm.speedup for table in comparison.tables for arm in table.arms)
        panels = [gaps_by_value] if len(arms) > 1 else []
        panels += [tokens_by_value] if has_speedup else []
        panels += [rates_by_value, losses_by_value]

    is_square = len(panels) == 4
    heights = [max(7.5, 0.8 * len(arms)) if is_square else 4.2]
    has_spectra = not comparison.across and any(arm.spectrum for arm in arms)
    n_spectra_rows = math.ceil(len(arms) / SPECTRA_IN_A_ROW)
    heights += [2.8 * n_spectra_rows] if has_spectra else []
    figure.set_figheight(sum(heights))
    parts = figure.add_gridspec(len(heights), height_ratios=heights)

    grid = parts[0].subgridspec(2, 2) if is_square else parts[0].subgridspec(1, len(panels))
    for i, panel in enumerate(panels):
        panel(figure.add_subplot(grid[i]), comparison)
    if has_spectra:
        grid = parts[1].subgridspec(n_spectra_rows, min(len(arms), SPECTRA_IN_A_ROW))
        for i, arm in enumerate(arms):
            axes = figure.add_subplot(grid[i], title=f"A step of {plots.label(arm.name)}")
            draw_spectrum(axes, arm.spectrum, f"C{i}")
    add_legend(figure, arms)


def add_legend(figure: "Figure", arms: list[Arm]) -> None:
    names = [f" {plots.label(arm.name)}" for arm in arms]  # one that starts with _ would be hidden
    names[0] += " (baseline)" if len(arms) > 1 else ""
    handles = [figure.axes[0].plot([], [], "o-", color=f"C{i}")[0] for i in range(len(arms))]
    counting = [line for axes in figure.axes for line in axes.lines if line.get_label() == "counts"]
    if counting:
        handles.append(counting[0])
        names.append("Kneser-Ney")
    columns = LEGEND_WIDTH // (max(map(len, names)) + 6)
    figure.legend(handles, names, loc="outside upper center", ncols=columns)


# ---- The panels of one table ----


def loss_by_step(axes: "Axes", comparison: Comparison) -> None:
    draw_curves(axes, comparison, by_time=False)
    axes.set(title="Loss by step", xlabel="step")


def loss_by_time(axes: "Axes", comparison: Comparison) -> None:
    draw_curves(axes, comparison, by_time=True)
    axes.set(title="Loss by time", xlabel="seconds of training")


def draw_curves(axes: "Axes", comparison: Comparison, by_time: bool) -> None:
    """The mean over the fresh seeds, shaded from the lowest to the highest."""
    for i, arm in enumerate(comparison.tables[0].arms):
        curves = [trial.result["curve"] for trial in arm.finals if trial.loss < math.inf]
        if not curves:
            continue
        x_name = "train_seconds" if by_time else "step"
        xs = np.median([[line[x_name] for line in curve] for curve in curves], axis=0)
        losses = np.array([[line[comparison.metric] for line in curve] for curve in curves])
        axes.plot(xs, losses.mean(0), "o-", color=f"C{i}", markevery=[-1])
        axes.fill_between(xs, losses.min(0), losses.max(0), color=f"C{i}", alpha=0.2, linewidth=0)
    finish_loss_axis(axes, comparison)


def gaps_by_arm(axes: "Axes", comparison: Comparison) -> None:
    """The final losses differ by too little to be seen on the curves' axis."""
    arms = comparison.tables[0].arms
    for i, arm in enumerate(arms):
        outcome = comparison.pair(arm, arms[0]).outcome
        if outcome.difference is not None:
            by_seed = np.subtract(arm.losses, arms[0].losses)
            axes.plot(by_seed, [i] * len(by_seed), "|", color=f"C{i}", markersize=10)
            axes.plot(outcome.difference, i, "o", color=f"C{i}")
        if outcome.interval:
            axes.plot(outcome.interval, [i, i], color=f"C{i}", linewidth=2)
        label = f"{outcome.difference:+.4f}" if outcome.difference else outcome.verdict
        write_above(axes, label if i else "baseline", outcome.difference or 0, i)

    axes.set_yticks(range(len(arms)), [plots.label(arm.name) for arm in arms])
    axes.axvline(0, color="black", linewidth=0.8, zorder=1)
    axes.set(title="Final loss minus the baseline's", ylim=(len(arms) - 0.5, -0.7))
    axes.set_xlabel(f"{comparison.unit} (bar: 95% interval; ticks: seeds)")
    axes.margins(x=0.15)
    axes.locator_params("x", nbins=6)


def loss_by_rate(axes: "Axes", comparison: Comparison) -> None:
    for i, arm in enumerate(comparison.tables[0].arms):
        losses = arm.by_rate
        draw_losses(axes, list(losses), list(losses.values()), f"C{i % 10}.-")
        chosen = arm.winner.learning_rate
        axes.plot(chosen, losses[chosen], "*", color=f"C{i}", markersize=13)
    axes.set(title="Final loss by learning rate", xscale="log")
    axes.set_xlabel("learning rate (★ chosen, × diverged)")
    label_rates(axes.xaxis)
    finish_loss_axis(axes, comparison)


# ---- The panels of --across ----


def series(axes: "Axes", comparison: Comparison) -> Iterator[tuple[list[float], list[Arm], str]]:
    """Label the values, evenly spaced. Yields each arm's places, its rows, and its style."""
    tables = comparison.tables
    labels = [plots.label(str(table.value)) for table in tables]
    is_crowded = len(labels) * max(map(len, labels)) > 40
    tilted = dict(rotation=30, ha="right", rotation_mode="anchor") if is_crowded else {}
    axes.set_xticks(range(len(labels)), labels, **tilted)  # type: ignore[arg-type]
    axes.set(xlim=(-0.5, len(labels) - 0.5), xlabel=plots.label(comparison.across))

    is_ordered = not any(isinstance(table.value, str) for table in tables)
    line = "-" if is_ordered else ""  # nothing lies between two tokenizers
    n_arms = len(tables[0].arms)
    for i in range(n_arms):
        shift = min(0.07, 0.6 / n_arms) * (i - (n_arms - 1) / 2)  # so that bars do not overlap
        places = [place + shift for place in range(len(tables))]
        yield places, [table.arms[i] for table in tables], f"C{i % 10}o{line}"


def gaps_by_value(axes: "Axes", comparison: Comparison) -> None:
    (_, baselines, _), *rivals = series(axes, comparison)
    for xs, arms, style in rivals:
        outcomes = [comparison.pair(*pair).outcome for pair in zip(arms, baselines)]
        (line,) = axes.plot(xs, np.array([o.difference for o in outcomes], float), style)
        for x, outcome in zip(xs, outcomes):
            if outcome.interval:
                axes.plot([x, x], outcome.interval, "_-", color=line.get_color())
    axes.axhline(0, color="C0", linewidth=1)
    axes.set_title("Final loss minus the baseline's")
    axes.set_ylabel(f"{comparison.unit} (joint 95% intervals)")


def tokens_by_value(axes: "Axes", comparison: Comparison) -> None:
    (_, baselines, _), *rivals = series(axes, comparison)
    for xs, arms, style in rivals:
        ratios = [arm.speedup.tokens if arm.speedup else math.nan for arm in arms]
        (line,) = axes.plot(xs, ratios, style, markersize=0)
        for x, arm, baseline in zip(xs, arms, baselines):
            if arm.speedup:
                is_clear = comparison.pair(arm, baseline).outcome.verdict in ("better", "worse")
                bound = "^" if arm.loss < baseline.loss else "v"
                marker = "o" if arm.speedup.reached else bound
                face = None if is_clear else "white"
                axes.plot(x, arm.speedup.tokens, marker, color=line.get_color(), mfc=face)
    axes.axhline(1, color="C0", linewidth=1)
    axes.set_title("Tokens that the baseline needs for the same loss")
    axes.set_ylabel("times (triangle: bound; hollow: unclear)")


def rates_by_value(axes: "Axes", comparison: Comparison) -> None:
    axes.set_yscale("log")
    for xs, arms, style in series(axes, comparison):
        rates = [arm.winner.learning_rate for arm in arms]
        axes.plot(xs, rates, style, markerfacecolor="white")
        axes.plot(xs, rates, style, markevery=[arm.is_bracketed for arm in arms], linewidth=0)
    axes.set(title="Best learning rate", ylabel="learning rate (hollow: not bracketed)")
    label_rates(axes.yaxis)


def losses_by_value(axes: "Axes", comparison: Comparison) -> None:
    for xs, arms, style in series(axes, comparison):
        draw_losses(axes, xs, [arm.loss for arm in arms], style)
    axes.set_title("Final loss (× diverged)")
    finish_loss_axis(axes, comparison)


# ---- What the panels share ----


def draw_losses(axes: "Axes", xs: list[float], losses: list[float], style: str) -> None:
    (line,) = axes.plot(xs, losses, style)
    diverged = [x for x, loss in zip(xs, losses) if loss == math.inf]
    near_the_top = [0.97] * len(diverged)
    transform = axes.get_xaxis_transform()
    axes.plot(diverged, near_the_top, "x", color=line.get_color(), transform=transform)


def finish_loss_axis(axes: "Axes", comparison: Comparison) -> None:
    """Label it, and add Kneser-Ney's level unless that would squash the arms' losses."""
    axes.set_ylabel(f"validation loss ({comparison.unit})")
    low, high = axes.get_ylim()
    span = high - low
    tables = comparison.tables
    for place, level in enumerate(map(comparison.kneser_ney, tables)):
        if low - span < level < high + span:
            xs = [place / len(tables), (place + 1) / len(tables)]  # as parts of the panel's width
            axes.axhline(level, *xs, color="dimgray", linestyle="--", label="counts")
            axes.update_datalim([(1, level)], updatex=False)
            axes.autoscale(axis="y")


def write_above(axes: "Axes", label: str, x: float, y: float) -> None:
    box = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    axes.annotate(label, (x, y), (0, 8), textcoords="offset points", ha="center", size=9, bbox=box)


def label_rates(axis: "Axis") -> None:
    """Plain numbers on a logarithmic axis, and enough of them when its range is narrow."""
    from matplotlib.ticker import LogLocator

    low, high = axis.get_view_interval()
    multiples = (1, 2, 3, 5, 7) if high < 10 * low else (1, 2, 5) if high < 100 * low else (1,)
    axis.set(major_locator=LogLocator(subs=multiples), major_formatter="{x:g}", minor_formatter="")
