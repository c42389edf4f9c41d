"""Classes that a call from Python gives in place of a plug-in's file.

In the settings, such a class is "class:NAME". Only the call that was given the class can look that
name up, so a run's folder still never makes code run.
"""

import inspect
import linecache
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nanokimi.errors import UserError

PREFIX = "class:"

Classes = dict[str, type]  # by their names in the settings

classes: ContextVar[Classes | None] = ContextVar("classes", default=None)


@contextmanager
def for_one_call(known: Classes | None = None) -> Iterator[None]:
    token = classes.set(dict(known or classes.get() or {}))
    try:
        yield
    finally:
        classes.reset(token)


def named(value: object) -> object:
    """A class's name, which finds it until the call ends. Any other value stays as it is."""
    known = classes.get()
    if not isinstance(value, type) or known is None:
        return value
    name = PREFIX + value.__name__
    if known.setdefault(name, value) is not value:
        raise UserError(f"two classes are called {value.__name__}: rename one")
    return name


def is_class(name: object) -> bool:
    return str(name).startswith(PREFIX) and not str(name).endswith(".py")


def find(name: str, setting: str) -> type:
    known = classes.get() or {}
    if name not in known:
        short = name.removeprefix(PREFIX)
        raise UserError(
            f"this run's {setting} is the class {short}, and a run's folder never makes code run: "
            f"define the class in Python, and pass {setting}={short} to nanokimi."
            + ("load or fit" if setting == "model" else "fit")
        )
    return known[name]


def config_name(model: type) -> str:
    """Under which a caller may declare a model's ModelConfig."""
    return f"{PREFIX}{model.__name__}.ModelConfig"


def files_of(cls: type) -> list[str]:
    """The cells or files that define its methods."""
    methods = filter(inspect.isfunction, vars(cls).values())
    return [inspect.unwrap(method).__code__.co_filename for method in methods]


def source_of(cls: type) -> str:
    """The whole cell or file that defines it, if Python still has that."""
    names = files_of(cls)
    return "".join(linecache.getlines(names[0])) if names else ""


def cells_of(known: Iterable[type]) -> dict[str, tuple]:
    """Their sources, as another process's linecache takes them."""
    lines = {name: linecache.getlines(name) for cls in known for name in files_of(cls)}
    return {name: (0, None, lines[name], name) for name in lines}
