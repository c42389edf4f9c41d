"""Each layer of the package imports only those below it, and no import goes in a circle."""

import ast
import sys
from graphlib import TopologicalSorter

from conftest import ROOT

PLUMBING = {
    "decoding",
    "errors",
    "files",
    "notes",
    "once",
    "outputs",
    "packing",
    "plots",
}
LAYERS = [  # from the top; those in one set do not import each other
    {"__init__", "__main__"},
    {"check", "evaluate", "plot", "model", "optimizer"},
    {"api", "paths"},
    {"comparison", "export", "inspection"},
    {"next_token", "sampling", "start"},
    {"minutes"},
    {"run"},
    {"settings"},
    {"plugins"},
    {"scale"},
    {"backend"},
    {"kernel", "device", "loader"},
    PLUMBING,
]
FILES = [
    path for pattern in ("*.py", "data/*.py", "nanokimi/**/*.py") for path in ROOT.glob(pattern)
]
MODULES = {
    ".".join(p.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): p for p in FILES
}


def imports(path):
    """The dotted names that a file imports, also in functions and for types alone."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = [path.parent.name] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*package, node.module, alias.name]))


def packages(path):
    return {name.split(".")[0] for name in imports(path)} - sys.stdlib_module_names


def layers(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("nanokimi.")}


def test_no_import_goes_in_a_circle():
    graph = {}
    for module, path in MODULES.items():
        names = {name if name in MODULES else name.rpartition(".")[0] for name in imports(path)}
        graph[module] = names & MODULES.keys()
    assert "data.formats" in graph["data.documents"] and "nanokimi.run" in graph["train"]
    TopologicalSorter(graph).prepare()  # which raises at a cycle


def test_each_layer_imports_only_those_below_it():
    wrong = []
    for path in (ROOT / "nanokimi").rglob("*.py"):
        own = path.relative_to(ROOT / "nanokimi").parts[0].removesuffix(".py")
        (level,) = [i for i, names in enumerate(LAYERS) if own in names]
        allowed = {own, *PLUMBING}.union(*LAYERS[level + 1 :])
        if path.name == "__main__.py":  # `python -m` runs a command
            allowed.add("api")
        used = layers(path) | (packages(path) & {"train", "sample", "compare", "bench"})
        wrong += [f"{path.relative_to(ROOT)} imports {name}" for name in used - allowed]
    assert not wrong


def test_the_files_that_work_alone_import_little():
    assert packages(ROOT / "model.py") == {"torch"}
    assert packages(ROOT / "optimizer.py") == {"torch", "nanokimi"}
    assert layers(ROOT / "optimizer.py") == {"backend"}
    for path in (ROOT / "data").glob("*.py"):
        assert layers(path) <= PLUMBING, path
