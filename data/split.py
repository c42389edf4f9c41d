"""Which text validates: a fair sample that training never sees, or the end, as in nanoGPT.

Every choice is made by hashes of the text. So it is the same on any machine, and copies of
a passage land on one side.
"""

import hashlib
import random
import re
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from .cache import Spool
from .documents import Chunk

SPLITS = ("spread", "end", "all")  # "all" is for evaluating: nothing trains
MAX_VAL = 2_000_000  # characters, so that evaluating stays quick
N_PIECES = 32  # that validate, where there are too few documents
SHORTEST_PIECE = 200  # characters, on average; less in a text of a page or two
MOST_CANDIDATES = 4_000_000  # characters that are held in memory to choose from
MOST_SHUFFLED = 4_000_000  # characters that are shuffled in memory at a time
MOST_PILES = 200  # open files
# A line or, of a paragraph without line ends, a sentence, or else some words.
LINE = re.compile(r".{0,200}\n|.{0,200}?(?:[.!?] |[。！？])|.{0,200} |.{1,200}")
PASSAGE = 64  # characters

Sided = tuple[str, int, str]  # "train" or "val", and a chunk


class Piece(NamedTuple):
    """Text that goes to one side, with all others of its key. Without a key, it trains."""

    document: int
    text: str
    key: int | None


