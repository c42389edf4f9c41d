"""A checkpoint's probe: a few of its logits, by which a change to the model's code shows.

Probes are computed on the CPU in fp32, from the weights as they are saved. So neither the device,
the precision nor the sharding of a run moves them.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanokimi.plugins.models import seeded

MAX_TOKENS = 256
KEPT_POSITIONS = 8
KEPT_COLUMNS = 16
TOLERANCE = 2e-4  # of the largest logit. Another CPU's rounding is about a hundredth of that
TIE_WIDTH = 1e-6  # router scores this close may come in either order, by rounding alone
TIE_BREAKS = 8


@dataclass
class Probe:
    tokens: list[int]
    logits: list[list[float]]  # at evenly spaced positions, for evenly spaced ids

    def matches(self, logits: Tensor) -> bool:
        """For all the logits of the tokens: (len(tokens), vocab_size)."""
        expected = torch.tensor(self.logits)
        found = thin_out(logits)
        if found.shape != expected.shape:
            return False
        return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def fixed_tokens(vocab_size: int, block_size: int) -> list[int]:
    return random.Random(0).choices(range(vocab_size), k=min(block_size, MAX_TOKENS))


def of_logits(tokens: list[int], logits: Tensor) -> Probe:
    return Probe(tokens, thin_out(logits).tolist())


def of_model(model: nn.Module, vocab_size: int, block_size: int) -> Probe:
    tokens = fixed_tokens(vocab_size, block_size)
    return of_logits(tokens, logits_of(model, torch.tensor([tokens]))[0])


def loss_on(model: nn.Module, tokens: np.ndarray, block_size: int) -> float:
    """A quick estimate, from eight short windows."""
    length = min(64, block_size)
    starts = np.linspace(0, len(tokens) - length - 1, 8).astype(np.int64)
    rows = torch.tensor(tokens[starts[:, None] + np.arange(length + 1)].astype(np.int64))
    return float(F.cross_entropy(logits_of(model, rows[:, :-1]).mT, rows[:, 1:]))


def thin_out(logits: Tensor) -> Tensor:
    n_positions, vocab_size = logits.shape
    positions = torch.linspace(0, n_positions - 1, min(n_positions, KEPT_POSITIONS)).long()
    columns = torch.linspace(0, vocab_size - 1, min(vocab_size, KEPT_COLUMNS)).long()
    return logits[positions][:, columns].float()


def tie_breaks(biases: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    """The routers' biases, then nudged: another expert on a tie is no change to the model."""
    yield biases
    generator = torch.Generator().manual_seed(0)
    for _ in range(TIE_BREAKS if biases else 0):
        yield {
            name: bias + TIE_WIDTH * torch.randn(bias.shape, generator=generator)
            for name, bias in biases.items()
        }


@torch.no_grad()
def logits_of(model: nn.Module, idx: Tensor) -> Tensor:
    """A model that draws random numbers even in eval mode gets the same ones each time."""
    with seeded(0):
        return model.eval()(idx)[0].float()
