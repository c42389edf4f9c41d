"""Where a run happens, on one device or as one rank of several, and in how much memory.

All of it is applied to the model and the optimizer from outside; docs/scaling.md is the manual.
Start with world.py, the one-process case, which ranks.py, replicas.py and shards.py build on.
"""

from nanokimi.scale.launch import main_process_reports, under_torchrun
from nanokimi.scale.machine import Machine
from nanokimi.scale.optimizers import is_ours, parts
from nanokimi.scale.sparse import clip_grad_norm_
from nanokimi.scale.tensors import full, local
from nanokimi.scale.world import World

__all__ = [
    "Machine",
    "clip_grad_norm_",
    "World",
    "full",
    "is_ours",
    "join",
    "local",
    "main_process_reports",
    "parts",
    "under_torchrun",
]


def join(machine: Machine, seed: int, tokens_per_pass: int) -> World:
    """This process's part in the run. torch's code for ranks is imported only if there are any."""
    if not under_torchrun():
        return World(machine, seed, tokens_per_pass)  # with one process, every stage is the same
    if machine.zero_stage < 2:
        from nanokimi.scale.replicas import Replicas

        return Replicas(machine, seed, tokens_per_pass)
    from nanokimi.scale.shards import Shards

    return Shards(machine, seed, tokens_per_pass)
