"""The documents in one column of a table: CSV and TSV, as spreadsheets and programs save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TextIO

from nanokimi.errors import UserError
from nanokimi.util.notes import note

from . import records
from .notes import first_few
from .parquet import PARQUET_BATCH as PARQUET_BATCH
from .parquet import open_parquet as open_parquet
from .parquet import read_parquet as read_parquet
from .records import (
    Warn,
    bounded_lines,
    document_of,
    is_same_name,
    match_name,
    too_long,
)

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
MAX_HEADER_ROW = 50  # the header is among this many first rows
HEAD = 1 << 16  # characters in which it is looked for
ODD_ROWS = {
    "short": "skipping {n:,} row(s) that end before the column of text, this one first. "
    "Put double quotes around text that holds a line end",
    "ragged": "{n:,} row(s), this one first, have another number of cells than the header, so "
    "their text may be cut or misplaced. Put double quotes around text that holds a line end "
    "or the separator",
    "joined": "in {n:,} cell(s), this one first, double quotes join lines that could each be a "
    'row. If such a quote is text, write it twice, in a quoted cell: "15"" wide"',
}


@dataclass(frozen=True)
class Header:
    separator: str
    row: int  # counted from 0; those above it are a title
    names: list[str]
    column: int  # of the text


def find_header(head: str, path: Path, field: str, separators: str = SEPARATORS) -> Header | None:
    """The earliest row that names the column of text and has a table below it."""
    splits = {separator: first_rows(head, separator) for separator in separators}
    # Where one separator makes a table from the very first row, the others are text in its cells.
    evident = [separator for separator, rows in splits.items() if opens_with_table(rows)]
    candidates = []
    for separator, rows in splits.items():
        for number, row in enumerate(rows):
            if not has_name(row, field):
                continue
            above = rows[:number]
            below = rows[number + 1 :]
            is_first = not any(map(width, above))
            is_plausible = separator in evident or not evident
            if is_first or (is_plausible and is_header_below_title(row, above, below)):
                rank = (not fits(row, below), number, -width(row), -len(row))
                candidates.append((rank, separator, number, row))
    if not candidates:
        return None
    _, separator, number, names = min(candidates, key=lambda candidate: candidate[0])
    name = match_name(names, field, str(path))
    assert name is not None
    return Header(separator if len(names) > 1 else NO_SEPARATOR, number, names, names.index(name))


def has_name(row: list[str], field: str) -> bool:
    return any(is_same_name(cell, field) for cell in row)


def opens_with_table(rows: list[list[str]]) -> bool:
    return bool(rows) and width(rows[0]) > 1 and fits(rows[0], rows[1:])


def fits(header: list[str], below: list[list[str]]) -> bool:
    """Whether most rows are as wide as the header. A total or a faulty row may be among them."""
    rows = [row for row in below if width(row)]
    widest = len(header) if width(header) > 1 else 1  # "Text,," may be a padded title
    n_fitting = sum(len(row) >= width(header) and width(row) <= widest for row in rows)
    return 2 * n_fitting > len(rows)


def is_header_below_title(row: list[str], above: list[list[str]], below: list[list[str]]) -> bool:
    """Else this is data that holds the name."""
    if not fits(row, below) or any(shares_a_value(row, other) for other in below):
        return False
    if width(row) == 1:
        is_set_apart = len(above) == 1 or width(above[-1]) == 0
        return is_set_apart and all(width(title) <= 1 for title in above)
    # A title fills fewer cells than the header, or holds a number where the header has none.
    wide_titles = [title for title in above if n_filled(title) >= width(row)]
    return all(has_number(title) and not has_number(row) for title in wide_titles)


def shares_a_value(row: list[str], other: list[str]) -> bool:
    """Values recur in a column. Names do only where a whole header is repeated."""
    if len(row) > 1 and row[1:] == other[1:]:
        return False
    return any(cell.strip() and cell == under for cell, under in zip(row, other))


def has_number(row: list[str]) -> bool:
    return any(re.fullmatch(r"[\d\s.,:/-]*\d\s*", cell) for cell in row)


def note_title(head: str, path: Path, header: Header) -> None:
    """With no empty row between them, a title and a header could be a header and data."""
    above = first_rows(head, header.separator)[: header.row]
    if above and width(above[-1]) and not above[-1][0].startswith("sep="):
        note(
            f"taking row {header.row + 1} of {path} for its header, and what is above for a title. "
            "If that row is data, name a column with --text_field, or rename the file to .txt"
        )


def why_no_header(head: str, field: str) -> str:
    reason = f"no column {field!r} among {first_few(column_names(head), 20)}"
    for separator in SEPARATORS:
        for number, row in enumerate(first_rows(head, separator)[:5], start=1):
            if has_name(row, field):
                return f"{reason} (if row {number} is the header, delete the rows above it)"
    return reason


def find_header_in_text(head: str, path: Path, field: str) -> Header | None:
    """In a file not named as a table, the first line must be the header, and rows must follow."""
    rows = first_rows(head, "\t")
    if not opens_with_table(rows) or not has_name(rows[0], field):
        return None
    header = find_header(head, path, field, separators="\t")
    assert header
    # Paragraphs that are indented with a tab have two cells too.
    has_text = any(width(row[header.column : header.column + 1]) for row in rows[1:])
    return header if has_text else None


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


def read_table(file: TextIO, path: Path, header: Header, warn: Warn = note) -> Iterator[str]:
    header = header_below(file, path, header, warn)
    is_csv = header.separator not in ("\t", NO_SEPARATOR)
    quoted = is_csv or has_csv_quotes(file, path, header, warn)
    name = header.names[header.column]
    n_columns = range(width(header.names), len(header.names) + 1)  # with its padding or without
    counts = Counter[str]()  # of the odd rows, by kind
    first: dict[str, str] = {}  # where each kind is first seen
    try:
        for where, row in islice(read_rows(file, path, header, quoted), header.row + 1, None):
            if not "".join(row).strip():
                continue
            if repeats_header(row, header):
                header = replace(header, column=[row[0].lstrip("\ufeff"), *row[1:]].index(name))
                continue
            if "".join(row[len(header.names) :]).strip():
                raise UserError(
                    f"{where} has {width(row)} cells, but the header has {len(header.names)}. "
                    f"Put double quotes around text that holds a {header.separator!r}."
                )
            if header.column < len(row):
                yield document_of(row[header.column], name, where)
            if kind := oddity(row, header, n_columns):
                counts[kind] += 1
                first.setdefault(kind, where)
    except csv.Error as error:
        raise UserError(
            f"{error}: the file is cut short, or a double quote is out of place. "
            "Fix it, or, if it is plain text, rename it to .txt."
        ) from None
    if counts["joined"] < counts["multiline"]:  # then those that look joined do so by chance
        del counts["joined"]
    for kind, message in ODD_ROWS.items():
        if counts[kind]:
            warn(f"{first[kind]}: {message.format(n=counts[kind])}")


def oddity(row: list[str], header: Header, n_columns: range) -> str:
    """What is odd about a row, if anything: "multiline", or a key of ODD_ROWS."""
    if len(row) not in n_columns:
        return "short" if len(row) <= header.column else "ragged"
    joined = header.separator.join(row)
    if "\n" not in joined:
        return ""
    lines = joined.split("\n")
    if len(row) == 1:  # any line could be a row, but an empty one is between paragraphs
        return "joined" if all(lines) else "multiline"
    are_rows = all(line.count(header.separator) == len(row) - 1 for line in lines if line)
    return "joined" if are_rows else "multiline"


def header_below(file: TextIO, path: Path, header: Header, warn: Warn) -> Header:
    """The header, or the row below it if this one is a title that holds the column's name."""
    rows = first_rows(file.read(HEAD), header.separator)
    file.seek(0)
    name = header.names[header.column]
    filled = [number for number, row in enumerate(rows) if number > header.row and width(row)]
    for number in filled:
        row = rows[number]
        below = rows[number + 1 :]
        if not has_name(row, name) or has_number(row) or repeats_header(row, header):
            continue
        if not fits(row, below) or any(shares_a_value(row, other) for other in below):
            continue
        column = next(i for i, cell in enumerate(row) if is_same_name(cell, name))
        is_set_apart = not width(rows[number - 1])
        is_dated = bool(re.search(r"\d{4}", "".join(header.names)))
        if number == filled[0] and (is_set_apart or is_dated or column == header.column):
            warn(f"{path}: taking row {number + 1} for its header, and what is above for a title")
            return Header(header.separator, number, row, column)
        if is_set_apart and width(row) > 1 and width(below[0]):
            raise UserError(
                f"{path} has two headers, in rows {header.row + 1} and {number + 1}. "
                "Delete the rows above the true one, or give each table a file of its own."
            )
    return header


def repeats_header(row: list[str], header: Header) -> bool:
    """As where files were joined, whose columns may be in another order."""
    return len(row) > 1 and {row[0].lstrip("\ufeff"), *row[1:]} == set(header.names)


def has_csv_quotes(file: TextIO, path: Path, header: Header, warn: Warn = note) -> bool:
    """Spreadsheets quote the cells of a TSV as in CSV. Most programs leave quotes as they are."""
    spans_lines = False
    try:
        for _, row in read_rows(file, path, header, quoted=True):
            spans_lines = spans_lines or "\n" in "".join(row)
    except csv.Error as error:
        warn(f"{error}, so each line is read as one row, and its double quotes as text")
        return False
    finally:
        file.seek(0)
    if spans_lines and header.separator == "\t" and is_one_row_a_line(file, header):
        warn(
            f"{path}: double quotes would join lines that each have all the columns, so each "
            "line is read as one row, and its double quotes as text. If they do quote cells, "
            "save the table with commas"
        )
        return False
    return True


def is_one_row_a_line(file: TextIO, header: Header) -> bool:
    lines = islice(bounded_lines(file), header.row, None)
    is_so = all(line.count("\t") == len(header.names) - 1 for line in lines if line.strip())
    file.seek(0)
    return is_so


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
