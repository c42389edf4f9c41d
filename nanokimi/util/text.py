"""Bytes to text, in the same way for datasets, prompt files and config files."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

import chardet

from nanokimi.errors import UserError

SAMPLE_BYTES = 1 << 16
# Older encodings cannot be told apart reliably, so they are never guessed.
RECOGNISED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Those with no byte-order mark, each with its opposite.
UNMARKED = {
    "utf-16-le": "utf-16-be",
    "utf-16-be": "utf-16-le",
    "utf-32-le": "utf-32-be",
    "utf-32-be": "utf-32-le",
}
CONTROL = re.compile("[\0-\x07\x0e-\x1a]")  # less those that logs and manuals use


def read_text(path: Path, encoding: str = "auto") -> str:
    """The whole of a small file, with no byte-order mark and with LF for every line end."""
    try:
        file = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    codec = choose_codec(file, encoding)
    if codec is None:
        raise UserError(f"{path} is binary, not text. Save it as plain text in UTF-8.")
    with decoding(file, codec, path, remedy="Save it as UTF-8.") as text:
        return text.read()


def named_codec(encoding: str) -> str:
    """Python's name for `--encoding`: the codec of files that are not recognisably Unicode."""
    try:
        b"a".decode("utf-8" if encoding == "auto" else encoding, "replace")
    except (LookupError, ValueError):
        raise UserError(f"--encoding={encoding} is unknown. Try auto or cp1252.") from None
    return "utf-8" if encoding == "auto" else codecs.lookup(encoding).name


def choose_codec(file: IO[bytes], encoding: str) -> str | None:
    """The Unicode encoding that a file shows, else the named one. None if it is not text."""
    named = named_codec(encoding)
    sample = file.read(SAMPLE_BYTES)
    if named != "utf-8" and sample.isascii():
        # A folder may mix UTF-8 with older files, and the two differ only beyond ASCII.
        blocks = iter(lambda: file.read(SAMPLE_BYTES), b"")
        sample += next((block for block in blocks if not block.isascii()), b"")
    file.seek(0)

    result = chardet.detect(
        sample,
        include_encodings=RECOGNISED if named in UNMARKED else (*RECOGNISED, *UNMARKED),
        no_match_encoding="ascii",
        empty_input_encoding="ascii",
        compat_names=False,
    )
    shown = result["encoding"]
    codec = shown if shown and shown != "ascii" and result["confidence"] > 0.5 else named
    if shown is None and count_bad_bytes(sample, named) > 1:
        # None alone does not mean binary: chardet says it too of coloured logs, and of texts
        # that open like a known format ("BMW", "OTTO").
        return None
    if codec in UNMARKED and codec != named:
        # Spaces give the byte order away, which chardet mistakes in Hindi and Thai.
        # Token ids have none in either order.
        orders = [order for order in (codec, UNMARKED[codec]) if has_spaces(sample, order)]
        if not orders:
            return None
        codec = orders[0]
    if codec == "utf-8" and named != "utf-8" and not is_utf8_throughout(file):
        codec = named
    file.seek(0)
    return None if is_binary(sample.decode(codec, "replace")) else codec


def count_bad_bytes(sample: bytes, codec: str) -> int:
    return len(sample.decode(codec, "replace")) - len(sample.decode(codec, "ignore"))


def has_spaces(sample: bytes, codec: str) -> bool:
    return bool(re.search("[ \r\n]", sample.decode(codec, "replace")))


def is_binary(text: str) -> bool:
    """Text has a stray control character at most. One in twelve random bytes is one."""
    return len(CONTROL.findall(text)) > 1 + len(text) // 50


def is_utf8_throughout(file: IO[bytes]) -> bool:
    """Damage aside. The start of a file in an older encoding may be valid UTF-8 by chance."""
    try:
        for _ in codecs.iterdecode(iter(lambda: file.read(SAMPLE_BYTES), b""), "utf-8"):
            pass
    except UnicodeDecodeError as error:
        return is_mostly_utf8(file, file.tell() - len(error.object) + error.start)
    return True


@contextmanager
def decoding(file: IO[bytes], codec: str, path: Path, remedy: str) -> Iterator[TextIO]:
    """A file as a stream of text, with LF for every line end. `remedy` is for a wrong codec."""
    with io.TextIOWrapper(file, codec) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            offset = file.tell() - len(error.object) + error.start
            nearby = error.object[max(0, error.start - 30) : error.end + 20]
            place = f"at byte {offset:,}, near {nearby!r}"
            # Another codec would garble all the rest of such a file, so none may be suggested.
            if is_mostly_utf8(file, offset):
                raise UserError(
                    f"{path} is UTF-8, but cut short or damaged {place}. "
                    "Get a whole copy, or delete the damaged bytes."
                ) from None
            raise UserError(f"{path} is not valid {codec} {place}. {remedy}") from None
        except UnicodeError as error:
            raise UserError(f"{path} is not valid {codec}: {error}. {remedy}") from None


def is_mostly_utf8(file: IO[bytes], offset: int) -> bool:
    """Whether, around a bad byte, sound characters beyond ASCII far outnumber the bad bytes."""
    file.seek(max(0, offset - 16 * SAMPLE_BYTES))
    text = file.read(32 * SAMPLE_BYTES).decode("utf-8", "replace")
    n_bad = text.count("\ufffd")
    n_sound = len(text) - len(text.encode("ascii", "ignore")) - n_bad
    return n_sound > 2 * n_bad
