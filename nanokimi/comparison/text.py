"""Paragraphs and tables for a terminal, for Markdown and for CSV. Users' names stay text."""

import csv
import io
import re
import textwrap
from collections.abc import Callable, Mapping

from tabulate import tabulate

Row = dict[str, str]  # the cells, by their headings
Block = str | list[Row]  # a paragraph or a table

WIDTH = 80
# An underscore inside a word is no emphasis, and an interval's brackets alone are no link.
MARKUP = re.compile(r"[\\`*<>|$&~]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


def printable(text: str) -> str:
    """A file's name can hold a line break, a terminal's escape code or undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escaped(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", printable(text))


def for_terminal(block: Block) -> str:
    if isinstance(block, str):  # long words stay whole, so that a path can be copied
        return textwrap.fill(
            printable(block), WIDTH, break_long_words=False, break_on_hyphens=False
        )
    return tabulated(block, printable, "simple")


def for_markdown(block: Block) -> str:
    """A paragraph must not start with a user's name, which could make it a heading or a list."""
    return escaped(block) if isinstance(block, str) else tabulated(block, escaped, "github")


def tabulated(rows: list[Row], escape: Callable[[str], str], style: str) -> str:
    """A row may leave out cells that the first has. An empty column is not shown."""
    headings = [name for name in rows[0] if any(row.get(name) for row in rows)]
    lines = [[escape(row.get(name, "")) for name in headings] for row in rows]
    return tabulate(lines, headings, tablefmt=style, disable_numparse=True)


def for_csv(rows: list[dict[str, object]]) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows({name: no_formula(cell) for name, cell in row.items()} for row in rows)
    return file.getvalue()


def no_formula(cell: object) -> object:
    """A spreadsheet would calculate =1+1. After an apostrophe it is text."""
    if not isinstance(cell, str):
        return cell
    return "'" + printable(cell) if re.match(r" *[-+=@]", cell) else printable(cell)
