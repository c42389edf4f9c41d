"""Run a config file, once, and find the values that it sets."""

import ast
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from nanokimi import loader
from nanokimi.errors import UserError
from nanokimi.settings.flags import read_layer
from nanokimi.settings.schema import Schema, Values

SoFar = Callable[[Values], Values]  # every setting, given what the file has assigned up to here


@dataclass
class ConfigFile:
    path: Path
    values: Values
    own_names: set[str]  # read in the file, or imported: unless they are settings, its variables

    def settings(self, schema: Schema) -> Values:
        variables = self.own_names - {*schema, "per_optimizer"}
        try:
            return read_layer(schema, {n: x for n, x in self.values.items() if n not in variables})
        except UserError as error:
            raise UserError(f"{self.path}: {error}") from None


class Scope(dict):
    """A file's variables. One that it has not assigned is a setting, as that stands so far."""

    def __init__(self, so_far: SoFar) -> None:
        self.so_far = so_far

    def __missing__(self, name: str) -> object:
        value = deepcopy(self.so_far(self)[name])
        if isinstance(value, dict | list):  # which the file may edit in place
            self[name] = value
        return value


def run_config(path: Path, so_far: SoFar) -> ConfigFile:
    source = loader.decoded(loader.read_bytes(path), path)
    scope = Scope(so_far)
    scope.update(vars(loader.new_module(path, path.parent)))
    try:
        tree = ast.parse(source, str(path))
        exec(compile(tree, str(path), "exec"), scope)
    except Exception as error:
        raise UserError(f"{path} failed: {type(error).__name__}: {error}") from None

    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    values = {name: value for name, value in scope.items() if not name.startswith("_")}
    functions = {name for name, value in values.items() if callable(value)}
    return ConfigFile(path, values, own_names=read | functions | (values.keys() - assigned))
