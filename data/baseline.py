"""The loss that counting alone reaches on a dataset, to tell whether a model's loss is good."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nanokimi.errors import UserError

from . import kneser_ney
from .cache import cached
from .tokenizer import Tokenizer

MOST_COUNTED = 5_000_000  # bytes of the training split
MOST_SCORED = 1_000_000  # bytes of the validation split
N_PIECES = 50  # that stand for a longer split, evenly spaced
END_OF_TEXT = b"\xff"  # UTF-8 never has this byte


class Baseline(NamedTuple):
    bits_per_byte: float
    remark: str  # says so if only a part of the text was used


def kneser_ney_baseline(
    train: np.ndarray, val: np.ndarray, tokenizer: Tokenizer, is_list: bool
) -> Baseline:
    """As for a model, the end of a document costs bits, and is a byte only in a list."""
    counted, is_all_counted = as_bytes(train, tokenizer, MOST_COUNTED)
    scored, is_all_scored = as_bytes(val, tokenizer, MOST_SCORED)
    n_bytes = len(scored) if is_list else max(1, len(scored) - scored.count(END_OF_TEXT))

    key = [kneser_ney.ORDER, *(hashlib.sha256(text).hexdigest() for text in (counted, scored))]

    def count(entry: Path) -> None:
        (entry / "bits.txt").write_text(str(kneser_ney.bits(counted, scored)))

    try:
        folder, _ = cached("baselines", key, count)
        bits = float((folder / "bits.txt").read_text())
    except UserError:  # a full cache is no reason for a run to fail at its end
        bits = kneser_ney.bits(counted, scored)

    remarks = []
    if not is_all_counted:
        remarks.append(f"counted on {MOST_COUNTED // 10**6} MB of the training text")
    if not is_all_scored:
        remarks.append(f"scored on {MOST_SCORED // 10**6} MB of the validation text")
    return Baseline(bits / n_bytes, ", ".join(remarks))


def as_bytes(tokens: np.ndarray, tokenizer: Tokenizer, limit: int) -> tuple[bytes, bool]:
    """The tokens' text, and whether that is all of it. Past the limit, evenly spaced pieces."""
    spellings = [token or END_OF_TEXT for token in tokenizer.tokens]
    lengths = np.array([len(spelling) for spelling in spellings])
    is_whole = len(tokens) <= limit and lengths[tokens].sum() <= limit
    piece_size = limit if is_whole else limit // N_PIECES
    pieces = []
    for part in np.array_split(tokens, N_PIECES):
        ids = part[:piece_size].tolist()
        pieces.append(b"".join(map(spellings.__getitem__, ids))[:piece_size])
    return b"".join(pieces), bool(is_whole)
