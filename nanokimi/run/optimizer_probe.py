"""A few steps of a run's optimizer on a fixed problem, by which a change to its code shows."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout

import torch
from torch import nn

from nanokimi.notes import muted
from nanokimi.plugins import models, optimizers
from nanokimi.run.modes import with_modes

# A resumed run may change these, so the probe has its own.
FIXED = dict(learning_rate=0.1, adamw_learning_rate=0.0, weight_decay=0.1, compile=False)
FIXED_BACKEND = dict(ns_backend="torch", ns_dtype="float32")
TOLERANCE = 1e-3  # of the largest movement


def movements(settings: Mapping) -> list[float] | None:
    """How far some weights move. None if the optimizer needs more than this small model."""
    with models.seeded(0), muted(), redirect_stdout(io.StringIO()):
        # The sides differ by one, so that the eigenvectors of a gradient's squares are unique.
        block = nn.Sequential(nn.Linear(16, 17), nn.Linear(17, 16))
        layers = dict(
            embed=nn.Embedding(5, 16), blocks=nn.ModuleList([block]), head=nn.Linear(16, 5)
        )
        model = nn.ModuleDict(layers)
        before = nn.utils.parameters_to_vector(model.parameters())
        try:
            optimizer = optimizers.build(model, {**settings, **FIXED, **FIXED_BACKEND})
            for part in with_modes(optimizer):
                part.train()
            generator = torch.Generator().manual_seed(0)
            for _ in range(3):
                for p in model.parameters():
                    p.grad = torch.randn(p.shape, generator=generator)
                optimizer.step()
        except Exception:
            return None
    moved = nn.utils.parameters_to_vector(model.parameters()) - before
    return moved[::5].tolist() if moved.isfinite().all() else None


def has_changed(saved: list[float] | None, now: list[float] | None) -> bool:
    if saved is None:  # as in the runs of earlier releases
        return False
    if now is None:
        return True
    difference = max(abs(a - b) for a, b in zip(saved, now))
    return difference > TOLERANCE * max(map(abs, saved))
