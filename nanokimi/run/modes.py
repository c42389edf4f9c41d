"""Optimizers with train() and eval(), such as the schedule-free ones.

They take gradients at one set of weights, and eval() puts another in the model: an average,
which is the one to validate, sample and export. For any other optimizer, all this does nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

import torch
from torch import nn
from torch.optim import Optimizer

from nanokimi import scale
from nanokimi.scale.snapshot import Snapshot, on_host


@runtime_checkable
class HasModes(Protocol):
    state: dict

    def train(self) -> object: ...

    def eval(self) -> object: ...


def with_modes(optimizer: Optimizer) -> list[HasModes]:
    parts: list[object] = list(scale.parts(optimizer))
    return [part for part in parts if isinstance(part, HasModes)]


class Modes:
    def __init__(self, model: nn.Module, optimizer: Optimizer, world: scale.World) -> None:
        self.model = model
        self.world = world
        self.parts = with_modes(optimizer)

    @torch.no_grad()
    def train(self) -> None:
        for part in self.parts:
            part.train()

    @torch.no_grad()
    def eval(self) -> None:
        for part in self.parts:
            part.eval()
        if self.parts:
            self.world.publish(self.model.parameters())

    @contextmanager
    def eval_weights(self) -> Iterator[None]:
        """Going to eval() and back rounds, which would let the number of evaluations change a
        run. So the training weights and the state are put back from copies, in host memory."""
        if not self.parts:
            yield
            return
        weights = {p: on_host(self.world.held(p)) for p in self.model.parameters()}
        state = Snapshot([part.state for part in self.parts])
        self.eval()
        yield
        self.train()
        state.restore()
        for p, kept in weights.items():
            self.world.held(p).copy_(kept)
        self.world.publish(weights)
