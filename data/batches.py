"""Tokens to batches. A row is block_size + 1 tokens: inputs row[:-1], targets row[1:]."""

import math
from functools import lru_cache

import numpy as np


def train_batch(tokens: np.ndarray, block_size: int, rows: int, seed: int, step: int) -> np.ndarray:
    """The rows of a step, counted from 1.

    An epoch cuts the text into windows from a random offset and visits each once, in random
    order. That learns faster than independent draws, which miss a third of the text each epoch.
    """
    n_windows = max(1, len(tokens) // block_size - 1)
    slack = len(tokens) - n_windows * block_size
    starts = []
    for row in range((step - 1) * rows, step * rows):
        epoch, position = divmod(row, n_windows)
        offset, order = epoch_plan(seed, epoch, n_windows, slack)
        starts.append(offset + order[position] * block_size)
    index = np.add.outer(starts, np.arange(block_size + 1))  # (rows, block_size + 1)
    return tokens[index].astype(np.int64)


@lru_cache(maxsize=1)
def epoch_plan(seed: int, epoch: int, n_windows: int, slack: int) -> tuple[int, np.ndarray]:
    """Where an epoch's first window starts, and the order in which it visits the windows."""
    rng = np.random.default_rng((seed, epoch))
    offset = int(rng.integers(slack))
    order = rng.permutation(n_windows)
    return offset, order


def val_windows(
    tokens: np.ndarray, block_size: int, max_tokens: int = 0, n_shared: int = 0
) -> np.ndarray:
    """Windows in which every token but the first is a target, and each shares its first n_shared
    with the one before. The last is padded with -1. With max_tokens, an evenly spaced choice."""
    starts = np.arange(0, max(1, len(tokens) - 1 - n_shared), block_size - n_shared)
    if 0 < max_tokens < len(tokens):
        n_windows = min(len(starts), math.ceil(max_tokens / (block_size - n_shared)))
        starts = starts[np.arange(n_windows) * len(starts) // n_windows]
    index = np.add.outer(starts, np.arange(block_size + 1))
    windows = tokens.take(index, mode="clip").astype(np.int64)
    return np.where(index < len(tokens), windows, -1)
