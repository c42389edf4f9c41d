"""From a dataset's files to one stream of clean documents, however the files were saved."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from nanokimi.decoding import Binary
from nanokimi.errors import UserError
from nanokimi.files import file_hash, progress

from .folders import find_files
from .formats import open_texts, suffix_of
from .lists import is_sorted
from .records import NoText, listed

MODES = ("auto", "lines", "whole")
CHUNK = 1 << 16  # characters read at a time
MARKER = "<|endoftext|>"
MARKER_LINE = re.compile(r"^[ \t]*<\|endoftext\|>[ \t]*$", re.MULTILINE)

Chunk = tuple[int, str]  # the number of a document, and some of its text. It is never empty


class Corpus:
    """A dataset's files. read() streams their documents, and counts what it meets."""

    def __init__(
        self,
        dataset: str,
        encoding: str = "auto",
        text_field: str = "text",
        documents: str = "auto",
    ) -> None:
        if not text_field.strip():
            raise UserError("--text_field is empty. Name the column or field that holds the text.")
        if documents not in MODES:
            raise UserError(f"--documents={documents} is unknown. Choose from {', '.join(MODES)}.")
        self.name = dataset
        self.encoding = encoding if encoding == "auto" else codec_name(encoding)
        self.text_field = text_field
        self.mode = documents
        self.files = find_files(dataset)
        self.identity = self.identify()

        self.document = 0
        self.n_files = 0  # that were read
        self.plain_files: list[Path] = []  # of those, the ones that hold no records
        self.n_sorted = 0  # files of sorted lines
        self.listed_length = 0  # characters in documents that are lines
        self.skipped = Counter[str]()

    def identify(self) -> list[object]:
        """All that the documents depend on. Sizes and dates can lie, so this reads every byte."""
        names = [path.name if len(self.files) > 1 else suffix_of(path) for path in self.files]
        hashes = [file_hash(path) for path in self.files]
        return [self.encoding, self.text_field, self.mode, names, hashes]

    def read(self) -> Iterator[Chunk]:
        binary: dict[Path, UserError] = {}
        without_text: dict[Path, UserError] = {}
        with progress("reading", len(self.files), unit="files") as bar:
            for path in self.files:
                first_document = self.document
                try:
                    yield from self.read_file(path)
                except Binary as error:
                    binary[path] = error
                except NoText as error:
                    if self.document > first_document:  # a file is never read in part
                        raise
                    without_text[path] = error
                bar.update()

        # Source code comes with settings and test data. A dataset's README is no such excuse.
        has_records = self.n_files > len(self.plain_files)
        data = [path for path in without_text if not path.name.endswith("lock.json")]
        if without_text and not has_records and size(data) >= size(self.plain_files):
            raise without_text[max(without_text, key=lambda path: size([path]))]
        if binary and not self.n_files:
            raise next(iter(binary.values()))
        for kind, files in [("binary file(s)", binary), ("file(s) without text", without_text)]:
            names = listed((path.name for path in files), most=3)
            self.skipped[f"{kind}: {names}"] = len(files)
        if self.identify() != self.identity:
            raise UserError(f"{self.name} changed while it was being read. Run the command again.")

    def read_file(self, path: Path) -> Iterator[Chunk]:
        is_alone = len(self.files) == 1
        with open_texts(path, self.encoding, self.text_field, self.skipped, is_alone) as texts:
            for text in texts:
                if not isinstance(text, str):
                    self.plain_files.append(path)
                yield from self.cut(text, path)
        self.n_files += 1

    def cut(self, text: str | TextIO, path: Path) -> Iterator[Chunk]:
        """The documents of a record's text, or of a plain file."""
        by_line = self.mode == "lines"
        has_lines = not isinstance(text, str) or "\n" in text
        if isinstance(text, str):
            text = io.StringIO(text)
        elif self.mode == "auto" and self.may_be_a_list(path) and is_sorted(first_lines(text)):
            by_line = True
            self.n_sorted += 1

        for chunk in chunks_of(text):
            parts = [chunk] if self.mode == "whole" else between_markers(chunk)
            if by_line and has_lines:
                parts = [line.rstrip() for part in parts for line in part.split("\n")]
                self.listed_length += sum(map(len, parts))
            for number, part in enumerate(parts):
                if number:
                    self.document += 1
                if part:
                    yield self.document, part
        self.document += 1

    def may_be_a_list(self, path: Path) -> bool:
        """Among source code, sorted lines are a part of a program."""
        return len(self.files) == 1 or suffix_of(path) == ".txt"


def codec_name(encoding: str) -> str:
    try:
        b"a".decode(encoding, "replace")  # which refuses codecs that give no text, such as hex
    except (LookupError, ValueError):
        raise UserError(f"--encoding={encoding} is unknown. Try auto or cp1252.") from None
    return codecs.lookup(encoding).name


def size(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def chunks_of(text: TextIO) -> Iterator[str]:
    """Cut after a line's text, so that a marker and the line ends beside it stay together."""
    rest = ""
    while more := text.read(CHUNK) + text.readline(CHUNK):
        chunk = rest + more
        end = len(chunk.rstrip("\n").removesuffix(MARKER).rstrip("\n")) or len(chunk)
        yield chunk[:end]
        rest = chunk[end:]
    yield rest


def between_markers(text: str) -> list[str]:
    """The parts that lines of <|endoftext|> separate, without the line ends beside those."""
    parts = MARKER_LINE.split(text) if MARKER in text else [text]
    for i in range(len(parts) - 1):
        parts[i] = parts[i].rstrip("\n")
        parts[i + 1] = parts[i + 1].lstrip("\n")
    return parts


def first_lines(file: TextIO) -> list[str]:
    lines = file.read(4 * CHUNK).split("\n")
    file.seek(0)
    return lines
