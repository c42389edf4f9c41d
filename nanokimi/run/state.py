"""From the loop's `state`, as the ranks hold it, to a checkpoint's two files, and back."""

from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, repeat

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.packing import Tensors, pack_items, unpack_items
from nanokimi.run.pieces import Pieces
from nanokimi.scale import World
from nanokimi.scale.moments import without_fp8

# A resumed run takes these from its settings; the rest of a group is the optimizer's own state.
FROM_SETTINGS = ("params", "param_names", "peak_lr", "weight_decay", "backend", "ns_dtype")
TRAINING = "training/"  # before a weight's name, among the optimizer's tensors

Items = list[list]  # a packed dict: pairs of a name and JSON


def extras(state: dict) -> dict:
    """What the user has added."""
    return {name: entry for name, entry in state.items() if name not in ("model", "optimizer")}


def parts(
    model: nn.Module, optimizer: Optimizer, world: World
) -> Iterator[tuple[Optimizer, Tensors]]:
    """Each optimizer (a plug-in comes with an AdamW), and its parameters by name, in order."""
    by_held = {world.masters.get(p, p): (name, p) for name, p in model.named_parameters()}
    for part in scale.parts(optimizer):
        yield part, dict(by_held[p] for group in part.param_groups for p in group["params"])


# ---- Saving. Every rank calls these, and rank 0 gets the tensors, whole and on the host ----


def gather_weights(model: nn.Module, world: World) -> Tensors:
    own = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if world.saves(value):
            own[name] = world.held(value)
    return world.join_rows(own)


def gather_rest(state: dict, world: World) -> tuple[Tensors, dict]:
    """All but the weights: the tensors, and the JSON that says where each belongs."""
    tensors: Tensors = {}
    optimizers = []
    for i, (part, named) in enumerate(parts(state["model"], state["optimizer"], world)):
        ranks = world.each(partial(pack_optimizer, part, named, str(i), world, tensors))
        by_name = {name: value for items, _ in ranks for name, value in items}
        _, rest = ranks[0]
        optimizers.append({"dict": [["state", {"dict": list(by_name.items())}], *rest]})
    added = world.first(partial(pack_extras, state, tensors))
    return world.join_rows(tensors), {"optimizer": optimizers, "state": added}


def pack_optimizer(
    optimizer: Optimizer, named: Tensors, key: str, world: World, tensors: Tensors
) -> tuple[Items, Items]:
    """This rank's part of its state, and the rest of its state_dict."""
    rest = optimizer.state_dict()
    names = list(named)
    own: dict = {}
    for index, value in rest.pop("state").items():
        if not isinstance(index, int):  # a plug-in's state that belongs to no parameter
            own |= {index: value} if world.is_main_process else {}
        elif world.saves(named[names[index]]):
            own[names[index]] = without_fp8(tree_map_only(Tensor, scale.local, value))
    rest_items = pack_items(rest, key, tensors) if world.is_main_process else []
    return pack_items(own, f"{key}/state", tensors), rest_items


def pack_extras(state: dict, tensors: Tensors) -> Items:
    def whole(tensor: Tensor) -> Tensor:
        if type(scale.local(tensor)) is not type(tensor):
            raise UserError("the loop's state holds a sharded tensor: use zero_stage=0 or 1")
        return tensor

    values = {}
    for name, entry in extras(state).items():
        values[name] = entry.state_dict() if hasattr(entry, "state_dict") else entry
    return pack_items(tree_map_only(Tensor, whole, values), "state", tensors)


def check_product(product: nn.Module, state: dict) -> None:
    """For one that is not the model itself."""
    weights = product.state_dict()
    if weights.keys() != state["model"].state_dict().keys():
        raise UserError("product must be a copy of the model: of an AveragedModel, take .module")
    saved: Tensors = {}
    pack_extras(state, saved)
    if not addresses(weights) <= addresses(saved):
        raise UserError("product must be in state, or a resumed run would lose it")


def addresses(tensors: Tensors) -> set[int]:
    return {scale.local(x).data_ptr() for x in tensors.values() if x.layout == torch.strided}


# ---- Restoring. Each rank reads what it holds ----


def restore_weights(
    pieces: Pieces, model: nn.Module, world: World, names: Collection[str], prefix: str = ""
) -> None:
    """world.publish() then completes the model."""
    for name, value in model.state_dict(keep_vars=True).items():
        if name not in names:
            continue
        if not isinstance(value, nn.Parameter):
            value.copy_(pieces.read(prefix + name))
        elif world.updates(value):
            world.held(value).copy_(pieces.read(prefix + name, world.rows(value)))


def restore_training_weights(pieces: Pieces, model: nn.Module, world: World) -> None:
    """The optimizer's file has them if the model's has others: those that were validated."""
    names = [key.removeprefix(TRAINING) for key in pieces.files if key.startswith(TRAINING)]
    restore_weights(pieces, model, world, names, TRAINING)


