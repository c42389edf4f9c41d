"""The code that decides a run, and whether it is still what it was when the comparison began."""

import hashlib
import uuid
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from nanokimi.plugins import given, library_version, models, plugin_file
from nanokimi.util.files import file_hash
from nanokimi.util.sources import PACKAGE, ROOT, read_bytes, refuse_stale, source_files

if TYPE_CHECKING:
    from train import Settings


class Code:
    """The hash of each source file, as it was when a run first needed it."""

    def __init__(self, cfgs: Iterable["Settings"] = ()) -> None:
        # A class that was given can read any variable of its notebook, so no hash could vouch for
        # it, and its runs serve this comparison alone.
        self.this_call = uuid.uuid4().hex
        self.imports: dict[Path, list[Path]] = {}
        self.hashes: dict[Path, str] = {}
        for cfg in cfgs:
            self.identity(cfg)

    def files(self, cfg: "Settings") -> list[Path]:
        """The training code, the model, the optimizer's plug-in, and all that they import."""
        files = set(training_files(ROOT))
        name = cfg.model
        model = None if given.is_class(name) else models.model_file(name)
        for root in (model, plugin_file(cfg.optimizer)):
            if root is None:
                continue
            if root not in self.imports:
                self.imports[root] = source_files(root, skip=["nanokimi"])
            files.update(self.imports[root])
        return sorted(files, key=str)

    def identity(self, cfg: "Settings") -> list[tuple[str, str]]:
        """It has no folders in it, so a project that is moved keeps its runs."""
        files = self.files(cfg)
        for path in files:
            if path not in self.hashes:
                self.hashes[path] = hashlib.sha256(read_bytes(path)).hexdigest()
        sources = sorted((path.name, self.hashes[path]) for path in files)
        if given.is_class(cfg.model) or given.is_class(cfg.optimizer):
            return [*sources, ("class", self.this_call)]
        return [*sources, ("library", library_version(cfg.optimizer))]

    def edited_file(self, cfg: "Settings") -> Path | None:
        for path in self.files(cfg):
            if not path.exists() or file_hash(path) != self.hashes[path]:
                return path
        return None

    def refuse_stale_imports(self) -> None:
        refuse_stale(self.hashes)


@cache
def training_files(root: Path) -> list[Path]:
    """Finding them is slow, and a process imports train.py only once."""
    # The kernel is imported by its name, once it is chosen, so no import statement leads to it.
    return source_files(root / "train.py", PACKAGE / "kernel.py")
