"""ZeRO stages 2 and 3, on FSDP2: a rank has some rows of every weight, gradient and moment.

Stage 2 gathers the weights once for a whole step. Stage 3 gathers a block's for its forward
pass, releases them, and gathers them again for its backward pass.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.scale.blocks import find_blocks
from nanokimi.scale.moments import State
from nanokimi.scale.muon import cut_like, update_by_rows
from nanokimi.scale.optimizers import is_ours, parts
from nanokimi.scale.ranks import Ranks
from nanokimi.scale.unused import UnusedParameters

# These treat each number alone, so that some rows of a matrix are as good to them as all.
ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta", "Adagrad")


class Shards(Ranks):
    is_sharded = True
    in_a_pass = False
    unused: UnusedParameters | None = None

    def move(self, model: nn.Module) -> None:
        stage = self.machine.zero_stage
        for name, p in model.named_parameters():
            if p.ndim == 0:
                raise UserError(
                    f"zero_stage={stage} cuts parameters by rows, and {name} is a scalar: "
                    "give it the shape (1,), or use zero_stage=1"
                )
        blocks = untied_blocks(model)
        if stage == 3 and not blocks:
            self.note("zero_stage=3 acts as 2: the model has no `blocks` to gather one at a time")

        # The fp32 rows are the master weights: FSDP2 rounds them to bf16 as it gathers them.
        gathered_dtype = torch.bfloat16 if self.machine.master_weights else None
        policy = MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(self.device.type, (self.size,))
        self.units: list[FSDPModule] = []  # each is gathered as one, and the last is the model
        for module in (*blocks, model):  # one at a time, so the whole need never fit
            release = stage == 3 and module is not model
            unit = fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=release)
            unit.set_gradient_divide_factor(1)  # sum the ranks' gradients
            unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
            self.units.append(unit)
        model.register_forward_hook(self.after_forward)
        has_unused = self.trial_pass()
        self.reshard()
        if has_unused:
            self.unused = UnusedParameters(model, (*blocks, model))

    def place_optimizer(self, optimizer: Optimizer) -> Optimizer:
        elementwise = [getattr(torch.optim, name) for name in ELEMENTWISE]
        if not all(is_ours(part) or type(part) in elementwise for part in parts(optimizer)):
            raise UserError(
                f"this optimizer cannot run with zero_stage={self.machine.zero_stage}, "
                "which would show it only some rows of each matrix: use zero_stage=1"
            )
        optimizer = super().place_optimizer(optimizer)
        for muon in filter(is_ours, parts(optimizer)):
            update_by_rows(muon, self.moments)
        return optimizer

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        self.units[-1].set_reshard_after_backward(last or self.machine.zero_stage == 3)
        if self.unused:
            self.unused.before_pass()
        self.in_a_pass = True
        try:
            yield
        finally:
            self.in_a_pass = False
        if last:  # an evaluation has no backward pass to release the weights
            self.reshard()
        if last and torch.is_grad_enabled():
            self.handle_unused()

    def handle_unused(self) -> None:
        if self.unused:
            self.unused.drop_gradients(used_by_rank=self.gather(self.unused.used))
        else:
            trainable = [p for p in self.model.parameters() if p.requires_grad]
            self.refuse_unused({p for p in trainable if p.grad is None})

    def after_forward(self, *_: object) -> None:
        if not (self.in_a_pass or torch.is_grad_enabled()):  # nor has a call on its own
            self.reshard()

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def saves(self, p: Tensor) -> bool:
        return isinstance(p, nn.Parameter) or self.is_main_process

    def rows(self, p: Tensor) -> slice:
        height = math.ceil(len(p) / self.size)
        return slice(self.rank * height, (self.rank + 1) * height)

    def restore_state(self, p: Tensor, state: State) -> State:
        state = super().restore_state(p, state)
        return {name: cut_like(p, value) for name, value in state.items()}


def untied_blocks(model: nn.Module) -> list[nn.Module]:
    """A block that has a weight in common with another module is gathered with the whole model."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    untied = []
    for block in find_blocks(model):
        uses_inside = Counter(p for _, p in block.named_parameters(remove_duplicate=False))
        if all(uses[p] == count for p, count in uses_inside.items()):
            untied.append(block)
    return untied
