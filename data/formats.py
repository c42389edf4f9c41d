"""What a file is, by its name, and the texts that it holds. Nothing falls back to plain text."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, TextIO

from nanokimi.decoding import Binary, decoded, detect_encoding
from nanokimi.errors import UserError

from . import tables
from .lists import is_sorted
from .records import (
    CHAT_FIELDS,
    MAX_RECORD,
    NoText,
    Record,
    containers_in,
    find_name,
    is_same_name,
    no_field,
    text_fields,
    text_of,
    texts_of,
)

COMPRESSIONS = {"gzip": rb"\x1f\x8b\x08", "bz2": rb"BZh[1-9]1AY&SY", "lzma": rb"\xfd7zXZ\0"}
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
JSON_LINES = (".jsonl", ".ndjson")
MAX_JSON = 500_000_000  # bytes of a .json file, which is read whole
# pandas writes NaN for a null. A tab in a string is no JSON either, but has only one meaning.
JSON = json.JSONDecoder(parse_constant=lambda _: None, parse_int=float, strict=False)
SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks inside


def suffix_of(path: Path) -> str:
    """That of the file inside, if it is compressed."""
    return Path(re.sub(r"\.(gz|gzip|bz2|xz)$", "", path.name.lower())).suffix


@contextmanager
def open_texts(
    path: Path, encoding: str, field: str, skipped: Counter[str], is_alone: bool
) -> Iterator[Iterable[str | TextIO]]:
    """The text of each record or, of a plain text, the open file. `encoding` may be "auto"."""
    suffix = suffix_of(path)
    if suffix in (".bin", ".npy", ".npz"):
        raise Binary(
            f"{path} is binary, by its name token ids. Give --dataset the text itself, or a folder "
            "with nanoGPT's train.bin and val.bin. If it is text, rename it to .txt."
        )
    refuse_lfs_pointer(path)
    with unpacked(path) as file:
        if suffix == ".parquet":
            yield texts_of(read_parquet(file, path, field), path, field, skipped)
            return
        with decoded(file, path, encoding_of(file, path, encoding, is_alone)) as text:
            if is_blank(text):
                yield [text]
            elif suffix in (".csv", ".tsv", ".tab") or tables.opens_with_header(text, field):
                yield texts_of(tables.read_table(text, path, field), path, field, skipped)
            elif is_json_lines(text, suffix, field):
                yield texts_of(read_json_lines(text, path), path, field, skipped)
            elif suffix in (".json", *JSON_LINES):
                yield texts_of(read_json(text, path, field, skipped), path, field, skipped)
            else:
                yield [text]


def encoding_of(file: IO[bytes], path: Path, named: str, is_alone: bool) -> str:
    """One file is text if the user names its encoding. A folder may still hold binaries."""
    if is_alone and named.startswith(("utf-16-", "utf-32-")):  # they have no mark to go by
        return named
    try:
        return detect_encoding(file, path, named)
    except Binary:
        if is_alone and named != "auto":
            return named
        raise


def refuse_lfs_pointer(path: Path) -> None:
    if path.stat().st_size < 1024 and path.read_bytes().startswith(LFS_POINTER):
        raise UserError(
            f"{path} is a Git LFS pointer, not the file itself. "
            "Install git-lfs and run `git lfs pull` in its repository."
        )


def is_blank(text: TextIO) -> bool:
    start = text.read(1024)
    text.seek(0)
    return len(start) < 1024 and not start.strip()


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    """The first bytes decide, since a browser may unpack a file and keep its name."""
    with open(path, "rb") as raw:
        start = raw.peek(16)
        name = next((name for name, magic in COMPRESSIONS.items() if re.match(magic, start)), None)
        if name is None:
            yield raw
            return
        module = import_module(name)  # Python can be built without some of them
        try:
            if name != "gzip":
                check_streams(
                    raw, module.BZ2Decompressor if name == "bz2" else module.LZMADecompressor
                )
            with module.open(raw) as file:
                yield file
        except (EOFError, OSError, zlib.error, getattr(module, "LZMAError", OSError)) as error:
            raise UserError(
                f"{path} is cut short or damaged ({error}). Get a whole copy."
            ) from None


def check_streams(raw: IO[bytes], decompressor: type) -> None:
    """bz2.open and lzma.open take a damaged stream for the end of the file, and say nothing."""
    stream = decompressor()
    while block := stream.unused_data or raw.read(4096):
        if stream.eof:
            stream = decompressor()
        stream.decompress(block)
    raw.seek(0)


def is_json_lines(text: TextIO, suffix: str, field: str) -> bool:
    """Many corpora are JSON Lines under another name, such as c4.json or wiki_00."""
    if suffix == ".txt":
        return False
    first = text.readline(MAX_RECORD)
    has_more = text.read(1024).lstrip("\ufeff \n").startswith(("{", "[", '"'))
    text.seek(0)
    if suffix in JSON_LINES:  # unless it is one array, or is indented
        return first.strip() not in ("[", "{") and (has_more or not first.startswith("["))
    try:
        record = JSON.decode(first)
    except (ValueError, RecursionError):
        return False
    if suffix == ".json":
        return has_more and isinstance(record, dict)
    return has_more and any(is_same_name(name, field, *CHAT_FIELDS) for name in text_fields(record))


def read_json_lines(text: TextIO, path: Path) -> Iterator[Record]:
    lines = iter(lambda: text.readline(MAX_RECORD + 1), "")
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_RECORD:
            raise UserError(
                f"{path}, line {number} is over {MAX_RECORD:,} characters, the limit for a record. "
                "Split it, or save its text as a .txt file, which may have any length."
            )
        for value in json_values(line.rstrip(), path, number, UserError):
            yield f"line {number}", value


def read_json(text: TextIO, path: Path, field: str, skipped: Counter[str]) -> Iterator[Record]:
    text.buffer.seek(MAX_JSON)
    if text.buffer.read(1):
        raise UserError(
            f"{path} is over {MAX_JSON // 10**6} MB, the limit for JSON, which is read whole. "
            "Save it as JSON Lines, a record on each line, which may have any size."
        )
    text.seek(0)
    where = str(path)
    roots = list(json_values(text.read(), path, 1, NoText))
    left_out = Counter[str]()
    records = [record for root in roots for record in root_records(root, field, where, left_out)]
    if not records and any(roots):
        raise no_field(path, field, dict.fromkeys(fields_within(roots)))
    skipped.update(left_out)
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def root_records(root: object, field: str, where: str, skipped: Counter[str]) -> list[object]:
    """An array's strings are documents. An object may have a text of its own, and records too."""
    if isinstance(root, list) and any(isinstance(item, str) for item in root):
        return root
    if not isinstance(root, dict) or not (name := find_name(root, field, where)):
        return records_in(root, "", field, where, skipped)

    own = root[name]
    rest = {key: value for key, value in root.items() if key != name}
    if isinstance(own, list) and all(isinstance(line, str) for line in own):
        is_column = any(isinstance(x, list) and len(x) == len(own) > 1 for x in rest.values())
        if is_column or is_sorted(own):
            return own
    whole = text_of(root, field, where) or ""  # a transcript has its segments beside it
    inner = records_in(rest, "", field, where, skipped)
    return [whole, *(x for x in inner if (text_of(x, field, where) or "") not in whole)]


