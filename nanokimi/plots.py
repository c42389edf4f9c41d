"""Figures that are drawn to files, whatever back end the environment names."""

import io
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from nanokimi.files import write_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

LONGEST_LABEL = 40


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
    write_bytes(path, png(figure))


def png(figure: "Figure", dpi: int = 120) -> bytes:
    picture = io.BytesIO()
    with warnings.catch_warnings():  # a letter that the font lacks shows as a box, which says it
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(picture, format="png", dpi=dpi, metadata={"Software": "nanokimi"})
    return picture.getvalue()


def is_ours(path: Path) -> bool:
    """Whether save() wrote this file. A PNG's text follows its short header."""
    with path.open("rb") as file:
        return b"tEXtSoftware\0nanokimi" in file.read(256)


def label(name: str) -> str:
    """A user's name for something, on one line, and short enough to leave room for the curves."""
    name = "".join(char if char.isprintable() else "?" for char in name)
    return name if len(name) <= LONGEST_LABEL else f"...{name[3 - LONGEST_LABEL :]}"
