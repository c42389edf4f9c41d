"""One setting at a time: from the words of a command line to a value of the setting's type."""

import ast
import difflib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from nanokimi.errors import UserError
from nanokimi.plugins.given import PREFIX
from nanokimi.settings.schema import Schema, Setting, Values, merge, schema_of

HELP = {"-h", "--help"}
NO_VALUE = ...  # of a flag that stands alone, which turns a switch on
BOOLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a dict",
    list: "a list",
    tuple: "a list",
}
FROM_NANOGPT = {
    "eval_iters": "eval_tokens",
    "eval_only": "the command `nanokimi evaluate`",
    "always_save_checkpoint": "checkpoint_interval",
    "decay_lr": "min_lr_fraction=1 for a constant rate",
    "lr_decay_iters": "max_iters, over which the schedule is laid",
    "min_lr": "min_lr_fraction",
    "backend": "chosen by itself; ns_backend picks the Newton-Schulz kernel",
    "bias": "nothing: K2 has no biases, but model=gpt2 has this setting",
    **dict.fromkeys(["wandb_log", "wandb_project", "wandb_run_name"], "the run's metrics.jsonl"),
}


def split_arguments(arguments: Iterable[str], *classes: type) -> tuple[list[str], Values]:
    """Config files and flags. In `--quiet a.py`, the file is no value: a switch needs none."""
    needs_value = {name for name, x in schema_of(*classes).items() if x.kind is not bool}
    configs = []
    flags: Values = {}
    words = list(arguments)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            configs.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        if equals:
            flags[name] = value
        elif not words or words[0].startswith("--"):
            flags[name] = NO_VALUE
        else:
            is_config = words[0].endswith(".py") and name not in needs_value
            flags[name] = NO_VALUE if is_config else words.pop(0)
    return configs, flags


def read_layer(schema: Schema, values: Values) -> Values:
    """Each as its setting's type. A name such as optimizer_args.KEY sets one entry of a dict."""
    layers: list[Values] = []
    for name, value in values.items():
        if name == "per_optimizer" and "optimizer" in schema:
            layers.append({name: read_table(schema, value)})
            continue
        name, dot, key = name.partition(".")
        if name not in schema:
            raise UserError(f"there is no setting {name!r}; {suggestion(name, list(schema))}")
        if dot and not key:
            raise UserError(f"{name}. needs a key after the dot, as in --{name}.KEY=VALUE")
        layers.append({name: convert(schema[name], name, {key: literal(value)} if dot else value)})
    return merge(layers)


def read_table(schema: Schema, table: object) -> Values:
    if not (isinstance(table, dict) and all(isinstance(row, dict) for row in table.values())):
        raise UserError('per_optimizer must look like {"adamw": {"learning_rate": 0.003}}')
    return {optimizer_key(str(key)): read_layer(schema, row) for key, row in table.items()}


def optimizer_key(optimizer: str) -> str:
    name = Path(optimizer).name.removeprefix(PREFIX)
    return name.lower().removesuffix(".py").removeprefix("torch.optim.")


def suggestion(name: str, known: list[str]) -> str:
    if name in FROM_NANOGPT:
        return f"nanoGPT has it, and ours is {FROM_NANOGPT[name]}"
    nearest = difflib.get_close_matches(name, known, 1)
    return f"did you mean {nearest[0]}?" if nearest else "--help lists them"


def literal(value: object) -> object:
    """Text as the Python value that it spells, if it spells one."""
    if isinstance(value, str):
        spelling = {"true": "True", "false": "False"}.get(value.lower(), value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(spelling)
    return True if value is NO_VALUE else value


def convert(setting: Setting, name: str, value: object) -> object:
    kind, default, _ = setting
    if value is not NO_VALUE and type(value) is type(default) and value == default:
        return value  # even if it is not of the declared type, as in `width: int = None`
    if get_origin(kind) in (Union, UnionType):
        options = [option for option in get_args(kind) if option is not NoneType]
        if NoneType in get_args(kind) and str(value).lower() == "none":
            return None
        kind = options[0] if len(options) == 1 else object
    if get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in get_args(kind)}
        if str(value) not in choices:
            raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        return choices[str(value)]

    kind = get_origin(kind) or kind
    if not isinstance(kind, type) or kind not in TYPE_NAMES:
        return literal(value)
    try:
        return as_type(kind, value)
    except (ValueError, KeyError, OverflowError, TypeError):
        got = "and has no value" if value is NO_VALUE else f"not {value!r}"
        raise UserError(f"{name} must be {TYPE_NAMES[kind]}, {got}") from None


def as_type(kind: type, value: object) -> object:
    if kind is bool:
        return value is NO_VALUE or BOOLS[str(value).lower()]
    if kind is str:
        if not isinstance(value, str | os.PathLike):
            raise TypeError
        return os.fspath(value)
    if kind in (dict, list, tuple):
        items = literal(value)
        if not isinstance(items, dict | list | tuple):
            raise TypeError
        return kind(items)
    if isinstance(value, bool):
        raise TypeError
    number = float(value)  # type: ignore[arg-type]
    if kind is float:
        return number
    if not number.is_integer():
        raise ValueError
    return int(str(value)) if str(value).isdigit() else int(number)  # 1e3 is fine
