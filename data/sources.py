"""From what `--dataset` names to a stream of clean text, however the files were saved."""

import codecs
import json
import os
import re
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TextIO

from nanokimi.errors import UserError

from .cache import checksum, download, note, progress

SHAKESPEARE_URLS = [
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
]
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
CHUNK = 1 << 16  # characters read at a time
MAX_LINE = 1 << 24  # characters in a line of JSON, which has to be parsed whole
BOMS = {  # UTF-32 comes first, because its little-endian mark starts with UTF-16's
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def find_files(dataset: str) -> list[Path]:
    if dataset == "python":
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=os.fsencode)
    if dataset == "shakespeare":
        remedy = "Without a network, pass a copy of it, or any text, as --dataset=FILE."
        return [download("shakespeare.txt", SHAKESPEARE_URLS, SHAKESPEARE_SHA256, remedy)]
    path = Path(os.path.expanduser(dataset))
    if not dataset or not (path.is_file() or path.is_dir()):
        raise UserError(
            f"--dataset={dataset} is neither a file nor a folder. Give the path of a text file, "
            "a JSON Lines file or a folder, or one of the names python and shakespeare."
        )
    return list(walk(path))


def walk(path: Path) -> Iterator[Path]:
    """The visible files under a path, in the same order on any system and in any locale."""
    if path.is_file():
        yield path
    elif path.is_dir():
        for child in sorted(path.iterdir(), key=os.fsencode):
            if not child.name.startswith(".") and not (child.is_symlink() and child.is_dir()):
                yield from walk(child)


def looks_binary(text: str) -> bool:
    controls = re.findall("[\0-\x07\x0e-\x1a]", text)  # text has a stray one at most
    return "\0" in controls or len(controls) > 1 + len(text) // 50


def detect_encoding(path: Path, legacy: str) -> str | None:
    """The Unicode encoding that a file shows, else `legacy`. None if it is not text."""
    with open(path, "rb") as file:
        head = file.read(CHUNK)
    for encoding, marks in BOMS.items():
        if head.startswith(marks):
            return encoding
    if b"\0" in head:  # in UTF-16 and UTF-32, spaces and line ends give the byte order away
        for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
            with suppress(UnicodeError):
                text = codecs.getincrementaldecoder(encoding)().decode(head)
                if (" " in text or "\n" in text) and not looks_binary(text):
                    return encoding
    if legacy != "utf-8":  # a folder may mix UTF-8 with older files: garble neither
        with suppress(UnicodeError), open(path, encoding="utf-8") as text_file:
            if sum(not chunk.isascii() for chunk in read_chunks(text_file)) and b"\0" not in head:
                return "utf-8"
    return None if looks_binary(head.decode(legacy, "replace")) else legacy


def read_chunks(file: TextIO) -> Iterator[str]:
    while chunk := file.read(CHUNK):
        yield chunk


def read_records(file: TextIO, field: str) -> Iterator[str]:
    """The text of each line of a JSON Lines file, as clean as if it had a file of its own."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), start=1):
        where = f"{file.name}, line {number}"
        if len(line) == MAX_LINE:
            raise UserError(f"{where} is over {MAX_LINE:,} characters. Split it, or use a .txt.")
        if not (line := line.lstrip("\ufeff").strip()):  # joined files have marks inside
            continue
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{where} is not JSON ({getattr(error, 'msg', error)}). JSON Lines has one whole "
                "object on each line; to train on the file as plain text, rename it to .txt."
            ) from None
        fields = record if isinstance(record, dict) else {}
        if field not in fields or not isinstance(fields[field], str | None):
            choices = [name for name, value in fields.items() if isinstance(value, str)]
            raise UserError(
                f"{where} is not an object with text in the field {field!r}. Mend the line, or "
                f"name another field with --text_field (those with text: {choices})."
            )
        text = (fields[field] or "").removeprefix("\ufeff")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        yield text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def is_json_lines(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson", ".jsonlines")


class Corpus:
    """The text files of a dataset, to be read as often as needed and never held in memory."""

    def __init__(self, dataset: str, encoding: str = "auto", text_field: str = "text") -> None:
        legacy = "utf-8" if encoding == "auto" else encoding
        try:
            b"a".decode(legacy, "replace")
        except (LookupError, ValueError):
            raise UserError(f"--encoding={encoding} is unknown. Try auto or cp1252.") from None
        self.name, self.text_field = dataset, text_field
        found = {path: detect_encoding(path, legacy) for path in find_files(dataset)}
        self.encodings = {path: encoding for path, encoding in found.items() if encoding}
        binary = [path for path in found if path not in self.encodings]
        if binary and not self.encodings:
            raise UserError(
                f"{binary[0]} is binary, not text. Unpack it or save it as plain text; if it is "
                "text already, give its --encoding; if it is nanoGPT's train.bin, give its folder."
            )
        if binary:
            note(f"skipping {len(binary)} binary file(s): {', '.join(map(str, binary[:3]))}")
        self.identity = self._identify()

    def check_unchanged(self) -> None:
        if self._identify() != self.identity:
            raise UserError(f"{self.name} changed while it was being read. Run the command again.")

    def _identify(self) -> list[object]:
        """All that the text depends on. Sizes and dates can lie, so this reads every byte."""
        files = [(checksum(path), is_json_lines(path), e) for path, e in self.encodings.items()]
        return [self.text_field, *files]

    def read(self, task: str) -> Iterator[tuple[int, str]]:
        """The text in order, as (number of the document, chunk of it). No chunk is empty."""
        document = done = 0
        with progress(task, sum(path.stat().st_size for path in self.encodings)) as bar:
            for path, encoding in self.encodings.items():
                try:
                    with open(path, encoding=encoding) as file:  # turns CRLF and CR into LF
                        json_lines = is_json_lines(path)
                        texts = (
                            read_records(file, self.text_field) if json_lines else read_chunks(file)
                        )
                        for text in texts:
                            for start in range(0, len(text), CHUNK):
                                yield document, text[start : start + CHUNK]
                            document += json_lines
                            bar.update(done + os.lseek(file.fileno(), 0, os.SEEK_CUR) - bar.n)
                except UnicodeError as error:
                    raise UserError(
                        f"{path} is not valid {encoding} ({error}). Save it as UTF-8, or say what "
                        "it is: --encoding=cp1252 (Western Windows), cp1251, gb18030, shift_jis..."
                    ) from None
                document, done = document + 1, bar.n

    @cached_property
    def length(self) -> int:
        """In characters."""
        length = sum(len(chunk) for _, chunk in self.read("measuring"))
        if length < 2:
            raise UserError(f"{self.name} is empty, or nearly. Give --dataset some more text.")
        return length
