"""One-off work, such as compiling kernels, is done ahead and off the clock.

It is done on spare weights, or undone, so the run still makes every real step on the clock.
"""

import gc
import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi import scale
from nanokimi.device import synchronize
from nanokimi.plugins import dry_run
from nanokimi.plugins.models import seeded
from nanokimi.run.modes import Modes
from nanokimi.scale import graphs
from nanokimi.scale.snapshot import leaving_no_trace
from nanokimi.util.notes import muted

if TYPE_CHECKING:
    from nanokimi.run import Run
    from train import Settings

BuildModel = Callable[["Settings", int], nn.Module]
BuildOptimizer = Callable[[nn.Module, "Settings"], Optimizer]


def warm_up(run: "Run", build_model: BuildModel, build_optimizer: BuildOptimizer) -> None:
    """The optimizer at once, and the model whenever a new shape of batch comes."""
    world = run.world
    graphed = graphs.if_asked_for(world)
    compiles = world.device.type != "cpu" or run.cfg.compile or graphed
    if not compiles or run.step == run.cfg.max_iters:
        return
    world.note("compiling and loading kernels, which can take a minute the first time")
    if scale.under_torchrun():  # a rank may have no room for a whole optimizer
        return
    with run.clock_stopped():
        with suppress(Exception):  # the real step will raise it too, unless it was want of memory
            step_spare_weights(run, build_model, build_optimizer)
        gc.collect()
        torch.cuda.empty_cache()  # on Windows the spares may have spilled into slow host memory
        synchronize(world.device)

    shapes = set()

    def before_pass(x: Tensor, y: Tensor) -> None:
        if x.shape in shapes:
            return
        shapes.add(x.shape)
        with run.clock_stopped(), seeded(0):
            if graphed and graphed.is_on:
                graphed.add(x, y)
            else:
                with leaving_no_trace(world.model, world.device):
                    world.forward(x, y)[1].backward()
            synchronize(world.device)

    world.before_pass = before_pass


def step_spare_weights(
    run: "Run", build_model: BuildModel, build_optimizer: BuildOptimizer
) -> None:
    """Of the model's own shapes, as a kernel is chosen for each. A first step may be special."""
    with seeded(0), muted(), redirect_stdout(io.StringIO()):
        model = build_model(run.cfg, run.data.tokenizer.vocab_size).to(run.world.device)
        optimizer = build_optimizer(model, run.cfg)
        Modes(model, optimizer, scale.Placement()).train()
        for seed in range(2):
            dry_run.step(optimizer, seed)
