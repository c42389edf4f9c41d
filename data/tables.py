"""The documents in one column of a table: CSV and TSV as spreadsheets save them, and Parquet."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, TextIO

from nanokimi.errors import UserError

from . import records
from .notes import first_few, note_once
from .records import bounded_lines, choose_field, document_of, is_same_name, match_name, too_long

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
MAX_HEADER_ROW = 50  # the header is among this many first rows
PARQUET_BATCH = 64  # rows in memory at a time


@dataclass(frozen=True)
class Header:
    separator: str
    row: int  # counted from 0; those above it are a title
    names: list[str]
    column: int  # of the text


def find_header(head: str, path: Path, field: str, separators: str = SEPARATORS) -> Header | None:
    """The row that names the column of text, under the separator that gives it most columns."""
    candidates = []
    for separator in separators:
        rows = first_rows(head, separator)
        for number, row in enumerate(rows):
            if any(is_same_name(cell, field) for cell in row) and is_header(row, rows[:number]):
                candidates.append((separator, number, row))
    if not candidates:
        return None
    separator, number, names = max(candidates, key=lambda c: (width(c[2]), len(c[2])))
    name = match_name(names, field, str(path))
    assert name is not None
    return Header(separator if len(names) > 1 else NO_SEPARATOR, number, names, names.index(name))


def is_header(row: list[str], above: list[list[str]]) -> bool:
    """A title fills fewer cells than the header. Else this is data that holds the name."""
    if width(row) == 1 and above and width(above[-1]) == 0:
        return all(width(title) <= 1 for title in above)
    return all(n_filled(title) < width(row) for title in above)


def n_filled(row: list[str]) -> int:
    """The first cell counts even if it is empty, as it is in the header that pandas writes."""
    return sum(1 for cell in row[1:] if cell.strip()) + (width(row) > 0)


def width(row: list[str]) -> int:
    """The number of cells, less the empty ones with which spreadsheets pad a row."""
    return max((number for number, cell in enumerate(row, start=1) if cell.strip()), default=0)


def first_rows(head: str, separator: str) -> list[list[str]]:
    rows = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head), delimiter=separator)
        for row in islice(reader, MAX_HEADER_ROW):
            rows.append(row)
    return rows


def column_names(head: str) -> list[str]:
    """The likeliest header of a table that lacks the column, for a message."""
    rows = []
    for separator in SEPARATORS:
        rows += first_rows(head, separator)[:5]
    names = max(rows, key=width, default=[])
    return [repr(name.strip()[:30]) for name in names if name.strip()]


def read_table(file: TextIO, path: Path, header: Header) -> Iterator[str]:
    quoted = header.separator not in ("\t", NO_SEPARATOR) or has_csv_quotes(file, path, header)
    n_short_rows = 0
    try:
        for where, row in islice(read_rows(file, path, header, quoted), header.row + 1, None):
            if not "".join(row).strip() or repeats_header(row, header):
                continue
            if "".join(row[len(header.names) :]).strip():
                raise UserError(
                    f"{where} has {width(row)} cells, but the header has {len(header.names)}. "
                    f"Put double quotes around text that holds a {header.separator!r}."
                )
            if header.column < len(row):
                yield document_of(row[header.column], header.names[header.column], where)
            else:
                n_short_rows += 1
    except csv.Error as error:
        raise UserError(
            f"{error}: the file is cut short, or a double quote is out of place. "
            "Fix it; to train on the file as plain text, rename it to .txt."
        ) from None
    if n_short_rows:
        note_once(f"skipping {n_short_rows:,} row(s) of {path} that end before the column of text")


def repeats_header(row: list[str], header: Header) -> bool:
    """As where files were joined."""
    return len(row) > 1 and [row[0].lstrip("\ufeff"), *row[1:]] == header.names


def has_csv_quotes(file: TextIO, path: Path, header: Header) -> bool:
    """Spreadsheets quote the cells of a TSV as in CSV. Most programs leave quotes as they are."""
    try:
        for _ in read_rows(file, path, header, quoted=True):
            pass
    except csv.Error as error:
        note_once(f"{error}, so each line is read as one row, and its double quotes as text")
        return False
    finally:
        file.seek(0)
    return True


def read_rows(
    file: TextIO, path: Path, header: Header, quoted: bool
) -> Iterator[tuple[str, list[str]]]:
    """Each row, after its place in the file."""
    where = f"{path}, line 1"
    row_length = 0

    def lines() -> Iterator[str]:
        nonlocal row_length
        for line in bounded_lines(file):
            row_length += len(line)
            if row_length > records.MAX_RECORD:
                raise UserError(f"{too_long(where)} Or is a double quote never closed?")
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD))
    reader = csv.reader(
        lines(),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=any(name.startswith(" ") for name in header.names[1:]),  # "id, text"
        strict=True,
    )
    try:
        for row in reader:
            yield where, row
            where = f"{path}, line {reader.line_num + 1}"
            row_length = 0
    except csv.Error as error:
        raise csv.Error(f"{where} is not quoted as in CSV ({error})") from None


def read_parquet(file: IO[bytes], path: Path, field: str) -> Iterator[str]:
    try:
        import pyarrow
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise UserError(f"{path} is Parquet, which needs pyarrow: pip install pyarrow") from None

    try:
        # With a buffer, pyarrow reads page by page. A row group can be the whole file.
        table = ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        name = choose_field(names, field, str(path))
        if name is None:
            raise UserError(
                f"{path} has no column {field!r}. Name one with --text_field: "
                f"{first_few([repr(name) for name in names], 20)}."
            )
        number = 0
        for batch in table.iter_batches(PARQUET_BATCH, columns=[name], use_threads=False):
            for record in batch.to_pylist():
                number += 1
                if isinstance(record[name], bytes):  # some writers do not mark their strings
                    record[name] = record[name].decode()
                yield document_of(record, field, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"cannot read text from {path} as Parquet: {error}. Get a whole copy of the file."
        ) from None
