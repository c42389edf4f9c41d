"""What the scripts that draw the manual's pictures share."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nanokimi import plots

IMAGES = str(Path(__file__).resolve().with_name("images"))


def panels(n: int, sharey: bool = False) -> tuple[Figure, Any]:
    """A picture and its n axes, side by side: one Axes, or an array of them."""
    figure = plots.new_figure((8.25, 3.1))
    return figure, figure.subplots(1, n, sharey=sharey)
