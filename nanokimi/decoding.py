"""Bytes to text, in the same way for datasets, prompt files and config files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

import chardet

from nanokimi.errors import UserError

BLOCK = 1024  # bytes
SAMPLE = 2 << 20  # as many as chardet gets


class Binary(UserError):
    """A file that is no text."""


def read_text(path: Path) -> str:
    """The whole of a small file."""
    return text_of_bytes(path.read_bytes(), path)


def text_of_bytes(content: bytes, path: Path) -> str:
    file = io.BytesIO(content)
    with decoded(file, path, detect_encoding(file, path)) as text:
        return text.read()


def detect_encoding(file: IO[bytes], path: Path, named: str = "auto") -> str:
    """A Unicode file keeps its own, so that a folder can mix those with one that is named."""
    if not hasattr(chardet, "EncodingEra"):  # Colab imports its own before any pip install
        raise UserError(
            f"Python has loaded chardet {chardet.__version__}, which is too old: "
            "pip install -U chardet, then restart Python or the notebook's runtime"
        )
    opening = file.read(BLOCK)
    file.seek(0)
    # Encodings differ only beyond ASCII, and chardet judges by the start of what it gets.
    blocks = iter(lambda: file.read(BLOCK), b"")
    first = next((n for n, block in enumerate(blocks) if not block.isascii()), 0)
    file.seek(BLOCK * max(0, first - 1))  # the block before it tells the language
    sample = file.read(SAMPLE)
    file.seek(0)
    encoding = chardet.detect(sample, max_bytes=SAMPLE, prefer_superset=True)["encoding"]

    # A compiled or pickled string reads as text, but for the zeros in its header.
    if encoding is None or opening.decode(encoding, "replace").count("\0") > 1:
        raise Binary(
            f"{path} is binary, not text. Unpack it, or save it as plain text or CSV; "
            "if it is text already, give its --encoding, such as utf-8."
        )
    if encoding.lower().startswith("utf"):
        return encoding
    if named != "auto":
        return named

    # One bad byte makes chardet rule out UTF-8, and any other encoding would garble the rest.
    as_utf8 = sample.decode("utf-8", "replace")
    n_beyond_ascii = len(as_utf8) - len(as_utf8.encode("ascii", "ignore"))
    if as_utf8.count("\ufffd") < n_beyond_ascii / 4:
        return "utf-8"  # so that decoding it names the byte
    return encoding


@contextmanager
def decoded(file: IO[bytes], path: Path, encoding: str) -> Iterator[TextIO]:
    """A file as a stream of text, with LF for every line end."""
    with io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeDecodeError as error:
            offset = file.tell() - len(error.object) + error.start
            nearby = error.object[max(0, error.start - 30) : error.end + 20]
            raise UserError(
                f"{path} is not valid {encoding} at byte {offset:,}, near {nearby!r}. "
                "Mend it there or, if all of it is in another encoding, give that as --encoding."
            ) from None
        except UnicodeError as error:  # as from utf-16 without a byte-order mark
            raise UserError(f"{path} is not valid {encoding}: {error}. Check --encoding.") from None
