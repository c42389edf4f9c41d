"""From what `--dataset` names to a stream of clean text, however the files were saved."""

import os
import re
import sysconfig
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import IO, get_args

from nanokimi.errors import UserError
from nanokimi.util.files import file_hash, progress
from nanokimi.util.notes import note
from nanokimi.util.text import named_codec

from .cache import download
from .folders import walk
from .formats import CHUNK, JsonFormat, Source, check_streams, identify, layout, read_documents
from .notes import first_few
from .records import DEFAULT_FIELD, Unreadable

BUILT_IN = ("python", "shakespeare")
MARKER = "<|endoftext|>"
# At a line's end, after a sentence, or with no space or quote before it: else it is only spoken of.
SEPARATOR = re.compile(r"""(?<![ "'`])<\|endoftext\|>|[.!?] <\|endoftext\|>|<\|endoftext\|>\n""")
MARKER_NOTE = (
    f" holds {MARKER}, which stays text. "
    "If it separates documents, give each a file, or a line of a .jsonl"
)
SHAKESPEARE_URLS = [
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
]
SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def find_files(dataset: str) -> list[Path]:
    if dataset == "python":
        return sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=os.fsencode)
    if dataset == "shakespeare":
        remedy = "Without a network, pass a copy of it, or any text, as --dataset=FILE."
        return [download("shakespeare.txt", SHAKESPEARE_URLS, SHAKESPEARE_SHA256, remedy)]
    path = Path(os.path.expanduser(dataset))
    if not dataset or not (os.path.isfile(path) or os.path.isdir(path)):
        raise UserError(
            f"--dataset={dataset} is neither a file nor a folder. Give the path of a text, "
            "a table, a JSON file or a folder, or one of the names python and shakespeare."
        )
    return list(walk(path))


class Corpus:
    """The text files of a dataset, to be read as often as needed and never held in memory."""

    def __init__(self, dataset: str, encoding: str = "auto", text_field: str = "text") -> None:
        self._open(dataset, find_sources(dataset, encoding, text_field), text_field)
        self._note_unused_field()
        if encoding != "auto" and not self._uses(named_codec(encoding)):
            note(f"--encoding={encoding} has no effect: {dataset} is recognisably Unicode")

    def _open(self, name: str, sources: list[Source], text_field: str) -> None:
        self.name = name
        self.sources = sources
        self.text_field = text_field
        self.n_files = len(sources)
        self.encodings = {source.path: source.codec for source in sources}
        self.identity = self._identify()
        self.notes: set[tuple[int, str]] = set()  # the file's number, and what follows its path
        self._checked: set[Path] = set()

    def read(self, task: str) -> Iterator[tuple[int, str]]:
        """The text in order, as (number of the document, chunk of it). No chunk is empty."""
        document = 0
        has_marker = False
        sizes = [source.path.stat().st_size for source in self.sources]
        with progress(task, sum(sizes)) as bar:
            for number, source in enumerate(self.sources):
                bytes_before = bar.n
                unreported = 0
                with open(source.path, "rb") as raw:
                    for text in self._documents(number, raw):
                        if not has_marker and MARKER in text and SEPARATOR.search(text):
                            has_marker = True
                            self.warn(number, MARKER_NOTE)
                        for start in range(0, len(text), CHUNK):
                            yield document, text[start : start + CHUNK]
                        if source.format != "text":
                            document += 1
                        unreported += len(text)
                        if unreported >= CHUNK:  # asking a file for its position is expensive
                            bar.update(bytes_before + raw.tell() - bar.n)
                            unreported = 0
                bar.update(bytes_before + sizes[number] - bar.n)
                document += 1

    def warn(self, number: int, message: str) -> None:
        """Give a note about a file once, and keep it without the path, which may change."""
        path = str(self.sources[number].path)
        remark = message.removeprefix(path)
        if (number, remark) not in self.notes:
            self.notes.add((number, remark))
            note(path + remark)

    @cached_property
    def length(self) -> int:
        """In characters."""
        length = sum(len(chunk) for _, chunk in self.read("measuring"))
        if length < 2:
            raise UserError(f"{self.name} is empty, or nearly. Give --dataset some more text.")
        return length

    def check_unchanged(self) -> None:
        if self._identify() != self.identity:
            raise UserError(f"{self.name} changed while it was being read. Run the command again.")

    def _identify(self) -> list[object]:
        """All that the text depends on. Sizes and dates can lie, so this reads every byte."""
        identity: list[object] = [self.text_field]
        for source in self.sources:
            identity.append((file_hash(source.path), source.codec, self._layout(source)))
        return identity

    def _layout(self, source: Source) -> object:
        return layout(source, self.text_field)

    def _documents(self, number: int, raw: IO[bytes]) -> Iterator[str]:
        source = self.sources[number]
        if source.path not in self._checked:
            check_streams(source.path)
            self._checked.add(source.path)
        return read_documents(source, raw, self.text_field, partial(self.warn, number))

    def _uses(self, codec: str) -> bool:
        """utf-8 counts as used by a file in utf-8-sig."""
        return any(source.codec.startswith(codec) for source in self.sources)

    def _note_unused_field(self) -> None:
        lacking = [source for source in self.sources if source.why_plain]
        has_fields = any(source.format not in ("text", "json strings") for source in self.sources)
        if lacking:
            note(
                f"reading {first_few([source.path for source in lacking])} as plain text: "
                f"{lacking[0].why_plain}"
            )
        elif self.text_field != DEFAULT_FIELD and not has_fields:
            note(
                f"--text_field={self.text_field} has no effect: {self.name} has no such field. "
                "If it holds records, its name must end in .csv, .tsv, .json or .jsonl"
            )


