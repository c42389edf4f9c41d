"""Refuse a model that sees later tokens: its loss would beat any baseline, and mean nothing."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nanokimi.errors import UserError
from nanokimi.notes import note
from nanokimi.plugins.models import seeded
from nanokimi.run import probe

LEAK_TOLERANCE = 1e-3  # of the largest logit. Rounding, as experts' batches change, is far less


def check(model: nn.Module, vocab_size: int, block_size: int) -> None:
    """The model is a copy on the CPU, which this spoils."""
    length = min(block_size, probe.MAX_TOKENS)
    try:
        with seeded(0):
            randomize(model)
            check_dropout(model, vocab_size, length)
            mode = leaking_mode(model, vocab_size, length)
    except Exception as error:  # a model may need a larger batch, or gradients
        note(f"could not check that the model is causal: {error!r}")
        return
    if mode:
        raise UserError(
            f"the model is not causal: in {mode} mode, changing later tokens moves earlier logits, "
            "so its loss would mean nothing. Check its masks, and what pools or shifts positions"
        )


@torch.no_grad()
def check_dropout(model: nn.Module, vocab_size: int, length: int) -> None:
    idx = torch.randint(vocab_size, (1, length))
    state = torch.get_rng_state()
    model.eval()(idx)
    if not torch.equal(torch.get_rng_state(), state):
        note(
            "the model draws random numbers in evaluation mode. If that is dropout, its validation "
            "loss is too high: apply it only if self.training"
        )


def leaking_mode(model: nn.Module, vocab_size: int, length: int) -> str | None:
    for mode in ("evaluation", "training"):
        model.train(mode == "training")
        # Once may be rounding that breaks a tie between experts. Twice is not.
        if all(sees_ahead(model, vocab_size, length) for _ in range(2)):
            return mode
    return None


def randomize(model: nn.Module) -> None:
    """An output projection that starts at zero would hide a leak before it."""
    weights = {}
    for name, p in model.named_parameters(remove_duplicate=False):
        if p.is_floating_point():
            noise = torch.randn(p.shape, dtype=p.dtype)
            weights[name] = noise / p.size(-1) ** 0.5 if p.ndim >= 2 else 1 + noise / 10
    model.load_state_dict(weights, strict=False, assign=True)


def sees_ahead(model: nn.Module, vocab_size: int, length: int) -> bool:
    tokens = torch.randint(vocab_size, (1, length + 1))
    others = (tokens + torch.randint(1, max(2, vocab_size), tokens.shape)) % vocab_size
    expected = repeatable_logits(model, tokens)

    def moves(cut: int) -> bool:
        changed = torch.cat([tokens[:, :cut], others[:, cut:]], 1)
        difference = (repeatable_logits(model, changed) - expected)[:cut]
        return bool(difference.abs().max() > LEAK_TOLERANCE * expected.abs().max())

    cuts = {max(1, length // 2 - 1), max(1, length - 1)}  # seldom the edge of a chunk
    # The last cut changes nothing. If the logits move even then, the model counts its calls.
    return any(map(moves, cuts)) and not moves(length + 1)


@torch.no_grad()
def repeatable_logits(model: nn.Module, tokens: Tensor) -> Tensor:
    """(T, vocab_size). Each call starts from the same buffers and the same random numbers."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    idx = tokens[:, :-1]
    with seeded(0), WithoutDropout():
        logits = model(idx, tokens[:, 1:])[0] if model.training else None
        if logits is None or logits.shape[:-1].numel() != idx.numel():  # a fused loss keeps none
            logits = model(idx)[0]
    for name, buffer in model.named_buffers():
        buffer.data = buffers.get(name, buffer)
    return logits.flatten(0, -2).float()


class WithoutDropout(TorchFunctionMode):
    """Inside an expert, even a seeded mask would move with the later tokens' routing."""

    def __torch_function__(
        self, func: Callable, types: object, args: Sequence = (), kwargs: dict | None = None
    ) -> object:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))
