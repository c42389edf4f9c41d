"""--cuda_graph: record the kernels of the forward and the backward pass, then launch each at once.

A replay runs no Python. It reads and writes the addresses that it recorded, so a batch is copied
in and the gradients are copied out, and the training loop sees an ordinary model.
"""

import pickle
import random
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanokimi.device import relative_error, synchronize
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.scale.launch import under_torchrun
from nanokimi.scale.snapshot import leaving_no_trace
from nanokimi.scale.world import World

TOLERANCE = 0.05  # a GPU sums in any order, and in bf16 that sends a few tokens to other experts


def why_no_graph(world: World) -> str | None:
    if world.device.type != "cuda":
        return f"it needs an NVIDIA GPU, and the device is {world.device.type}"
    if under_torchrun():
        return "it does not work under torchrun"
    return None


def if_asked_for(world: World) -> "Graphs | None":
    machine = world.machine
    if not machine.cuda_graph:
        return None
    reason = why_no_graph(world)
    for name in ("compile", "activation_checkpointing"):
        if getattr(machine, name) and not reason:
            reason = f"it does not work with {name}"
    if reason:
        world.note(f"cuda_graph has no effect: {reason}")
        return None
    return Graphs(world)


class Graph:
    """Both passes for one shape of batch. They are two, as the loss is scaled between them."""

    def __init__(self, world: World, x: Tensor, y: Tensor) -> None:
        self.inputs = [x.clone(), y.clone()]
        self.turn = 0  # counts the replays, each of which overwrites the last one's results
        self.forward_graph = torch.cuda.CUDAGraph()
        self.backward_graph = torch.cuda.CUDAGraph()
        stream = side_stream(world.device)
        with torch.cuda.graph(self.forward_graph, stream=stream):
            logits, loss = world.forward(*self.inputs)
        self.loss_grad = torch.ones_like(loss)
        with torch.cuda.graph(self.backward_graph, self.forward_graph.pool(), stream):
            loss.backward(self.loss_grad)
        self.logits = logits.detach()
        self.loss = loss.detach()
        self.grads = {p: p.grad for p in world.model.parameters() if p.grad is not None}

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        torch._foreach_copy_(self.inputs, [x, y])
        return Replay.apply(self, torch.empty(0, requires_grad=True))  # so that backward is called

    def add_gradients(self) -> None:
        """As copies: the next replay overwrites its own, and an optimizer may keep a .grad."""
        first = [p for p in self.grads if p.grad is None]
        later = {p.grad: grad for p, grad in self.grads.items() if p.grad is not None}
        if first:
            for p, copy in zip(first, torch._foreach_mul([self.grads[p] for p in first], 1)):
                p.grad = copy
        if later:
            torch._foreach_add_(list(later), list(later.values()))


class Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Graph, _: Tensor) -> tuple[Tensor, Tensor]:
        graph.forward_graph.replay()
        graph.turn += 1
        ctx.turn = graph.turn
        ctx.graph = weakref.proxy(graph)  # an old loss must not hold on to the graph's memory
        ctx.set_materialize_grads(False)
        return graph.logits.detach(), graph.loss.clone()

    @staticmethod
    def backward(ctx: Any, logits_grad: Tensor | None, loss_grad: Tensor) -> tuple[None, None]:
        graph = ctx.graph
        if logits_grad is not None or ctx.turn != graph.turn:
            raise UserError(
                "cuda_graph needs one backward pass after each forward pass, from the model's own "
                "loss and not from its logits: set cuda_graph=false"
            )
        graph.loss_grad.copy_(loss_grad)
        graph.backward_graph.replay()
        graph.turn += 1
        graph.add_gradients()
        return None, None


