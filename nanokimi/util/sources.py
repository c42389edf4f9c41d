"""Python source files: which local files one imports, and what they held when the command began.

A command reads each file once. So the user can edit a model while it trains, and the run's copy
of the code is what trained.
"""

import ast
import os
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

from nanokimi.errors import UserError
from nanokimi.util.once import once_per_command

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "_repo" if (PACKAGE / "_repo").is_dir() else PACKAGE.parent  # installed, or not
STANDALONE = ("model", "optimizer", "data")  # these import no other top-level file
TOP_LEVEL = (*STANDALONE, "train", "sample", "prepare", "compare", "bench")

# Python runs a module only once, so in a notebook this outlives a command.
as_imported: dict[Path, bytes] = {}


@once_per_command
def read_bytes(path: Path) -> bytes:
    return path.read_bytes()


def read_source(path: Path) -> str:
    path = path.resolve()
    return decoded(path, read_bytes(path))


@cache
def decoded(path: Path, content: bytes) -> str:
    from nanokimi.util.text import as_text  # slow to import, and needed only now

    first_lines = b"\n".join(content.split(b"\n")[:2])
    declares_encoding = re.search(rb"^[ \t]*#.*?coding[:=]", first_lines, re.MULTILINE)
    return decode_source(content) if declares_encoding else as_text(content, path)


def refuse_stale(paths: Collection[Path]) -> None:
    """Or the old code would train, and the new code would be stored with the result."""
    for path in imported_among(paths).values():
        if as_imported.setdefault(path, read_bytes(path)) != read_bytes(path):
            raise UserError(
                f"{path} was edited after Python imported it: restart Python, or the "
                "notebook's kernel, to use it"
            )


def imported_among(paths: Collection[Path]) -> dict[str, Path]:
    """The modules that Python has imported from these files, by name."""
    # Thousands of modules are imported, and few are worth resolving the path of.
    endings = tuple(
        os.path.join(path.parent.name, path.name) if path.stem == "__init__" else path.name
        for path in paths
    )
    found = {}
    for name, module in list(sys.modules.items()):
        # Attributes are read from the dict, since lazy modules import on any other access.
        # A plug-in has no spec: it is run afresh after an edit.
        if type(module) is not ModuleType or vars(module).get("__spec__") is None:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and file.endswith(endings) and Path(file).resolve() in paths:
            found[name] = Path(file).resolve()
    return found


def source_files(*paths: Path, skip: Collection[str] = ()) -> list[Path]:
    """These Python files and the local files that they import, but not our modules in `skip`."""
    found = [path.resolve() for path in paths]
    for path in found:  # which grows meanwhile
        for folder, name in imported_names(path):
            is_ours = folder in (ROOT, PACKAGE.parent)
            if not (is_ours and name.partition(".")[0] in skip):
                found += [file for file in module_files(folder, name) if file not in found]
    return found


@once_per_command
def imported_names(path: Path) -> list[tuple[Path, str]]:
    """Each dotted name that the file may import, and the folder in which to look for it."""
    names = []
    for node in import_statements(path, read_source(path)):
        for alias in node.names:
            name = alias.name
            if isinstance(node, ast.ImportFrom) and node.module:
                name = f"{node.module}.{name}"  # in `from a import b`, b may be a module too
            if isinstance(node, ast.ImportFrom) and node.level:
                names.append((path.parents[node.level - 1], name))
            else:
                names.append((import_root(path, name), name))
    return names


@cache
def import_statements(path: Path, source: str) -> list[ast.Import | ast.ImportFrom]:
    """Parsing is slow, so a file is parsed again only when its content changes."""
    nodes = ast.walk(ast.parse(source, str(path)))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def import_root(path: Path, name: str) -> Path:
    top = name.partition(".")[0]
    if top == "nanokimi":
        return PACKAGE.parent
    folder = path.parent
    while (folder / "__init__.py").is_file() and folder != ROOT:
        folder = folder.parent
    sibling = folder / f"{top}.py"
    if top in TOP_LEVEL and (sibling == path or not sibling.is_file()):
        return ROOT
    if sibling.is_file() or (folder / top).is_dir():
        return folder
    # A module of the user's may also lie in the clone or the current folder.
    return ROOT if (ROOT / f"{top}.py").is_file() else Path.cwd()


def module_files(folder: Path, name: str) -> Iterator[Path]:
    """The files that importing a dotted name from this folder runs."""
    for part in name.split("."):
        folder = folder / part
        for file in (folder / "__init__.py", folder.with_name(f"{part}.py")):
            if file.is_file():
                yield file.resolve()
