"""One rank of several under torchrun: what ZeRO's stages have in common."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from nanokimi import backend
from nanokimi.device import pick_device
from nanokimi.errors import UserError
from nanokimi.scale import World, is_ours, parts

T = TypeVar("T")


class Ranks(World):
    def __init__(self, cfg: Any) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        super().__init__(cfg)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.hosts = dist.new_group(backend="gloo")  # for small messages, which stall no GPU
        mine = vars(cfg) | {"device": self.device.type, "dtype": self.dtype}
        self.agree(mine | {"dataset": None})  # the text may lie elsewhere, if it is the same text

    def pick_device(self, name: str) -> torch.device:
        device, here = pick_device(name), self.ranks_here
        if device.type == "mps":  # which torch.distributed cannot use
            if name == "auto":
                return pick_device("cpu")
            raise UserError("device=mps cannot run under torchrun: use device=cpu, or one process")
        if device.type == "cuda":
            if here > (found := torch.cuda.device_count()):
                raise UserError(
                    f"each of the {here} ranks here needs its own GPU, and torch finds {found}: "
                    f"use --nproc_per_node={found}, or device=cpu"
                )
            if here > 1 and device.index is not None:
                raise UserError(f"device={name} would put every rank on one GPU: use device=cuda")
            device = torch.device("cuda", device.index or int(os.environ.get("LOCAL_RANK", 0)))
            torch.cuda.set_device(device)
        return device

    def each(self, job: Callable[[], T]) -> list[T]:
        results: list[Any] = [None] * self.size
        try:
            mine: Any = job()
        except (UserError, OSError) as error:
            mine = error
        dist.all_gather_object(results, mine, self.hosts)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def any(self, flag: bool) -> bool:
        votes = torch.tensor(int(flag))
        dist.all_reduce(votes, group=self.hosts)
        return bool(votes)

    def sum(self, value: Tensor) -> Tensor:
        dist.all_reduce(value := value.clone())
        return value

    def adapt(self, optimizer: Any) -> Any:
        if self.backend == "auto":  # left to race by themselves, the ranks could disagree
            ours = [part for part in parts(optimizer) if is_ours(part)]
            self.backend = "triton" if all(self.each(lambda: self.kernel_wins(ours))) else "torch"
            for group in optimizer.param_groups:
                if group.get("backend") == "auto":
                    group["backend"] = self.backend
        return super().adapt(optimizer)

    def kernel_wins(self, muons: list[Any]) -> bool:
        """Let the back ends race once, on the shape of the largest matrix."""
        jobs = [(m, g, p) for m in muons for g in m.param_groups for p in g["params"]]
        jobs = [job for job in jobs if job[1]["use_muon"]]
        if not jobs or self.device.type != "cuda":
            return False
        muon, group, p = max(jobs, key=lambda job: job[2].shape[-2:].numel())
        backend.winners.clear()
        muon.orthogonalize(torch.randn(2, *p.shape[-2:], device=self.device), group)
        return any(winner.__module__ == "nanokimi.kernel" for winner in backend.winners.values())

    def micro_batches(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        passes = -(-len(rows) // (self.size * self.rows_in_a_pass(rows)))
        mine = np.array_split(rows, self.size)[self.rank]
        for i, part in enumerate(np.array_split(mine, passes)):
            with self.one_pass(last=i == passes - 1):
                if len(part):
                    yield self.on_device(part)
                else:
                    self.idle_pass(rows[:1])

    def one_pass(self, last: bool) -> AbstractContextManager:
        raise NotImplementedError

    def idle_pass(self, rows: np.ndarray) -> None:
        """With no rows left, a rank must still take part in the others' forward and backward."""
        training = self.model.training
        self.model.eval()  # count no expert's load and no logit
        with self.autocast():
            loss = self.model(*self.on_device(rows))[1]
        if loss.requires_grad:
            self.backward(0 * loss)
        self.model.train(training)

    @contextmanager
    def as_one(self) -> Iterator[None]:
        for buffers, how in [
            ([attention.max_logit for attention in self.model.attentions], dist.ReduceOp.MAX),
            ([moe.load for moe in self.model.moes], dist.ReduceOp.SUM),
        ]:
            if buffers:
                dist.all_reduce(stack := torch.stack(buffers), how)
                torch._foreach_copy_(buffers, list(stack))
        with super().as_one():
            yield
