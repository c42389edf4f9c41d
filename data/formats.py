"""What a file is, by its name and its first bytes, and the documents that it holds."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO, Literal

from nanokimi.errors import UserError
from nanokimi.util.notes import note
from nanokimi.util.text import choose_codec, decoding

from . import json_files, parquet, tables
from .records import CHAT_FIELDS, DEFAULT_FIELD, Unreadable, Warn, bounded_lines

CHUNK = 1 << 16  # characters read at a time
HEAD = 1 << 16  # bytes from which a file's format is told
JSON_HEAD = 1 << 22  # for a JSON object, whose records may come after much else
# Zip, PDF, ar, cpio and tar may hold text as it is, between headers too few to look binary.
CONTAINER = rb"(?s)PK\x03\x04|%PDF-\d|!<arch>\n|07070[127][0-9A-F]{70}|.{257}ustar *\0"
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "lzma": rb"\xfd7zXZ\0",
}
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
TOKEN_SUFFIXES = (".bin", ".npy", ".npz")
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
READER_VERSION = 3  # raise it whenever the same file would give other documents or notes
ENCODING_REMEDY = (
    "Save it as UTF-8, or say what it is: "
    "--encoding=cp1252 for Western Windows text, or cp1251, gb18030, shift_jis and so on."
)

JsonFormat = Literal["jsonl", "json", "json strings", "json chats", "wrapped json"]
Format = Literal["binary", "tokens", "text", "table", "parquet", JsonFormat]


@dataclass(frozen=True)
class Source:
    path: Path
    format: Format
    codec: str = ""
    header: tables.Header | None = None  # a table's
    why_plain: str = ""  # for a table or JSON that is read as plain text: what to tell the user


def identify(path: Path, encoding: str, field: str) -> Source:
    name = Path(path.stem) if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    suffix = name.suffix.lower()
    with open(path, "rb") as raw, decompressing(raw, path) as file:
        head = file.read(JSON_HEAD if suffix == ".json" else HEAD)
        is_whole = not file.read(1)
        file.seek(0)
        codec = choose_codec(file, encoding)
        if head.startswith(b"PAR1") and (codec is None or suffix == ".parquet"):
            with parquet.open_parquet(file, path, field):
                return Source(path, "parquet")

    refuse_lfs_pointer(head, path)
    if suffix in TOKEN_SUFFIXES:
        return Source(path, "tokens")
    if codec is None or re.match(CONTAINER, head):
        return Source(path, "binary", codec or "")  # SecondCorpus needs a container's codec

    text = head.decode(codec, "replace").replace("\r\n", "\n").replace("\r", "\n")
    if suffix in TABLE_SUFFIXES:
        return identify_table(path, codec, text, field)
    if suffix in (".json", ".jsonl", ".ndjson") and json_files.opens_with_turn(text, path, field):
        return Source(path, "json chats", codec)
    if suffix in (".jsonl", ".ndjson"):
        is_lines = not re.match(r'\s*(\{\n|\[\s*(["{[\]]|null))', text)
        return Source(path, "jsonl" if is_lines else "json", codec)
    if suffix == ".json":
        return identify_json(path, codec, text, field, is_whole)
    return identify_text(path, codec, text, field, is_whole, may_be_json=suffix != ".txt")


def refuse_lfs_pointer(head: bytes, path: Path) -> None:
    if head.startswith(LFS_POINTER) and len(head) < 1024:
        raise UserError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Install git-lfs and run `git lfs pull` in its repository."
        )


def identify_table(path: Path, codec: str, head: str, field: str) -> Source:
    if header := tables.find_header(head, path, field):
        tables.note_title(head, path, header)
        return Source(path, "table", codec, header)
    if not head.strip():
        return Source(path, "text", codec)
    return lacking(path, codec, tables.why_no_header(head, field))


def identify_json(path: Path, codec: str, head: str, field: str, is_whole: bool) -> Source:
    start = head.lstrip()
    first_item = json_files.first_item(head, path)
    if re.match(r"\[\s*[{\]]", start) or json_files.is_record(first_item, field, str(path)):
        return Source(path, "json", codec)
    if re.match(r'\[\s*("|null)', start):
        guess = Source(path, "json" if re.match(r"\[\s*null", start) else "json strings", codec)
        # A file too large for its head is no side file, and its faults are refused.
        return confirm(guess, head, field) if is_whole else guess
    is_indented = not re.match(r'\{ ?"', start)
    if json_files.opens_with_record(head, path, field):
        if is_whole and json_files.is_one_value(head, path):
            return identify_lone_record(path, codec, head, field, is_indented)
        return Source(path, "json", codec)
    if json_files.wraps_records(head, path, field):
        return Source(path, "wrapped json", codec)
    if not is_indented:  # records without the field: reading them will list the choices
        return Source(path, "json", codec)
    is_cut = not is_whole and start.startswith(("{", "["))
    if not is_cut and (error := json_files.syntax_error(head, path)):
        return Source(path, "text", codec, why_plain=error)
    # Indented objects with no text are mostly settings, as in a folder of source code.
    return lacking(path, codec, f"no records with a field {field!r}")


def identify_lone_record(
    path: Path, codec: str, head: str, field: str, is_indented: bool
) -> Source:
    """One object with the field may also be a titled collection, or settings."""
    if json_files.wraps_records(head, path, field):
        if is_indented:
            return Source(path, "wrapped json", codec)
        note(
            f"reading {path} as one record, without the {field!r} in its lists. "
            "To read those too, indent it with python -m json.tool"
        )
    if not is_indented or json_files.is_mainly_text(head, path, field):
        return Source(path, "json", codec)
    reason = f"{path.name} is one object, little of it text. If it is a record, call it .jsonl"
    return Source(path, "text", codec, why_plain=reason)


def identify_text(
    path: Path, codec: str, head: str, field: str, is_whole: bool, may_be_json: bool
) -> Source:
    """A file of any other name is plain text, unless it opens with records that have the field."""
    first_line = head.partition("\n")[0]
    if may_be_json and first_line.startswith("{"):
        # The head may end within a long first record.
        is_cut = "\n" not in head and re.search(f'"{re.escape(field)}": ?"', head, re.IGNORECASE)
        if is_cut or json_files.opens_with_record(first_line, path, field):
            whole_lines = head if is_whole else head.rpartition("\n")[0]
            return confirm(Source(path, "jsonl", codec), whole_lines, field)
    if "\t" in first_line:  # Excel calls a TSV .txt
        header = tables.find_header_in_text(head, path, field)
        if header:
            return Source(path, "table", codec, header)
    return Source(path, "text", codec)


def lacking(path: Path, codec: str, what: str) -> Source:
    reason = f"{path.name} has {what}. --text_field names another"
    return Source(path, "text", codec, why_plain=reason)


def confirm(guess: Source, head: str, field: str) -> Source:
    """A file that only opens like JSON records is plain text."""
    read = json_files.read_json_lines if guess.format == "jsonl" else json_files.read_json
    try:
        list(read(io.StringIO(head), guess.path, field))
    except UserError as error:
        return Source(guess.path, "text", guess.codec, why_plain=str(error))
    return guess


def layout(source: Source, field: str, version: int = READER_VERSION) -> object:
    """How a file is read, for the cache's key.

    Spelt as in the first release where that gave the same documents, so its tokens are found.
    """
    with open(source.path, "rb") as raw:
        if source.format == "text" and not compression(raw):
            return False
    if source.format == "jsonl" and not may_have_chat_for_null(source, field):
        return True
    return f"{source.header or source.format}, version {version}"


def may_have_chat_for_null(source: Source, field: str) -> bool:
    """The first release skipped a record whose text is null, even if it had a chat."""
    with open(source.path, "rb") as raw:
        if compression(raw):  # too slow to search, and that release read none
            return True
        if field != DEFAULT_FIELD:
            return False
        with io.TextIOWrapper(raw, source.codec, "replace") as text:
            lines = (line.lower() for line in bounded_lines(text) if "null" in line)
            return any(f'"{name}"' in line for line in lines for name in CHAT_FIELDS)


def read_documents(source: Source, raw: IO[bytes], field: str, warn: Warn = note) -> Iterator[str]:
    """The documents of an open file. A plain text is one, and comes in chunks."""
    path = source.path
    with decompressing(raw, path) as file:
        if source.format == "parquet":
            yield from parquet.read_parquet(file, path, field)
            return
        with decoding(file, source.codec, path, ENCODING_REMEDY) as text:
            if source.header:
                yield from tables.read_table(text, path, source.header, warn)
            elif source.format == "jsonl":
                yield from json_files.read_json_lines(text, path, field)
            elif source.format in ("json", "json strings"):
                yield from json_files.read_json(text, path, field)
            elif source.format == "json chats":
                yield from json_files.read_json(text, path, field, of_chats=True)
            elif source.format == "wrapped json":
                yield from json_files.read_wrapped_json(text, path, field, warn)
            else:
                yield from iter(lambda: text.read(CHUNK), "")


def compression(raw: IO[bytes]) -> str | None:
    """The first bytes decide, since a browser may unpack a file and keep its name."""
    start = raw.read(16)
    raw.seek(0)
    return next((name for name, magic in COMPRESSIONS.items() if re.match(magic, start)), None)


@contextmanager
def decompressing(raw: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """A file's content."""
    name = compression(raw)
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
        raise Unreadable(f"{path} is cut short or damaged ({error}). Get a whole copy.") from None


def check_streams(path: Path) -> None:
    """bz2.open and lzma.open take a damaged or padded stream for the end, and say nothing."""
    with open(path, "rb") as raw:
        name = compression(raw)
        if name is None or name == "gzip":
            return
        module = import_module(name)
        new_stream = module.BZ2Decompressor if name == "bz2" else module.LZMADecompressor
        size = path.stat().st_size
        start = 0
        while raw.read(HEAD).strip(b"\0") or raw.read(1):  # padding at the end loses nothing
            raw.seek(start)
            stream = new_stream()
            try:
                while not stream.eof:
                    if stream.needs_input and raw.tell() == size:
                        raise EOFError("the file ends")
                    stream.decompress(raw.read(HEAD) if stream.needs_input else b"", JSON_HEAD)
            except (EOFError, OSError, getattr(module, "LZMAError", OSError)) as error:
                raise UserError(
                    f"{path} is cut short or damaged in its stream at byte {start:,} ({error}). "
                    "Get a whole copy; or, if it is only padded there, unpack it first."
                ) from None
            start = raw.seek(raw.tell() - len(stream.unused_data))
