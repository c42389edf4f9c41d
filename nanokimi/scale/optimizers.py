"""What can be told about an optimizer from outside."""

from typing import TYPE_CHECKING, TypeGuard

from torch.optim import Optimizer

if TYPE_CHECKING:
    from optimizer import Muon


def parts(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer itself or, for a plug-in that comes with an AdamW, the two."""
    inner = getattr(optimizer, "optimizer", optimizer)  # it may be inside MasterWeights
    return list(getattr(optimizer, "parts", [inner]))


def is_ours(optimizer: Optimizer) -> TypeGuard["Muon"]:
    """Whether it is optimizer.py's Muon, or a subclass that changes only the three stages.

    It goes by name, so that a user's own copy of optimizer.py counts too.
    """
    for name in ("step", "muon_update", "adamw_update"):
        method = getattr(type(optimizer), name, None)
        if not getattr(method, "__qualname__", "").startswith("Muon."):
            return False
    return True
