"""Each layer of the package imports only those below it."""

import ast
import sys

from conftest import ROOT

LAYERS = [  # from the top; those in one set do not import each other
    {"__init__", "__main__"},
    {"commands"},
    {"comparison", "export", "inspection"},
    {"run"},
    {"settings"},
    {"plugins"},
    {"scale"},
    {"muon"},
    {"kernel"},
    {"device"},
    {"util", "errors"},
]
TOP_LEVEL = {path.stem for path in ROOT.glob("*.py")} | {"data", "config"}


def imports(path):
    """The dotted names that a file imports at run time, so not under TYPE_CHECKING."""
    tree = ast.parse(path.read_bytes())
    tree.body = [x for x in tree.body if not ast.unparse(x).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "top_level":
            yield from (x.value for x in node.args if isinstance(x, ast.Constant))


def packages(path):
    return {name.split(".")[0] for name in imports(path)} - sys.stdlib_module_names


def layers(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("nanokimi.")}


def test_each_layer_imports_only_those_below_it():
    wrong = []
    for path in (ROOT / "nanokimi").rglob("*.py"):
        own = path.relative_to(ROOT / "nanokimi").parts[0].removesuffix(".py")
        (level,) = [i for i, names in enumerate(LAYERS) if own in names]
        allowed = {own, "errors", "util"}.union(*LAYERS[level + 1 :])
        if level <= 1:
            allowed |= TOP_LEVEL
        if path.name == "models.py":  # it loads model.py as the plug-in k2
            allowed.add("model")
        if path.name == "__main__.py":  # `python -m` runs a command
            allowed.add("commands")
        used = layers(path) | (packages(path) & TOP_LEVEL)
        wrong += [f"{path.relative_to(ROOT)} imports {name}" for name in used - allowed]
    assert not wrong


def test_the_files_that_work_alone_import_little():
    assert packages(ROOT / "model.py") == {"torch"}
    assert packages(ROOT / "optimizer.py") == {"torch", "nanokimi"}
    assert layers(ROOT / "optimizer.py") == {"muon"}
    for path in (ROOT / "data").glob("*.py"):
        assert layers(path) <= {"util", "errors"} and not packages(path) & TOP_LEVEL, path
