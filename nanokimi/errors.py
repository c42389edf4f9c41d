"""Errors that a user can mend, and how a script shows them: one message, no traceback."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm


class UserError(Exception):
    """Bad input. The message names the cause and, where there is one, the remedy."""


class Diverged(UserError):
    """The loss blew up. The last good checkpoint is still there."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run after it was saved. The message says how to go on."""


def note(message: str) -> None:
    """Tell the user something that is no error, without tearing a progress bar."""
    tqdm.write(f"note: {message}", file=sys.stderr)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Wrap a script's body. Anything not named here is a bug, and keeps its traceback."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # any script prints under any locale
            stream.reconfigure(encoding="utf-8", errors="replace")
    try:
        yield
    except BrokenPipeError:  # as in `python sample.py | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt as stop:
        print(str(stop) or "interrupted", file=sys.stderr)
        sys.exit(130)
