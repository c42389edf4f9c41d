"""One process on one device: what train.py's `world` is without torchrun."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi.device import pick_device, pick_dtype
from nanokimi.errors import UserError
from nanokimi.muon.backend import why_no_kernel
from nanokimi.scale import blocks
from nanokimi.scale.after_step import wrap_after_step
from nanokimi.scale.masters import MasterWeights
from nanokimi.scale.moments import DTYPES, Moments
from nanokimi.scale.optimizers import is_ours, parts
from nanokimi.scale.placement import Placement
from nanokimi.scale.sparse import RowAdagrad, place_tables
from nanokimi.util.notes import note

if TYPE_CHECKING:
    from train import Settings

# With these values, the optimizer keeps its state by itself.
PLAIN_STATE = {"first_moment_dtype": "float32", "second_moment_dtype": "float32", "offload": "none"}


class World(Placement):
    """By default, place is model.to(device), and place_optimizer and sum change nothing."""

    ranks_here = 1  # on this machine
    is_sharded = False
    before_pass: Callable[[Tensor, Tensor], None] | None = None  # of training, to warm up for it

    def __init__(self, cfg: "Settings") -> None:
        super().__init__()
        self.cfg = cfg
        self.backend: str = cfg.ns_backend
        self.device = self.pick_device(cfg.device)
        self.dtype = pick_dtype(cfg.dtype, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.check_settings()

    def pick_device(self, name: str) -> torch.device:
        return pick_device(name)

    def check_settings(self) -> None:
        cfg = self.cfg
        if cfg.ns_backend == "triton":
            reason = why_no_kernel(self.device)
            if reason:
                raise UserError(f"ns_backend=triton cannot run: {reason}. Use auto or torch")
        if cfg.master_weights and self.dtype == torch.float16:
            raise UserError(
                "master_weights keeps bf16 weights, which dtype=float16 cannot use: "
                "set dtype=bfloat16 or float32, or master_weights=false"
            )
        if cfg.first_moment_dtype == "float8" and self.device.type == "mps":
            raise UserError("device=mps has no first_moment_dtype=float8: use bfloat16")
        if cfg.offload != "none" and self.device.type != "cuda":
            self.note(
                f"offload={cfg.offload} does nothing: the {self.device.type} uses host memory"
            )

    def note(self, message: str) -> None:
        """Say something once, however many ranks there are."""
        if self.is_main_process:
            note(message)

    def place(self, model: nn.Module) -> nn.Module:
        """Put the model on the device: all of it, or this rank's shard."""
        cfg = self.cfg
        self.model = model
        self.skeleton = blocks.without_weights(model)  # a run tries its saved weights in this
        place_tables(model, self)
        compile_blocks = cfg.compile
        if cfg.master_weights and self.dtype == torch.float32:
            blocks.compute_in_fp32(model)
            compile_blocks = False
            if cfg.compile:
                self.note("compile does nothing with master_weights in float32: use dtype=bfloat16")
        elif cfg.master_weights:
            blocks.keep_residual_in_fp32(model, self.device)
        if cfg.activation_checkpointing:
            blocks.checkpoint_blocks(model, compile_blocks)
        self.move(model)
        if hasattr(model, "after_step") and (
            cfg.master_weights or self.is_sharded or self.size > 1
        ):
            wrap_after_step(model, self)
        return model

    def move(self, model: nn.Module) -> None:
        model.to(self.device)

    def place_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Give the placed model's optimizer its way to keep state, and its master weights."""
        cfg = self.cfg
        changed = [name for name, plain in PLAIN_STATE.items() if getattr(cfg, name) != plain]
        if changed:
            dtypes = cfg.first_moment_dtype, cfg.second_moment_dtype
            self.moments = Moments(*dtypes, cfg.offload, cfg.seed, self.device)
            for part in parts(optimizer):
                if isinstance(part, RowAdagrad):  # which has no moments
                    continue
                if not is_ours(part):
                    raise UserError(
                        f"{changed[0]}={getattr(cfg, changed[0])} needs optimizer=muon or adamw: "
                        f"optimizer={cfg.optimizer} keeps its state its own way"
                    )
                self.moments.attach(part)
        if cfg.master_weights and not self.is_sharded:  # a shard is its own master
            return self.add_masters(optimizer)
        return optimizer

    def add_masters(self, optimizer: Optimizer) -> MasterWeights:
        updated_here = [p for p in self.model.parameters() if self.updates(p)]
        with_masters = MasterWeights(optimizer, only=updated_here)
        self.masters = with_masters.masters
        for p in self.model.parameters():
            p.data = p.data.bfloat16()
        return with_masters

    def seed_dropout(self, step: int) -> None:
        seed = hash((self.cfg.seed, step, self.rank))
        if self.device.type == "cpu":
            # torch.manual_seed also visits every other kind of device, for 3% of a small step.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def micro_batches(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows as inputs and targets on the device, a forward pass at a time."""
        size = self.micro_batch_size(rows)
        for start in range(0, len(rows), size):
            x, y = self.on_device(rows[start : start + size])
            if self.before_pass and self.model.training and torch.is_grad_enabled():
                self.before_pass(x, y)
            yield x, y

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The model's logits and loss, as the training loop gets them."""
        with self.autocast():
            return self.model(x, y)

    def micro_batch_size(self, rows: np.ndarray) -> int:
        """batch_size, or more if the rows are shorter than block_size."""
        context = rows.shape[1] - 1
        return self.cfg.batch_size * self.cfg.block_size // context

    def on_device(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        tokens = torch.from_numpy(rows)
        if self.device.type == "cuda":  # from pinned memory, the copy does not wait
            tokens = tokens.pin_memory().to(self.device, non_blocking=True)
        tokens = tokens.to(self.device)
        inputs = tokens[:, :-1].clamp(min=0)  # -1 pads the last window
        targets = tokens[:, 1:].contiguous()
        return inputs, targets

    def sum(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""
        return value

    def max(self, value: Tensor) -> Tensor:
        """The maximum over the ranks, element by element."""
        return value

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        return flag

    def agree(self, values: dict[str, object]) -> None:
        """Refuse to go on unless every rank has these same values."""
        first, *others = self.each(lambda: values)
        differing = []
        for name in values:
            if any(other.get(name) != first.get(name) for other in others):
                differing.append(name)
        if differing:
            raise UserError(f"the ranks differ in {', '.join(differing)}: give every node the same")

    def memory_needed(self, parameters: int, activations: int) -> int:
        """A low estimate of one rank's bytes, for weights, gradients, one moment and the rest."""
        cfg = self.cfg
        # Bytes for each parameter.
        weight_and_gradient: float = 4 if cfg.master_weights else 8
        state: float = 4 if cfg.master_weights else 0
        if cfg.offload == "none" or self.device.type != "cuda":
            state += DTYPES[cfg.first_moment_dtype].itemsize
        if cfg.zero_stage >= 1:
            state /= self.size
        if cfg.zero_stage >= 2:
            weight_and_gradient /= self.size

        activations //= self.size
        if cfg.activation_checkpointing:
            activations //= getattr(cfg, "n_layer", 1)
        return int((weight_and_gradient + state) * parameters) + self.dtype.itemsize * activations
