"""One process on one device: what train.py's `world` is without torchrun."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi.device import pick_device, pick_dtype
from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.scale import blocks
from nanokimi.scale.after_step import wrap_after_step
from nanokimi.scale.launch import under_torchrun
from nanokimi.scale.machine import Machine
from nanokimi.scale.masters import MasterWeights
from nanokimi.scale.moments import DTYPES, Moments
from nanokimi.scale.optimizers import is_ours, parts
from nanokimi.scale.placement import Placement
from nanokimi.scale.sparse import RowAdagrad, sparse_embeddings

# With these values, the optimizer keeps its state by itself.
PLAIN_STATE = {"first_moment_dtype": "float32", "second_moment_dtype": "float32", "offload": "none"}


class World(Placement):
    """By default, place is model.to(device), and place_optimizer and sum change nothing."""

    ranks_here = 1  # on this machine
    on_new_shape: Callable[[Tensor, Tensor], None] | None = None  # gets such a training batch first

    def __init__(self, machine: Machine, seed: int, tokens_per_pass: int) -> None:
        super().__init__(machine)
        self.seed = seed
        self.tokens_per_pass = tokens_per_pass
        self.device = self.pick_device(machine.device)
        self.dtype = pick_dtype(machine.dtype, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        self.shapes: set[torch.Size] = set()
        self.check_settings()

    def pick_device(self, name: str) -> torch.device:
        return pick_device(name)

    def check_settings(self) -> None:
        machine = self.machine
        if machine.master_weights and self.dtype == torch.float16:
            raise UserError(
                "master_weights keeps bf16 weights, which dtype=float16 cannot use: "
                "set dtype=bfloat16 or float32, or master_weights=false"
            )
        if machine.first_moment_dtype == "float8" and self.device.type == "mps":
            raise UserError("device=mps has no first_moment_dtype=float8: use bfloat16")
        if machine.offload != "none" and self.device.type != "cuda":
            self.note(
                f"offload={machine.offload} does nothing: the {self.device.type} uses host memory"
            )

    def note(self, message: str) -> None:
        """Say something once, however many ranks there are."""
        if self.is_main_process:
            note(message)

    def place(self, model: nn.Module) -> nn.Module:
        """Put the model on the device: all of it, or this rank's shard."""
        machine = self.machine
        self.model = model
        self.place_tables(model)
        compile_blocks = machine.compile
        if machine.master_weights and self.dtype == torch.float32:
            blocks.compute_in_fp32(model)
            compile_blocks = False
            if machine.compile:
                self.note("compile does nothing with master_weights in float32: use dtype=bfloat16")
        elif machine.master_weights:
            blocks.keep_residual_in_fp32(model, self.device)
        if machine.activation_checkpointing:
            blocks.checkpoint_blocks(model, compile_blocks)
        self.move(model)
        is_plain = self.size == 1 and not (machine.master_weights or self.is_sharded)
        if hasattr(model, "after_step") and not is_plain:
            wrap_after_step(model, self)
        return model

    def place_tables(self, model: nn.Module) -> None:
        """Where sparse gradients cannot work, make them dense, or else refuse."""
        embeddings = [module for module in sparse_embeddings(model) if module.weight.requires_grad]
        if embeddings and self.is_sharded:
            raise UserError(
                f"zero_stage={self.machine.zero_stage} cannot shard an embedding with sparse=True: "
                "use zero_stage=0 or 1"
            )
        if embeddings and (reason := self.why_dense()):
            self.note(f"sparse embeddings get dense gradients {reason}: the same rule, but slower")
            for embedding in embeddings:
                vars(embedding).update(sparse=False, was_sparse=True)

    def why_dense(self) -> str | None:
        if under_torchrun():
            return "under torchrun"
        if self.device.type not in ("cpu", "cuda"):
            return f"on device={self.device.type}"
        if self.machine.compile:
            return "with compile"
        if self.machine.master_weights:
            return "with master_weights"
        return None

    def move(self, model: nn.Module) -> None:
        model.to(self.device)

    def place_optimizer(self, optimizer: Optimizer) -> Optimizer:
        """Give the placed model's optimizer its way to keep state, and its master weights."""
        machine = self.machine
        changed = [name for name, plain in PLAIN_STATE.items() if getattr(machine, name) != plain]
        if changed:
            dtypes = machine.first_moment_dtype, machine.second_moment_dtype
            self.moments = Moments(*dtypes, machine.offload, self.seed, self.device)
            for part in parts(optimizer):
                if isinstance(part, RowAdagrad):  # which has no moments
                    continue
                if not is_ours(part):
                    raise UserError(
                        f"{changed[0]}={getattr(machine, changed[0])} needs optimizer=muon or "
                        "adamw: this one keeps its state its own way"
                    )
                self.moments.attach(part)
        if machine.master_weights and not self.is_sharded:  # a shard is its own master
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
        seed = hash((self.seed, step, self.rank))
        if self.device.type == "cpu":
            # torch.manual_seed also visits every other kind of device, for 3% of a small step.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def micro_batches(self, rows: np.ndarray) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows as inputs and targets on the device, a forward pass at a time."""
        size = self.micro_batch_size(rows)
        for start in range(0, len(rows), size):
            yield self.on_device(rows[start : start + size])

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The model's logits and loss, as the training loop gets them."""
        with self.autocast():
            return self.model(x, y)

    def micro_batch_size(self, rows: np.ndarray) -> int:
        """batch_size, or more if the rows are shorter than block_size."""
        context = rows.shape[1] - 1
        return self.tokens_per_pass // context

    def on_device(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        tokens = torch.from_numpy(rows)
        if self.device.type == "cuda":  # from pinned memory, the copy does not wait
            tokens = tokens.pin_memory().to(self.device, non_blocking=True)
        tokens = tokens.to(self.device)
        inputs = tokens[:, :-1].clamp(min=0)  # -1 pads the last window
        targets = tokens[:, 1:].contiguous()
        if self.on_new_shape and torch.is_grad_enabled() and inputs.shape not in self.shapes:
            self.shapes.add(inputs.shape)
            self.on_new_shape(inputs, targets)
        return inputs, targets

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

    def memory_needed(self, parameters: int, activations: int, n_layer: int) -> int:
        """A low estimate of one rank's bytes, for weights, gradients, one moment and the rest."""
        machine = self.machine
        # Bytes for each parameter.
        weight_and_gradient: float = 4 if machine.master_weights else 8
        state: float = 4 if machine.master_weights else 0
        if machine.offload == "none" or self.device.type != "cuda":
            state += DTYPES[machine.first_moment_dtype].itemsize
        if machine.zero_stage >= 1:
            state /= self.size
        if machine.zero_stage >= 2:
            weight_and_gradient /= self.size

        activations //= self.size
        if machine.activation_checkpointing:
            activations //= n_layer
        return int((weight_and_gradient + state) * parameters) + self.dtype.itemsize * activations
