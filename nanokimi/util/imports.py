"""Import the top-level files under the package's name, and run the files that users bring.

In a clone, `nanokimi.model` is `model` itself, so each class exists once. Installed, it is the
same file under the longer name alone, and a user's own `model` or `data` is never taken for ours.
"""

import builtins
import hashlib
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType

from nanokimi.errors import UserError
from nanokimi.util.once import once_per_command
from nanokimi.util.sources import (
    ROOT,
    STANDALONE,
    TOP_LEVEL,
    as_imported,
    imported_among,
    read_bytes,
    read_source,
    refuse_stale,
    source_files,
)

K2_NAMES = {"Kimi", "ModelConfig"}  # what `from nanokimi import` takes from model.py
MANIFEST = ".files.json"  # marks a run's copy of its code

beside_plugins: set[str] = set()  # the modules that they brought in: the next may have its own


def top_level(name: str) -> ModuleType:
    """One of our top-level modules, such as "model" or "data.cache"."""
    return import_module(f"nanokimi.{name}")


def is_on_the_path(name: str) -> bool:
    """Whether a plain `import name` gives our file."""
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        origin = getattr(PathFinder.find_spec(name), "origin", None)
    ours = (ROOT / f"{name}.py", ROOT / name / "__init__.py")
    return origin is not None and Path(origin).resolve() in ours


class TopLevelFinder:
    """Answers `import nanokimi.model` and the like."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        top = name.partition(".")[0]
        if package != "nanokimi" or top not in TOP_LEVEL:
            return None
        if top != "data":
            as_imported.setdefault(ROOT / f"{top}.py", read_bytes(ROOT / f"{top}.py"))
        needed = [top] if top in STANDALONE else TOP_LEVEL
        if all(map(is_on_the_path, needed)):
            return ModuleSpec(fullname, AliasLoader(fullname, ""))
        if top in STANDALONE:
            return None  # Python finds it, because ROOT is on the package's path
        file = str(ROOT / f"{name}.py")
        return spec_from_file_location(fullname, file, loader=ScriptLoader(fullname, file))


class CompareModule(ModuleType):
    """`nanokimi.compare` is the module compare.py. Calling it is the library's compare."""

    def __call__(self, *args: object, **kwargs: object) -> dict:
        return import_module("nanokimi.commands.library").compare(*args, **kwargs)


class AliasLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(self.name.removeprefix("nanokimi."))
        if self.name == "nanokimi.compare":
            sys.modules[self.name].__class__ = CompareModule


class ScriptLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        redirect_imports(module, Path(self.path))
        super().exec_module(module)
        if self.name == "nanokimi.compare":
            module.__class__ = CompareModule


def redirect_imports(module: ModuleType, path: Path) -> None:
    """In this module alone, `import x` looks beside its file, then among our top-level files."""
    siblings: dict[Path, ModuleType] = {}  # an import inside a function runs at every call

    def redirected(
        name: str,
        globals: dict[str, object] | None = None,
        locals: dict[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        wants_k2 = name == "nanokimi" and fromlist and set(fromlist) <= K2_NAMES
        if (wants_k2 or name == "nanokimi.model") and (path.parent / MANIFEST).exists():
            name = "model"  # a run's copy of a plug-in goes with that run's copy of model.py
        top = name.partition(".")[0]
        if level == 0:
            sibling = path.parent / f"{name}.py"
            is_ours = top in TOP_LEVEL and path.parent == ROOT
            is_standard = top in sys.stdlib_module_names
            if sibling in siblings:
                return siblings[sibling]
            if sibling.is_file() and sibling != path and not is_ours and not is_standard:
                return siblings.setdefault(sibling, run_file(sibling))
            if top in TOP_LEVEL:
                imported = top_level(name)
                return imported if fromlist else top_level(top)
        return builtins.__import__(name, globals, locals, fromlist, level)

    vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected}


@once_per_command
def run_file(path: Path) -> ModuleType:
    """A user's Python file as a module. It runs again once it, or a file it imports, is edited."""
    path = path.resolve()
    files = source_files(path, skip=["nanokimi"])
    digest = hashlib.sha256(b"".join([bytes(path), *map(read_bytes, files)]))
    name = f"nanokimi_plugin_{digest.hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]

    while beside_plugins:
        stale = sys.modules.pop(beside_plugins.pop(), None)
        as_imported.pop(Path(getattr(stale, "__file__", None) or "").resolve(), None)
    refuse_stale(files)
    imported_before = set(sys.modules)

    module = ModuleType(name)
    module.__file__ = str(path)
    redirect_imports(module, path)
    sys.modules[name] = module
    sys.path.append(str(path.parent))  # for the packages beside it
    try:
        exec(compile(read_source(path), str(path), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
        local = imported_among(files)
        for new in set(sys.modules) - imported_before:
            top = new.partition(".")[0]
            is_users = new in local or (path.parent / top).is_dir()
            if is_users and top not in (*TOP_LEVEL, "nanokimi"):
                beside_plugins.add(new)
    return module


@once_per_command
def find_file(name: str) -> Path:
    """A path from the current folder or, failing that, from nanokimi's own."""
    for path in (Path(name).expanduser(), ROOT / name):
        if path.suffix == ".py" and path.is_file():
            return path
    raise UserError(f"{name!r} is not a Python file here, nor a flag such as --name=value")
