"""Fill a dataclass of settings from Python config files and then flags, refusing typos."""

import ast
import contextlib
import difflib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from nanokimi import _ROOT
from nanokimi.errors import UserError

T = TypeVar("T")
Values = dict[str, Any]
Inherit = Callable[[Values], Values]

BOOLS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
FROM_NANOGPT = {
    "eval_iters": "eval_tokens",
    "eval_only": "max_iters=0 with init_from=DIR",
    "always_save_checkpoint": "checkpoint_interval",
    "decay_lr": "min_lr_fraction=1 for a constant rate",
    "lr_decay_iters": "max_iters, over which the schedule is laid",
    "min_lr": "min_lr_fraction",
    "backend": "chosen by itself; ns_backend picks the Newton-Schulz kernel",
    "bias": "nothing: the model has no biases",
    **dict.fromkeys(["wandb_log", "wandb_project", "wandb_run_name"], "the run's metrics.jsonl"),
}


def from_command_line(cls: type[T], about: str | None, inherit: Inherit | None = None) -> T:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(f"{about}\n{describe(cls)}")
        sys.exit()
    return load(cls, *split_arguments(sys.argv[1:]), inherit)


def split_arguments(arguments: Iterable[str]) -> tuple[list[str], Values]:
    """Config files and flags. A flag with no value has None, which turns a switch on."""
    configs, flags, rest = [], {}, list(arguments)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            configs.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        spaced = not equals and rest and not rest[0].startswith("--")
        flags[name.replace("-", "_")] = rest.pop(0) if spaced else value if equals else None
    return configs, flags


def load(cls: type[T], configs: Iterable[str], flags: Values, inherit: Inherit | None = None) -> T:
    """Layer the defaults, what `inherit` finds in an earlier run, the files, and the flags."""
    # In `--compile config.py`, the file is no value for the switch.
    switches = {name for name, kind in get_type_hints(cls).items() if kind is bool}
    files = {n: v for n, v in flags.items() if n in switches and str(v).endswith(".py")}
    configs, flags = [*configs, *files.values()], flags | dict.fromkeys(files)
    layers: list[Values] = []
    for config in configs:
        layers.append(read_config(cls, find_file(config), asdict(cls()) | merge(layers)))  # type: ignore[call-overload]
    layers += [read_flag(cls, name, value) for name, value in flags.items()]
    defaults = {"per_optimizer": getattr(cls, "per_optimizer", {})}
    layers = [defaults, inherit(merge(layers)) if inherit else {}, *layers]
    # Each layer's entry for the chosen optimizer goes right after the layer itself.
    chosen = Path(merge(layers).get("optimizer", getattr(cls, "optimizer", ""))).name.lower()
    chosen = chosen.removesuffix(".py").removeprefix("torch.optim.")
    layers = [x for top in layers for x in (top, top.pop("per_optimizer", {}).get(chosen, {}))]
    try:
        return cls(**merge(layers))
    except ValueError as error:  # sizes that do not fit together
        raise UserError(error) from None


def merge(layers: list[Values]) -> Values:
    merged: Values = {}
    for name, value in (item for layer in layers for item in layer.items()):
        merged[name] = merged.get(name, {}) | value if isinstance(value, dict) else value
    return merged


def find_file(name: str) -> Path:
    """A path from the current folder or, failing that, from nanokimi's own."""
    for path in (Path(name).expanduser(), _ROOT / name):
        if path.is_file() and path.suffix == ".py":
            return path
    raise UserError(f"{name!r} is not a Python file here, nor a flag such as --name=value")


def read_config(cls: type, path: Path, current: Values) -> Values:
    scope = dict(current, __file__=str(path))
    try:
        tree = ast.parse(path.read_bytes(), str(path))
        exec(compile(tree, str(path), "exec"), scope)
    except Exception as error:
        raise UserError(f"{path} failed: {type(error).__name__}: {error}") from None
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    stored = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    values: Values = {}
    try:
        for name, value in scope.items():
            if name == "per_optimizer" and hasattr(cls, name):
                values[name] = read_table(cls, value)
            elif name in current:
                if name in stored or value != current[name]:
                    values[name] = convert(cls, name, value)
            elif name in stored and name not in read and name[0] != "_" and not callable(value):
                values |= read_flag(cls, name, value)  # an alias, or else a typo
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return values


def read_table(cls: type, table: Any) -> Values:
    if not (isinstance(table, dict) and all(isinstance(row, dict) for row in table.values())):
        raise UserError('per_optimizer must look like {"adamw": {"learning_rate": 0.003}}')
    rows = {key: [read_flag(cls, *item) for item in row.items()] for key, row in table.items()}
    return {str(key).lower(): merge(row) for key, row in rows.items()}


def read_flag(cls: type, name: str, value: Any) -> Values:
    name, dot, key = getattr(cls, "aliases", {}).get(name, name).partition(".")
    known = [f.name for f in fields(cls)]
    if name not in known:
        hint = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
        if name in FROM_NANOGPT:
            hint = f"; nanoGPT has it, and ours is {FROM_NANOGPT[name]}"
        raise UserError(f"there is no setting {name!r}{hint or '; --help lists them'}")
    return {name: convert(cls, name, {key: literal(value)} if dot else value)}


def literal(value: Any) -> Any:
    """Text as the Python value that it spells, if it spells one."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval({"true": "True", "false": "False"}.get(value.lower(), value))
    return True if value is None else value


def convert(cls: type, name: str, value: Any) -> Any:
    kind = get_type_hints(cls)[name]
    if get_origin(kind) is Literal:
        choices = {str(choice): choice for choice in get_args(kind)}
        if str(value) in choices:
            return choices[str(value)]
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    with contextlib.suppress(ValueError, KeyError, OverflowError, TypeError):
        if kind is bool:
            return value is None or BOOLS[str(value).lower()]
        if kind is str:
            return os.fspath(value)
        if kind is dict:
            return dict(literal(value))
        if kind is float and not isinstance(value, bool):
            return float(value)
        if kind is int and not isinstance(value, bool) and float(value).is_integer():
            return int(value) if str(value).isdigit() else int(float(value))  # 1e3 is fine
    wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    got = "and has no value" if value is None else f"not {value!r}"
    raise UserError(f"{name} must be {wanted.get(kind, 'a dict')}, {got}")


def describe(cls: type) -> str:
    """A line for each setting: its default, and the comment beside it in the source."""
    source = "".join(inspect.getsource(base) for base in cls.__mro__[-2::-1])
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    lines = []
    for name, default in asdict(cls()).items():
        choices = ", ".join(map(str, get_args(get_type_hints(cls)[name])))
        meaning = comments.get(name, "") + (f" [{choices}]" if choices else "")
        lines.append(f"  {f'--{name}={default}':32} {meaning}")
    return "\n".join(lines)
