"""What can be told about an optimizer from outside."""

from inspect import unwrap
from typing import TYPE_CHECKING, TypeGuard

from torch.optim import Optimizer

if TYPE_CHECKING:
    from optimizer import Muon


class Joined:
    """Optimizers of different parameters, such as a plug-in's and AdamW, stepped as one."""

    def __init__(self, *parts: Optimizer) -> None:
        self.parts = parts

    @property
    def param_groups(self) -> list[dict]:  # loading a checkpoint replaces the parts' lists
        return [group for part in self.parts for group in part.param_groups]

    def step(self) -> None:
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer itself or, for a plug-in that comes with an AdamW, the two."""
    inner = getattr(optimizer, "optimizer", optimizer)  # it may be inside MasterWeights
    return list(getattr(optimizer, "parts", [inner]))


def is_ours(optimizer: Optimizer) -> TypeGuard["Muon"]:
    """Whether it is Muon, of optimizer.py or a copy, or a subclass with another muon_update."""
    cls = type(optimizer)
    muons = [base for base in cls.__mro__ if {"muon_update", "adamw_update"} <= set(vars(base))]
    names = ("step", "adamw_update")  # torch wraps the `step` of each class that it meets
    return bool(muons) and all(
        unwrap(getattr(cls, n)) is unwrap(getattr(muons[-1], n)) for n in names
    )
