"""Tokens to batches. A row is block_size + 1 tokens: inputs row[:-1], targets row[1:]."""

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
    for i in range((step - 1) * rows, step * rows):
        offset, order = epoch_plan(seed, i // n_windows, n_windows, slack)
        starts.append(offset + order[i % n_windows] * block_size)
    return tokens[np.add.outer(starts, np.arange(block_size + 1))].astype(np.int64)


@lru_cache(maxsize=1)
def epoch_plan(seed: int, epoch: int, n_windows: int, slack: int) -> tuple[int, np.ndarray]:
    rng = np.random.default_rng((seed, epoch))
    return int(rng.integers(slack)), rng.permutation(n_windows)


def val_windows(tokens: np.ndarray, block_size: int, max_tokens: int = 0) -> np.ndarray:
    """Consecutive windows in which every token but the first is a target once; the last is
    padded with -1. With max_tokens, an evenly spaced choice of them."""
    starts = np.arange(0, len(tokens) - 1, block_size)
    if 0 < max_tokens < len(tokens):
        keep = -(-max_tokens // block_size)
        starts = starts[np.arange(keep) * len(starts) // keep]
    index = np.add.outer(starts, np.arange(block_size + 1))
    return np.where(index < len(tokens), tokens.take(index, mode="clip").astype(np.int64), -1)