def find_sources(dataset: str, encoding: str, field: str) -> list[Source]:
    """Skip what is not text, unless there is nothing else."""
    named_codec(encoding)  # refuses an unknown one, even if there are no files
    if not field.strip():
        raise UserError("--text_field is empty. Name the column or field that holds the text.")
    found = []
    faults = []
    for path in find_files(dataset):
        try:
            found.append(identify(path, encoding, field))
        except Unreadable as fault:
            faults.append(fault)
    shards = [source.path for source in found if source.format == "tokens"]
    binary = [source.path for source in found if source.format == "binary"]
    readable = [source for source in found if source.format not in ("tokens", "binary")]
    if faults and not readable:
        raise faults[0]
    if shards and not readable:
        raise UserError(
            f"{shards[0]} is binary, by its name a shard of token ids. Give --dataset the text "
            "itself, or a folder with nanoGPT's train.bin and val.bin. If it is text, call it .txt."
        )
    if binary and not readable:
        raise UserError(
            f"{binary[0]} is binary, not text. Unpack it, or save it as plain text or CSV; "
            "if it is text already, give its --encoding, such as utf-16-le."
        )
    if faults:
        note(f"skipping {len(faults)} unreadable file(s): {faults[0]}")
    if shards:
        note(f"skipping {len(shards)} token shard(s) or binary file(s): {first_few(shards)}")
    if binary:
        note(f"skipping {len(binary)} binary file(s): {first_few(binary)}")
    return with_plain_side_files(readable, field)


def with_plain_side_files(sources: list[Source], field: str) -> list[Source]:
    """JSON that opens with no record is plain text where it is the lesser part, as among code."""
    side_files = {}
    for source in sources:
        if source.format in get_args(JsonFormat):
            try:
                with open(source.path, "rb") as raw:
                    next(read_documents(source, raw, field, warn=lambda _: None), "")
            except UserError as error:
                side_files[source.path] = replace(source, format="text", why_plain=str(error))
    side_bytes = sum(path.stat().st_size for path in side_files)
    if 2 * side_bytes >= sum(source.path.stat().st_size for source in sources):
        return sources
    return [side_files.get(source.path, source) for source in sources]


def __getattr__(name: str) -> object:
    """The helpers that this module had in the first release."""
    from . import first_reader as released

    if name.startswith("_") or not hasattr(released, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(released, name)
