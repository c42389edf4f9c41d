"""The rows of a CSV or TSV file, as spreadsheets and programs save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from nanokimi.errors import UserError

from .records import MAX_RECORD, Record, find_name, is_same_name, no_field

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
FIRST_ROWS = 50  # the header is among these
NUMBER = re.compile(r"[\d\s.,:/-]*\d\s*")  # or a date

Row = list[str]


@dataclass
class Header:
    separator: str
    number: int  # of its row, from 0; those above it are a title
    names: Row
    lengths: set[int]  # that a row may have, with or without empty cells at its end


def read_table(file: TextIO, path: Path, field: str) -> Iterator[Record]:
    header = find_header(file, path, field)
    names = header.names
    name = find_name(names, field, str(path))
    assert name is not None
    column = names.index(name)
    has_raw_quotes = header.separator == "\t" and are_quotes_text(file, header)
    file.seek(0)
    reader = csv.reader(
        file,
        delimiter=header.separator,
        quoting=csv.QUOTE_NONE if has_raw_quotes else csv.QUOTE_MINIMAL,
        skipinitialspace=any(name.startswith(" ") for name in names[1:]),  # "id, text"
        strict=True,
    )
    line = 1
    try:
        for number, row in enumerate(reader):
            place = f"line {line}"
            line = reader.line_num + 1
            if number <= header.number or not width(row):
                continue
            cells = [row[0].removeprefix("\ufeff"), *row[1:]]
            if len(row) > 1 and set(cells) == set(names):  # the header of a file that was joined
                column = cells.index(name)
                continue
            if len(row) not in header.lengths or width(row) > len(names):
                raise UserError(
                    f"{path}, {place} has {len(row)} cell(s), but the header has {len(names)}. "
                    "Put double quotes around text that holds a line end or the separator."
                )
            yield place, row[column]
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line} is not CSV ({error}): the file is cut short, or a double quote "
            "is out of place. Fix it or, if it is plain text, rename it to .txt."
        ) from None


def find_header(file: TextIO, path: Path, field: str) -> Header:
    """The one row that names the field, has only titles above it and has the table below it."""
    headers: dict[frozenset[str], Header] = {}
    widest: Row = []
    regular = [separator for separator in SEPARATORS if is_regular(first_rows(file, separator))]
    for separator in regular or SEPARATORS:
        rows = first_rows(file, separator)
        widest = max([widest, *rows[:5]], key=width)
        for number, row in enumerate(rows):
            above = rows[:number]
            below = rows[number + 1 :]
            if has_name(row, field) and has_titles(row, above, below) and fits(row, below):
                lengths = {*range(width(row), len(row) + 1), max(len(row), usual_length(below))}
                header = Header(separator, number, row, lengths)
                if len(row) == 1:
                    header = Header(NO_SEPARATOR, number, row, {1})
                headers.setdefault(frozenset(cell.removeprefix("\ufeff") for cell in row), header)
    if not headers:
        raise no_field(path, field, filter(None, widest))

    first, *others = sorted(headers.values(), key=lambda header: header.number)
    # Under another separator, a cell of the first one's table can look like a row.
    others = [h for h in others if h.separator == first.separator or is_set_apart(h, file)]
    if others and width(first.names) == 1 and is_set_apart(others[0], file):  # the title "Text"
        first, *others = others
    if others:
        raise UserError(
            f"rows {first.number + 1} and {others[0].number + 1} of {path} could each be its "
            "header. Delete the rows above the true one, or give each table a file of its own."
        )
    return first


def opens_with_header(file: TextIO, field: str) -> bool:
    """Excel calls a TSV .txt. Prose that is indented with tabs has empty cells."""
    rows = first_rows(file, "\t")
    number = next((n for n, row in enumerate(rows[:5]) if has_name(row, field)), 0)  # below titles
    header, *rows = rows[number:] or [[]]
    is_filled = [bool(row[0]) and len(row) == len(header) for row in rows if row]
    return width(header) > 1 and has_name(header, field) and 2 * sum(is_filled) > len(is_filled)


def first_rows(file: TextIO, separator: str) -> list[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = file.read(1 << 16).split("\n")
    file.seek(0)
    return list(islice(csv.reader(lines, delimiter=separator), FIRST_ROWS))


def is_regular(rows: list[Row]) -> bool:
    lengths = {len(row) for row in rows if width(row)}
    return len(lengths) == 1 and lengths != {1}


def has_name(row: Row, field: str) -> bool:
    return any(is_same_name(cell, field) for cell in row)


def has_titles(row: Row, above: list[Row], below: list[Row]) -> bool:
    """Whether all that is above the row is titles. If not, it is data that holds the name."""
    if not any(map(width, above)):
        return True
    if has_number(row):
        return False
    if not width(above[-1]) and below and width(below[0]):  # an empty row sets them apart
        return True
    if width(row) == 1:
        return len(above) == 1 and width(above[0]) == 1
    if len(above) == 1 and below and all(map(has_number, filter(width, below))):
        return True
    return all(n_filled(title) < n_filled(row) or has_number(title) for title in above)


def is_set_apart(header: Header, file: TextIO) -> bool:
    return not width(first_rows(file, header.separator)[header.number - 1])


def fits(header: Row, below: list[Row]) -> bool:
    """Whether the rows have no more cells. "Text,," is a title if they fill the others."""
    if width(header) > 1 or len(header) == 1:
        return True
    return all(width(row) <= 1 for row in below)


def usual_length(rows: list[Row]) -> int:
    lengths = Counter(len(row) for row in rows if width(row))
    return max(lengths, key=lengths.__getitem__, default=0)


def has_number(row: Row) -> bool:
    return any(map(NUMBER.fullmatch, row))


def n_filled(row: Row) -> int:
    """The first cell counts even if it is empty, as it is in the header that pandas writes."""
    return 1 + sum(1 for cell in row[1:] if cell.strip()) if width(row) else 0


def width(row: Row) -> int:
    """The number of cells, less the empty ones with which spreadsheets pad a row."""
    return max((number for number, cell in enumerate(row, start=1) if cell.strip()), default=0)


def are_quotes_text(file: TextIO, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV. Most programs write a line a row, unquoted."""
    has_stray_quote = False
    for line in islice(file, header.number, None):
        if line.strip() and line.count("\t") + 1 not in header.lengths:
            return False
        try:
            next(csv.reader([line], delimiter="\t", strict=True))
        except csv.Error:
            has_stray_quote = True
    return has_stray_quote
