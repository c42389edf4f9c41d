"""Errors that a user can fix, and how a script shows them: one message, no traceback."""

import os
import re
import shlex
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nanokimi.once import one_command


class UserError(Exception):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class Diverged(UserError):
    """The loss blew up. The last good checkpoint is still there."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run after it was saved. The message says how to go on."""


def shell_command(words: Iterable[str]) -> str:
    """A command to paste into this system's shell. cmd.exe takes no single quotes."""
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w=:.\\/-]+", word) else f'"{word}"' for word in words)


def is_from_users_code(error: BaseException) -> bool:
    """Whether it passed through model.py or a plug-in, whose author needs the traceback."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__is_plugin__"):
            return True
    return False


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wrap a script's body. Anything not named here is a bug, and keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # any script prints under any locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        with one_command():
            yield
    except BrokenPipeError:  # as in `python sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except UserError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        if is_from_users_code(error):
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        sys.exit(130)
