"""From a record to its document, alike for JSON, tables and Parquet."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

from nanokimi.errors import UserError

from .notes import first_few

DEFAULT_FIELD = "text"
CHAT_FIELDS = ("messages", "conversations")  # OpenAI's and ShareGPT's
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
MAX_RECORD = 1 << 24  # characters; a record is held in memory whole
SURROGATE = re.compile("[\ud800-\udfff]")

Warn = Callable[[str], None]  # takes a reader's note, which opens with the file's path


class Unreadable(UserError):
    """An archive or a Parquet file that gives no text. Beside text, it may be a side file."""


def document_of(record: object, field: str, where: str) -> str:
    """A record's text, as clean as if it had a file of its own."""
    text = find_text(record, field, where)
    if text is None:
        raise UserError(
            f"{where} is not an object with text in the field {field!r}. Fix it, or name another "
            f"field with --text_field (those with text: {first_few(text_fields(record), 20)})."
        )
    if len(text) > MAX_RECORD:
        raise too_long(where)
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    # JSON can spell half of an emoji, which UTF-8 cannot.
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)


def find_text(record: object, field: str, where: str) -> str | None:
    """A record's text: empty for a null, and None if there is no such text."""
    if record is None or isinstance(record, str):
        return record or ""
    if not isinstance(record, dict):
        return chat_text(record) if field == DEFAULT_FIELD else None
    name = choose_field(record, field, where)
    if name is None:
        return None
    value = record[name]
    if value is None:
        # Where texts and chats were merged, each record has a null for the other kind.
        chats = [chat_text(record[name]) for name in chat_fields(record, field)]
        return next((chat for chat in chats if chat), "")
    if isinstance(value, str) and is_same_name(name, field):
        return value
    if is_rich_text(value) and is_same_name(name, field):
        return "".join(map(text_of_part, value))
    return chat_text(value)


def is_rich_text(value: object) -> bool:
    """Strings and spans, such as {"type": "link", "text": ...}, as Telegram exports a message."""
    if not isinstance(value, list):
        return False
    spans = [part for part in value if not isinstance(part, str)]
    return bool(spans) and all(
        isinstance(span, dict) and "type" in span and isinstance(span.get("text"), str)
        for span in spans
    )


def choose_field(names: Iterable[str], field: str, where: str) -> str | None:
    """The name that `--text_field` stands for. Left at its default, it also finds a chat."""
    for wanted in (field, *CHAT_FIELDS) if field == DEFAULT_FIELD else (field,):
        if name := match_name(names, wanted, where):
            return name
    return None


def chat_fields(names: Iterable[str], field: str) -> list[str]:
    """Those of `names` that may hold a chat in place of a null text."""
    if field != DEFAULT_FIELD:
        return []
    return [name for name in names if name.strip().casefold() in CHAT_FIELDS]


def match_name(names: Iterable[str], wanted: str, where: str) -> str | None:
    """The name that is spelt as wanted, or else the one that differs only in case or spaces."""
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if is_same_name(name, wanted)]
    if len(matches) > 1:
        raise UserError(
            f"{where} has several fields that --text_field={wanted} could mean: "
            f"{first_few([repr(name) for name in matches])}. Spell one exactly, or rename it."
        )
    return matches[0] if matches else None


def is_same_name(name: str, other: str) -> bool:
    return name.strip().casefold() == other.strip().casefold()


def text_fields(record: object) -> list[str]:
    """The choices for `--text_field`, with those of the records that this one lists."""
    choices = []
    for name, value in record.items() if isinstance(record, dict) else ():
        if isinstance(value, str) or chat_text(value):
            choices.append(repr(name))
        elif isinstance(value, list) and value:
            choices += [f"{inner} within {name!r}" for inner in text_fields(value[0])]
    return choices


def chat_text(turns: object) -> str | None:
    """A chat as "role: content", with an empty line between turns. None if it is no chat."""
    if not isinstance(turns, list):
        return None
    paragraphs = []
    for turn in turns:
        if not isinstance(turn, dict):
            return None
        role = turn.get("role") or turn.get("from")
        content = turn.get("content") or turn.get("value") or ""
        if isinstance(content, list):
            content = "\n".join(part for part in map(text_of_part, content) if part)
        # Only a call of a tool may come without content: else it is under a name we do not know.
        has_content = "content" in turn or "value" in turn or "tool_calls" in turn
        if not (isinstance(role, str) and isinstance(content, str) and has_content):
            return None
        if content:
            paragraphs.append(f"{SHAREGPT_ROLES.get(role, role)}: {content}")
    return "\n\n".join(paragraphs)


def text_of_part(part: object) -> str:
    """A turn's content may be a list of parts, of which images and sounds have no text."""
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def bounded_lines(file: TextIO) -> Iterator[str]:
    """A file's lines. One that is too long for a record comes in pieces, the first too long."""
    return iter(lambda: file.readline(MAX_RECORD + 1), "")


def too_long(where: str) -> UserError:
    return UserError(
        f"{where} is over {MAX_RECORD:,} characters, the limit for one record. "
        "Split it, or save its text as a .txt file, which may have any length."
    )
