"""A nest of containers, such as an optimizer's state, as JSON plus flat tensors, and back."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nanokimi.errors import UserError

Tensors = dict[str, Tensor]
Plain = int | float | str | None  # what JSON gives back as it was


def pack(value: object, key: str, tensors: Tensors) -> object:
    """Any nest of containers as JSON, with its tensors moved into `tensors` under their paths."""
    if isinstance(value, Tensor):
        tensors[key] = value
        if value.layout != torch.strided or value.is_contiguous():
            return {"tensor": key}
        # A file holds it by rows, and a product with a transposed matrix rounds differently.
        return {"tensor": key, "dim_order": list(value.dim_order())}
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
    return [[name, pack(value, f"{key}/{name}", tensors)] for name, value in values.items()]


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
