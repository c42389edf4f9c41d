"""A checkpoint's tensors by name, from one file or from those of several ranks.

A tensor that is in several files was cut by rows. An fp8 piece KEY has its KEY_scale beside it.
"""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from nanokimi.packing import Tensors
from nanokimi.scale.moments import FP8, SCALE, from_fp8


class Pieces:
    """Tensors by name, from the files of any number of ranks."""

    def __init__(self, paths: list[Path]) -> None:
        self.files: dict[str, list[safe_open]] = {}
        for path in paths:
            file = safe_open(path, "pt")
            for key in file.keys():  # noqa: SIM118
                self.files.setdefault(key, []).append(file)

    def shape(self, key: str) -> list[int]:
        shapes = [file.get_slice(key).get_shape() for file in self.files[key]]
        if not shapes[0]:  # a scalar
            return []
        return [sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def read(self, key: str, rows: slice = slice(None)) -> Tensor:
        """A copy: a mapped file cannot be deleted on Windows, and ours will be."""
        if not self.shape(key):
            return self.files[key][0].get_tensor(key).clone()
        start, stop, _ = rows.indices(self.shape(key)[0])
        found = []
        for file in self.files[key]:
            piece = file.get_tensor(key)
            if piece.dtype == FP8 and key + SCALE in self.files:
                piece = from_fp8(piece, file.get_tensor(key + SCALE))
            found.append(piece[max(start, 0) : max(stop, 0)])
            start -= len(piece)
            stop -= len(piece)
        return torch.cat(found)

    def read_all(self) -> Tensors:
        return {key: self.read(key) for key in self.files}
