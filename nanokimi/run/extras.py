"""What the loop's `state` holds beside the model and the optimizer, to and from a checkpoint."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nanokimi.errors import UserError
from nanokimi.scale import local
from nanokimi.scale.packing import Pieces, Tensors, pack_items, unpack_items

OWN = ("model", "optimizer")  # checkpoint.py saves these
PREFIX = "state"  # of the others' tensors, in the optimizer's file


def names_in(state: dict) -> list[str]:
    return [name for name in state if name not in OWN]


def packed(state: dict) -> tuple[Tensors, list[list]]:
    values = {}
    for name in names_in(state):
        entry = state[name]
        values[name] = entry.state_dict() if hasattr(entry, "state_dict") else entry
    tensors: Tensors = {}
    return tensors, pack_items(tree_map_only(Tensor, whole, values), PREFIX, tensors)


def whole(tensor: Tensor) -> Tensor:
    if type(local(tensor)) is not type(tensor):
        raise UserError("the loop's state holds a sharded tensor, which needs zero_stage=0 or 1")
    return tensor.detach()


@torch.no_grad()
def restore(state: dict, items: list[list], pieces: Pieces, device: torch.device) -> None:
    """In place where that is possible, since the loop may hold an entry under another name."""
    wanted = [item for item in items if item[0] in state]
    for name, value in unpack_items(wanted, pieces.read).items():
        entry = state[name]
        if hasattr(entry, "load_state_dict"):
            entry.load_state_dict(value)
        elif isinstance(entry, Tensor) and entry.shape == getattr(value, "shape", None):
            entry.copy_(value)
        else:
            value = tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
            if isinstance(entry, list) and isinstance(value, list):
                entry[:] = value
            elif isinstance(entry, dict) and isinstance(value, dict):
                entry.clear()
                entry.update(value)
            else:
                state[name] = value