class Graphs:
    """Takes the place of the model's forward. Whatever has not been captured runs eagerly."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.by_shape: dict[torch.Size, Graph] = {}
        self.is_on = True
        self.eager = world.model.forward
        world.model.forward = self.forward  # type: ignore[method-assign]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_training = self.world.model.training and torch.is_grad_enabled()
        if is_training and len(args) == 2 and not kwargs and args[0].shape in self.by_shape:
            if not (change := self.attributes.change()):
                return self.by_shape[args[0].shape](*args)
            self.give_up(change)
        return self.eager(*args, **kwargs)

    def give_up(self, reason: str) -> None:
        note(f"going on without cuda_graph: {reason}")
        self.is_on = False
        self.by_shape = {}

    def add(self, x: Tensor, y: Tensor) -> None:
        """For batches of this shape. The graphs of another context length make room."""
        self.by_shape = {shape: g for shape, g in self.by_shape.items() if shape[1] == x.size(1)}
        try:
            self.capture(x, y)
        except Exception as error:  # if the model is at fault, the eager pass will raise it too
            self.give_up(str(error).partition("\n")[0] or repr(error))

    def capture(self, x: Tensor, y: Tensor) -> None:
        """It raises unless a replay agrees with an eager pass, on other tokens and weights."""
        world = self.world
        if not self.by_shape:
            self.attributes = Attributes(world.model)
        expected = self.trial(y, x)
        with leaving_no_trace(world.model, world.device), on_side_stream(world.device):
            self.rehearse(x, y)
            self.by_shape[x.shape] = Graph(world, x, y)
        for name, found in self.trial(y, x).items():
            error = relative_error(found, expected[name])
            if not error < TOLERANCE:
                raise UserError(f"a replay differs from an eager pass by {error:.0%} in the {name}")

    def rehearse(self, x: Tensor, y: Tensor) -> None:
        """Warm up the stream, and refuse what a graph cannot repeat."""
        model = self.world.model
        draws = host_random_state(self.world.device)
        with waiting_forbidden():
            self.world.forward(x, y)[1].backward()
        if any(p.grad is not None and p.grad.is_sparse for p in model.parameters()):
            raise UserError("sparse gradients have no fixed size")
        if host_random_state(self.world.device) != draws:
            raise UserError("the model draws random numbers on the host")
        if change := self.attributes.change():
            raise UserError(change)
        if len(Attributes(model).known) > len(self.attributes.known):
            raise UserError("the model's forward adds an attribute, which a graph would miss")
        model.zero_grad()

    def trial(self, x: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Noise lets gradients through the weights that start at zero."""
        model = self.world.model
        weights = [p for p in model.parameters() if p.requires_grad]
        with leaving_no_trace(model, self.world.device):
            torch.manual_seed(0)
            for p in weights:
                p.detach().add_(torch.randn_like(p), alpha=0.02)
            _, loss = self.world.forward(x, y)
            (2 * loss).backward()
            grads = [(torch.zeros_like(p) if p.grad is None else p.grad).cpu() for p in weights]
            return {
                "loss": loss.detach().cpu(),
                "gradients": torch.cat([grad.to_dense().flatten() for grad in grads]),
                **{
                    name: buffer.nan_to_num(0, 0, 0).sum() for name, buffer in model.named_buffers()
                },
            }


class Attributes:
    """What a graph takes for granted: the modules' plain values, and their tensors' addresses."""

    def __init__(self, model: nn.Module) -> None:
        self.known = []
        for module in model.modules():
            parameters = module.named_parameters(recurse=False)
            buffers = module.named_buffers(recurse=False)
            for name, value in [*vars(module).items(), *parameters, *buffers]:
                if isinstance(value, Tensor | int | float | str | None):
                    self.known.append((module, name, identity(value)))

    def change(self) -> str | None:
        for module, name, known in self.known:
            if identity(getattr(module, name)) != known:
                return (
                    f"{type(module).__name__}.{name} is given a new value, which a graph would miss"
                )
        return None


def identity(value: object) -> object:
    return (value.data_ptr(), value.requires_grad) if isinstance(value, Tensor) else value


def host_random_state(device: torch.device) -> bytes:
    torchs = None if device.type == "cpu" else torch.get_rng_state().numpy()
    return pickle.dumps([random.getstate(), np.random.get_state(), torchs])


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot capture the default stream. One serves all, as cuBLAS keeps memory for each."""
    return torch.cuda.Stream(device)


@contextmanager
def on_side_stream(device: torch.device) -> Iterator[None]:
    """It also undoes what a failed capture leaves: its stream current, and the generator locked."""
    synchronize(device)
    with torch.cuda.stream(side_stream(device)):
        generator = torch.cuda.default_generators[torch.cuda.current_device()]
        try:
            yield
        except BaseException:
            generator.graphsafe_set_state(generator.clone_state())
            raise
        finally:
            synchronize(device)


@contextmanager
def waiting_forbidden() -> Iterator[None]:
    """Reading a value back breaks a capture, from which torch may not recover. So find it first."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
