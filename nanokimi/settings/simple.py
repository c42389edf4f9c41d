"""Fill one dataclass from config files and then flags, refusing typos."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from nanokimi.loader import find_file
from nanokimi.settings.config_files import run_config
from nanokimi.settings.flags import HELP, read_layer, split_arguments
from nanokimi.settings.schema import Values, defaults_in, describe, schema_of

T = TypeVar("T")


def from_command_line(cls: type[T], about: str | None) -> T:
    if HELP & set(sys.argv):
        print(help_for(cls, about))
        sys.exit()
    return load(cls, *split_arguments(sys.argv[1:], cls))


def help_for(cls: type, about: str | None) -> str:
    return f"{about}\n{describe(schema_of(cls))}"


def load(cls: type[T], configs: Iterable[str], flags: Values) -> T:
    schema = schema_of(cls)
    values = defaults_in(schema)

    def so_far(assigned: Values) -> Values:
        return values

    for name in configs:
        values |= run_config(find_file(name), so_far).settings(schema)
    aliases = getattr(cls, "aliases", {})
    values |= read_layer(schema, {aliases.get(name, name): flags[name] for name in flags})
    return cls(**values)