def records_in(
    value: object, name: str, field: str, where: str, skipped: Counter[str]
) -> list[object]:
    """Those that have the field, or are a chat, at any depth. `name` is the value's key."""
    if isinstance(value, dict):
        if text_of(value, field, where) is not None:
            return [value]
        return [x for key in value for x in records_in(value[key], key, field, where, skipped)]
    if not isinstance(value, list) or not value:
        return []
    if text_of(value, field, where) and text_of(value[0], field, where) is None:  # a chat's turns
        return [value]

    found = []
    n_lacking = 0
    for item in value:
        inside = Counter[str]()
        if records := records_in(item, name, field, where, inside):
            found += records
            skipped.update(inside)
        elif item is not None:
            n_lacking += 1
    skipped[f"record(s) without {field!r}" if found else f"item(s) of the list {name!r}"] += (
        n_lacking
    )
    return found


def fields_within(value: object) -> Iterator[str]:
    yield from text_fields(value)
    for item in containers_in(value):
        yield from fields_within(item)


def json_values(text: str, path: Path, line: int, refusal: type[UserError]) -> Iterator[object]:
    """The values in a text that starts on this line of a file. Usually there is one."""
    position = 0
    while (space := SPACE.match(text, position)) and space.end() < len(text):
        try:
            value, position = JSON.raw_decode(text, space.end())
        except json.JSONDecodeError as error:
            raise refusal(
                f"{path}, line {line + error.lineno - 1} is not JSON ({error.msg}). "
                "Fix it or, if it is plain text, rename it to .txt."
            ) from None
        except RecursionError:
            raise refusal(f"{path}, line {line} is nested too deeply. Flatten it.") from None
        yield value


def read_parquet(file: IO[bytes], path: Path, field: str) -> Iterator[Record]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None

    try:
        # With a buffer, pyarrow reads page by page. A row group can be the whole file.
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        # Only strings are read: a chat's turns may hold dates that Python cannot.
        strings = [leaf.path for leaf in table.schema if leaf.physical_type == "BYTE_ARRAY"]
        wanted = (field, *CHAT_FIELDS) if field == "text" else (field,)
        columns = [leaf for leaf in strings if any(is_within(leaf, name) for name in wanted)]
        if not columns:
            raise no_field(path, field, dict.fromkeys(leaf.split(".")[0] for leaf in strings))
        batches = table.iter_batches(64, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, start=1):
            # Some writers do not mark their strings.
            unmarked = {name: x.decode() for name, x in row.items() if isinstance(x, bytes)}
            yield f"row {number}", row | unmarked
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(f"cannot read text from {path} as Parquet: {error}") from None


def is_within(leaf: str, column: str) -> bool:
    return is_same_name(leaf, column) or is_same_name(leaf.partition(".")[0], column)