def restore_rest(pieces: Pieces, meta: dict, state: dict, world: World) -> None:
    model = state["model"]
    restore_optimizer(pieces, meta["optimizer"], model, state["optimizer"], world)
    taken = addresses(model.state_dict())
    for name, value in unpack_items(meta.get("state", []), pieces.read).items():
        try:
            state[name] = restored(state.get(name), value, world.device, taken)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UserError(f"the saved state[{name!r}] does not fit today's: {error}") from None


@torch.no_grad()
def restored(entry: object, value: object, device: torch.device, taken: set[int]) -> object:
    """In place, since the loop may know an entry by another name. `taken` is not written to."""
    if hasattr(entry, "load_state_dict"):
        entry.load_state_dict(value)
    elif isinstance(entry, Tensor) and isinstance(value, Tensor):
        if (entry.shape, entry.dtype) != (value.shape, value.dtype) or entry.data_ptr() in taken:
            return value.to(entry.device)
        taken.add(entry.copy_(value).data_ptr())
    elif isinstance(entry, dict) and isinstance(value, dict):
        found = {key: restored(entry.get(key), x, device, taken) for key, x in value.items()}
        entry.clear()
        entry.update(found)
    elif isinstance(entry, list | deque | tuple) and isinstance(value, list | deque | tuple):
        olds = chain(entry, repeat(None))
        items = [restored(old, x, device, taken) for old, x in zip(olds, value)]
        if isinstance(entry, tuple):
            return tuple(items)
        entry.clear()
        entry.extend(items)
    elif isinstance(entry, set) and isinstance(value, set):
        entry.clear()
        entry.update(value)
    else:
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
    return entry


def restore_optimizer(
    pieces: Pieces,
    packed: list[dict],
    model: nn.Module,
    optimizer: Optimizer,
    world: World,
) -> None:
    def fetch(part: Optimizer, p: Tensor, key: str, rows: slice) -> Tensor:
        value = pieces.read(key, rows)
        if scale.is_ours(part):  # this run's settings say how small a moment is kept
            value = value.float()
        fused = part.defaults.get("fused") or part.defaults.get("capturable")
        return value if key.endswith("/step") and not fused else value.to(p.device)  # as torch

    states = []  # of each optimizer: its parameters' state by name, still packed, and the rest
    for whole in packed:
        items = dict(whole["dict"])
        by_name = dict(items.pop("state")["dict"])
        states.append((by_name, unpack_items(list(items.items()), pieces.read)))
    _, last_saved = states[-1]
    follow_saved_routing(model, optimizer, world, last_saved["param_groups"])

    for (part, named), (by_name, saved) in zip(parts(model, optimizer, world), states):
        for group, current in zip(saved["param_groups"], part.state_dict()["param_groups"]):
            group.update({key: current[key] for key in FROM_SETTINGS if key in current})

        # load_state_dict would cast all state to its parameter's dtype, and all at once,
        # so it gets only the state that belongs to no parameter.
        common = [(name, value) for name, value in by_name.items() if name not in named]
        first = next(iter(named.values()))
        saved["state"] = unpack_items(common, partial(fetch, part, first, rows=slice(None)))
        part.load_state_dict(saved)
        for name, p in named.items():
            if name in by_name and world.updates(p):
                read = partial(fetch, part, p, rows=world.rows(p))
                values = unpack_items(by_name[name]["dict"], read)
                part.state[world.masters.get(p, p)] = world.restore_state(p, values)


def follow_saved_routing(
    model: nn.Module, optimizer: Optimizer, world: World, saved_groups: list[dict]
) -> None:
    """Put each parameter in the group for which its state was saved, perhaps by an earlier release.

    The saved groups are the last optimizer's: ours, or the AdamW beside a plug-in's.
    """
    *plugins, ours = scale.parts(optimizer)
    saved_names = [group.get("param_names") for group in saved_groups]
    if not scale.is_ours(ours) or not all(saved_names):
        return
    if saved_names == [group.get("param_names") for group in ours.param_groups]:
        return
    held = {n: world.masters.get(p, p) for n, p in model.named_parameters() if p.requires_grad}
    was_ours = {name for group in saved_groups for name in group["param_names"]}
    if was_ours - held.keys() or (not plugins and held.keys() - was_ours):
        return  # it is the model that has changed

    groups = []
    for saved in saved_groups:
        names = saved["param_names"]
        settings = most_alike(saved, ours.param_groups)
        groups.append(settings | {"params": [held[name] for name in names], "param_names": names})
    ours.param_groups = groups
    if plugins and len(plugins[0].param_groups) == 1:
        plugins[0].param_groups[0]["params"] = [p for n, p in held.items() if n not in was_ours]


def most_alike(saved: dict, groups: list[dict]) -> dict:
    """The group with the saved one's rule and most of its names. Failing that, the saved one."""
    names = set(saved["param_names"])
    found, most = saved, 0
    for group in groups:
        n_shared = len(names.intersection(group.get("param_names", ())))
        if group["use_muon"] == saved["use_muon"] and n_shared > most:
            found, most = group, n_shared
    return found
