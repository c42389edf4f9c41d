"""Where a run happens: on one device, or as one rank of several."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nanokimi.backend import why_no_kernel
from nanokimi.device import pick_device, pick_dtype
from nanokimi.errors import UserError


class World:
    """One process on one device."""

    rank, size = 0, 1

    def __init__(self, cfg: Any) -> None:
        self.device = pick_device(cfg.device)
        self.dtype = pick_dtype(cfg.dtype, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        if cfg.backend == "triton" and (reason := why_no_kernel(self.device)):
            raise UserError(f"backend=triton cannot run: {reason}. Use backend=auto or torch")

    def autocast(self) -> torch.autocast:
        half = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if half else None, enabled=half)

    def micro_batches(self, rows: np.ndarray, batch_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's rows as inputs and targets on the device, batch_size at a time."""
        for part in torch.from_numpy(rows).split(batch_size):
            if self.device.type == "cuda":  # from pinned memory, the copy does not wait
                part = part.pin_memory().to(self.device, non_blocking=True)
            part = part.to(self.device)
            yield part[:, :-1].clamp(min=0), part[:, 1:].contiguous()  # -1 pads the last window

    def sum(self, value: Tensor) -> Tensor:
        """The sum over the ranks."""
        return value

    def clip_grad_norm(self, model: nn.Module, max_norm: float = math.inf) -> Tensor:
        return nn.utils.clip_grad_norm_(model.parameters(), max_norm)

    def memory_needed(self, parameters: int, activations: int) -> int:
        """Bytes for weights, gradients and one moment, and for that many activations."""
        return 12 * parameters + self.dtype.itemsize * activations


def join(cfg: Any) -> World:
    return World(cfg)
