"""ZeRO stages 0 and 1: every rank has the whole model, and DDP averages the gradients.

At stage 0 every rank makes the whole update. At stage 1 each parameter has one owner, who alone
keeps its state, updates it and sends it to the others.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from nanokimi.scale import parts
from nanokimi.scale.moments import DTYPES
from nanokimi.scale.ranks import Ranks


class Replicas(Ranks):
    def adapt(self, optimizer: Any) -> Any:
        self.owners = self.deal(optimizer)
        for part in parts(optimizer):
            for p in [p for p in self.owners if p in part.state and not self.updates(p)]:
                del part.state[p]  # Adagrad makes its state before the first step
        optimizer = super().adapt(optimizer)
        # DDP gets the parameters and the forward pass, and leaves the model its own object.
        shell: Any = nn.Module()
        shell.weights, shell.forward = nn.ParameterList(self.model.parameters()), self.model.forward
        self.ddp = DistributedDataParallel(shell, gradient_as_bucket_view=True)
        self.model.forward = self.ddp.forward
        # DDP regroups the gradients after its first pass, which changes how their sums round.
        # Have that pass now, so that a resumed run's first step is like any other.
        self.idle_pass(np.zeros((1, 2), np.int64))
        self.model.zero_grad()
        return optimizer

    def deal(self, optimizer: Any) -> dict[Tensor, int]:
        """The parameter with the most state first, each to the rank that has least so far."""
        first, second = (
            DTYPES[x].itemsize for x in (self.cfg.first_moment_dtype, self.cfg.second_moment_dtype)
        )
        sizes = dict.fromkeys(self.model.parameters(), 0)
        for group in optimizer.param_groups:
            each = first + second * (not group.get("use_muon")) + 4 * self.cfg.master_weights
            sizes |= {p: each * p.numel() for p in group["params"]}
        owners, totals = {}, [0] * self.size
        for p in sorted(sizes, key=lambda p: -sizes[p]):
            owners[p] = totals.index(min(totals))
            totals[owners[p]] += sizes[p]
        return owners

    def updates(self, p: Tensor) -> bool:
        return self.cfg.zero_stage == 0 or self.saves(p)

    def saves(self, p: Tensor) -> bool:
        return self.owners[p] == self.rank

    def one_pass(self, last: bool) -> AbstractContextManager:
        return nullcontext() if last else self.ddp.no_sync()

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> Tensor:
        norm = super().clip_grad_norm(model, max_norm)
        for p in self.owners:
            if not self.updates(p):
                p.grad = None  # so the optimizer passes over it, and never makes it any state
        return norm

    def publish(self, changed: Any) -> None:
        super().publish(changed)
        if self.cfg.zero_stage == 1:
            sends = [dist.broadcast(p.detach(), r, async_op=True) for p, r in self.owners.items()]
            for send in sends:
                send.wait()
