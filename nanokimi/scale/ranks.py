"""One rank of several under torchrun: what ZeRO's stages have in common."""

import math
import os
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from nanokimi import backend
from nanokimi.device import pick_device
from nanokimi.errors import UserError
from nanokimi.packing import Tensors
from nanokimi.scale import launch
from nanokimi.scale.blocks import restoring_buffers
from nanokimi.scale.machine import Machine
from nanokimi.scale.optimizers import parts
from nanokimi.scale.world import World

T = TypeVar("T")


class Ranks(World):
    """Each rank takes some rows of a batch, and the ranks' gradients are summed."""

    def __init__(self, machine: Machine, seed: int, tokens_per_pass: int) -> None:
        launch.check_environment()
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        super().__init__(machine, seed, tokens_per_pass)
        self.hosts = launch.connect("nccl" if self.device.type == "cuda" else "gloo")
        self.agree(vars(machine) | {"device": self.device.type, "dtype": self.dtype})

    def pick_device(self, name: str) -> torch.device:
        device = pick_device(name)
        if device.type == "mps":  # which torch.distributed cannot use
            if name == "auto":
                return pick_device("cpu")
            raise UserError("device=mps cannot run under torchrun: use device=cpu, or one process")
        if device.type == "cuda":
            gpus = torch.cuda.device_count()
            if self.ranks_here > gpus:
                raise UserError(
                    f"each of the {self.ranks_here} ranks here needs its own GPU, and torch finds "
                    f"{gpus}: use --nproc_per_node={gpus}, or device=cpu"
                )
            if self.ranks_here > 1 and device.index is not None:
                raise UserError(f"device={name} would put every rank on one GPU: use device=cuda")
            device = torch.device("cuda", device.index or int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        return device

    def each(self, job: Callable[[], T]) -> list[T]:
        try:
            result = job()
        except (UserError, OSError) as error:
            self.gather(error)
            raise
        except Exception:  # a bug, whose exception may not survive pickling
            self.gather(RuntimeError(f"rank {self.rank} failed:\n{traceback.format_exc()}"))
            raise
        results = self.gather(result)
        for theirs in results:
            if isinstance(theirs, Exception):
                raise theirs
        return results

    def gather(self, value: object) -> list:
        values: list[object] = [None] * self.size
        dist.all_gather_object(values, value, self.hosts)
        return values

    def join_rows(self, own: Tensors) -> Tensors:
        ranks: list = [None] * self.size if self.is_main_process else []
        dist.gather_object(super().join_rows(own), ranks or None, dst=0, group=self.hosts)
        pieces = defaultdict(list)
        for tensors in ranks:
            for name, rows in tensors.items():
                pieces[name].append(rows)
        return {name: torch.cat(rows) if rows[0].ndim else rows[0] for name, rows in pieces.items()}

    def any(self, flag: bool) -> bool:
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes, group=self.hosts)
        return bool(votes)

    def sum(self, value: Tensor) -> Tensor:
        total = value.detach().clone()
        dist.all_reduce(total)
        return total

    def max(self, value: Tensor) -> Tensor:
        largest = value.detach().clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest

    def place_optimizer(self, optimizer: Optimizer) -> Optimizer:
        stage = self.machine.zero_stage
        if stage and any(hasattr(part, "needs_whole_model") for part in parts(optimizer)):
            raise UserError(
                f"zero_stage={stage} would show a package's optimizer only a part of the model on "
                "each rank, and it may need the whole: use zero_stage=0"
            )
        # Replicas must take the same steps, so if one rank cannot run the kernel, none does.
        if self.any(not backend.can_launch(self.device)):
            for group in optimizer.param_groups:
                if group.get("backend") == "auto":
                    group["backend"] = "torch"
        return super().place_optimizer(optimizer)

    def micro_batches(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        passes = math.ceil(len(rows) / (self.size * self.micro_batch_size(rows)))
        own_rows = np.array_split(rows, self.size)[self.rank]
        for i, micro_batch in enumerate(np.array_split(own_rows, passes)):
            with self.one_pass(last=i == passes - 1):
                if len(micro_batch):
                    yield self.on_device(micro_batch)
                else:
                    self.idle_pass(rows[:1])

    def one_pass(self, last: bool) -> AbstractContextManager:
        """Around a micro-batch's forward and backward."""
        raise NotImplementedError

    def idle_pass(self, rows: np.ndarray) -> None:
        """With no rows left, a rank must still take part in the others' forward and backward."""
        with restoring_buffers(self.model):
            _, loss = self.forward(*self.on_device(rows))
            if loss.requires_grad:
                self.scaler.scale(0 * loss).backward()

    def trial_pass(self) -> bool:
        """Whether a single token leaves any parameter without a gradient, as it would an expert."""
        self.idle_pass(np.zeros((1, 2), np.int64))
        unused = [p for p in self.model.parameters() if p.requires_grad and p.grad is None]
        self.model.zero_grad()
        return self.any(bool(unused))

    def refuse_unused(self, unused: set[Tensor]) -> None:
        """After a step's passes, in a model whose trial pass used every parameter."""
        if not unused or all(p.grad is None for p in self.model.parameters()):
            return  # all is well, or there was no backward pass
        name = next(name for name, p in self.model.named_parameters() if p in unused)
        raise UserError(
            f"{name} gets a gradient only now and then, so the ranks would wait for each other: "
            "add 0 times its sum to the model's loss, or train without torchrun"
        )
