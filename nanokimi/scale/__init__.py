"""Where a run happens, on one device or as one rank of several, and in how much memory.

All of it is applied to the model and the optimizer from outside; docs/scaling.md is the manual.
This file is the one-process case, which ranks.py, replicas.py and shards.py build on.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nanokimi.backend import why_no_kernel
from nanokimi.device import pick_device, pick_dtype
from nanokimi.errors import UserError, note
from nanokimi.scale import blocks
from nanokimi.scale.launch import one_voice, under_torchrun
from nanokimi.scale.masters import MasterWeights
from nanokimi.scale.moments import DTYPES, Moments

__all__ = ["Holder", "World", "is_ours", "join", "local", "one_voice", "parts"]

T = TypeVar("T")
PLAIN_STATE = {"first_moment_dtype": "float32", "second_moment_dtype": "float32", "offload": "none"}


class Holder:
    """All that saving and restoring need to know: who holds what. Here, one process holds all."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self.masters: dict[Tensor, Tensor] = {}
        self.moments: Moments | None = None

    def each(self, job: Callable[[], T]) -> list[T]:
        """Run a job on every rank. All get every result or, if one fails, its error."""
        return [job()]

    def first(self, job: Callable[[], T]) -> T:
        """The same for a job that only rank 0 runs, once all ranks have come this far."""
        self.each(lambda: None)
        return self.each(job if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def updates(self, p: Tensor) -> bool:
        """Whether this rank keeps state for a parameter of the model, or for some rows of it."""
        return True

    def saves(self, p: Tensor) -> bool:
        return True

    def rows(self, p: Tensor) -> slice:
        return slice(None)

    def held(self, p: Tensor) -> Tensor:
        """Those rows, in full precision."""
        return local(self.masters.get(p, p)).detach()

    @torch.no_grad()
    def publish(self, changed: Iterable[Tensor]) -> None:
        """Bring the model up to date after writing to what is held of these parameters."""
        for p in filter(self.masters.__contains__, changed):
            p.copy_(self.masters[p])

    def stow(self, p: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        """A parameter's restored state, as this run keeps it."""
        if not self.moments:
            return state
        self.moments.put_away(state, small := dict[str, Any]())
        return small


class World(Holder):
    """One process on one device."""

    ranks_here = 1  # on this machine

    def __init__(self, cfg: Any) -> None:
        super().__init__()
        self.cfg, self.backend, self.device = cfg, cfg.ns_backend, self.pick_device(cfg.device)
        self.dtype = pick_dtype(cfg.dtype, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        if cfg.ns_backend == "triton" and (reason := why_no_kernel(self.device)):
            raise UserError(f"ns_backend=triton cannot run: {reason}. Use auto or torch")
        if cfg.master_weights and self.dtype == torch.float16:
            raise UserError(
                "master_weights keeps bf16 weights, which dtype=float16 cannot use: "
                "set dtype=bfloat16 or float32, or master_weights=false"
            )
        if cfg.first_moment_dtype == "float8" and self.device.type == "mps":
            raise UserError("device=mps has no first_moment_dtype=float8: use bfloat16")
        if cfg.offload != "none" and self.device.type != "cuda" and self.rank == 0:
            note(f"offload={cfg.offload} does nothing: the {self.device.type} uses host memory")

    def pick_device(self, name: str) -> torch.device:
        return pick_device(name)

    def place(self, model: Any) -> Any:
        """Put the model on the device: all of it, or this rank's shard."""
        self.model = model
        blocks.prepare(model, self.cfg, self.dtype)
        self.move(model)
        if self.cfg.master_weights or under_torchrun():
            self.model.after_step = self.as_one()(self.model.after_step)
        return model

    def move(self, model: Any) -> None:
        model.to(self.device)

    def adapt(self, optimizer: Any) -> Any:
        """Give the placed model's optimizer its way to keep state, and masters or loss scaling."""
        cfg, self.optimizer = self.cfg, optimizer
        if asked := [name for name, plain in PLAIN_STATE.items() if getattr(cfg, name) != plain]:
            if not all(map(is_ours, parts(optimizer))):
                raise UserError(
                    f"{asked[0]}={getattr(cfg, asked[0])} needs optimizer=muon or adamw: "
                    f"optimizer={cfg.optimizer} keeps its state its own way"
                )
            self.moments = Moments(cfg, self.device)
            for part in parts(optimizer):
                self.moments.attach(part)
        if self.scaler.is_enabled():
            return LossScaled(optimizer, self.scaler)
        return self.add_masters(optimizer) if cfg.master_weights else optimizer

    def add_masters(self, optimizer: Any) -> Any:
        optimizer = MasterWeights(optimizer, list(filter(self.updates, self.model.parameters())))
        self.masters = optimizer.masters
        for p in self.model.parameters():
            p.data = p.data.bfloat16()
        return optimizer

    def seed_dropout(self, step: int) -> None:
        seed = hash((self.cfg.seed, step, self.rank))
        # torch.manual_seed also visits every other kind of device, for 3% of a small CPU step.
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def micro_batches(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows as inputs and targets on the device, a forward pass at a time."""
        most = self.rows_in_a_pass(rows)
        for start in range(0, len(rows), most):
            yield self.on_device(rows[start : start + most])

    def rows_in_a_pass(self, rows: np.ndarray) -> int:
        """batch_size, or more if they are shorter than block_size."""
        return self.cfg.batch_size * self.cfg.block_size // (rows.shape[1] - 1)

    def on_device(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        part = torch.from_numpy(rows)
        if self.device.type == "cuda":  # from pinned memory, the copy does not wait
            part = part.pin_memory().to(self.device, non_blocking=True)
        part = part.to(self.device)
        return part[:, :-1].clamp(min=0), part[:, 1:].contiguous()  # -1 pads the last window

    def sum(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""
        return value

    def any(self, flag: bool) -> bool:
        return flag

    def agree(self, values: dict[str, Any]) -> None:
        theirs = self.each(lambda: values)
        if differing := [k for k in values if any(x.get(k) != theirs[0].get(k) for x in theirs)]:
            raise UserError(f"the ranks differ in {', '.join(differing)}: give every node the same")

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss * self.size).backward()  # the ranks average their gradients

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> Tensor:
        """Returns the norm from before. A max_norm of 0 clips nothing."""
        self.scaler.unscale_(self.optimizer)
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm or math.inf)

    @contextmanager
    def as_one(self) -> Iterator[None]:
        """Around model.after_step, so that it acts as on one process with one copy of the weights.

        QK-Clip scales rows. Let it scale columns of ones, then apply those to what is held.
        """
        factors: dict[Tensor, Tensor] = {}

        def ones(p: Tensor) -> Tensor:
            return factors.setdefault(p, torch.ones(len(p), 1, device=self.device))

        with blocks.standing_in(self.model.attentions, ones):
            yield
        clipped = [p for p, factor in factors.items() if factor._version and self.updates(p)]
        for p in clipped:
            self.held(p).mul_(factors[p][self.rows(p)])
        self.publish(clipped)

    def memory_needed(self, parameters: int, activations: int) -> int:
        """A low estimate of one rank's bytes, for weights, gradients, one moment and the rest."""
        cfg, on_host = self.cfg, self.device.type == "cuda" and self.cfg.offload != "none"
        state = 4 * cfg.master_weights + (0 if on_host else DTYPES[cfg.first_moment_dtype].itemsize)
        model = 4 if cfg.master_weights else 8
        dealt = state * (cfg.zero_stage >= 1) + model * (cfg.zero_stage >= 2)
        each = model + state - dealt + dealt / self.size
        activations //= self.size * (cfg.n_layer if cfg.activation_checkpointing else 1)
        return int(each * parameters) + self.dtype.itemsize * activations


class LossScaled:
    """An optimizer under fp16, whose small gradients vanish unless the loss is scaled up.
    A step whose gradients overflowed is skipped, and the scale halved."""

    def __init__(self, optimizer: Any, scaler: torch.amp.GradScaler) -> None:
        self.optimizer, self.scaler, self.parts = optimizer, scaler, parts(optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()


def join(cfg: Any) -> World:
    if not under_torchrun():
        return World(cfg)  # with one process, every stage is the same
    if cfg.zero_stage < 2:
        from nanokimi.scale.replicas import Replicas

        return Replicas(cfg)
    from nanokimi.scale.shards import Shards

    return Shards(cfg)


def local(value: Any) -> Any:
    """This rank's rows of a sharded tensor. Anything else stays as it is."""
    return value.to_local() if hasattr(value, "to_local") else value


def parts(optimizer: Any) -> list[Any]:
    """The optimizer itself or, for a plug-in that comes with an AdamW, the two."""
    return getattr(optimizer, "parts", [getattr(optimizer, "optimizer", optimizer)])


def is_ours(optimizer: Any) -> bool:
    """Whether it is optimizer.py's Muon, or a subclass that leaves the update rules alone."""
    rules = [getattr(type(optimizer), x, None) for x in ("step", "muon_update", "adamw_update")]
    return all(getattr(rule, "__qualname__", "").startswith("Muon.") for rule in rules)
