"""The documents of JSON Lines and of JSON files, one record in memory at a time.

Both use the same decoder, so that they take the same records: NaN, a raw tab, half of an emoji.
"""

import io
import json
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from nanokimi.errors import UserError
from nanokimi.util.notes import note

from . import records
from .notes import first_few
from .records import (
    DEFAULT_FIELD,
    Warn,
    bounded_lines,
    chat_fields,
    chat_text,
    document_of,
    find_text,
    is_same_name,
    text_fields,
    too_long,
)

DECODER = json.JSONDecoder(strict=False, parse_int=float)  # int() refuses very long numbers
MAX_NESTING = 100  # levels of lists and objects in a record
BLOCK = 1 << 16  # characters read at a time
SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined have byte-order marks inside
LOOKAHEAD = 32  # a number or a keyword this near the end of the buffer may be cut short


def read_json_lines(file: TextIO, path: Path, field: str) -> Iterator[str]:
    for where, record in parse_lines(file, path):
        check_nesting(record, where)
        yield document_of(record, field, where)


def parse_lines(file: TextIO, path: Path) -> Iterator[tuple[str, object]]:
    """Each line's value, after its place in the file."""
    for number, line in enumerate(bounded_lines(file), start=1):
        where = f"{path}, line {number}"
        if len(line) > records.MAX_RECORD:
            raise too_long(where)
        line = line.lstrip("\ufeff").strip()
        if not line:
            continue
        try:
            yield where, DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise not_json(where, error.msg) from None
        except RecursionError:
            raise too_deep(where) from None


def read_json(file: TextIO, path: Path, field: str, of_chats: bool = False) -> Iterator[str]:
    """Arrays of records or of strings, or records one after another, on any number of lines.

    With `of_chats`, an array is the turns of one chat.
    """
    stream = JsonStream(file, path)
    while first := stream.peek():
        for record in stream.items() if first == "[" and not of_chats else [stream.value()]:
            yield document_of(record, field, stream.where)


def read_wrapped_json(file: TextIO, path: Path, field: str, warn: Warn = note) -> Iterator[str]:
    """The lists of records inside an object, as in {"version": 1, "data": [{"text": ...}]}."""
    stream = JsonStream(file, path)
    left_out: list[str] = []
    while stream.peek():
        for key in stream.keys():  # noqa: SIM118 (it is no dict)
            if stream.peek() == "[":
                value = yield from read_list(stream, field, holds_text=is_same_name(key, field))
            else:
                value = stream.value()
            if is_same_name(key, field) and isinstance(value, str):
                yield document_of(value, field, stream.where)
            elif text_fields(value) and repr(key) not in left_out:
                left_out.append(repr(key))
    if left_out:
        warn(f"{path}: leaving out {first_few(left_out)}, as no list of records with {field!r}")


def read_list(stream: "JsonStream", field: str, holds_text: bool) -> Generator[str, None, object]:
    """A list with no text is of other things, such as authors. Then this returns one of them."""
    first_without = ""
    other = None
    for record in stream.items():
        holds_text = holds_text or is_record(record, field, stream.where)
        if holds_text and first_without:
            raise UserError(
                f"{first_without} is not an object with text in the field {field!r}, as later "
                "records of its list are. Fix it, or name another field with --text_field."
            )
        if holds_text:
            yield document_of(record, field, stream.where)
        elif record is not None and not first_without:
            first_without = stream.where
            other = record
    return other


def is_record(value: object, field: str, where: str) -> bool:
    if isinstance(value, list):
        return bool(find_text(value, field, where))
    return isinstance(value, dict) and find_text(value, field, where) is not None


def first_item(head: str, path: Path) -> object:
    """Of the array that a file opens with. None if there is none."""
    with suppress(UserError):
        return next(JsonStream(io.StringIO(head), path).items(), None)
    return None


def opens_with_turn(head: str, path: Path, field: str) -> bool:
    """Whether a file's first array is a chat, and not a list of records."""
    item = first_item(head, path)
    return not is_record(item, field, str(path)) and find_text([item], field, str(path)) is not None


def syntax_error(head: str, path: Path) -> str:
    """Why a file's first value is not JSON, if it is not."""
    try:
        JsonStream(io.StringIO(head), path).value()
    except UserError as error:
        return str(error)
    return ""


