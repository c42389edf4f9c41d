"""ZeRO stages 2 and 3, on FSDP2: a rank has some rows of every weight, gradient and moment.

Stage 2 gathers the weights once for a whole step. Stage 3 gathers a block's for its forward
pass, releases them, and gathers them again for its backward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from nanokimi.errors import UserError
from nanokimi.scale import is_ours, parts
from nanokimi.scale.muon import cut_like, shard_muon
from nanokimi.scale.ranks import Ranks

# These treat each number alone, so that some rows of a matrix are as good to them as all.
ELEMENTWISE = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta", "Adagrad")


class Shards(Ranks):
    def move(self, model: Any) -> None:
        # The fp32 rows are the master weights: FSDP2 rounds them to bf16 as it gathers them.
        gathered = torch.bfloat16 if self.cfg.master_weights else None
        policy = MixedPrecisionPolicy(gathered, torch.float32, cast_forward_inputs=False)
        mesh = init_device_mesh(self.device.type, (self.size,))
        for module in (*model.blocks, model):  # one at a time, so the whole need never fit
            release = self.cfg.zero_stage == 3 and module is not model
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=release)

    def adapt(self, optimizer: Any) -> Any:
        known = [getattr(torch.optim, name) for name in ELEMENTWISE]
        if not all(is_ours(part) or type(part) in known for part in parts(optimizer)):
            raise UserError(
                f"optimizer={self.cfg.optimizer} cannot run with zero_stage={self.cfg.zero_stage}, "
                "which would show it only some rows of each matrix: use zero_stage=1"
            )
        optimizer = super().adapt(optimizer)
        for part in filter(is_ours, parts(optimizer)):
            shard_muon(part)
        return optimizer

    def add_masters(self, optimizer: Any) -> Any:
        return optimizer

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        self.model.set_reshard_after_backward(last or self.cfg.zero_stage == 3)
        yield
        if last:  # an evaluation has no backward pass to release the weights
            for module in (*self.model.blocks, self.model):
                module.reshard()

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> Tensor:
        norm: Any = super().clip_grad_norm(model, max_norm)
        return norm.full_tensor()

    def rows(self, p: Tensor) -> slice:
        height = -(-len(p) // self.size)
        return slice(self.rank * height, (self.rank + 1) * height)

    def stow(self, p: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        return {name: cut_like(p, value) for name, value in super().stow(p, state).items()}
