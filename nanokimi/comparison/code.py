"""The code that decides a run."""

import hashlib
import inspect
import uuid
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from nanokimi import loader
from nanokimi.files import json_hash
from nanokimi.loader import PACKAGE, ROOT
from nanokimi.once import once_per_command
from nanokimi.plugins import given, models, optimizers
from nanokimi.settings import Config

Hashes = dict[str, str]  # by path


def hashes(paths: Iterable[Path]) -> Hashes:
    """Of the bytes that this command runs, whatever has become of the files since."""
    return {str(path): hashlib.sha256(loader.read_bytes(path)).hexdigest() for path in paths}


def edited(expected: Hashes) -> list[str]:
    now = hashes(path for path in map(Path, expected) if path.is_file())
    return [path for path in expected if now.get(path) != expected[path]]


def plugin_files(cfg: Config) -> set[Path]:
    """The model, the optimizer, and the local files that they have imported so far."""
    rule = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args)
    model = models.load("k2" if given.is_class(cfg.model) else cfg.model)
    modules = [model, rule.ours, rule.plugin or rule.ours]
    return {path for module in modules for path in loader.files_of(module)}


def training_files() -> set[Path]:
    """nanokimi's own. A change to the reports repeats no run."""
    others = {*PACKAGE.glob("comparison/*"), *PACKAGE.glob("_repo/**/*")}
    return {ROOT / "train.py", *ROOT.glob("data/*.py"), *PACKAGE.rglob("*.py")} - others


def digest(files: Hashes) -> str:
    """It has no folders in it, so a project that is moved keeps its runs."""
    return json_hash(sorted((Path(path).name, files[path]) for path in files))


@once_per_command
def version_of(name: str) -> str:
    """For a model or an optimizer that is no file: a text that changes whenever it may have."""
    if given.is_class(name):  # it can read any variable of its notebook
        return uuid.uuid4().hex
    if name.endswith(".py") or not optimizers.is_others_code(name):
        return ""
    installed = metadata.packages_distributions()
    versions = []
    for base in optimizers.find_class(name).__mro__:
        package = base.__module__.partition(".")[0]
        versions += [metadata.version(release) for release in installed.get(package, [])]
        with suppress(OSError, TypeError):  # for code that is being edited, if it has a file
            versions += hashes([Path(inspect.getfile(base))]).values()
    return json_hash(versions)
