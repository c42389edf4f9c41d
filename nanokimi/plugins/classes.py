"""Find the class that `package.Class` names, and read what it takes without calling it."""

import difflib
import hashlib
import inspect
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pkgutil import resolve_name

from torch.optim import Optimizer

from nanokimi.errors import UserError
from nanokimi.plugins import given

UNEXPECTED = "unexpected keyword argument"  # Python's words


class UnknownArgument(UserError):
    """One of optimizer_args is not this optimizer's. It may be another's, in a comparison."""


def is_import_path(name: str) -> bool:
    """Whether the setting `optimizer` is a package.Class, or a class that was given from Python.
    This imports nothing."""
    if given.is_class(name):
        return True
    if name.endswith(".py") or not all(word.isidentifier() for word in name.split(".")):
        return False
    package = name.rpartition(".")[0]
    if package.lower() == "torch.optim":  # torch_optim.py has these, but for the one that is 2-D
        return name == "torch.optim.Muon"
    return bool(package)


def find_class(name: str) -> type[Optimizer]:
    found = given.find(name, "optimizer") if given.is_class(name) else imported(name)
    if not is_optimizer_class(found):
        raise UserError(
            f"{name} is no subclass of torch.optim.Optimizer. To call anything else, "
            "write a plug-in file (docs/modifying.md)"
        )
    return found


def imported(name: str) -> type:
    owner_name, _, class_name = name.rpartition(".")
    try:
        owner = resolve_name(owner_name)
    except ModuleNotFoundError as error:
        raise UserError(f"{error}: check the spelling, or install its package with pip") from None
    except Exception as error:
        raise UserError(f"cannot import {owner_name}: {one_line(error)}") from None

    if not hasattr(owner, class_name):
        known = [key for key, value in vars(owner).items() if is_optimizer_class(value)]
        raise UserError(f"{owner_name} has no {class_name}{nearest(class_name, known)}")
    return getattr(owner, class_name)


def is_optimizer_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer


def nearest(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, 1)
    return f"; did you mean {by_lower_case[matches[0]]}?" if matches else ""


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}".rstrip(":. ")


def own_classes(cls: type[Optimizer]) -> list[type]:
    """The class and its bases, without torch's Optimizer."""
    return [base for base in cls.__mro__ if is_optimizer_class(base)]


def arguments_of(cls: type[Optimizer]) -> dict[str, object]:
    """Each named argument with its default. **kwargs are taken to go on to the base class."""
    defaults: dict[str, object] = {}
    for base in own_classes(cls):
        arguments = list(inspect.signature(base).parameters.values())[1:]  # after the parameters
        for argument in arguments:
            if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                defaults.setdefault(argument.name, argument.default)
        if not takes_any_keyword(base):
            break
    return defaults


def takes_any_keyword(cls: type) -> bool:
    arguments = inspect.signature(cls).parameters.values()
    return any(argument.kind is argument.VAR_KEYWORD for argument in arguments)


def source_of(cls: type[Optimizer]) -> str:
    """The text of the modules that define the class and its bases."""
    source = ""
    for module in dict.fromkeys(map(inspect.getmodule, own_classes(cls))):
        with suppress(OSError, TypeError):  # it was defined in a notebook
            source += inspect.getsource(module)  # type: ignore[arg-type]
    return source


def check_arguments(cls: type[Optimizer], names: Iterable[str]) -> None:
    """Some classes swallow a typo in **kwargs. One that reads a keyword there has it in quotes."""
    known = arguments_of(cls)
    for name in names:
        if name in known:
            continue
        if takes_any_keyword(cls) and re.search(f"['\"]{re.escape(name)}['\"]", source_of(cls)):
            continue
        hint = nearest(name, known) or f"; it takes {', '.join(known)}"
        raise UnknownArgument(f"{UNEXPECTED} {name!r}{hint}")


def finds_its_own_rate(cls: type[Optimizer]) -> bool:
    """As Prodigy does. Its `lr` only multiplies the rate that it finds, so the default is 1."""
    return arguments_of(cls).get("lr") == 1


def own_settings(optimizer: str) -> dict[str, float]:
    """The values that this optimizer needs in place of those that were chosen for any other."""
    with suppress(UserError):  # building it will say what is wrong
        if is_import_path(optimizer) and finds_its_own_rate(find_class(optimizer)):
            return {"learning_rate": 1.0, "adamw_learning_rate": 0.0}
    return {}


@cache  # a process imports the class only once
def library_version(optimizer: str) -> str:
    """A text that changes with the code of a package.Class. Empty for any other optimizer."""
    if not is_import_path(optimizer):
        return ""
    cls = find_class(optimizer)
    packages = {base.__module__.partition(".")[0] for base in own_classes(cls)}
    installed = metadata.packages_distributions()
    versions = set()
    for package in packages:
        versions |= {f"{name} {metadata.version(name)}" for name in installed.get(package, [])}
    digest = hashlib.sha256(source_of(cls).encode()).hexdigest()  # for code that is being edited
    return ", ".join([*sorted(versions), digest[:16]])
