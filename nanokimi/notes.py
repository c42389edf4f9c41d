"""Notes: what the user should know, and is no error. They go to the logger "nanokimi"."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from nanokimi.once import once_per_command

is_muted = ContextVar("is_muted", default=False)


class StandardError(logging.Handler):
    """Shows a note without tearing a progress bar, unless the caller's own logging shows it."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
        if sys.stderr not in streams:
            tqdm.write(f"note: {record.getMessage()}", file=sys.stderr)


logger = logging.getLogger("nanokimi")
logger.addHandler(StandardError())


def note(message: str) -> None:
    if not is_muted.get():
        warn(message)


@once_per_command
def warn(message: str) -> None:
    """A command may read its settings and its text many times."""
    logger.warning(message)


@contextmanager
def muted() -> Iterator[None]:
    """Around a dry run, whose notes the real one will give."""
    token = is_muted.set(True)
    try:
        yield
    finally:
        is_muted.reset(token)
