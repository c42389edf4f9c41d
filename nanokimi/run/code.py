"""A run's copy of the code that made it. The copy is for the user: nothing here runs it."""

import hashlib
import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from types import ModuleType

from nanokimi import files, loader
from nanokimi.loader import MANIFEST, ROOT
from nanokimi.plugins import given, models, optimizers
from nanokimi.settings import Config

GIVEN_TEXT = re.compile(r"text-[0-9a-f]{16}\.(txt|jsonl)")

Sources = dict[str, bytes]  # by their paths in the copy


def read_sources(cfg: Config, script: Path) -> Sources:
    sources: Sources = {}
    for name, path in named_files(cfg, script):
        content = loader.read_bytes(path)
        while sources.setdefault(name, content) != content:  # two of one name
            name = name.removesuffix(".py") + "_.py"
    for setting, name in [("model", cfg.model), ("optimizer", cfg.optimizer)]:
        if given.is_class(name):
            cls = given.find(name, setting)
            sources[f"classes/{cls.__name__}.py"] = given.source_of(cls).encode()
    dataset = Path(cfg.dataset)
    if GIVEN_TEXT.fullmatch(dataset.name) and dataset.is_file():
        sources[dataset.name] = dataset.read_bytes()
    return sources


def text_file(text: str, suffix: str) -> Path:
    """A string to train on, as a file in the cache. That may be cleared, so a run keeps a copy."""
    content = text.encode("utf-8", "replace")
    name = f"text-{hashlib.sha256(content).hexdigest()[:16]}{suffix}"
    path = files.cache_folder() / "texts" / name
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_bytes(path, content)
    return path


def named_files(cfg: Config, script: Path) -> list[tuple[str, Path]]:
    """The model with the files that it imports, then the optimizer, the script and the configs."""
    is_class = given.is_class(cfg.model)  # which may build on model.py
    named = local_files(models.load("k2" if is_class else cfg.model))
    named += [("optimizer.py", ROOT / "optimizer.py"), (script.name, script)]
    plugin = optimizers.rule_for(cfg.optimizer, cfg.optimizer_args).plugin
    for name, path in local_files(plugin) if plugin else []:
        if path not in (ROOT / "optimizer.py", ROOT / "model.py"):
            named.append((f"config/optimizers/{name}", path))
    return named + [(f"config/{path.name}", path) for path in cfg.files]


def local_files(module: ModuleType) -> list[tuple[str, Path]]:
    paths = [path for path in loader.files_of(module) if not path.is_relative_to(ROOT / "data")]
    return [(relative_name(path, paths[0].parent), path) for path in paths]


def relative_name(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


def copies(run: Path) -> list[Path]:
    return [folder for folder in sorted(run.glob("code*")) if (folder / MANIFEST).is_file()]


def write(run: Path, sources: Sources) -> str:
    """Returns the name of the folder that has them: a new one, unless an earlier start's does."""
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    for copy in copies(run):
        if hashes.items() <= hashes_in(copy).items():
            return copy.name

    draft = run / ".unfinished-code"
    shutil.rmtree(draft, ignore_errors=True)
    for name, content in sources.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
    files.write_json(draft / MANIFEST, hashes)
    names = ("code" if number == 1 else f"code-{number}" for number in count(1))
    name = next(name for name in names if not os.path.lexists(run / name))
    files.rename(draft, run / name)
    return name


def hashes_in(copy: Path) -> dict[str, str]:
    paths = [path for path in copy.rglob("*") if path.is_file() and path.name != MANIFEST]
    paths = [path for path in paths if not {"__pycache__", ".DS_Store"} & {*path.parts[-2:]}]
    return {path.relative_to(copy).as_posix(): files.file_hash(path) for path in paths}


def is_untouched(copy: Path) -> bool:
    """Whether the user has neither edited a file in it nor added one."""
    with suppress(OSError, ValueError):
        return hashes_in(copy).items() <= files.read_json(copy / MANIFEST).items()
    return False
