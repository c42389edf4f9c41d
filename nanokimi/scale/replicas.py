"""ZeRO stages 0 and 1: every rank has the whole model, and DDP adds up the gradients.

At stage 0 every rank makes the whole update. At stage 1 each parameter has one owner, who alone
keeps its state, updates it and sends it to the others.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from nanokimi.scale.moments import DTYPES
from nanokimi.scale.optimizers import parts
from nanokimi.scale.ranks import Ranks


class Replicas(Ranks):
    def place_optimizer(self, optimizer: Optimizer) -> Optimizer:
        self.owners = self.assign_owners(optimizer)
        if self.machine.zero_stage == 1:
            self.update_only_own(parts(optimizer))
        optimizer = super().place_optimizer(optimizer)
        self.start_ddp()  # only now, since master weights change the parameters' dtype
        return optimizer

    def assign_owners(self, optimizer: Optimizer) -> dict[Tensor, int]:
        """The parameter with the most state first, each to the rank that has least so far."""
        state_bytes: dict[Tensor, int] = dict.fromkeys(self.model.parameters(), 0)
        for group in optimizer.param_groups:
            per_element = DTYPES[self.machine.first_moment_dtype].itemsize
            if not group.get("use_muon"):
                per_element += DTYPES[self.machine.second_moment_dtype].itemsize
            if self.machine.master_weights:
                per_element += 4
            state_bytes |= {p: per_element * p.numel() for p in group["params"]}
        owners = {}
        totals = [0] * self.size
        for p in sorted(state_bytes, key=lambda p: -state_bytes[p]):
            owners[p] = totals.index(min(totals))
            totals[owners[p]] += state_bytes[p]
        return owners

    def update_only_own(self, optimizers: list[Optimizer]) -> None:
        not_own = [p for p in self.owners if not self.updates(p)]

        def drop_gradients(*_: object) -> None:
            for p in not_own:
                p.grad = None  # so the optimizer passes over it, and never makes it any state

        for optimizer in optimizers:
            for p in not_own:
                optimizer.state.pop(p, None)  # Adagrad makes its state before the first step
        optimizers[0].register_step_pre_hook(drop_gradients)
        optimizers[-1].register_step_post_hook(lambda *_: self.publish(self.owners))

    def start_ddp(self) -> None:
        find_unused = self.trial_pass()  # looking slows every pass, so only such a model pays
        self.trainable = [p for p in self.model.parameters() if p.requires_grad]
        self.unused: set[Tensor] = set()  # so far in this pass
        for p in self.trainable:
            p.register_hook(partial(self.on_gradient, p))

        # DDP gets the parameters and the forward pass, and leaves the model its own object.
        shell = nn.Module()
        shell.weights = nn.ParameterList(self.model.parameters())
        shell.forward = self.model.forward  # type: ignore[method-assign]
        self.ddp = DistributedDataParallel(
            shell, gradient_as_bucket_view=True, find_unused_parameters=find_unused
        )
        self.model.forward = self.ddp.forward  # type: ignore[method-assign]
        # DDP regroups the gradients after its first pass, which changes how their sums round.
        # Have that pass now, so that a resumed run's first step is like any other.
        self.trial_pass()

    def on_gradient(self, p: Tensor, grad: Tensor | None) -> Tensor | None:
        self.unused.discard(p)
        return None if grad is None else grad * self.size  # DDP divides by it, and we want the sum

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        self.unused = set(self.trainable)
        with nullcontext() if last else self.ddp.no_sync():
            yield
        if last and torch.is_grad_enabled() and not self.ddp.find_unused_parameters:
            self.refuse_unused(self.unused)

    def updates(self, p: Tensor) -> bool:
        return self.machine.zero_stage == 0 or self.owners[p] == self.rank

    def saves(self, p: Tensor) -> bool:
        return self.rank == (self.owners.get(p, 0) if self.machine.zero_stage else 0)

    def publish(self, changed: Iterable[Tensor]) -> None:
        changed = list(changed)
        super().publish(changed)
        if self.machine.zero_stage == 1:
            sends = [dist.broadcast(p.detach(), self.owners[p], async_op=True) for p in changed]
            for send in sends:
                cast(dist.Work, send).wait()