def opens_with_record(head: str, path: Path, field: str) -> bool:
    """Whether a file's first value is an object with text."""
    try:
        first = JsonStream(io.StringIO(head), path).value()
    except UserError:
        return False
    return is_record(first, field, str(path))


def is_one_value(head: str, path: Path) -> bool:
    """For a head that opens with a record."""
    stream = JsonStream(io.StringIO(head), path)
    stream.value()
    return not stream.peek()


def is_mainly_text(head: str, path: Path, field: str) -> bool:
    """Whether a lone record is a document. Settings have "text" too, as in {"text": "#000"}."""
    record = JsonStream(io.StringIO(head), path).value()
    assert isinstance(record, dict)
    text = find_text(record, field, str(path))
    if not text:
        return False
    if field != DEFAULT_FIELD or any(
        chat_text(record[name]) for name in chat_fields(record, field)
    ):
        return True
    return 2 * len(text) > len(json.dumps(record, ensure_ascii=False))


def wraps_records(head: str, path: Path, field: str) -> bool:
    """Whether a file's first object holds a list of texts."""
    stream = JsonStream(io.StringIO(head), path)
    with suppress(UserError):
        for key in stream.keys():  # noqa: SIM118
            if stream.peek() != "[":
                stream.value()
                continue
            for item in stream.items():
                may_be_text = isinstance(item, dict | list) or is_same_name(key, field)
                if may_be_text and find_text(item, field, stream.where):
                    return True
    return False


class JsonStream:
    """Steps through a file's outer arrays and objects, and has `json` decode what they hold."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self.file = file
        self.path = path
        self.buffer = ""
        self.position = 0  # in the buffer
        self.line = 1  # of that position
        self.where = str(path)  # the last value's place, for messages

    def items(self) -> Iterator[object]:
        """The values of the array that comes next."""
        for _ in self._members("[", "]"):
            yield self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller must read each one's value."""
        for _ in self._members("{", "}"):
            key = self.value()
            self._expect(":")
            yield str(key)

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end of the file."""
        while True:
            space = SPACE.match(self.buffer, self.position)
            assert space
            self._advance(space.end())
            if self.position < len(self.buffer) or not self._read_more():
                return self.buffer[self.position : self.position + 1]

    def value(self) -> object:
        self.peek()
        self.where = f"{self.path}, line {self.line}"
        while True:
            try:
                value, end = DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or self._is_near_end(error.pos)
                if is_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise not_json(f"{self.path}, line {self.line}", error.msg) from None
            except RecursionError:
                raise too_deep(self.where) from None
            if end - self.position > records.MAX_RECORD:
                raise too_long(self.where)
            if not (self._is_near_end(end) and self._read_more()):
                check_nesting(value, self.where)
                self._advance(end)
                return value

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        """Stop before each member of an array or an object, for the caller to read it."""
        self._expect(opening)
        if self.peek() == closing:
            self._expect(closing)
            return
        yield
        while self._expect("," + closing) == ",":
            yield

    def _expect(self, choices: str) -> str:
        found = self.peek()
        if not found or found not in choices:
            reason = f"Expecting {' or '.join(map(repr, choices))}" if found else "it is cut short"
            raise not_json(f"{self.path}, line {self.line}", reason)
        self.position += 1
        return found

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _is_near_end(self, position: int) -> bool:
        return position + LOOKAHEAD > len(self.buffer)

    def _read_more(self) -> bool:
        """Double what is left of the buffer, so that a long record is decoded only a few times."""
        rest = self.buffer[self.position :]
        capacity = records.MAX_RECORD + LOOKAHEAD - len(rest)
        if capacity <= 0:
            raise too_long(self.where)
        more = self.file.read(min(max(BLOCK, len(rest)), capacity))
        if more:
            self.buffer = rest + more
            self.position = 0
        return bool(more)


def check_nesting(record: object, where: str) -> None:
    """One limit on every Python, whose own limits differ."""
    level = [record]
    for _ in range(MAX_NESTING + 1):
        containers = [value for value in level if isinstance(value, (list, dict))]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep(where)


def too_deep(where: str) -> UserError:
    return UserError(f"{where} is nested over {MAX_NESTING} levels deep. Flatten the record.")


def not_json(where: str, reason: str) -> UserError:
    return UserError(
        f"{where} is not JSON ({reason}). Fix it, or, if it is plain text, rename it to .txt."
    )
