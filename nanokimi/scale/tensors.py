"""Read a tensor that may be sharded. These do not import DTensor, which one process never needs."""

from typing import TypeVar

T = TypeVar("T")


def local(value: T) -> T:
    """This rank's rows of a sharded tensor. Anything else stays as it is."""
    return value.to_local() if hasattr(value, "to_local") else value


def full(value: T) -> T:
    """The whole of a sharded tensor, which all ranks must ask for. Anything else stays as it is."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value
