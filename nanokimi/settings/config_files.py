"""Run a config file, and find the values that it sets."""

import ast
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from nanokimi.errors import UserError
from nanokimi.util.sources import read_source


@dataclass
class ConfigFile:
    path: Path
    values: dict[str, object]  # all that it assigned or changed
    own_names: set[str]  # those of them that may be its own variables rather than settings


def run_config(path: Path, current: dict[str, object]) -> ConfigFile:
    """The file can read the current settings, and edit them in place."""
    source = read_source(path)
    scope = dict(deepcopy(current), __file__=str(path))
    try:
        tree = ast.parse(source, str(path))
        exec(compile(tree, str(path), "exec"), scope)
    except Exception as error:
        raise UserError(f"{path} failed: {type(error).__name__}: {error}") from None

    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}

    config = ConfigFile(path, {}, set())
    for name, value in scope.items():
        if name.startswith("_") or (callable(value) and name not in current):
            continue
        if name in current and name not in assigned and value == current[name]:
            continue
        config.values[name] = value
        if name in read or name not in assigned:  # used in the file, or imported
            config.own_names.add(name)
    return config
