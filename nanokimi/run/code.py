"""A run's copy of the code that made it. The copy is for the user: nothing here runs it."""

import hashlib
import inspect
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from nanokimi import plugins
from nanokimi.plugins import given, models
from nanokimi.util import files
from nanokimi.util.imports import K2_NAMES, MANIFEST
from nanokimi.util.sources import ROOT, imported_names, read_bytes, refuse_stale, source_files

if TYPE_CHECKING:
    from train import Settings

NOT_COPIED = ("nanokimi", "data")
GIVEN_TEXT = re.compile(r"text-[0-9a-f]{16}\.(txt|jsonl)")

Sources = dict[str, bytes]  # by their paths in the copy


def read_sources(cfg: "Settings") -> Sources:
    named = named_files(cfg)
    refuse_stale([path for _, path in named])
    sources: Sources = {}
    for name, path in named:
        while sources.setdefault(name, read_bytes(path)) != read_bytes(path):  # two of one name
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


def named_files(cfg: "Settings") -> list[tuple[str, Path]]:
    """The model with the files that it imports, then the optimizer, the script and the configs."""
    named = []
    is_class = given.is_class(cfg.model)  # which may build on model.py
    model = (
        ROOT / "model.py" if is_class else Path(inspect.getfile(models.module_of(cfg))).resolve()
    )
    for path in source_files(model, skip=NOT_COPIED):
        named.append((relative_name(path, model.parent), path))
        if any(is_k2s(name) for _, name in imported_names(path)):
            named.append(("model.py", ROOT / "model.py"))
    named.append(("optimizer.py", ROOT / "optimizer.py"))
    with suppress(TypeError, OSError):  # settings that were defined in a notebook have no file
        script = Path(inspect.getfile(getattr(cfg, "k2_settings", type(cfg))))
        named.append((script.name, script.resolve(strict=True)))
    plugin = plugins.plugin_file(cfg.optimizer)
    if plugin:
        for path in source_files(plugin, skip=(*NOT_COPIED, "optimizer")):
            name = relative_name(path, plugin.resolve().parent)
            named.append((f"config/optimizers/{name}", path))
    for path in vars(cfg).get("config_files", []):
        named.append((f"config/{path.name}", path.resolve()))
    return named


def is_k2s(imported: str) -> bool:
    package, _, rest = imported.partition(".")
    return package == "nanokimi" and rest.partition(".")[0] in {"model", *K2_NAMES}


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
