"""Fill a dataclass of settings from Python config files and then flags, refusing typos."""

import difflib
import inspect
import re
import sys
import textwrap
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Literal, TypeVar, get_args, get_origin, get_type_hints

import torch

from nanokimi.errors import UserError
from nanokimi.plugins import models, own_settings, recipe, shipped
from nanokimi.plugins.given import PREFIX, is_class
from nanokimi.settings import sizes
from nanokimi.settings.config_files import ConfigFile, run_config
from nanokimi.settings.flags import NO_VALUE, SettingsDict, convert, read_flag, split_arguments
from nanokimi.util.imports import ROOT, find_file
from nanokimi.util.notes import note

T = TypeVar("T")
# From what was asked for, to what an earlier run settles.
Inherit = Callable[[SettingsDict], SettingsDict]

# A config file that is older than these settings may use their names for variables of its own.
NEWER_SETTINGS = {"size", "minutes", "tensorboard", "inspect_interval"}


def from_command_line(cls: type[T], about: str | None, inherit: Inherit | None = None) -> T:
    return load(cls, *read_command_line(cls, about), inherit)


def read_command_line(cls: type, about: str | None) -> tuple[list[str], SettingsDict]:
    arguments = [word for word in sys.argv[1:] if word not in ("-h", "--help")]
    configs, flags = split_arguments(arguments)
    if arguments != sys.argv[1:]:
        print(f"{about}\n{describe(for_model(cls, flags))}")
        sys.exit()
    return configs, flags


def load(
    cls: type[T],
    configs: Iterable[str],
    flags: SettingsDict,
    inherit: Inherit | None = None,
    adapt: Callable[[T, set[str]], T] | None = None,
) -> T:
    """Layer the defaults, the size, what `inherit` finds in an earlier run, files and flags.

    `adapt` may then change the result. It is told which settings the last three have given.
    """
    configs, flags = free_config_files(cls, list(configs), flags)

    # Which settings exist depends on the model, and any layer may choose that.
    files: list[ConfigFile] = []
    for name in configs:
        files.append(read_config(cls, find_file(name), files, flags))
    asked = merge([*(file.values for file in files), flags])
    inherited = inherit(read_known(cls, asked)) if inherit else {}
    final = for_model(cls, inherited | asked)

    given = [
        read_inherited(final, inherited),
        *(read_file(final, file) for file in files),
        *(read_layer(final, {name: value}) for name, value in flags.items()),
    ]
    chosen = merge(given)
    defaults = [
        {"per_optimizer": getattr(cls, "per_optimizer", {})},
        size_layer(final, chosen),
        own_settings(chosen.get("optimizer", "")),  # Prodigy's rate is 1
    ]
    optimizer = chosen.get("optimizer", getattr(cls, "optimizer", ""))
    given_values = merge(with_optimizers_values(optimizer, given))
    values = merge([*with_optimizers_values(optimizer, defaults), given_values])

    k2_only = [name for name in asked if is_k2_only(final, name)]
    if k2_only:
        model = (inherited | asked)["model"]
        note(f"model={model} has no setting {', '.join(k2_only)}: left out")
    try:
        cfg = final(**values)
    except ValueError as error:  # sizes that do not fit together
        raise UserError(error) from None
    if adapt:
        cfg = adapt(cfg, set(given_values))
    vars(cfg)["config_files"] = [file.path for file in files]  # a run keeps a copy of them
    return cfg


def read_config(
    cls: type, path: Path, earlier: list[ConfigFile], flags: SettingsDict
) -> ConfigFile:
    file = run_config(path, values_so_far(cls, earlier, flags))
    if hasattr(cls, "size"):
        if "size" in file.values and "size" not in file.own_names:  # so that it can read the size's
            file = run_config(
                path, values_so_far(cls, earlier, {"size": file.values["size"]} | flags)
            )
        for name in NEWER_SETTINGS & file.own_names & names_of(cls):
            note(f"{path} reads {name}, so that is its own variable: for the setting, use --{name}")
            del file.values[name]
    if "model" in file.own_names and not models.is_name(file.values["model"]):
        del file.values["model"]  # a variable of the file's own, as in model = "small"
    return file


def free_config_files(
    cls: type, configs: list[str], flags: SettingsDict
) -> tuple[list[str], SettingsDict]:
    """In `--compile config.py`, the file is no value for the switch."""
    flags = dict(flags)
    for name, kind in get_type_hints(for_model(cls, flags)).items():
        if kind is bool and str(flags.get(name)).endswith(".py"):
            configs.append(flags[name])
            flags[name] = NO_VALUE
    return configs, flags


def for_model(cls: type[T], values: SettingsDict) -> type[T]:
    """Settings that extend a ModelConfig take the fields of the model that is chosen."""
    extends_config = any(base.__name__ == "ModelConfig" for base in cls.__mro__)
    if not (extends_config and hasattr(cls, "model") and "model" in values):
        return cls
    return models.settings_class(cls, str(convert(cls, "model", values["model"])))


def size_layer(cls: type, values: SettingsDict) -> SettingsDict:
    """What `size` sets, of the settings that this model has."""
    if not (values.get("size") and hasattr(cls, "size")):
        return {}
    defaults = cls()
    model = values.get("model", defaults.model)
    args = values.get("optimizer_args", {})
    optimizer = recipe(values.get("optimizer", defaults.optimizer), args)
    chosen = sizes.settings_for(values["size"], model, optimizer, values.get("max_iters"))
    return {name: value for name, value in chosen.items() if name in names_of(cls)}


