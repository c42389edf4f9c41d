"""Settings are the fields of dataclasses. Those of several can stand behind one set of flags."""

import inspect
import re
import textwrap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Literal, NamedTuple, get_args, get_origin, get_type_hints

Values = dict  # settings by name


class Setting(NamedTuple):
    kind: object  # its annotation
    default: object
    about: str  # the comment beside it


Schema = dict[str, Setting]


def schema_of(*classes: type) -> Schema:
    schema = {}
    for cls in classes:
        kinds = get_type_hints(cls)
        comments = comments_in(cls)
        for item in fields(cls):
            default = item.default if item.default_factory is MISSING else item.default_factory()
            schema[item.name] = Setting(kinds[item.name], default, comments.get(item.name, ""))
    return schema


def defaults_in(schema: Schema) -> Values:
    return {name: setting.default for name, setting in schema.items()}


def merge(layers: Iterable[Values]) -> Values:
    """Later layers win. Dicts are merged key by key."""
    merged: Values = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                value = merged[name] | value
            merged[name] = value
    return merged


def describe(schema: Schema) -> str:
    """A line for each setting: its default and its meaning."""
    lines = []
    for name, (kind, default, meaning) in schema.items():
        if get_origin(kind) is Literal:
            meaning += f" [{', '.join(map(str, get_args(kind)))}]"
        flag = f"--{name}={default}"
        entry = f"  {flag:32} {meaning}"
        lines.append(textwrap.fill(entry, 80, subsequent_indent=" " * 35, break_on_hyphens=False))
    return "\n".join(lines)


@cache
def comments_in(cls: type) -> dict[str, str]:
    comments: dict[str, str] = {}
    for base in filter(is_dataclass, reversed(cls.__mro__)):
        with suppress(OSError, TypeError):  # a class that was made without a file
            source = inspect.getsource(base)  # type: ignore[arg-type]
            comments.update(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    return comments
