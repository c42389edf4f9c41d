"""The page's figures of a run's records. Each is small, so that they wrap on a narrow screen."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from statistics import mean
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from nanokimi import plots
from nanokimi.run import curves, updates
from nanokimi.run.metrics import Metrics
from nanokimi.run.updates import Update

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")

MOST_PANELS = 8  # of one view. With MOST_BYTES, that bounds the page's size
MOST_BYTES = 70_000  # of a picture
BLUES = ["#b5d4e9", "#6baed6", "#2171b5", "#08306b"]  # of a layer's spectra, from early to late
MOST_STEPS = 50  # along the axis of the experts' load
MOST_BANDS = 16  # more experts could not be told apart
LABELS = {"lr": "learning rate", "grad_norm": "gradient norm, before clipping"}


class Picture(NamedTuple):
    title: str
    png: str  # in base64


def picture(title: str, draw: Callable[..., object], *args: object) -> Picture:
    figure = plots.new_figure((4.2, 3))
    axes = figure.subplots()
    axes.set_xlabel("step")
    draw(axes, *args)
    axes.grid(alpha=0.3)
    axes.locator_params(axis="x", nbins=5, integer=True)
    axes.xaxis.set_major_formatter(lambda value, _: curves.short_number(value))
    for dpi in (150, 110, 80, 55):  # a noisy curve compresses badly
        png = plots.png(figure, dpi)
        if len(png) <= MOST_BYTES:
            break
    return Picture(title, base64.b64encode(png).decode())


def spread(items: Iterable[T], most: int) -> list[T]:
    """Evenly spaced ones, from the first to the last."""
    items = list(items)
    return [items[i] for i in updates.evenly_spaced(len(items), most)]


def curve_pictures(lines: list[Metrics]) -> list[Picture]:
    if not lines:
        return []
    pictures = [picture("loss", curves.draw_losses, {"validation": lines}, "step", "val_loss")]
    names = [n for n in curves.other_values({"": lines}) if n not in ("max_logit", "expert_load")]
    for name in names[:MOST_PANELS]:
        pictures.append(picture(LABELS.get(name, name), draw_value, lines, name))
    return pictures


def draw_value(axes: "Axes", lines: list[Metrics], name: str) -> None:
    curves.draw_value(axes, lines, "step", name, "C0")
    axes.set_ylabel(plots.label(LABELS.get(name, name)), parse_math=False)


def by_layer(lines: list[Update]) -> dict[str, dict[int, list[Update]]]:
    """And then by step. A matrix outside the numbered blocks is a layer of its own."""
    layers: dict[str, dict[int, list[Update]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        layer = updates.block_of(line["name"]) or line["name"].removesuffix(".weight")
        layers[layer][line["step"]].append(line)
    return dict(spread(layers.items(), MOST_PANELS))


def spectrum_pictures(lines: list[Update]) -> list[Picture]:
    return [picture(layer, draw_spectra, steps) for layer, steps in by_layer(lines).items()]


def draw_spectra(axes: "Axes", steps: dict[int, list[Update]]) -> None:
    shown = spread(steps, len(BLUES))
    for step, color in zip(shown, BLUES[-len(shown) :]):
        curves.draw_spectrum(axes, updates.quartiles(steps[step])[1:2], color, f"step {step}")
    axes.set(xlabel="rank of the singular value (% of them all)", ylabel="size (the largest is 1)")
    axes.legend()


def size_pictures(lines: list[Update]) -> list[Picture]:
    if not lines:
        return []
    sizes = {
        "change to a weight (RMS)": lambda line: line["update_rms"],
        "change / size of a weight": lambda line: (
            line["update_rms"] / (line["weight_rms"] or np.inf)
        ),
    }
    return [picture(name, draw_sizes, lines, name, size) for name, size in sizes.items()]


def draw_sizes(axes: "Axes", lines: list[Update], name: str, size: Callable) -> None:
    layers = by_layer(lines)
    for steps in layers.values():
        means = [mean(map(size, matrices)) for matrices in steps.values()]
        axes.plot(list(steps), means, marker="." if len(steps) < 30 else "", linewidth=1)
    legend = axes.legend(axes.lines, map(plots.label, layers), fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set_ylabel(name)
    axes.set_ylim(bottom=0)


def logit_pictures(lines: list[Metrics], tau: float) -> list[Picture]:
    _, logits = curves.series(lines, "step", "max_logit")
    runs = {"largest logit": lines}
    return [picture("the largest logit of any head", draw_logits, runs, tau)] if logits else []


def draw_logits(axes: "Axes", runs: curves.Runs, tau: float) -> None:
    for name, lines in runs.items():
        steps, logits = curves.series(lines, "step", "max_logit")
        axes.plot(steps, list(map(max, logits)), ".-", markevery=[-1], linewidth=1, label=name)
    if tau:
        axes.axhline(tau, color="k", linestyle=":", label=f"QK-Clip's limit, tau = {tau:g}")
    axes.set(xlabel="step", ylabel="largest attention logit")
    axes.legend()


def load_pictures(lines: list[Metrics]) -> list[Picture]:
    lines = spread((line for line in lines if line.get("expert_load")), MOST_STEPS)
    loads = np.empty((0, 0, 0))
    with suppress(ValueError, TypeError):  # a model can log anything under this name
        loads = np.array([np.atleast_2d(line["expert_load"]) for line in lines], float)
    if loads.ndim != 3:
        return []
    steps = [line["step"] for line in lines]
    n_layers = loads.shape[1]
    return [
        picture(f"expert layer {i + 1} of {n_layers}", draw_load, steps, loads[:, i])
        for i in spread(range(n_layers), MOST_PANELS)
    ]


def draw_load(axes: "Axes", steps: list[int], load: np.ndarray) -> None:
    """`load` is (steps, experts). Expert 0 is at the bottom."""
    if load.shape[1] <= MOST_BANDS:
        axes.stackplot(steps, 100 * load.T, labels=list(map(str, range(load.shape[1]))))
        axes.legend(
            title="expert",
            reverse=True,
            fontsize="small",
            labelspacing=0.1,
            loc="center left",
            bbox_to_anchor=(1, 0.5),
        )
        axes.set_ylim(0, 100)
    else:
        axes.plot(steps, 100 * load.max(1), label="the busiest expert")
        axes.plot(steps, 100 * load.min(1), label="the idlest")
        axes.axhline(100 / load.shape[1], color="k", linestyle=":", label="an equal share")
        axes.legend()
    axes.set(xlabel="step", ylabel="share of the visits (%)", xmargin=0)
