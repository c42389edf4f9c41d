"""Muon on parameters that FSDP2 has cut into rows, one run of rows for each rank.

Muon's first and third stages, and all of AdamW, act on each number alone, so a rank applies them
to its rows. Orthogonalising needs a whole matrix: each is sent to one rank, and its update comes
back. Stacked experts are cut between matrices, and never travel.
"""

import math
from collections import defaultdict
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard
from torch.optim import Optimizer

from nanokimi.scale.moments import Group, Moments, Rule, State
from nanokimi.scale.optimizers import is_ours
from nanokimi.scale.tensors import local

if TYPE_CHECKING:
    from optimizer import Muon

T = TypeVar("T")
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
Shape = tuple[int, int]  # a whole matrix's rows and columns


def shard_muon(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Let a Muon that was built after fully_shard(model) step as it would on one process."""
    muon = getattr(optimizer, "optimizer", optimizer)  # it may be inside MasterWeights
    if not is_ours(muon):
        raise TypeError(
            "shard_muon takes nanokimi's Muon, or a subclass that changes only its three stages, "
            f"not {type(muon).__module__}.{type(muon).__qualname__}"
        )
    for group in muon.param_groups:
        for p in group["params"]:
            cuts = [x for x in getattr(p, "placements", ()) if not x.is_replicate()]
            if cuts not in ([], [Shard(0)]):
                raise ValueError(
                    f"shard_muon needs parameters cut once, by rows, not {p.placements}"
                )
    update_by_rows(muon, moments=None)
    return optimizer


def update_by_rows(muon: "Muon", moments: Moments | None) -> None:
    """Put the sharded forms of Muon's two rules in their places."""
    muon.muon_update = partial(muon_update, muon, moments)  # type: ignore[method-assign]
    muon.adamw_update = partial(on_own_rows, muon.adamw_update)  # type: ignore[method-assign]


def muon_update(
    muon: "Muon",
    moments: Moments | None,
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
) -> None:
    by_ranks = defaultdict(list)  # the ranks that must put their rows together, if any
    for p, grad, state in zip(params, grads, states):
        ranks = None if is_stack(p, group) else ranks_holding(p)
        by_ranks[ranks].append((p, grad, state))

    for ranks, batch in by_ranks.items():
        params, grads, states = map(list, zip(*batch))
        rule: Rule = partial(three_stages, muon, matrix_shape(params[0], group), ranks)
        if moments:
            rule = partial(moments.update, rule)
        on_own_rows(rule, group, params, grads, states)


def three_stages(
    muon: "Muon",
    shape: Shape,
    ranks: dist.ProcessGroup | None,
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
) -> None:
    """Muon.muon_update, given this rank's rows of everything."""
    directions = muon.direction(group, params, grads, states)

    if ranks is None:  # its matrices are whole
        stack = torch.cat([direction.flatten() for direction in directions]).view(-1, *shape)
        if len(stack):
            stack = muon.orthogonalize(stack, group)
    else:
        stack = torch.stack([direction.flatten(1) for direction in directions])
        stack = orthogonalize_across_ranks(muon, group, stack, shape, ranks)

    pieces = stack.flatten().split([p.numel() for p in params])
    updates = [piece.view_as(p) for piece, p in zip(pieces, params)]
    muon.apply_update(group, params, updates, shape)


def orthogonalize_across_ranks(
    muon: "Muon", group: Group, stack: Tensor, shape: Shape, ranks: dist.ProcessGroup
) -> Tensor:
    """(matrices, this rank's rows, cols) in and out. Each rank does some of the matrices."""
    n_matrices, own_rows, cols = stack.shape
    rows = shape[0]
    n_ranks = ranks.size()
    # All messages have one size, so those of the last ranks are padded with zeros.
    per_rank = math.ceil(n_matrices / n_ranks)
    height = math.ceil(rows / n_ranks)
    own_matrices = min(per_rank, n_matrices - ranks.rank() * per_rank)

    pieces = stack.new_zeros(n_ranks * per_rank, height, cols)
    pieces[:n_matrices, :own_rows] = stack
    pieces = all_to_all(pieces.view(n_ranks, per_rank, height, cols), ranks)
    whole = pieces.transpose(0, 1).reshape(per_rank, n_ranks * height, cols)

    if own_matrices > 0:
        directions = whole[:own_matrices, :rows].clone()
        whole[:own_matrices, :rows] = muon.orthogonalize(directions, group)

    pieces = whole.view(per_rank, n_ranks, height, cols).transpose(0, 1)
    return all_to_all(pieces, ranks).flatten(0, 1)[:n_matrices, :own_rows]


def all_to_all(pieces: Tensor, ranks: dist.ProcessGroup) -> Tensor:
    """Rank i's pieces[j] becomes rank j's pieces[i]."""
    pieces = pieces.contiguous()
    received = torch.empty_like(pieces)
    dist.all_to_all_single(received, pieces, group=ranks)
    return received


def on_own_rows(
    rule: Rule, group: Group, params: list[Tensor], grads: list[Tensor], states: list[State]
) -> None:
    """Run a rule on plain tensors, which are this rank's rows of the sharded ones."""
    local_states = []
    for state in states:
        local_states.append({name: local(value) for name, value in state.items()})
    rule(group, [local(p) for p in params], [local(grad) for grad in grads], local_states)
    for p, state, local_state in zip(params, states, local_states):
        for name, value in local_state.items():
            if name not in state or value is not local(state[name]):  # not updated in place
                state[name] = cut_like(p, value)


def cut_like(p: Tensor, value: T) -> T | DTensor:
    """State with the shape of this rank's rows of p is a DTensor too, as torch's tools expect."""
    if not (isinstance(p, DTensor) and isinstance(value, Tensor)):
        return value
    if value.shape != local(p).shape or value.device != local(p).device:
        return value
    return DTensor.from_local(value, p.device_mesh, p.placements, shape=p.shape, stride=p.stride())


def ranks_holding(p: Tensor) -> dist.ProcessGroup | None:
    """The ranks among which p is cut, if it is."""
    if isinstance(p, DTensor) and Shard(0) in p.placements:
        return p.device_mesh.get_group(p.placements.index(Shard(0)))
    return None


def is_stack(p: Tensor, group: Group) -> bool:
    return p.ndim == 3 and not group["flatten"]


def matrix_shape(p: Tensor, group: Group) -> Shape:
    if is_stack(p, group):
        return p.size(1), p.size(2)
    return p.size(0), p.shape[1:].numel()
