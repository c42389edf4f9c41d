"""Shard a copy of the released Muon, whose muon_update has no stages to call in turn."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from nanokimi.scale.moments import Group, State
from nanokimi.scale.muon import cut_like
from nanokimi.scale.tensors import full

if TYPE_CHECKING:
    from optimizer import Muon


def on_whole_matrices(
    muon: "Muon",
    sharded_params: list[Tensor],
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
) -> None:
    """Every rank gathers each parameter in turn, updates all of it, and keeps its own rows."""
    for p, rows, grad, state in zip(sharded_params, params, grads, states):
        weight = gather(p, rows).clone()
        whole_state = {name: gather(p, value) for name, value in state.items()}
        type(muon).muon_update(muon, group, [weight], [gather(p, grad)], [whole_state])
        rows.copy_(own_rows(p, weight))
        state.update({name: own_rows(p, value) for name, value in whole_state.items()})


def gather(p: Tensor, value: Any) -> Any:
    return full(cut_like(p, value))


def own_rows(p: Tensor, value: Any) -> Any:
    if not (isinstance(p, DTensor) and torch.is_tensor(value) and value.shape == p.shape):
        return value
    cut = distribute_tensor(value, p.device_mesh, p.placements, src_data_rank=None)
    return cut.to_local().clone()
