"""An optimizer's nested state as JSON plus flat tensors, and those tensors back from files.

A tensor that is in several ranks' files was cut by rows. An fp8 piece KEY has its own KEY_scale
beside it: a factor for each 128 values.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.scale.moments import FP8, SCALE, from_fp8

Tensors = dict[str, Tensor]
Plain = int | float | str | None  # what JSON gives back as it was


def pack(value: Any, key: str, tensors: Tensors) -> Any:
    """Any nest of containers as JSON, with its tensors moved into `tensors` under their paths."""
    if isinstance(value, Tensor):
        tensors[key] = scale.local(value)
        return {"tensor": key}
    if isinstance(value, dict) and all(isinstance(k, Plain) for k in value):
        items = [[k, pack(v, f"{key}/{k}", tensors)] for k, v in value.items()]
        scales = [f"{k}{SCALE}" for k, v in value.items() if getattr(v, "dtype", None) == FP8]
        return {"dict": [item for item in items if item[0] not in scales]}  # Pieces applies those
    if isinstance(value, list | tuple):
        items = [pack(v, f"{key}/{i}", tensors) for i, v in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if not isinstance(value, Plain):
        raise UserError(f"cannot save the optimizer's {key}: keep tensors, numbers and text only")
    return value


def unpack(value: Any, read: Callable[[str], Tensor]) -> Any:
    match value:
        case {"tensor": key}:
            return read(key)
        case {"dict": items}:
            return {k: unpack(v, read) for k, v in items}
        case {"tuple": items}:
            return tuple(unpack(items, read))
    return [unpack(v, read) for v in value] if isinstance(value, list) else value


class Pieces:
    """Tensors by name, from the files of any number of ranks."""

    def __init__(self, paths: list[Path]) -> None:
        self.files: dict[str, list[Any]] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path.name} cannot be read ({error})") from None
            for key in file.keys():  # noqa: SIM118
                self.files.setdefault(key, []).append(file)

    def shape(self, key: str) -> list[int]:
        shapes = [file.get_slice(key).get_shape() for file in self.files[key]]
        return shapes[0] and [sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def read(self, key: str, rows: slice = slice(None)) -> Tensor:
        """A copy: a mapped file cannot be deleted on Windows, and ours will be."""
        if not self.shape(key):
            return self.files[key][0].get_tensor(key).clone()
        found, (start, stop, _) = [], rows.indices(self.shape(key)[0])
        for file in self.files[key]:
            piece = file.get_tensor(key)
            if piece.dtype == FP8 and key + SCALE in self.files:
                piece = from_fp8(piece, file.get_tensor(key + SCALE))
            found.append(piece[max(start, 0) : max(stop, 0)].clone())
            start, stop = start - len(piece), stop - len(piece)
        return torch.cat(found)
