"""One-off work, such as compiling kernels, is done ahead and off the clock.

It is done on spare weights, or undone, so the run still makes every real step on the clock.
"""

import gc
import io
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, redirect_stdout, suppress

import torch
from torch import Tensor

from nanokimi import backend, scale
from nanokimi.device import synchronize
from nanokimi.notes import muted
from nanokimi.plugins import models, optimizers
from nanokimi.plugins.models import seeded
from nanokimi.run.modes import Modes
from nanokimi.scale import graphs
from nanokimi.scale.snapshot import leaving_no_trace


def warm_up(
    world: scale.World, settings: Mapping, clock_stopped: Callable[[], AbstractContextManager]
) -> None:
    """The optimizer at once, and the model whenever a new shape of batch comes."""
    graphed = graphs.if_asked_for(world)
    if world.device.type == "cpu" and not world.machine.compile and not graphed:
        return
    world.note("compiling and loading kernels, which can take a minute the first time")
    if scale.under_torchrun():  # a rank may have no room for a whole optimizer
        return
    with clock_stopped():
        with suppress(Exception):  # the real step will raise it too, unless it was want of memory
            step_spare_weights(world, settings)
        backend.agreed.clear()  # the kernel has yet to meet the real matrices
        gc.collect()
        torch.cuda.empty_cache()  # on Windows the spares may have spilled into slow host memory
        synchronize(world.device)

    shapes = set()

    def before_pass(x: Tensor, y: Tensor) -> None:
        if x.shape in shapes:
            return
        shapes.add(x.shape)
        with clock_stopped(), seeded(0):
            if graphed and graphed.is_on:
                graphed.add(x, y)
            else:
                with leaving_no_trace(world.model, world.device):
                    world.forward(x, y)[1].backward()
            synchronize(world.device)

    world.before_pass = before_pass


def step_spare_weights(world: scale.World, settings: Mapping) -> None:
    """Of the model's own shapes, as a kernel is compiled for each. A first step may be special."""
    vocab_size = models.config_values(world.model)["vocab_size"]
    with seeded(0), redirect_stdout(io.StringIO()):
        with muted():
            model = models.build(settings, vocab_size).to(world.device)
            optimizer = optimizers.build(model, settings)
        Modes(model, optimizer, scale.Placement()).train()
        for _ in range(2):
            for p in model.parameters():
                p.grad = torch.randn_like(p) * 1e-3
            optimizer.step()
