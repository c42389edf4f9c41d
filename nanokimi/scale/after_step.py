"""Make model.after_step do what it would on one process with one copy of the weights.

Its statistics are pooled over the ranks first. Where the real weights are not the model's own
tensors, but masters or shards, QK-Clip gives its factors and whoever holds the weights multiplies.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from nanokimi.errors import UserError
from nanokimi.scale.blocks import substitute_parameters
from nanokimi.scale.placement import Placement
from nanokimi.scale.tensors import full

Reduce = Callable[[Tensor], Tensor]
AfterStep = Callable[[], dict[str, Tensor]]


def wrap_after_step(model: nn.Module, world: Placement) -> None:
    own_after_step = cast(Callable[[float, float], dict[str, Tensor]], model.after_step)
    statistics = find_statistics(model, world) if world.size > 1 else {}
    clipping = [m for m in model.modules() if has_method(m, "qk_clip", "qk_clip_factors")]
    use_factors = bool(clipping) and all(map(gives_its_factors, clipping))

    @torch.no_grad()
    def after_step(qk_clip: float, balance_rate: float) -> dict[str, Tensor]:
        for (reduce, _), names in statistics.items():
            pool([model.get_buffer(name) for name in names], reduce)
        if not (world.is_sharded or world.machine.master_weights):
            return own_after_step(qk_clip, balance_rate)  # every rank has the real weights
        if use_factors:
            if qk_clip:
                clip_by_factors(clipping, qk_clip, world)
            return without_writing(model, lambda: own_after_step(0, balance_rate))
        return on_whole_weights(clipping, lambda: own_after_step(qk_clip, balance_rate), world)

    vars(model)["after_step"] = after_step


def find_statistics(
    model: nn.Module, world: Placement
) -> dict[tuple[Reduce, torch.dtype], list[str]]:
    """The buffers to pool, known by their names, in groups that can travel as one message."""
    saved = model.state_dict()
    groups = defaultdict(list)
    for path, buffer in model.named_buffers():
        if path in saved:
            continue
        name = path.rpartition(".")[2]
        if name.startswith("max_"):
            groups[world.max, buffer.dtype].append(path)
        elif name == "load" or name.endswith("_counts"):
            groups[world.sum, buffer.dtype].append(path)
    return dict(groups)  # type: ignore[arg-type]


def pool(buffers: list[Tensor], reduce: Reduce) -> None:
    pooled = reduce(torch.cat([buffer.flatten() for buffer in buffers]))
    pieces = pooled.split([buffer.numel() for buffer in buffers])
    torch._foreach_copy_(buffers, [piece.view_as(b) for piece, b in zip(pieces, buffers)])


def has_method(module: nn.Module, *names: str) -> bool:
    return any(callable(getattr(module, name, None)) for name in names)


def gives_its_factors(module: nn.Module) -> bool:
    """False if it has no qk_clip_factors, or a qk_clip that may do more than apply them."""
    for owner in (module, *type(module).__mro__):
        if callable(vars(owner).get("qk_clip")):
            return "qk_clip_factors" in vars(owner)  # then the two were written together
    return True


def clip_by_factors(modules: list[Any], tau: float, world: Placement) -> None:
    clipped = []
    for module in modules:
        for weight, factors in module.qk_clip_factors(tau).items():  # (rows, 1)
            if world.updates(weight):
                world.held(weight).mul_(factors[world.rows(weight)])
            clipped.append(weight)
    world.publish(clipped)


def on_whole_weights(
    modules: list[nn.Module], after_step: AfterStep, world: Placement
) -> dict[str, Tensor]:
    """For modules that clip in their own way: show them whole fp32 weights, and keep the result.

    Sharded weights have to be gathered for this, which the factors avoid.
    """
    whole: dict[Tensor, Tensor] = {}
    for module in modules:
        for p in module.parameters():
            whole[p] = full(world.masters.get(p, p)).to(torch.float32, copy=True)
    with substitute_parameters(whole, world.model):
        stats = without_writing(world.model, after_step)
    for weight, clipped in whole.items():
        if world.updates(weight):
            world.held(weight).copy_(clipped[world.rows(weight)])
    world.publish(whole)
    return stats


def without_writing(model: nn.Module, after_step: AfterStep) -> dict[str, Tensor]:
    """Refuse any other change to the weights: it would miss the masters, or see only a shard."""
    remedy = "set master_weights=false and zero_stage=0 or 1"
    versions = {name: p._version for name, p in model.named_parameters()}
    try:
        stats = after_step()
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise UserError(f"the model's after_step needs whole weights: {remedy}") from None
    for name, p in model.named_parameters():
        if p._version != versions[name]:
            raise UserError(f"the model's after_step changes {name}, outside QK-Clip: {remedy}")
    return stats
