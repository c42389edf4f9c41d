"""What a copy of the released train.py calls in `scale` and on its `world`."""

import math
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from nanokimi.scale.launch import main_process_reports
from nanokimi.scale.tensors import full

if TYPE_CHECKING:
    from nanokimi.scale import World

one_voice = main_process_reports


class ReleasedMethods:
    scaler: torch.amp.GradScaler
    device: torch.device
    dtype: torch.dtype

    def adapt(self, optimizer: Optimizer) -> "Optimizer | LossScaled":
        self.optimizer = cast("World", self).place_optimizer(optimizer)
        if self.scaler.is_enabled():
            return LossScaled(self.optimizer, self.scaler)
        return self.optimizer

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> Tensor:
        """Returns the norm from before. A max_norm of 0 clips nothing."""
        self.scaler.unscale_(self.optimizer)
        return full(nn.utils.clip_grad_norm_(model.parameters(), max_norm or math.inf))


class LossScaled:
    """An optimizer whose step() goes through fp16's GradScaler."""

    def __init__(self, optimizer: Optimizer, scaler: torch.amp.GradScaler) -> None:
        self.optimizer = optimizer
        self.scaler = scaler

    def __getattr__(self, name: str) -> Any:
        return getattr(self.optimizer, name)

    def step(self) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()
