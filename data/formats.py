"""What a file is, by its name and its first bytes, and the documents that it holds."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Literal

from nanokimi.errors import UserError
from nanokimi.text import UNMARKED, choose_codec, decoding, named_codec

from . import json_files, tables
from .notes import first_few

CHUNK = 1 << 16  # characters read at a time
HEAD = 1 << 16  # bytes from which a file's format is told
JSON_HEAD = 1 << 22  # for a JSON object, whose records may come after much else
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lzma": rb"\xfd7zXZ\0",
}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
TOKEN_SUFFIXES = (".bin", ".npy", ".npz")
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
ENCODING_REMEDY = (
    "Save it as UTF-8, or say what it is: "
    "--encoding=cp1252 for Western Windows text, or cp1251, gb18030, shift_jis and so on."
)

Format = Literal[
    "binary", "tokens", "text", "table", "parquet", "jsonl", "json", "json strings", "wrapped json"
]


@dataclass(frozen=True)
class Source:
    path: Path
    format: Format
    codec: str = ""
    header: tables.Header | None = None  # a table's
    lacks_field: str = ""  # for a table or JSON that is read as plain text: what to tell the user


def identify(path: Path, encoding: str, field: str) -> Source:
    name = Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    suffix = name.suffix.lower()
    with open(path, "rb") as raw, decompressing(raw, path) as file:
        head = file.read(JSON_HEAD if suffix == ".json" else HEAD)
        file.seek(0)
        codec = choose_codec(file, encoding)

    refuse_lfs_pointer(head, path)
    if head.startswith(b"PAR1") and (codec is None or suffix == ".parquet"):
        return Source(path, "parquet")
    if suffix in TOKEN_SUFFIXES:
        return Source(path, "tokens")
    if codec is None:
        return Source(path, "binary")

    text = head.decode(codec, "replace").replace("\r\n", "\n").replace("\r", "\n")
    # Small token ids pass for UTF-16 or UTF-32 without a byte-order mark, but for lack of spaces.
    is_unmarked = codec in UNMARKED and codec != named_codec(encoding)
    if is_unmarked and " " not in text and "\n" not in text:
        return Source(path, "binary")
    if suffix in TABLE_SUFFIXES:
        return identify_table(path, codec, text, field)
    if suffix in (".json", ".jsonl", ".ndjson"):
        return identify_json(path, codec, text.lstrip(), field, one_a_line=suffix != ".json")
    return identify_text(path, codec, text, field, may_be_json=suffix != ".txt")


def refuse_lfs_pointer(head: bytes, path: Path) -> None:
    if head.startswith(LFS_POINTER) and len(head) < 1024:
        raise UserError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Install git-lfs and run `git lfs pull` in its repository."
        )


def identify_table(path: Path, codec: str, head: str, field: str) -> Source:
    if header := tables.find_header(head, path, field):
        return Source(path, "table", codec, header)
    if not head.strip():
        return Source(path, "text", codec)
    columns = first_few(tables.column_names(head), 20)
    return Source(path, "text", codec, lacks_field=f"no column {field!r} among {columns}")


def identify_json(path: Path, codec: str, head: str, field: str, one_a_line: bool) -> Source:
    if re.match(r'\[\s*"', head):
        return Source(path, "json strings", codec)
    if re.match(r"\[\s*(\{|\]|null)", head):
        return Source(path, "json", codec)
    if one_a_line:
        return Source(path, "json" if head.startswith("{\n") else "jsonl", codec)
    if json_files.opens_with_record(head, path, field):
        return Source(path, "json", codec)
    if json_files.wraps_records(head, path, field):
        return Source(path, "wrapped json", codec)
    if re.match(r'\{ ?"', head):  # records without the field: reading them will list the choices
        return Source(path, "json", codec)
    # Indented objects with no text are mostly settings, as in a folder of source code.
    return Source(path, "text", codec, lacks_field=f"no records with a field {field!r}")


def identify_text(path: Path, codec: str, head: str, field: str, may_be_json: bool) -> Source:
    """A file of any other name is plain text, unless its first line has the field."""
    first_line = head.partition("\n")[0]
    if may_be_json and first_line.startswith("{"):
        # The head may end within a long first record.
        is_cut = "\n" not in head and re.search(f'"{re.escape(field)}": ?"', head, re.IGNORECASE)
        if is_cut or json_files.opens_with_record(first_line, path, field):
            return Source(path, "jsonl", codec)
    if "\t" in first_line:  # Excel calls a TSV .txt
        header = tables.find_header(first_line, path, field, separators="\t")
        if header and tables.width(header.names) > 1:
            return Source(path, "table", codec, header)
    return Source(path, "text", codec)


def read_documents(source: Source, raw: IO[bytes], field: str) -> Iterator[str]:
    """The documents of an open file. A plain text is one, and comes in chunks."""
    path = source.path
    with decompressing(raw, path) as file:
        if source.format == "parquet":
            yield from tables.read_parquet(file, path, field)
            return
        with decoding(file, source.codec, path, ENCODING_REMEDY) as text:
            if source.header:
                yield from tables.read_table(text, path, source.header)
            elif source.format == "jsonl":
                yield from json_files.read_json_lines(text, path, field)
            elif source.format in ("json", "json strings"):
                yield from json_files.read_json(text, path, field)
            elif source.format == "wrapped json":
                yield from json_files.read_wrapped_json(text, path, field)
            else:
                yield from iter(lambda: text.read(CHUNK), "")


@contextmanager
def decompressing(raw: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """A file's content. Its first bytes decide, since a browser may unpack it and keep its name."""
    start = raw.read(16)
    raw.seek(0)
    name = next((name for name, magic in COMPRESSIONS.items() if re.match(magic, start)), None)
    if name is None:
        yield raw
        return
    try:
        module = import_module(name)
    except ImportError:
        raise UserError(f"this Python was built without {name}: unpack {path} first.") from None
    try:
        with module.open(raw) as file:
            yield file
    except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Get a whole copy.") from None
