"""The state of another package's optimizer, in a form that a checkpoint can hold."""

from typing import TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from nanokimi import packing
from nanokimi.errors import UserError

T = TypeVar("T")

FROM_SETTINGS = ("params", "lr", "weight_decay")  # a resumed run may change these


def saved_state(optimizer: Optimizer) -> dict:
    """Its state_dict, and the numbers that it keeps as attributes, such as a count of steps.

    Beside the parameters' state, what a checkpoint cannot hold is left out: a function, say, or a
    pickle, which the library would run on loading. A new optimizer has the same again.
    """
    rest = optimizer.state_dict()
    state = rest.pop("state")
    groups = [storable_items(group) for group in rest.pop("param_groups")]
    return dict(state=state, groups=groups, rest=storable_items(rest), numbers=numbers(optimizer))


def load_state(optimizer: Optimizer, saved: dict) -> None:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    device = params[0].device
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != [len(group["params"]) for group in saved["groups"]]:
        raise UserError(
            "the optimizer's state was saved for other groups of parameters, so it cannot resume. "
            "To go on from the weights alone, give the run's folder as init_from"
        )
    whole = merged(optimizer.state_dict(), saved["rest"])
    for group, saved_group in zip(whole["param_groups"], saved["groups"]):
        kept = {key: value for key, value in saved_group.items() if key not in FROM_SETTINGS}
        group.update(merged(group, on_device(kept, device)))

    # load_state_dict would cast every tensor to its parameter's dtype, and garble any text.
    optimizer.load_state_dict(whole | {"state": {}})
    for key, value in saved["state"].items():
        owner = params[key] if isinstance(key, int) else key
        optimizer.state[owner] = on_device(value, device)
    for name, value in saved["numbers"].items():
        if name in numbers(optimizer) or not hasattr(optimizer, name):
            setattr(optimizer, name, on_device(value, device))


def numbers(optimizer: Optimizer) -> dict:
    kinds = int | float | Tensor | None
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, kinds)}


def storable_items(values: dict) -> dict:
    items = {}
    for key, value in values.items():
        if isinstance(value, dict):
            value = storable_items(value)
        try:
            through_checkpoint({key: value})
        except UserError:
            continue
        items[key] = value
    return items


def merged(new: dict, saved: dict) -> dict:
    """The saved values, and the new optimizer's own where none was saved."""
    result = dict(new)
    for key, value in saved.items():
        both_dicts = isinstance(value, dict) and isinstance(new.get(key), dict)
        result[key] = merged(new[key], value) if both_dicts else value
    return result


def on_device(value: T, device: torch.device) -> T:
    """A count of steps stays on the host, as in torch."""
    if isinstance(value, dict):
        moved = {key: x if key == "step" else on_device(x, device) for key, x in value.items()}
        return cast(T, moved)
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def through_checkpoint(value: dict) -> dict:
    """What saving and loading would give back."""
    tensors: packing.Tensors = {}
    packed = packing.pack_items(value, "state", tensors)
    return packing.unpack_items(packed, lambda key: tensors[key].detach().clone())
