"""Muon on parameters that FSDP2 has cut into rows, one run of rows for each rank.

Momentum, decay and all of AdamW act on each number alone, so a rank applies them to its rows.
Orthogonalising needs a whole matrix: each is sent to one rank, and its update comes back.
Stacked experts are cut between matrices, and never travel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from nanokimi.scale.optimizers import is_ours
from nanokimi.scale.tensors import local

Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)


def shard_muon(optimizer: Optimizer) -> Optimizer:
    """Let a Muon that was built after fully_shard(model) step as it would on one process."""
    muon: Any = getattr(optimizer, "optimizer", optimizer)  # it may be inside MasterWeights
    if not is_ours(muon):
        raise TypeError(f"shard_muon takes nanokimi's Muon, not {type(muon).__qualname__}")
    for p in (p for group in muon.param_groups for p in group["params"]):
        cuts = [x for x in getattr(p, "placements", ()) if not x.is_replicate()]
        if cuts not in ([], [Shard(0)]):
            raise ValueError(f"shard_muon needs parameters cut once, by rows, not {p.placements}")
    muon.muon_update = partial(muon_update, muon, muon.muon_update)
    muon.adamw_update = partial(on_own_rows, muon.adamw_update)
    return optimizer


def sharers(p: Tensor) -> dist.ProcessGroup | None:
    """The ranks among which p is cut, if it is."""
    if isinstance(p, DTensor) and Shard(0) in p.placements:
        return p.device_mesh.get_group(p.placements.index(Shard(0)))
    return None


def cut_like(p: Tensor, value: Any) -> Any:
    """State with the shape of this rank's rows of p is a DTensor too, as torch's tools expect."""
    mine = local(p)
    if not (isinstance(p, DTensor) and torch.is_tensor(value)):
        return value
    if (value.shape, value.device) != (mine.shape, mine.device):
        return value
    return DTensor.from_local(value, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())


def on_own_rows(rule: Callable, group: dict, params: list, grads: list, states: list) -> None:
    plain = [{name: local(value) for name, value in state.items()} for state in states]
    rule(group, [local(p) for p in params], [local(grad) for grad in grads], plain)
    for p, state, values in zip(params, states, plain):
        for name, value in values.items():
            if not torch.is_tensor(state.get(name)):  # tensors were updated in place
                state[name] = cut_like(p, value)


def muon_update(
    muon: Any, rule: Callable, group: dict, params: list, grads: list, states: list
) -> None:
    kinds: dict[Any, list] = {}  # by the ranks that must pool their rows, if any
    for p, grad, state in zip(params, grads, states):
        stacked = p.ndim == 3 and not group["flatten"]
        kinds.setdefault(None if stacked else sharers(p), []).append((p, grad, state))
        if not local(p).numel() and not state:  # more ranks than rows
            state["momentum"] = cut_like(p, torch.zeros_like(local(p)))

    orthogonalize = muon.orthogonalize  # which a user may have replaced
    for ranks, jobs in kinds.items():
        directions: list[Tensor] = []
        if ranks is not None:
            muon.orthogonalize = partial(set_aside, directions)
        try:
            if mine := [job for job in jobs if local(job[0]).numel()]:
                on_own_rows(rule, group, *map(list, zip(*mine)))
        finally:
            muon.orthogonalize = orthogonalize
        if ranks is not None:
            add_whole_updates(muon, group, [job[0] for job in jobs], directions, ranks)


def set_aside(directions: list[Tensor], stack: Tensor, group: dict) -> Tensor:
    """In place of orthogonalize: the rule then only moves the momentum and decays the weights."""
    directions.append(stack)
    return torch.zeros_like(stack)


def add_whole_updates(
    muon: Any, group: dict, params: list, directions: list[Tensor], ranks: dist.ProcessGroup
) -> None:
    """The rest of the step, for matrices of one shape, given this rank's rows of each direction."""
    size, rows, cols = ranks.size(), len(params[0]), params[0].shape[1:].numel()
    each, height = -(-len(params) // size), -(-rows // size)  # the last ranks' are padded
    my_rows, my_matrices = len(local(params[0])), len(params[ranks.rank() * each :][:each])

    def swap(parts: Tensor) -> Tensor:
        """Rank i's parts[j] becomes rank j's parts[i]."""
        received = torch.empty_like(parts := parts.contiguous())
        dist.all_to_all_single(received, parts, group=ranks)
        return received

    pieces = local(params[0]).new_zeros(size * each, height, cols)
    if my_rows:
        pieces[: len(params), :my_rows] = directions.pop()
    whole = swap(pieces.view(size, each, height, cols)).transpose(0, 1).flatten(1, 2)
    updates = whole.new_zeros(whole.shape)  # (each, size * height, cols)
    if my_matrices:
        # With no momentum, and from weights of zero, the rule leaves its scaled update behind.
        zeros, grads = (list(x[:my_matrices, :rows]) for x in (updates, whole))
        plain = group | {"momentum": 0.0, "nesterov": False}
        type(muon).muon_update(muon, plain, zeros, grads, [{} for _ in zeros])
    pieces = swap(updates.view(each, size, height, cols).transpose(0, 1)).flatten(0, 1)
    for p, piece in zip(map(local, params), pieces):
        p.add_(piece[:my_rows].view(p.shape))
