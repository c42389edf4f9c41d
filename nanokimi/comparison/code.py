"""The code that decides a run, and whether it is still what it was when the comparison began."""

import hashlib
import inspect
import uuid
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from nanokimi import loader
from nanokimi.files import file_hash, json_hash
from nanokimi.loader import PACKAGE, ROOT
from nanokimi.plugins import given, models, optimizers
from nanokimi.settings import Config


class Code:
    """The hash of each source file, as it was when a run first needed it."""

    def __init__(self, cfgs: Iterable[Config] = ()) -> None:
        # A class that was given can read any variable of its notebook, so no hash could vouch for
        # it, and its runs serve this comparison alone.
        self.this_call = uuid.uuid4().hex
        self.hashes: dict[Path, str] = {}
        for cfg in cfgs:
            self.identity(cfg)

    def files(self, cfg: Config) -> list[Path]:
        """The training code, the model, the optimizer's plug-in, and all that they import."""
        files = {ROOT / "train.py", ROOT / "optimizer.py"}
        model = models.load("k2" if given.is_class(cfg.model) else cfg.model)
        for plugin in (model, optimizers.rule_for(cfg.optimizer, cfg.optimizer_args).plugin):
            files.update(loader.files_of(plugin) if plugin else ())
        return sorted(files, key=str)

    def identity(self, cfg: Config) -> list[tuple[str, str]]:
        """It has no folders in it, so a project that is moved keeps its runs."""
        files = self.files(cfg)
        for path in files:
            if path not in self.hashes:
                self.hashes[path] = hashlib.sha256(loader.read_bytes(path)).hexdigest()
        sources = sorted((path.name, self.hashes[path]) for path in files)
        if given.is_class(cfg.model) or given.is_class(cfg.optimizer):
            return [*sources, ("class", self.this_call)]
        return [*sources, ("library", library_version(cfg.optimizer)), ("nanokimi", own_version())]

    def edited_file(self, cfg: Config) -> Path | None:
        self.identity(cfg)  # a file may import another as it trains
        for path in self.files(cfg):
            if not path.exists() or file_hash(path) != self.hashes[path]:
                return path
        return None


@cache  # a process imports the package only once
def own_version() -> str:
    return json_hash(list(map(file_hash, training_files())))


def training_files() -> list[Path]:
    package = set(PACKAGE.rglob("*.py")) - {
        *PACKAGE.glob("comparison/*"),
        *PACKAGE.glob("_repo/**/*"),
    }
    return sorted({*package, *ROOT.glob("data/*.py")})


@cache
def library_version(optimizer: str) -> str:
    """A text that changes with the code of a package.Class. Empty for any other optimizer."""
    if optimizer.endswith(".py") or not optimizers.is_others_code(optimizer):
        return ""
    installed = metadata.packages_distributions()
    versions = []
    for base in optimizers.find_class(optimizer).__mro__:
        package = base.__module__.partition(".")[0]
        versions += [metadata.version(name) for name in installed.get(package, [])]
        with suppress(OSError, TypeError):  # for code that is being edited, if it has a file
            versions.append(file_hash(Path(inspect.getfile(base))))
    return json_hash(versions)