def split(text: Spool[Chunk], length: int, how: str, folder: Path) -> tuple[str, Iterator[Sided]]:
    """What is held out, in words, and the text with its sides. `folder` is for scratch files."""
    n_val = min(length - length * 9 // 10, MAX_VAL)
    if how == "all":
        return "everything", at_the_end(text, n_train=0)
    if how == "end":
        return "the end", at_the_end(text, length - n_val)

    long = {document: n for document, n in document_lengths(text) if n > n_val / 2}
    has_enough_documents = sum(long.values()) < length / 3
    mixed = Spool(folder / "mixed", shuffled(text, length, set(long), folder))
    if has_enough_documents:
        pieces = Spool(folder / "pieces", whole_documents(mixed, set(long)))
    else:
        piece_length = max(n_val / N_PIECES, min(SHORTEST_PIECE, n_val / 4))
        pieces = Spool(folder / "pieces", cut_into_pieces(mixed, piece_length))

    held = choose(pieces, length, n_val, n_strata=1 if has_enough_documents else N_PIECES // 2)
    if not held:  # the text is one line, or a few that repeat
        return "the end", at_the_end(mixed, length - n_val)
    sided = (("val" if key in held else "train", number, part) for number, part, key in pieces)
    return "whole documents" if has_enough_documents else "pieces from all over", sided


def at_the_end(text: Iterable[Chunk], n_train: int) -> Iterator[Sided]:
    for document, chunk in text:
        train = chunk[:n_train]
        val = chunk[n_train:]
        if train:
            yield "train", document, train
        if val:
            yield "val", document, val
        n_train -= len(train)


def by_document(text: Iterable[Chunk]) -> Iterator[tuple[int, Iterator[str]]]:
    for document, chunks in groupby(text, itemgetter(0)):
        yield document, map(itemgetter(1), chunks)


def document_lengths(text: Iterable[Chunk]) -> Iterator[tuple[int, int]]:
    return ((document, sum(map(len, chunks))) for document, chunks in by_document(text))


def shuffled(text: Iterable[Chunk], length: int, long: set[int], folder: Path) -> Iterator[Chunk]:
    """The long documents, then the others in random order, so that a model cannot learn theirs.

    As with cards: deal them to piles at random, then shuffle each pile.
    """
    draw = random.Random(0).random  # the one method that Python promises never to change
    n_piles = min(1 + length // MOST_SHUFFLED, MOST_PILES)
    piles = [Spool[tuple[str, int]](folder / f"pile-{number}") for number in range(n_piles)]
    for document, chunks in by_document(text):
        if document in long:
            yield from ((document, chunk) for chunk in chunks)
        else:
            piles[int(draw() * n_piles)].write(("".join(chunks), document))
    for pile in piles:
        for whole, document in sorted(sorted(pile), key=lambda _: draw()):
            yield document, whole


def whole_documents(text: Iterable[Chunk], long: set[int]) -> Iterator[Piece]:
    """One that is too long to validate trains. The others come in one chunk."""
    for document, chunk in text:
        yield Piece(document, chunk, None if document in long else key_of(LINE.findall(chunk)))


def cut_into_pieces(text: Iterable[Chunk], piece_length: float) -> Iterator[Piece]:
    """A line's own hash says if a piece ends with it, so any copy of a passage is cut alike."""
    for document, chunks in by_document(text):
        lines = []
        length = 0
        for line in (line for chunk in chunks for line in LINE.findall(chunk)):
            lines.append(line)
            length += len(line)
            if score(line) < 1 / piece_length or length > 16 * piece_length:
                yield Piece(document, "".join(lines), key_of(lines))
                lines = []
                length = 0
        if lines:
            yield Piece(document, "".join(lines), key_of(lines))


def score(line: str) -> float:
    """A random number that the line decides. It is below p with probability p times its length."""
    words = line.strip()
    return zlib.crc32(words.encode()) / 2**32 / len(words) if words else 1


def key_of(lines: list[str]) -> int:
    """The hash of the line with the lowest score, which near copies share too (MinHash)."""
    line = min(lines, key=score).strip()
    return int.from_bytes(hashlib.blake2b(line.encode(), digest_size=8).digest(), "big")


def choose(pieces: Spool[Piece], length: int, n_val: int, n_strata: int) -> set[int]:
    """The keys that validate, or none if no choice comes to half of n_val characters.

    Each of n_strata stretches of the text gives its share, so that none counts for too much.
    """
    highest_key = 2**64 * MOST_CANDIDATES // length
    lengths = Counter[int]()
    candidates: dict[int, str] = {}
    for _, text, key in pieces:
        if key is not None and key < highest_key:
            lengths[key] += len(text)
            candidates.setdefault(key, text)
    copied = copied_elsewhere(candidates, pieces)

    held = set()
    n_held = 0

    def fill(keys: Iterable[int], quota: float) -> None:
        nonlocal n_held
        for key in keys:
            if key not in held and n_held + lengths[key] / 2 <= quota:
                held.add(key)
                n_held += lengths[key]

    # Avoid those that training would see anyway, and those that would fill the split alone.
    suitable = {key for key in lengths if key not in copied and lengths[key] <= n_val / 4}
    for number, keys in enumerate(strata(lengths, n_strata), start=1):
        fill(sorted(keys & suitable), n_val * number / n_strata)
    if n_held < 0.8 * n_val:
        fill(sorted(lengths, key=lambda key: (key in copied, key)), n_val)
    return held if n_held >= n_val / 2 else set()


def strata(lengths: Counter[int], n_strata: int) -> list[set[int]]:
    """The keys of consecutive stretches of equal length."""
    found: list[set[int]] = [set() for _ in range(n_strata)]
    total = lengths.total()
    position = 0
    for key, length in lengths.items():
        found[position * n_strata // total].add(key)
        position += length
    return found


def copied_elsewhere(candidates: dict[int, str], pieces: Spool[Piece]) -> set[int]:
    """The keys of those of which a fifth also stands in a piece with another key."""
    owners = {passage: key for key, text in candidates.items() for passage in passages(text)}
    shared: set[str] = set()
    for _, text, key in pieces:
        shared.update(passage for passage in passages(text) if owners.get(passage, key) != key)
    copied = set()
    for key, text in candidates.items():
        own = passages(text)
        if sum(passage in shared for passage in own) > len(own) / 5:
            copied.add(key)
    return copied


def passages(text: str) -> list[str]:
    """Runs of lines that are too long to recur by chance, one from each line on."""
    found = []
    passage: deque[str] = deque()
    length = 0
    for line in filter(None, map(str.strip, LINE.findall(text))):
        passage.append(line)
        length += len(line)
        while length >= PASSAGE:
            found.append("".join(passage))
            length -= len(passage.popleft())
    return found
