"""Figures that are drawn to files, whatever back end the environment names."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from nanokimi.files import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(figsize: tuple[float, float]) -> "Figure":
    # A notebook's shell names a back end that this Python may lack, and the import would fail.
    # The notebook itself has that back end, and needs it for the user's own plots.
    backend = None if "ipykernel" in sys.modules else os.environ.pop("MPLBACKEND", None)
    try:
        from matplotlib.figure import Figure  # slow to import, and needed only now
    finally:
        if backend is not None:
            os.environ["MPLBACKEND"] = backend
    return Figure(figsize=figsize, layout="constrained")


def save(figure: "Figure", path: Path) -> None:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=120)
    write_bytes(path, picture.getvalue())
