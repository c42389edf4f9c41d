"""Change how the model's blocks run, from outside: recomputed, or from bf16 weights."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nanokimi.errors import UserError


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The modules in model.blocks, each once. A model need not have any."""
    blocks = getattr(model, "blocks", None)
    if not isinstance(blocks, nn.ModuleList | nn.Sequential | list | tuple):
        return []
    return list(dict.fromkeys(blocks))


@contextmanager
def substitute_parameters(
    substitutes: Mapping[Tensor, Tensor], module: nn.Module
) -> Iterator[None]:
    """For a moment, the module's code finds substitutes[p] wherever it reads the parameter p."""
    hidden = []
    for owner in module.modules():
        for name, p in owner.named_parameters(recurse=False, remove_duplicate=False):
            if p in substitutes and name not in vars(owner):
                vars(owner)[name] = substitutes[p]  # a plain attribute hides the parameter
                hidden.append((owner, name))
    try:
        yield
    finally:
        for owner, name in hidden:
            del vars(owner)[name]


def compute_in_fp32(model: nn.Module) -> None:
    """Widen bf16 weights for each use. On most CPUs, bf16 products are many times slower."""
    blocks = find_blocks(model)
    for block in blocks:
        widen_weights(block)
    widen_weights(model, but_not=blocks)


# The wrappers are partials, since a deepcopy of a closure would go on using the original model.


def widen_weights(module: nn.Module, but_not: list[nn.Module] | None = None) -> None:
    skipped = set(nn.ModuleList(but_not).modules())
    owners = [owner for owner in module.modules() if owner not in skipped]
    uncompiled = torch.compiler.disable(forward_in_fp32)
    vars(module)["forward"] = partial(uncompiled, module, module.forward, owners)


def forward_in_fp32(
    module: nn.Module, forward: Callable, owners: list[nn.Module], *args: object, **kwargs: object
) -> object:
    widened: dict[Tensor, Tensor] = {}
    for owner in owners:
        widened |= {p: p.float() for p in owner.parameters(recurse=False)}
    with substitute_parameters(widened, module):
        return forward(*args, **kwargs)


def keep_residual_in_fp32(model: nn.Module, device: torch.device) -> None:
    """As it is under autocast with fp32 weights, where the embeddings start it in fp32."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(lambda module, args, x: x.float())
        if isinstance(module, nn.LayerNorm) and device.type != "cuda":
            widen_weights(module)  # only CUDA's autocast does this by itself


def checkpoint_blocks(model: nn.Module, compile_blocks: bool) -> None:
    blocks = find_blocks(model)
    if not blocks:
        raise UserError(
            "activation_checkpointing recomputes each layer in model.blocks, and this model has "
            "no `blocks`: give its nn.ModuleList that name, or set activation_checkpointing=false"
        )
    for block in blocks:
        forward = block.forward
        if compile_blocks and inspect.ismethod(forward):  # model.compile() stops at the checkpoint
            forward = partial(torch.compile(forward.__func__), block)
        vars(block)["forward"] = partial(torch.compiler.disable(recomputed), block, forward)


def recomputed(block: nn.Module, forward: Callable, *args: object, **kwargs: object) -> object:
    """Activation checkpointing: keep only the block's input, and run it again going backward."""

    def contexts() -> tuple[AbstractContextManager, AbstractContextManager]:
        return nullcontext(), restoring_buffers(block)  # for the first run, and for the second

    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)


@contextmanager
def restoring_buffers(module: nn.Module) -> Iterator[None]:
    """Around a pass that must not count, in the experts' load for one."""
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    try:
        yield
    finally:
        for name, value in before.items():
            # Through .data, since autograd refuses a saved tensor, a mask say, that was written to.
            module.get_buffer(name).data.copy_(value)
