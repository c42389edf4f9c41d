"""From records to their texts, alike for JSON, tables and Parquet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from nanokimi.errors import UserError

CHAT_FIELDS = ("messages", "conversations")  # OpenAI's and ShareGPT's
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
MAX_RECORD = 1 << 24  # characters; a record is held in memory whole
SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half of an emoji, which UTF-8 cannot

Record = tuple[str, object]  # its place in the file, such as "line 3", and its value


class NoText(UserError):
    """A file of records that gives no text. Among source code, it is settings or test data."""


def texts_of(
    records: Iterable[Record], path: Path, field: str, skipped: Counter[str]
) -> Iterator[str]:
    """Each record's text, as clean as if it had a file of its own."""
    has_text = False
    lacking = 0
    fields: dict[str, None] = {}
    for place, record in records:
        text = text_of(record, field, f"{path}, {place}")
        if text is not None:
            has_text = True
            skipped[f"{field!r} field(s) nested in a record"] += n_nested(record, field, text)
            text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
            yield text if text.isascii() else SURROGATE.sub("\ufffd", text)
        elif record is not None:
            lacking += 1
            if not has_text and len(fields) < 20:
                fields |= dict.fromkeys(text_fields(record))
    if lacking and not has_text:
        raise no_field(path, field, fields)
    skipped[f"record(s) without {field!r}"] += lacking


def text_of(record: object, field: str, where: str) -> str | None:
    """Empty for a null, and None if the record lacks the field."""
    if isinstance(record, str):
        return record
    if not isinstance(record, dict):
        return chat_text(record) if field == "text" else None

    name = find_name(record, field, where)
    if name is not None and record[name] is not None:
        text = as_text(record[name])
        if text is None:
            raise NoText(
                f"{where} has {record[name]!r:.40} in {name!r}, which is not text. "
                "Fix it, or name another field with --text_field."
            )
        return text
    if field == "text":
        for key, value in record.items():
            if is_same_name(key, *CHAT_FIELDS) and (chat := chat_text(value)) is not None:
                return chat
    return None if name is None else ""


def n_nested(record: object, field: str, text: str) -> int:
    """The texts inside a record, such as its replies, that are not a part of its own."""
    count = 0
    for item in containers_in(record):
        inner = item.get(field) if isinstance(item, dict) else None
        is_new = isinstance(inner, str) and inner not in text
        count += is_new + n_nested(item, field, text)
    return count


def containers_in(value: object) -> list[dict | list]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]


def as_text(value: object) -> str | None:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        return None
    if all(isinstance(line, str) for line in value):
        return "\n".join(line.removesuffix("\n") for line in value)
    # Telegram exports a message with a link as strings and spans: {"type": "link", "text": ...}.
    if all(isinstance(part, str) or is_span(part) for part in value):
        return chat_text(value) or "".join(map(text_of_part, value))
    return chat_text(value)


def is_span(part: object) -> bool:
    return isinstance(part, dict) and "type" in part and len(part) <= 3


def chat_text(turns: object) -> str | None:
    """A chat as "role: content", with an empty line between turns. None if it is no chat."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return None
    if turns and not any("content" in turn or "value" in turn for turn in turns):
        return None
    paragraphs = []
    for turn in turns:
        role = turn.get("role") or turn.get("from")
        content = turn.get("content") or turn.get("value") or ""
        if isinstance(content, list):
            content = "\n".join(filter(None, map(text_of_part, content)))
        if not isinstance(role, str) or not isinstance(content, str):
            return None
        if content:
            paragraphs.append(f"{SHAREGPT_ROLES.get(role, role)}: {content}")
    return "\n\n".join(paragraphs)


def text_of_part(part: object) -> str:
    """Images and sounds have none."""
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else ""


def is_same_name(name: str, *others: str) -> bool:
    return any(name.strip().casefold() == other.strip().casefold() for other in others)


def find_name(names: Iterable[str], field: str, where: str) -> str | None:
    """The name that is spelt as the field is, or else the one that differs only in case."""
    matches = [name for name in names if name == field]
    matches = matches or [name for name in names if is_same_name(name, field)]
    if len(matches) > 1:
        raise UserError(
            f"{where} has several fields that --text_field={field} could mean: "
            f"{listed(matches)}. Spell one exactly, or rename it."
        )
    return matches[0] if matches else None


def text_fields(record: object) -> list[str]:
    """The choices for --text_field."""
    items = record.items() if isinstance(record, dict) else ()
    return [name for name, value in items if as_text(value)]


def no_field(path: Path, field: str, fields: Iterable[str]) -> NoText:
    return NoText(
        f"{path} has no text under {field!r}. Name one of its fields with --text_field: "
        f"{listed(fields) or 'none holds text'}. If it is plain text, rename it to .txt."
    )


def listed(names: Iterable[str], most: int = 20) -> str:
    quoted = [repr(name[:60]) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest
