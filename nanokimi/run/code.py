"""A run's copy of the code that made it. The copy is for the user: nothing here runs it."""

import hashlib
import re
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


def folder_name(run: Path, sources: Sources, replacing: bool) -> str:
    """The copy that holds these very files already, or else the first free name."""
    ours = copies(run)
    for folder in ours:
        with suppress(OSError):
            if not replacing and all((folder / n).read_bytes() == sources[n] for n in sources):
                return folder.name
    names = ("code" if number == 1 else f"code-{number}" for number in count(1))
    return next(name for name in names if is_free(run / name, replacing))


def is_free(folder: Path, replacing: bool) -> bool:
    if not folder.exists() and not folder.is_symlink():
        return True
    if not replacing or folder.is_symlink() or not (folder / MANIFEST).is_file():
        return False
    held = {path for path in folder.rglob("*") if not path.is_dir()}
    return held <= {folder / MANIFEST, *listed(folder)}


def write(folder: Path, sources: Sources) -> None:
    if folder.exists():
        return
    folder.mkdir()
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in sources.items()}
    files.write_json(folder / MANIFEST, hashes)
    for name, content in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def listed(folder: Path) -> list[Path]:
    """The files that we copied, and that the user has not edited since."""
    try:
        hashes = files.read_json(folder / MANIFEST)
    except (OSError, ValueError):
        return []
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return [p for p in paths if hashes.get(p.relative_to(folder).as_posix()) == files.file_hash(p)]


def delete(folder: Path) -> None:
    if folder.is_symlink():
        return
    for path in [*listed(folder), folder / MANIFEST]:
        path.unlink(missing_ok=True)
    for path in [*sorted(folder.rglob("*"), reverse=True), folder]:
        with suppress(OSError):  # it is not empty
            path.rmdir()
