"""What optimizer.py, or a copy of it, uses under the name `extras` if this package is there.

fast.py          faster forms of its Newton-Schulz loop, and the probe that holds them to it
backend.py       the choice between torch and the Triton kernels
stages.py        whether a Muon's methods are its own, and batches of several shapes if so
checks.py        clear messages for bad arguments, and warnings for those without effect
conventions.py   torch.optim.Muon's arguments, torch's schedulers, and saved state
"""

from nanokimi.device import has_tensor_cores
from nanokimi.muon.checks import (
    check_group,
    check_iteration,
    warn_of_idle_arguments,
    warn_of_routing,
)
from nanokimi.muon.conventions import follow_schedulers, load_state_dict, read_group, scaling_for
from nanokimi.muon.fast import fastest
from nanokimi.muon.stages import join_batches

__all__ = [
    "check_group",
    "check_iteration",
    "fastest",
    "follow_schedulers",
    "has_tensor_cores",
    "join_batches",
    "load_state_dict",
    "read_group",
    "scaling_for",
    "warn_of_idle_arguments",
    "warn_of_routing",
]
