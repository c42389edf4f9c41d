"""Run a Python file as a module: model.py, optimizer.py, our scripts, and the files users bring.

A command reads each file once, runs those bytes and keeps them. So you can edit a file while it
trains, a run's copy of the code is what trained, and the next command sees the edit. Nothing goes
on the import path: a file's `import` statements find its local files through this module.
"""

import builtins
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import decode_source, find_spec
from itertools import count
from pathlib import Path
from threading import RLock
from types import ModuleType

from nanokimi.decoding import text_of_bytes
from nanokimi.errors import UserError
from nanokimi.once import once_per_command
from nanokimi.once import one_command as one_command

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "_repo" if (PACKAGE / "_repo").is_dir() else PACKAGE.parent  # installed, or not
SCRIPTS = ("train.py", "sample.py", "compare.py", "bench.py", "data")
EXPORTS = {  # what `from nanokimi import` takes from these two files
    "model": {"Kimi", "ModelConfig"},
    "optimizer": {"Muon", "newton_schulz", "create_optimizer", "split_parameters"},
}
OURS = {ROOT / f"{name}.py": f"nanokimi.{name}" for name in EXPORTS}
MANIFEST = ".files.json"  # marks a run's copy of its code


@dataclass
class Source:
    path: Path
    content: bytes
    imports: set[ModuleType] = field(default_factory=set)  # the local ones
    borrowed: dict[ModuleType, list[int]] = field(default_factory=dict)  # OURS, as it found them


newest: dict[Path, ModuleType] = {}
sources: dict[ModuleType, Source] = {}
numbers = count()
lock = RLock()


def top_level(name: str) -> ModuleType:
    """One of our own, such as "model" or "data"."""
    return load(module_file(ROOT, name), ROOT)


def load(path: Path, root: Path | None = None) -> ModuleType:
    """It runs again once it, or a file that it imports, is edited. `root` has those files."""
    path = path.resolve()
    with lock:
        if path not in newest or is_edited(newest[path]):
            run(path, root or path.parent)
        return newest[path]


def files_of(module: ModuleType) -> dict[Path, bytes]:
    """The bytes that ran: the module's, then those of the local files that it has imported."""
    modules = [module]
    for importing in modules:  # which grows meanwhile
        new = sources[importing].imports.difference(modules)
        modules += sorted(new, key=lambda imported: sources[imported].path)
    return {sources[m].path: sources[m].content for m in modules if sources[m].path.suffix}


def is_edited(module: ModuleType) -> bool:
    try:
        return any(read_bytes(path) != content for path, content in files_of(module).items())
    except FileNotFoundError:
        return True


@once_per_command
def read_bytes(path: Path) -> bytes:
    return path.read_bytes()


def decoded(content: bytes, path: Path) -> str:
    declares_encoding = re.match(rb"(.*\n)?[ \t]*#.*coding[:=]", content)  # in its first two lines
    return decode_source(content) if declares_encoding else text_of_bytes(content, path)


def new_module(path: Path, root: Path) -> ModuleType:
    """An empty one, in which `import` finds the files in `root`."""
    module = ModuleType(OURS.get(path) or f"{path.stem}_{next(numbers)}_of_nanokimi")
    module.__file__ = str(path)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": importer(module, root)}
    sys.modules[module.__name__] = module  # dataclasses look there
    content = read_bytes(path) if path.is_file() else b""  # a package may have no __init__.py
    sources[module] = Source(path, content)
    return module


def run(path: Path, root: Path) -> None:
    newest[path] = module = new_module(path, root)
    source = sources[module]
    vars(module)["__is_plugin__"] = not any(path.is_relative_to(ROOT / name) for name in SCRIPTS)
    try:
        exec(compile(decoded(source.content, path), str(path), "exec"), vars(module))
    except BaseException:
        del newest[path]
        raise
    for ours, before in source.borrowed.items():
        if members(ours) != before:  # the plug-in keeps what it has patched, and others get it anew
            newest.pop(sources[ours].path, None)


def members(module: ModuleType) -> list[int]:
    """The identities of what a module and its classes hold."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    return [id(value) for owner in (module, *classes) for value in vars(owner).values()]


def importer(module: ModuleType, root: Path) -> Callable[..., ModuleType]:
    """Python's __import__ for one module. One inside a function is looked up only once."""
    local = cache(partial(import_local, module, root))

    def import_(
        name: str,
        globals: dict[str, object] | None = None,
        locals: dict[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        found = local(name, frozenset(fromlist or ()), level)
        return found or builtins.__import__(name, globals, locals, fromlist or (), level)

    return import_


def import_local(
    module: ModuleType, root: Path, name: str, wanted: frozenset[str], level: int
) -> ModuleType | None:
    """What `from name import wanted`, or `import name`, gives. None if it is no local file."""

    def bring(owner: ModuleType, file: Path) -> ModuleType:
        if not file.exists():
            raise ModuleNotFoundError(f"{sources[module].path} imports {file}, which is not there")
        imported = load(file, root)
        sources[owner].imports.add(imported)
        if file in OURS:
            sources[owner].borrowed.setdefault(imported, members(imported))
        return imported

    if name == "nanokimi" and not level:
        if wanted and wanted <= EXPORTS["model"] and (root / MANIFEST).exists():
            return bring(module, root / "model.py")  # a run's copy has its own
        for ours, names in EXPORTS.items():
            if not wanted or wanted & names:
                bring(module, module_file(ROOT, ours))

    path = sources[module].path
    top, *rest = name.split(".")
    folder = path.parents[level - 1] if level else folder_with(top, root, path)
    if folder is None:
        return None
    package = folder / top  # in `from . import x`, the folder itself
    first = last = bring(module, module_file(package.parent, package.name))
    for part in rest:
        submodule = bring(last, module_file(package, part))
        vars(last).setdefault(part, submodule)
        last = submodule
        package /= part
    for item in wanted - set(vars(last)):
        if module_file(package, item).exists():
            setattr(last, item, bring(last, module_file(package, item)))
    return last if wanted else first


def folder_with(name: str, root: Path, importing: Path) -> Path | None:
    """The folder beside the file, the current one if Python would look there, or ours."""
    if name in sys.stdlib_module_names or name == "nanokimi":
        return None
    folders = [root, ROOT]
    if name not in EXPORTS and Path.cwd() in (Path(entry).resolve() for entry in sys.path):
        folders.insert(1, Path.cwd())
    for folder in folders:
        found = module_file(folder, name)
        if found != importing and (found.is_file() or (found.is_dir() and not is_library(name))):
            return folder
    return None


def module_file(parent: Path, name: str) -> Path:
    """The file that importing the name runs, or else the folder of that name."""
    for file in (parent / name / "__init__.py", parent / f"{name}.py"):
        if file.is_file():
            return file
    return parent / name


def is_library(name: str) -> bool:
    """As in Python, an installed package wins over a folder without __init__.py."""
    return getattr(find_spec(name), "origin", None) is not None


@once_per_command
def find_file(name: str) -> Path:
    """A path from the current folder or, failing that, from nanokimi's own."""
    for path in (Path(name).expanduser(), ROOT / name):
        if path.suffix == ".py" and path.is_file():
            return path.resolve()
    raise UserError(f"{name!r} is not a Python file here, nor a flag such as --name=value")
