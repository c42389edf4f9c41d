"""Tokens as a reader sees them. A token is some bytes, which may be only part of a character."""

import codecs
from bisect import bisect_left
from itertools import groupby, islice
from typing import NamedTuple

SYMBOLS = {" ": "␣", "\n": "↵", "\t": "⇥"}
N_CODE_POINTS = 0x110000


class Character(NamedTuple):
    text: str
    positions: list[int]  # of the tokens that hold its bytes


def characters_of(tokens: list[bytes]) -> list[Character]:
    owners = (position for position, token in enumerate(tokens) for _ in token)  # one for each byte
    characters = []
    for char in b"".join(tokens).decode("utf-8", "surrogateescape"):
        own_bytes = char.encode("utf-8", "surrogateescape")
        positions = sorted(set(islice(owners, len(own_bytes))))
        characters.append(Character(own_bytes.decode("utf-8", "replace"), positions))
    return characters


def token_name(position: int, characters: list[Character]) -> str:
    touched = [character for character in characters if position in character.positions]
    parts = []
    for positions, group in groupby(touched, lambda character: character.positions):
        part = quoted("".join(character.text for character in group))
        if len(positions) > 1:
            part += f" (part {positions.index(position) + 1} of {len(positions)})"
        parts.append(part)
    return " + ".join(parts)


def guess_name(before: bytes, guess: bytes, text: str) -> str:
    """What a guess would spell after these bytes. `text` supplies the examples."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    decoder.decode(before)
    finished = decoder.decode(guess)
    begun, _ = decoder.getstate()
    parts = [quoted(finished)] if finished else []
    if begun:
        amount = "first byte" if len(begun) == 1 else f"first {len(begun)} bytes"
        parts.append(f"{amount} of {quoted(example(begun, text))} or the like")
    return " + ".join(parts)


def example(begun: bytes, text: str) -> str:
    """A character that starts with these bytes, from the text if it has one."""

    def utf8(code_point: int) -> bytes:
        return chr(code_point).encode("utf-8", "surrogatepass")

    first = bisect_left(range(N_CODE_POINTS), begun, key=utf8)  # UTF-8 keeps their order
    candidates = [*text, *filter(str.isprintable, map(chr, range(first, first + 64)))]
    return next((char for char in candidates if char.encode().startswith(begun)), "\ufffd")


def quoted(text: str) -> str:
    """Isolated, so that a script that runs from right to left does not reorder what is around."""
    shown = [SYMBOLS.get(c, c if c.isprintable() else f"<U+{ord(c):04X}>") for c in text]
    return f"“\N{FIRST STRONG ISOLATE}{''.join(shown)}\N{POP DIRECTIONAL ISOLATE}”"
