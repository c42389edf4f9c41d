"""How earlier releases read a dataset's files. Their runs resume on those tokens.

The first release read every file as plain text or JSON Lines, and this does so again. The second
differs from today's only where it misread a file, so its tokens are only looked up in the cache.
"""

import codecs
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, TextIO

from nanokimi.errors import UserError
from nanokimi.util.text import decoding, named_codec
from nanokimi.util.text import is_binary as looks_binary

from . import sources
from .formats import ENCODING_REMEDY, Source, decompressing, identify, layout
from .json_files import parse_lines
from .records import DEFAULT_FIELD, MAX_RECORD, Unreadable, document_of

CHUNK = 1 << 16  # characters read at a time
MAX_LINE = MAX_RECORD
BOMS = {  # UTF-32 comes first, because its little-endian mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def as_text(head: bytes, encoding: str) -> str:
    """The start of a file decoded, or nothing if it is not text in this encoding."""
    with suppress(UnicodeError):
        text = codecs.getincrementaldecoder(encoding)().decode(head)  # it may end mid-character
        return "" if looks_binary(text) else text
    return ""


def detect_encoding(path: Path, fallback: str) -> str | None:
    """The Unicode encoding that a file shows, else `fallback`. None if it is not text."""
    with open(path, "rb") as file:
        head = file.read(CHUNK)
    for encoding, marks in BOMS.items():
        if head.startswith(marks):
            return encoding
    if not as_text(head, "utf-8"):
        for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
            if re.search("[ \r\n]", as_text(head, encoding)):  # these give the byte order away
                return encoding
    elif fallback != "utf-8":  # a folder may mix UTF-8 with older files: garble neither
        with suppress(UnicodeError), open(path, encoding="utf-8") as text:
            if sum(not chunk.isascii() for chunk in read_chunks(text)):  # reads to the end
                return "utf-8"
    return None if looks_binary(head.decode(fallback, "replace")) else fallback


def is_json_lines(path: Path, encoding: str) -> bool:
    if path.suffix.lower() == ".json":  # records are; a project's settings files are plain text
        with open(path, encoding=encoding, errors="replace") as file:
            return bool(re.match(r'\{ ?"|\[\s*\{', file.read(80)))
    return path.suffix.lower() in (".jsonl", ".ndjson")


def open_text(path: Path, encoding: str) -> AbstractContextManager[TextIO]:
    return decoding(path.open("rb"), encoding, path, ENCODING_REMEDY)


def read_chunks(file: TextIO) -> Iterator[str]:
    return iter(lambda: file.read(CHUNK), "")


def read_records(file: TextIO, field: str) -> Iterator[str]:
    """The text of each line of a JSON Lines file. No chat stands in for a null."""
    for where, record in parse_lines(file, Path(file.name)):
        if isinstance(record, dict) and field in record:
            record = {field: record[field]}
        yield document_of(record, field, where)


class Corpus(sources.Corpus):
    """As the first release read it."""

    def __init__(self, dataset: str, paths: list[Path], encoding: str, text_field: str) -> None:
        named_codec(encoding)  # refuses an unknown one
        found = []
        for path in paths:
            if codec := detect_encoding(path, "utf-8" if encoding == "auto" else encoding):
                found.append(Source(path, "jsonl" if is_json_lines(path, codec) else "text", codec))
        self._open(dataset, found, text_field)

    def _layout(self, source: Source) -> object:
        return source.format == "jsonl"

    def _documents(self, number: int, raw: IO[bytes]) -> Iterator[str]:
        source = self.sources[number]
        with decoding(raw, source.codec, source.path, ENCODING_REMEDY) as file:
            is_plain = source.format == "text"
            yield from read_chunks(file) if is_plain else read_records(file, self.text_field)


class SecondCorpus(sources.Corpus):
    """As the second release knew it in the cache."""

    def __init__(self, dataset: str, paths: list[Path], encoding: str, text_field: str) -> None:
        found = []
        for path in paths:
            with suppress(Unreadable):
                found.append(identify(path, encoding, text_field))
        kept = [source for source in found if source.codec or source.format == "parquet"]
        self._open(dataset, kept, text_field)

    def _layout(self, source: Source) -> object:
        with open(source.path, "rb") as raw, decompressing(raw, source.path) as file:
            start = file.read(256).decode(source.codec or "ascii", "replace")
        is_of_lists = source.format == "json" and re.match(r"\s*\[\s*\[", start)
        if source.format in ("text", "binary") or is_of_lists:
            return False
        is_any_field = source.format == "jsonl" and self.text_field != DEFAULT_FIELD
        return is_any_field or layout(source, self.text_field, version=2)

    def _documents(self, number: int, raw: IO[bytes]) -> Iterator[str]:
        raise UserError(f"the second release's tokens of {self.name} are not in the cache")
