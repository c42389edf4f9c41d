"""Build the optimizer that the settings name."""

from collections.abc import Callable
from typing import Any

import torch

from nanokimi.errors import UserError


def build(cfg: Any, groups: list[dict], create: Callable[..., Any]) -> torch.optim.Optimizer:
    """`create(groups, "muon" | "adamw", **args)` makes one of ours."""
    try:
        return create(groups, cfg.optimizer, **cfg.optimizer_args)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer={cfg.optimizer}: {error}") from None
