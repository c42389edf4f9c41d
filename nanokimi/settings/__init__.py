"""A command's settings, from config files and flags.

schema.py        the fields of dataclasses, as one flat list; flags.py reads a value for each
config_files.py  running one
simple.py        a command with one dataclass
training.py      a run: its model and optimizer bring settings too; sizes.py has --size
checks.py        what is refused before any work
"""

from nanokimi.settings.config import Config
from nanokimi.settings.flags import literal, split_arguments
from nanokimi.settings.simple import from_command_line, help_for, load

__all__ = ["Config", "from_command_line", "help_for", "literal", "load", "split_arguments"]
