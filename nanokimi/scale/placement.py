"""All that saving and restoring need to know about a run's processes: who holds what."""

from collections.abc import Callable, Iterable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from nanokimi.packing import Tensors
from nanokimi.scale.machine import Machine
from nanokimi.scale.moments import Moments, State
from nanokimi.scale.tensors import local

T = TypeVar("T")


class Placement:
    """Here, one process holds everything."""

    rank = 0
    size = 1
    is_sharded = False
    model: nn.Module  # once it is placed

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.masters: dict[Tensor, Tensor] = {}  # by the model's parameter
        self.moments: Moments | None = None

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def each(self, job: Callable[[], T]) -> list[T]:
        """Run a job on every rank. All get every result or, if one fails, its error."""
        return [job()]

    def first(self, job: Callable[[], T]) -> T:
        """The same for a job that only rank 0 runs, once all ranks have come this far."""
        self.each(lambda: None)
        results = self.each(lambda: job() if self.is_main_process else None)
        return cast(T, results[0])

    def sum(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""
        return value

    def max(self, value: Tensor) -> Tensor:
        """The maximum over the ranks, element by element."""
        return value

    def updates(self, p: Tensor) -> bool:
        """Whether this rank keeps state for a parameter of the model, or for some rows of it."""
        return True

    def saves(self, p: Tensor) -> bool:
        """Whether what this rank holds of a parameter or a buffer goes into a checkpoint."""
        return self.is_main_process

    def join_rows(self, own: Tensors) -> Tensors:
        """Rank 0 gets copies on the host: under each name, the rows of all ranks that have any."""
        return {name: x.detach().to("cpu", copy=True).contiguous() for name, x in own.items()}

    def rows(self, p: Tensor) -> slice:
        """The rows of a parameter that this rank holds."""
        return slice(None)

    def held(self, p: Tensor) -> Tensor:
        """Those rows, in full precision."""
        return local(self.masters.get(p, p)).detach()

    @torch.no_grad()
    def publish(self, changed: Iterable[Tensor]) -> None:
        """Bring the model up to date after writing to what is held of these parameters."""
        for p in changed:
            if p in self.masters:
                p.copy_(self.masters[p])

    def restore_state(self, p: Tensor, state: State) -> State:
        """A parameter's optimizer state from a checkpoint, in the form that this run keeps."""
        if not self.moments:
            return state
        stored: State = {}
        self.moments.store(state, stored)
        return stored
