"""What a command does only once: give a note, read a source file, run a plug-in."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")

results: ContextVar[dict | None] = ContextVar("results", default=None)


@contextmanager
def one_command() -> Iterator[None]:
    """Around a script, or a call of `fit` or `train`. The outermost one counts."""
    outer = results.get()
    token = results.set({} if outer is None else outer)
    try:
        yield
    finally:
        results.reset(token)


def once_per_command(function: Callable[[Key], Result]) -> Callable[[Key], Result]:
    """As functools.cache, but for the length of a command. Outside one, nothing is kept."""

    @wraps(function)
    def cached(key: Key) -> Result:
        known = results.get()
        if known is None:
            return function(key)
        if (function, key) not in known:
            known[function, key] = function(key)
        return known[function, key]

    return cached
