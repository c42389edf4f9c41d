"""What a sample may do next: it writes whole characters, and is steered out of loops."""

import codecs
import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

# Lengths of text are in characters. A space counts for little, so that indenting is no loop.
SPACE = 1 / 8
SHORTEST_PHRASE = 4
LONGEST_PHRASE = 24
MOST_SEARCHED = 1024  # tokens at the end of a sample


@dataclass
class Steering:
    """Changes the logits of the next token, given the tokens that one sample has drawn so far."""

    spellings: list[bytes]  # by token; end-of-text has none
    repetition_penalty: float
    opening: bytes = b""  # of the sample, before those tokens
    masks: dict[bytes, Tensor] = field(default_factory=dict)  # by the unfinished character

    def __call__(self, logits: Tensor, drawn: list[int]) -> Tensor:
        last_bytes = self.opening + b"".join(self.spellings[token] for token in drawn[-3:])
        unfinished = unfinished_character(last_bytes)
        if unfinished not in self.masks:
            is_broken = [not can_follow(unfinished, spelling) for spelling in self.spellings]
            self.masks[unfinished] = torch.tensor(is_broken, device=logits.device)
        logits = logits.masked_fill(self.masks[unfinished], -math.inf)

        if self.repetition_penalty > 1:
            for token, excess in repeats(drawn[-MOST_SEARCHED:], self.spellings).items():
                logits[token] -= excess * math.log(self.repetition_penalty)
        return logits


# ---- Whole characters ----


def unfinished_character(text: bytes) -> bytes:
    """The bytes at the end that begin a character of UTF-8 and do not complete it."""
    _, n_decoded = codecs.utf_8_decode(text, "ignore", False)
    return text[n_decoded:]


def can_follow(unfinished: bytes, spelling: bytes) -> bool:
    """Whether the text is still the start of valid UTF-8 with this token, and without U+FFFD."""
    if not spelling:
        return not unfinished
    joined = unfinished + spelling
    text, n_decoded = codecs.utf_8_decode(joined, "replace", False)
    # Python waits for the third byte of a surrogate, although none can make it valid.
    is_surrogate = b"\xed\xa0" <= joined[n_decoded:] <= b"\xed\xbf"
    return "\ufffd" not in text and not is_surrogate


# ---- Loops ----


def repeats(drawn: list[int], spellings: list[bytes]) -> dict[int, float]:
    """The tokens that would go on copying earlier text, and how far that copy is over its limit.

    A model that has repeated itself expects to do so again, so each copy makes the next likelier.
    The usual penalty, on every token that has come before, would punish all letters and common
    words. This one lets a phrase come again, and grows only once a copy is longer than a phrase
    or has begun to copy itself.
    """
    ends = [0.0]  # the length of the text before each token
    for token in drawn:
        ends.append(ends[-1] + length(spellings[token]))

    excesses: dict[int, float] = defaultdict(float)
    for source in range(1, len(drawn)):
        n_copied = 0
        while n_copied < source and drawn[source - 1 - n_copied] == drawn[-1 - n_copied]:
            n_copied += 1
        copied = ends[source] - ends[source - n_copied]
        distance = ends[-1] - ends[source]
        limit = min(max(distance, SHORTEST_PHRASE), LONGEST_PHRASE)
        if copied > limit:
            excesses[drawn[source]] = max(excesses[drawn[source]], copied - limit)
    return excesses


@cache
def length(spelling: bytes) -> float:
    """A character counts with its first byte, and end-of-text as a space."""
    first_bytes = [byte for byte in spelling or b" " if not 0x80 <= byte < 0xC0]
    return sum(SPACE if byte in b" \t\n" else 1 for byte in first_bytes)
