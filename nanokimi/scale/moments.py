"""Small and offloaded optimizer state: how a moment is kept between two steps.

The update itself never changes. A batch of moments is brought to the device in fp32, updated
there, and stored again.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

if TYPE_CHECKING:
    from optimizer import Muon

Group = dict  # one of an optimizer's param_groups
State = dict  # what it keeps for one parameter
Rule = Callable[[Group, list[Tensor], list[Tensor], list[State]], None]  # such as muon_update

FP8 = torch.float8_e4m3fn
BLOCK = 128  # fp8 values that have one fp32 scale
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
    smallest = max(info.tiny, 2.0**-118)  # so that the gap is a normal fp32 number
    gap = power_of_two_below(x.abs().clamp_(min=smallest)).mul_(info.eps)
    steps = x / gap
    low = steps.floor()
    up = torch.rand(x.shape, generator=rng, device=x.device) < steps.sub_(low)
    return low.add_(up).mul_(gap).to(dtype)


def to_blocks(x: Tensor) -> Tensor:
    return F.pad(x.flatten(), (0, -x.numel() % BLOCK)).view(-1, BLOCK)


def from_blocks(rows: Tensor, like: Tensor) -> Tensor:
    return rows.flatten()[: like.numel()].view_as(like)


def to_fp8(x: Tensor, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Values and scales. A scale is a power of two, so that storing again loses nothing more."""
    rows = to_blocks(x)
    peak = rows.abs().amax(1).clamp_(min=2.0**-100)
    scale = power_of_two_below(peak) / 256  # brings the peak into [256, 512)
    scale = torch.where(peak > torch.finfo(FP8).max * scale, 2 * scale, scale)  # fp8 ends at 448
    scaled = from_blocks(rows / scale[:, None], like=x)
    return round_stochastically(scaled, FP8, rng), scale


def from_fp8(values: Tensor, scale: Tensor) -> Tensor:
    return from_blocks(to_blocks(values.float()) * scale[:, None], like=values)


def without_fp8(state: State) -> State:
    """For a checkpoint. bf16 holds any fp8 value times its scale, which is a power of two."""
    wide = dict(state)
    for name in MOMENTS:
        if name + SCALE in state and state[name].dtype == FP8:
            wide[name] = from_fp8(state[name], wide.pop(name + SCALE)).to("cpu", torch.bfloat16)
    return wide


class Moments:
    """Keeps the moments of our optimizer as the settings ask."""

    def __init__(
        self, first_dtype: str, second_dtype: str, offload: str, seed: int, device: torch.device
    ) -> None:
        self.device = device
        self.seed = seed
        self.rng = torch.Generator(device)
        self.dtypes = {"first": DTYPES[first_dtype], "second": DTYPES[second_dtype]}
        self.offload = offload if device.type == "cuda" else "none"

    def attach(self, optimizer: "Muon") -> None:
        for name in ("muon_update", "adamw_update"):
            setattr(optimizer, name, partial(self.update, getattr(optimizer, name)))
        optimizer.register_step_pre_hook(self.reseed)

    def reseed(self, optimizer: Optimizer, *_: object) -> None:
        """New noise at every step, but the same on every replica and after resuming."""
        group = optimizer.param_groups[0]  # which is saved
        group["roundings"] = group.get("roundings", 0) + 1
        self.rng.manual_seed(hash((self.seed, group["roundings"])))

    def update(
        self,
        rule: Rule,
        group: Group,
        params: list[Tensor],
        grads: list[Tensor],
        states: list[State],
    ) -> None:
        fp32_states = [self.fetch(state) for state in states]
        rule(group, params, grads, fp32_states)
        for fp32_state, state in zip(fp32_states, states):
            self.store(fp32_state, state)

    def fetch(self, state: State) -> State:
        """A parameter's state, with its moments on the device in fp32."""
        fp32_state = dict(state)
        for name in MOMENTS:
            if name not in state:
                continue
            moment = state[name].to(self.device, non_blocking=True)
            if moment.dtype == FP8:
                scale = fp32_state.pop(name + SCALE).to(self.device, non_blocking=True)
                moment = from_fp8(moment, scale)
            fp32_state[name] = moment.float()
        return fp32_state

    def store(self, fp32_state: State, state: State) -> None:
        """The way back: round the moments, and write everything into `state`."""
        for name, value in fp32_state.items():
            if name not in MOMENTS:
                state[name] = value
                continue
            on_host = self.offload in (MOMENTS[name], "both")
            for key, rounded in self.round(name, value).items():
                if key not in state:
                    device = "cpu" if on_host else self.device
                    state[key] = torch.empty_like(rounded, device=device, pin_memory=on_host)
                state[key].copy_(rounded, non_blocking=True)  # queued, like the next step's fetch

    def round(self, name: str, moment: Tensor) -> dict[str, Tensor]:
        dtype = self.dtypes[MOMENTS[name]]
        if dtype == FP8:
            values, scale = to_fp8(moment.float(), self.rng)
            return {name: values, name + SCALE: scale}
        if dtype != moment.dtype:
            return {name: round_stochastically(moment.float(), dtype, self.rng)}
        return {name: moment}