def is_k2_only(cls: type, name: str) -> bool:
    k2_settings = getattr(cls, "k2_settings", cls)
    return name in names_of(k2_settings) - names_of(cls)


def names_of(cls: type) -> set[str]:
    return {item.name for item in fields(cls)}


def values_so_far(cls: type, files: list[ConfigFile], flags: SettingsDict) -> SettingsDict:
    """What the next config file can read."""
    asked = merge([file.values for file in files])
    current: type = for_model(cls, asked | flags)
    defaults = asdict(cls()) | asdict(current())  # type: ignore[call-overload]
    sized = size_layer(current, read_known(current, asked | flags))
    return defaults | sized | read_known(current, asked)


def read_known(cls: type, values: SettingsDict) -> SettingsDict:
    """The settings among these values. A bad value is reported later, with the name of its file."""
    known = {}
    for name in set(values) & names_of(cls):
        with suppress(UserError):
            known[name] = convert(cls, name, values[name])
    return known


def read_inherited(cls: type, inherited: SettingsDict) -> SettingsDict:
    """One that these settings lack is for the run to report, which knows where its code is."""
    return read_layer(cls, {n: value for n, value in inherited.items() if n in names_of(cls)})


def read_file(cls: type, file: ConfigFile) -> SettingsDict:
    own_names = file.own_names - names_of(cls) - {"per_optimizer"}
    try:
        return read_layer(cls, {n: value for n, value in file.values.items() if n not in own_names})
    except UserError as error:
        raise UserError(f"{file.path}: {error}") from None


def read_layer(cls: type, values: SettingsDict) -> SettingsDict:
    layer: SettingsDict = {}
    for name, value in values.items():
        if name == "per_optimizer" and hasattr(cls, name):
            layer[name] = read_table(cls, value)
        elif not is_k2_only(cls, name):
            layer = merge([layer, read_flag(cls, name, value)])
    return layer


def read_table(cls: type, table: object) -> SettingsDict:
    if not (isinstance(table, dict) and all(isinstance(row, dict) for row in table.values())):
        raise UserError('per_optimizer must look like {"adamw": {"learning_rate": 0.003}}')
    return {optimizer_key(str(key)): read_layer(cls, row) for key, row in table.items()}


def optimizer_key(optimizer: str) -> str:
    name = Path(optimizer).name.removeprefix(PREFIX)
    return name.lower().removesuffix(".py").removeprefix("torch.optim.")


def with_optimizers_values(optimizer: str, layers: list[SettingsDict]) -> list[SettingsDict]:
    """Each layer's per_optimizer entry for the chosen optimizer goes right after that layer.

    A plug-in file that has no entry under its own name takes its recipe's.
    """
    chosen = fallback = optimizer_key(optimizer)
    if optimizer.endswith(".py") or chosen in shipped() or is_class(optimizer):
        fallback = recipe(optimizer, {})
        if chosen in ("muon", "adamw"):  # a file that is only called so
            chosen = fallback
    expanded = []
    for layer in layers:
        table = layer.pop("per_optimizer", {})
        note_unknown_optimizers(set(table) - {chosen})
        expanded += [layer, table.get(chosen, table.get(fallback, {}))]
    return expanded


def note_unknown_optimizers(keys: set[str]) -> None:
    plugins = [*ROOT.glob("config/optimizers/*.py"), *Path().glob("*.py")]
    known = {optimizer_key(name) for name in [*dir(torch.optim), *map(str, plugins)]}
    for key in sorted(keys - known):
        if "." in key:  # a package.Class, which only importing it could check
            continue
        nearest = difflib.get_close_matches(key, known, 1)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        note(f"per_optimizer has {key!r}, which is no optimizer here and has no effect{hint}")


def merge(layers: list[SettingsDict]) -> SettingsDict:
    """Later layers win. Dicts are merged key by key."""
    merged: SettingsDict = {}
    for layer in layers:
        for name, value in layer.items():
            if isinstance(value, dict) and isinstance(merged.get(name), dict):
                value = merged[name] | value
            merged[name] = value
    return merged


def describe(cls: type) -> str:
    """A line for each setting: its default, and the comment beside it in the source."""
    classes = [*getattr(cls, "k2_settings", cls).__mro__[::-1], getattr(cls, "config_class", None)]
    comments: dict[str, str] = {}
    for base in filter(is_dataclass, classes):
        with suppress(OSError, TypeError):  # a class that was made without a file
            source = inspect.getsource(base)  # type: ignore[arg-type]
            comments.update(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))

    lines = []
    for name, default in asdict(cls()).items():
        meaning = comments.get(name, "")
        kind = get_type_hints(cls)[name]
        if get_origin(kind) is Literal:
            meaning += f" [{', '.join(map(str, get_args(kind)))}]"
        flag = f"--{name}={default}"
        entry = f"  {flag:32} {meaning}"
        lines.append(textwrap.fill(entry, 80, subsequent_indent=" " * 35, break_on_hyphens=False))
    return "\n".join(lines)
