"""Change how the model's blocks run, from outside: recomputed, or from bf16 weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def prepare(model: Any, cfg: Any, dtype: torch.dtype) -> None:
    if cfg.master_weights and dtype == torch.float32:
        for module in (model.embed, *model.blocks, model.norm, model.head):
            compute_in_fp32(module)
    elif cfg.master_weights:  # the residual stream stays in fp32, as it does under autocast
        model.embed.register_forward_hook(lambda module, args, x: x.float())
    if cfg.activation_checkpointing:
        for block in model.blocks:
            if cfg.compile:  # model.compile() stops at the checkpoint
                block.forward = torch.compile(block.forward)
            recompute(block)


@contextmanager
def standing_in(modules: list[nn.Module], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """For a moment, these modules' code finds make(p) wherever it reads a parameter p."""
    found = [
        (owner, name, p)
        for module in modules
        for owner in module.modules()
        for name, p in owner.named_parameters(recurse=False)
    ]
    for owner, name, p in found:
        vars(owner)[name] = make(p)  # a plain attribute hides a parameter of the same name
    try:
        yield
    finally:
        for owner, name, _ in found:
            del vars(owner)[name]


def compute_in_fp32(module: nn.Module) -> None:
    """Widen bf16 weights for each use. On most CPUs, bf16 products are many times slower."""
    forward = module.forward

    @torch.compiler.disable
    def widened(*args: Any) -> Tensor:
        with standing_in([module], Tensor.float):
            return forward(*args)

    module.forward = widened  # type: ignore[method-assign]


def recompute(block: nn.Module) -> None:
    """Activation checkpointing: keep only the block's input, and run it again going backward."""
    forward = block.forward

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), leaving_no_trace(block)

    @torch.compiler.disable
    def checkpointed(*args: Any) -> Tensor:
        if not torch.is_grad_enabled():
            return forward(*args)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts)

    block.forward = checkpointed  # type: ignore[method-assign]


@contextmanager
def leaving_no_trace(module: nn.Module) -> Iterator[None]:
    """Put the buffers back afterwards, or the experts' load would be counted twice."""
    before = {buffer: buffer.clone() for buffer in module.buffers()}
    try:
        yield
    finally:
        for buffer, value in before.items():
            buffer.copy_(value)
