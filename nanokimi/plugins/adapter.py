"""Run another package's optimizer on copies of the weights, with each expert a matrix of its own.

Given a stack, a library's Muon or SOAP would mix the experts. Views of the stack would not do
either: an optimizer may replace a parameter's .data, and keep the old tensor as its state.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.plugins import saving
from nanokimi.scale.launch import under_torchrun

Group = dict  # one of an optimizer's param_groups


def adapted(
    cls: type[Optimizer], groups: list[Group], run_seed: int, run_compiles: bool, **args: object
) -> "Adapter":
    has_modes = all(callable(getattr(cls, name, None)) for name in ("train", "eval"))
    return (AdapterWithModes if has_modes else Adapter)(cls, groups, args, run_seed, run_compiles)


class Adapter:
    """To the run, an optimizer of the model's parameters. `theirs` sees only the copies."""

    needs_whole_model = True  # on every rank

    def __init__(
        self, cls: type[Optimizer], groups: list[Group], args: dict, seed: int, compile: bool
    ) -> None:
        self.cls = cls
        self.defaults = {"lr": args["lr"], "weight_decay": args.get("weight_decay")}
        self.param_groups = [self.defaults | group for group in groups]
        self.args = args
        self.seed = seed
        self.compile = compile
        self.steps = 0

    @property
    def state(self) -> dict:
        return self.theirs.state if "theirs" in vars(self) else {}

    @cached_property
    def theirs(self) -> Optimizer:
        """Made when first used, since it may look at the weights, which a run loads later."""
        groups = []
        self.copies: list[Tensor] = []
        self.group_of: dict[Tensor | None, Group] = {}
        for group in self.param_groups:
            copies = []
            for p in group["params"]:
                copies += [nn.Parameter(piece.clone()) for piece in pieces(p, group)]
            self.copies += copies
            self.group_of |= dict.fromkeys(copies, group)
            # Some libraries' Muon requires use_muon, and the others pass over it.
            their_group = dict(params=copies, lr=group.get("peak_lr", group["lr"]))
            their_group["use_muon"] = group["use_muon"]
            if "weight_decay" in self.args:
                their_group["weight_decay"] = group["weight_decay"]
            groups.append(their_group)
        with self.calling(), self.explaining_first_step(), redirect_stdout(io.StringIO()):
            return self.cls(groups, **self.args)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """A library may compile its step, which takes minutes and a compiler. `compile` decides."""
        with nullcontext() if self.compile else torch.compiler.set_stance("force_eager"):
            yield

    @contextmanager
    def on_copies(self) -> Iterator[Optimizer]:
        """The weights go in every time, since QK-Clip and loading change them from outside."""
        theirs = self.theirs
        weights = []
        for group in self.param_groups:
            for p in group["params"]:
                weights += pieces(p, group)
        with torch.no_grad():
            torch._foreach_copy_(self.copies, weights)
        with self.calling():
            yield theirs
        with torch.no_grad():
            torch._foreach_copy_(weights, self.copies)

    def gradients(self) -> Iterator[Tensor | None]:
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    yield from [None] * len(pieces(p, group))
                else:
                    yield from pieces(p.grad, group)

    def step(self) -> None:
        self.steps += 1
        if under_torchrun():  # or ranks that round at random would drift apart
            torch.manual_seed(hash((self.seed, self.steps)))
        with self.on_copies() as theirs:
            for their_group in theirs.param_groups:  # which it may have split or reordered
                first = next(iter(their_group["params"]), None)
                their_group["lr"] = self.group_of.get(first, self.param_groups[0])["lr"]
            for copy, gradient in zip(self.copies, self.gradients()):
                copy.grad = gradient
            with self.explaining_first_step():
                theirs.step()
            for copy in self.copies:
                copy.grad = None

    @contextmanager
    def explaining_first_step(self) -> Iterator[None]:
        """Some need a closure, or take only matrices, or refuse one of their arguments."""
        try:
            yield
        except Exception as error:
            if self.steps > 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise UserError(
                f"{self.cls.__name__} cannot start ({type(error).__name__}: {error}). "
                "If it takes only matrices, add --optimizer_args.all_parameters=false"
            ) from None

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for p in group["params"]:
                if set_to_none:
                    p.grad = None
                elif p.grad is not None:
                    p.grad.zero_()

    def state_dict(self) -> dict:
        """No state is under a parameter's name: it belongs to the copies, and is saved whole."""
        theirs = saving.saved_state(self.theirs)
        return {"state": {}, "param_groups": [], "steps": self.steps, "theirs": theirs}

    def load_state_dict(self, saved: dict) -> None:
        self.steps = saved["steps"]
        saving.load_state(self.theirs, saved["theirs"])


class AdapterWithModes(Adapter):
    def train(self) -> None:
        with self.on_copies() as theirs:
            theirs.train()  # type: ignore[attr-defined]

    def eval(self) -> None:
        with self.on_copies() as theirs:
            theirs.eval()  # type: ignore[attr-defined]


def pieces(tensor: Tensor, group: Group) -> list[Tensor]:
    """The matrices of a stack, or else the tensor itself."""
    tensor = tensor.detach()
    is_stack = tensor.ndim == 3 and group["use_muon"] and not group["flatten"]
    return list(tensor.unbind()) if is_stack else [tensor]
