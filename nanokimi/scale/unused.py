"""Sharded parameters that get no gradient in some passes, such as an expert with no tokens.

FSDP2 sends the gradients that exist as one message, so ranks that have different ones would add
up the wrong ones. Here all start at zero, and those that no rank has used are dropped at the end.
"""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn


class UnusedParameters:
    def __init__(self, model: nn.Module, units: Iterable[nn.Module]) -> None:
        """The units are the modules that were given to fully_shard, in that order."""
        self.model = model
        self.used: set[str] = set()  # on this rank, since the gradients were last cleared
        self.watched: set[Tensor] = set()
        self.shards = dict(model.named_parameters())
        remaining = {p: name for name, p in model.named_parameters() if p.requires_grad}
        for unit in units:
            names = [remaining.pop(p) for p in unit.parameters() if p in remaining]
            unit.register_forward_pre_hook(partial(self.start_at_zero, names))

    def before_pass(self) -> None:
        if all(p.grad is None for p in self.shards.values()):
            self.used.clear()

    @torch.compiler.disable
    def start_at_zero(self, names: list[str], *_: object) -> None:
        if not torch.is_grad_enabled():
            return
        for name in names:
            gathered = self.model.get_parameter(name)
            if gathered.grad is None:
                gathered.grad = torch.zeros_like(gathered)
            if gathered not in self.watched:
                self.watched.add(gathered)
                gathered.register_hook(partial(self.on_gradient, name))

    def on_gradient(self, name: str, grad: Tensor) -> None:
        self.used.add(name)

    def drop_gradients(self, used_by_rank: list[set[str]]) -> None:
        """So that the optimizer passes over them, as it does on one process."""
        used = set().union(*used_by_rank)
        for name, p in self.shards.items():
            if name not in used:
                p.grad = None
