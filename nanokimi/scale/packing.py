"""An optimizer's nested state as JSON plus flat tensors, and those tensors back from files.

A tensor that is in several ranks' files was cut by rows. An fp8 piece KEY has its own KEY_scale
beside it: a factor for each 128 values.
"""

from collections import deque
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from nanokimi.errors import UserError
from nanokimi.scale.moments import FP8, SCALE, from_fp8
from nanokimi.scale.tensors import local

Tensors = dict[str, Tensor]
Plain = int | float | str | None  # what JSON gives back as it was


def pack(value: object, key: str, tensors: Tensors) -> object:
    """Any nest of containers as JSON, with its tensors moved into `tensors` under their paths."""
    if isinstance(value, Tensor):
        tensors[key] = local(value)
        if tensors[key].layout != torch.strided or tensors[key].is_contiguous():
            return {"tensor": key}
        # A file holds it by rows, and a product with a transposed matrix rounds differently.
        return {"tensor": key, "dim_order": list(tensors[key].dim_order())}
    if isinstance(value, dict) and all(isinstance(name, Plain) for name in value):
        return {"dict": pack_items(value, key, tensors)}
    if isinstance(value, list):
        return [pack(item, f"{key}/{i}", tensors) for i, item in enumerate(value)]
    if isinstance(value, tuple):
        return {"tuple": pack(list(value), key, tensors)}
    if isinstance(value, set):
        return {"set": pack(list(value), key, tensors)}
    if isinstance(value, deque):
        return {"deque": pack(list(value), key, tensors), "maxlen": value.maxlen}
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if not isinstance(value, Plain):
        raise UserError(
            f"cannot save {key} of the optimizer or the loop, a {type(value).__name__}: "
            "keep tensors, numbers and text only"
        )
    return value


def pack_items(values: dict, key: str, tensors: Tensors) -> list[list]:
    """A dict as pairs, since JSON would turn its keys into text."""
    items = [[name, pack(value, f"{key}/{name}", tensors)] for name, value in values.items()]
    fp8 = [name for name, value in values.items() if getattr(value, "dtype", None) == FP8]
    scales = [f"{name}{SCALE}" for name in fp8]  # Pieces applies those as it reads
    return [item for item in items if item[0] not in scales]


def unpack(value: object, read: Callable[[str], Tensor]) -> object:
    match value:
        case {"tensor": str(key), "dim_order": list(order)}:
            tensor = read(key)
            laid_out = torch.empty_permuted(
                tensor.shape, order, dtype=tensor.dtype, device=tensor.device
            )
            return laid_out.copy_(tensor)
        case {"tensor": str(key)}:
            return read(key)
        case {"dict": list(items)}:
            return unpack_items(items, read)
        case {"tuple": list(items)}:
            return tuple(unpack(item, read) for item in items)
        case {"set": list(items)}:
            return {unpack(item, read) for item in items}
        case {"deque": list(items), "maxlen": maxlen}:
            return deque((unpack(item, read) for item in items), maxlen)
        case list(items):
            return [unpack(item, read) for item in items]
    return value


def unpack_items(items: list, read: Callable[[str], Tensor]) -> dict:
    return {name: unpack(value, read) for name, value in items}


class Pieces:
    """Tensors by name, from the files of any number of ranks."""

    def __init__(self, paths: list[Path]) -> None:
        self.files: dict[str, list[safe_open]] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path.name} cannot be read ({error})") from None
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
