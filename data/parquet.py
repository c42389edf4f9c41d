"""The documents in one column of a Parquet file, a few rows in memory at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from nanokimi.errors import UserError

from . import records
from .notes import first_few
from .records import Unreadable, chat_fields, choose_field, document_of, too_long

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData, ParquetFile

PARQUET_BATCH = 64  # rows in memory at a time, at most
MAX_EXPANSION = 1000  # of a large column chunk. Text packs to about a quarter
VALUE_BYTES = 64  # the least that one of a list's values takes in memory


def read_parquet(file: IO[bytes], path: Path, field: str) -> Iterator[str]:
    with open_parquet(file, path, field) as (table, name):
        # Only strings are read: a chat's turns may hold dates that Python cannot.
        leaves = string_leaves(table, [name, *chat_fields(table.schema_arrow.names, field)])
        columns = [table.schema.column(leaf).path for leaf in leaves] or [name]
        number = 0
        for group in range(table.num_row_groups):
            size = batch_size(table, group, leaves, f"{path}, from row {number + 1}")
            for batch in table.iter_batches(size, [group], columns, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    where = f"{path}, row {number}"
                    if isinstance(record.get(name), bytes):  # some writers do not mark strings
                        record[name] = decode(record[name], name, where)
                    yield document_of(record, field, where)


def decode(value: bytes, name: str, where: str) -> str:
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise UserError(
            f"{where} has binary data in {name!r}, not text in UTF-8. "
            "Name another column with --text_field."
        ) from None


def string_leaves(table: "ParquetFile", names: list[str]) -> list[int]:
    """The numbers of the stored columns of strings that are, or are nested in, those named."""
    prefixes = tuple(f"{name}." for name in names)
    return [
        number
        for number, leaf in enumerate(table.schema)
        if leaf.physical_type == "BYTE_ARRAY" and f"{leaf.path}.".startswith(prefixes)
    ]


def batch_size(table: "ParquetFile", group: int, leaves: list[int], where: str) -> int:
    """How many rows of a group are safe to unpack at once, by its metadata alone."""
    row_group = table.metadata.row_group(group)
    chunks = [row_group.column(leaf) for leaf in leaves]
    limit = 4 * records.MAX_RECORD  # bytes: a character takes up to four
    packed = sum(chunk.total_compressed_size for chunk in chunks)
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    # Run lengths store a list of any length in a few bytes.
    unpacked += VALUE_BYTES * sum(chunk.num_values - row_group.num_rows for chunk in chunks)
    if unpacked > limit * max(1, row_group.num_rows):
        raise too_long(f"a record of {where},")
    if unpacked > max(limit, MAX_EXPANSION * packed):
        raise UserError(
            f"{where}, unpacks from {packed:,} to {unpacked:,} bytes, and the limit is "
            f"{MAX_EXPANSION} times as many. Save it in smaller row groups, or as JSON Lines."
        )
    # Every row can repeat a value that is as large as the whole dictionary.
    repeatable = sum(map(dictionary_bytes, chunks)) * unpacked // max(1, packed)
    return max(1, min(PARQUET_BATCH, limit // max(1, repeatable)))


def dictionary_bytes(chunk: "ColumnChunkMetaData") -> int:
    """As packed. With delta encoding, any value can serve as the next one's dictionary."""
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        return chunk.total_compressed_size
    return chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0


@contextmanager
def open_parquet(file: IO[bytes], path: Path, field: str) -> Iterator[tuple["ParquetFile", str]]:
    """The table, and the name of its column of text."""
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None

    try:
        # With a buffer, pyarrow reads page by page. A row group can be the whole file.
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        types = dict(zip(table.schema_arrow.names, table.schema_arrow.types))
        name = choose_field(table.schema_arrow.names, field, str(path))
        if name is None or not (string_leaves(table, [name]) or types[name] == pyarrow.null()):
            fault = f"{types[name]} in {name!r}, not text" if name else f"no column {field!r}"
            choices = [repr(name) for name in types if string_leaves(table, [name])]
            raise Unreadable(
                f"{path} has {fault}. Name a column with --text_field "
                f"(those with text: {first_few(choices, 20) or 'none'})."
            )
        yield table, name
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise Unreadable(
            f"cannot read text from {path} as Parquet: {error}. Get a whole copy of the file."
        ) from None
