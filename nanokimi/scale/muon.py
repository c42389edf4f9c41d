"""Muon on parameters that FSDP2 has cut into rows, one run of rows for each rank.

AdamW acts on each number alone, so a rank applies it to its rows. Muon needs whole matrices: each
goes to one rank with its gradient and its state, through muon_update as optimizer.py has it, and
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

from nanokimi.errors import UserError
from nanokimi.scale.moments import Group, Moments, Rule, State
from nanokimi.scale.optimizers import is_ours
from nanokimi.scale.tensors import local

if TYPE_CHECKING:
    from optimizer import Muon

T = TypeVar("T")
AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def shard_muon(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Let a Muon that was built after fully_shard(model) step as it would on one process."""
    muon = getattr(optimizer, "optimizer", optimizer)  # it may be inside MasterWeights
    if not is_ours(muon):
        raise TypeError(
            "shard_muon takes nanokimi's Muon, or a subclass that keeps step and adamw_update, "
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
    alike = defaultdict(list)
    for p, grad, state in zip(params, grads, states):
        is_stack = p.ndim == 3 and not group["flatten"]
        ranks = None if is_stack else ranks_holding(p)  # which must put their rows together
        numbers = {name: value for name, value in state.items() if not torch.is_tensor(value)}
        alike[ranks, p.shape, tuple(state), repr(numbers)].append((p, grad, state))

    for (ranks, shape, *_), batch in alike.items():
        rule: Rule = partial(type(muon).muon_update, muon)
        rule = partial(on_whole_matrices, rule, shape[0], ranks)
        if moments:
            rule = partial(moments.update, rule)
        on_own_rows(rule, group, *map(list, zip(*batch)))


def on_whole_matrices(
    rule: Rule,
    n_rows: int,
    ranks: dist.ProcessGroup | None,
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
) -> None:
    """Run a rule, given this rank's rows of parameters with one shape and one kind of state."""
    if ranks is None and params[0].numel():
        return rule(group, params, grads, states)

    def gather(pieces: list[Tensor]) -> list[Tensor]:
        if ranks is None:  # it has no expert, but needs the same state as the ranks that have
            return [pieces[0].new_zeros(1, *pieces[0].shape[1:])]
        return list(to_owners(torch.stack(pieces), n_rows, ranks))

    def scatter(wholes: list[Tensor]) -> list[Tensor]:
        if ranks is None:
            return [wholes[0][:0] for _ in params]
        return list(from_owners(torch.stack(wholes), ranks)[: len(params), : len(params[0])])

    whole_params = gather(params)
    whole_states = [dict(states[0]) for _ in whole_params]
    for name in [name for name, value in states[0].items() if torch.is_tensor(value)]:
        for whole_state, whole in zip(whole_states, gather([state[name] for state in states])):
            whole_state[name] = whole

    rule(group, whole_params, gather(grads), whole_states)

    torch._foreach_copy_(params, scatter(whole_params))
    for name, value in whole_states[0].items():
        if not torch.is_tensor(value):
            for state in states:
                state[name] = value
        elif value.shape != whole_params[0].shape:
            raise UserError(
                f"this Muon's state {name!r} does not have its parameter's shape, so it cannot be "
                "cut into rows: use zero_stage=1"
            )
        else:
            for state, rows in zip(states, scatter([whole[name] for whole in whole_states])):
                state[name] = rows.clone()


def to_owners(stack: Tensor, n_rows: int, ranks: dist.ProcessGroup) -> Tensor:
    """From this rank's rows of every matrix to all rows of its share of the matrices."""
    n_matrices, own_rows, *rest = stack.shape
    n_ranks = ranks.size()
    # All messages have one size, so those of the last ranks are padded with zeros.
    share = math.ceil(n_matrices / n_ranks)
    height = math.ceil(n_rows / n_ranks)
    pieces = stack.new_zeros(n_ranks * share, height, *rest)
    pieces[:n_matrices, :own_rows] = stack
    pieces = all_to_all(pieces.view(n_ranks, share, height, *rest), ranks)
    return pieces.transpose(0, 1).flatten(1, 2)[:, :n_rows].contiguous()


def from_owners(stack: Tensor, ranks: dist.ProcessGroup) -> Tensor:
    """The way back, with the padding still on."""
    share, n_rows, *rest = stack.shape
    n_ranks = ranks.size()
    height = math.ceil(n_rows / n_ranks)
    padded = stack.new_zeros(share, n_ranks * height, *rest)
    padded[:, :n_rows] = stack
    pieces = padded.view(share, n_ranks, height, *rest).transpose(0, 1)
    return all_to_all(pieces, ranks).flatten(0, 1)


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
