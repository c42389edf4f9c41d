"""Small and offloaded optimizer state: how a moment is kept between two steps.

The update itself never changes. A batch of moments is brought to the device in fp32, updated
there, and put away again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8, BLOCK = torch.float8_e4m3fn, 128  # values that share one fp32 scale
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float8": FP8}
MOMENTS = {"momentum": "first", "exp_avg": "first", "exp_avg_sq": "second"}
SCALE = "_scale"  # the scales of state["momentum"] are state["momentum_scale"]
EXPONENT = 0x7F800000  # those bits of an fp32 number


def power_of_two_below(x: Tensor) -> Tensor:
    return (x.view(torch.int32) & EXPONENT).view(torch.float32)


def round_stochastically(x: Tensor, dtype: torch.dtype, rng: torch.Generator) -> Tensor:
    """Up or down, with odds that make the mean exact. Rounding to nearest would stall an
    average whose steps are smaller than half the gap between two numbers of that type."""
    info = torch.finfo(dtype)
    gap = power_of_two_below(x.abs().clamp_(min=max(info.tiny, 2.0**-118))).mul_(info.eps)
    steps = x / gap
    low = steps.floor()
    up = torch.rand(x.shape, generator=rng, device=x.device) < steps.sub_(low)
    return low.add_(up).mul_(gap).to(dtype)


def blocks(x: Tensor) -> Tensor:
    return F.pad(x.flatten(), (0, -x.numel() % BLOCK)).view(-1, BLOCK)


def to_fp8(x: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Values and scales. A scale is a power of two, so that storing again loses nothing more."""
    rows = blocks(x)
    peak, top = rows.abs().amax(1).clamp_(min=2.0**-100), torch.finfo(FP8).max
    scale = power_of_two_below(peak) / 256  # brings the peak into [256, 512), and top is 448
    scale = torch.where(peak > top * scale, 2 * scale, scale)
    scaled = (rows / scale[:, None]).flatten()[: x.numel()].view_as(x)
    return round_stochastically(scaled, FP8, rng), scale


def from_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return (blocks(values.float()) * scale[:, None]).flatten()[: values.numel()].view_as(values)


class Moments:
    """Keeps the moments of our optimizer as the settings ask."""

    def __init__(self, cfg: Any, device: torch.device) -> None:
        self.device, self.seed, self.rng = device, cfg.seed, torch.Generator(device)
        self.dtypes = {
            "first": DTYPES[cfg.first_moment_dtype],
            "second": DTYPES[cfg.second_moment_dtype],
        }
        self.offload = cfg.offload if device.type == "cuda" else "none"

    def attach(self, optimizer: Any) -> None:
        optimizer.muon_update = partial(self.update, optimizer.muon_update)
        optimizer.adamw_update = partial(self.update, optimizer.adamw_update)
        optimizer.register_step_pre_hook(self.reseed)

    def reseed(self, optimizer: Any, *_: Any) -> None:
        """New noise at every step, but the same on every replica and after resuming."""
        group = optimizer.param_groups[0]  # which is saved
        group["roundings"] = group.get("roundings", 0) + 1
        self.rng.manual_seed(hash((self.seed, group["roundings"])))

    def update(self, rule: Callable, group: dict, params: list, grads: list, states: list) -> None:
        wide = [self.fetch(state) for state in states]
        rule(group, params, grads, wide)
        for state, values in zip(states, wide):
            self.put_away(values, state)

    def fetch(self, state: dict[str, Any]) -> dict[str, Any]:
        wide = dict(state)
        for name in filter(state.__contains__, MOMENTS):
            value = state[name].to(self.device, non_blocking=True)
            if value.dtype == FP8:
                value = from_fp8(value, wide.pop(name + SCALE).to(self.device, non_blocking=True))
            wide[name] = value.float()
        return wide

    def put_away(self, wide: dict[str, Any], state: dict[str, Any]) -> None:
        for name, value in wide.items():
            if name not in MOMENTS:
                state[name] = value
                continue
            dtype, stored = self.dtypes[MOMENTS[name]], {name: value}
            if dtype == FP8:
                stored[name], stored[name + SCALE] = to_fp8(value.float(), self.rng)
            elif dtype != value.dtype:
                stored[name] = round_stochastically(value.float(), dtype, self.rng)
            for key, small in stored.items():
                if key not in state:
                    on_host = self.offload in (MOMENTS[name], "both")
                    where = "cpu" if on_host else self.device
                    state[key] = torch.empty_like(small, device=where, pin_memory=on_host)
                state[key].copy_(small, non_blocking=True)  # queued, like the next step's fetch
