"""The clock behind train_seconds: training steps alone, without evaluating, saving or compiling."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from nanokimi.device import synchronize

# Steps that count as their median, from one that compiles. Muon's kernels follow a step or two
# later, as gradients reach the matrices behind a zero initialisation.
WINDOW = 8


class Clock:
    def __init__(self, device: torch.device, seconds: float) -> None:
        self.device = device
        self.seconds = seconds
        self.laps: list[float] = []  # of an open window's steps, which `seconds` lacks so far
        self.n_laps = 0  # at which it closes
        self.started = time.perf_counter()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        synchronize(self.device)
        elapsed = time.perf_counter() - self.started
        if self.laps:
            self.laps[-1] += elapsed
        else:
            self.seconds += elapsed
        yield
        self.started = time.perf_counter()

    def expect_compiling(self) -> None:
        with self.stopped():
            self.laps = self.laps or [0.0]
            self.n_laps = len(self.laps) - 1 + WINDOW

    def end_step(self, is_last: bool) -> None:
        if not self.laps:  # stopping would stall a GPU
            return
        with self.stopped():
            if is_last or len(self.laps) == self.n_laps:
                self.seconds += len(self.laps) * median(self.laps)
                self.laps = []
            else:
                self.laps.append(0.0)
