"""Run another package's optimizer on copies of the weights, with each expert a matrix of its own.

Given a stack, a library's Muon or SOAP would mix the experts. Views of the stack would not do
either: an optimizer may replace a parameter's .data, and keep the old tensor as its state.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi import scale
from nanokimi.errors import UserError
from nanokimi.plugins import saving
from nanokimi.plugins.classes import one_line

if TYPE_CHECKING:
    from optimizer import Group


class Adapter:
    """To the run, an optimizer of the model's parameters. `theirs` sees only the copies."""

    def __init__(
        self,
        cls: type[Optimizer],
        groups: list["Group"],
        args: dict,
        *,
        name: str,
        seed: int,
        compile: bool,
        quiet: bool,
    ) -> None:
        self.cls = cls
        self.param_groups = groups
        self.args = args
        self.name = name
        self.seed = seed
        self.compile = compile
        self.quiet = quiet
        self.defaults: dict = {}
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
            their_group["use_muon"] = group["hidden"]
            if "weight_decay" in self.args:
                their_group["weight_decay"] = group["weight_decay"]
            groups.append(their_group)
        with self.calling(), redirect_stdout(io.StringIO()) if self.quiet else nullcontext():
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
        if scale.under_torchrun():  # or ranks that round at random would drift apart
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
        """A class may pass the dry run, and fail on a new model's many zero gradients."""
        try:
            yield
        except Exception as error:
            if self.steps > 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            message = f"optimizer={self.name}: its first step raised {one_line(error)}"
            raise UserError(message) from None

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


def pieces(tensor: Tensor, group: "Group") -> list[Tensor]:
    """The matrices of a stack, or else the tensor itself."""
    tensor = tensor.detach()
    return list(tensor.unbind()) if tensor.ndim == 3 and group["stacks"] else [tensor]
