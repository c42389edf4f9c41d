"""The wheel works from an unrelated folder, and the package's imports keep to its layers."""

import ast
import shutil
import sys
import zipfile
from graphlib import TopologicalSorter

import pytest
import torch
from conftest import ROOT, TINY, flags, python, write

import nanokimi

PLUMBING = {"decoding", "errors", "files", "notes", "once", "outputs", "packing", "plots"}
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


def succeeds(*arguments, **where):
    done = python(*arguments, **where)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    skip = shutil.ignore_patterns(".*", "out", "build", "*.egg-info", "__pycache__", "*venv*")
    source = shutil.copytree(ROOT, folder / "source", ignore=skip)
    succeeds("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_all_the_source_under_one_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    inside = [*ROOT.glob("nanokimi/**/*.py"), ROOT / "nanokimi/inspection/page.html"]
    beside = [*ROOT.glob("*.py"), *ROOT.glob("data/**/*.py"), *ROOT.glob("config/**/*.py")]
    expected = {p.relative_to(ROOT).as_posix() for p in inside}
    assert names == expected | {f"nanokimi/_repo/{p.relative_to(ROOT).as_posix()}" for p in beside}


def test_installed_it_works_in_an_unrelated_folder(wheel, tmp_path, text):
    site, work = tmp_path / "site", tmp_path / "work"
    succeeds("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    write(work / "model.py", "raise SystemExit('the user has a model.py too')")
    there = dict(cwd=work, env={"PYTHONPATH": str(site)})
    command = shutil.which("nanokimi", path=site / "bin")
    words = flags(**TINY, dataset=text, rope_dim=4)
    succeeds(command, "train", "config/shakespeare_quick.py", *words, **there)
    assert sorted(path.name for path in work.iterdir()) == ["model.py", "out"]

    model = nanokimi.Kimi(nanokimi.ModelConfig(vocab_size=9))
    torch.save([model, nanokimi.create_optimizer(model)], work / "pickled.pt")
    write(work / "models/mine.py", "from model import Model, ModelConfig")
    (work / "data.py").write_text("theirs = True")
    program = f"""
import sys, data, inspect, nanokimi, nanokimi.run, torch
assert inspect.getfile(nanokimi.Muon).startswith({str(site)!r})
assert not {{"torch.distributed.fsdp", "torch.distributed.tensor"}} & set(sys.modules)
sys.modules.update(transformers=None, tokenizers=None)
assert torch.load("pickled.pt", weights_only=False)[0].config.vocab_size == 9
assert len(nanokimi.load().generate("12", 9)) == 2 + 9
trained = nanokimi.fit(**{TINY}, dataset={str(text)!r}, model="models/mine.py")
assert type(trained.model) is nanokimi.Kimi and trained.evaluate({str(text)!r})
trained.export("exported")
tokens = nanokimi.load_dataset({str(text)!r}).train
assert nanokimi.train_batch(tokens, block_size=8, rows=3, seed=0, step=1).shape == (3, 9)
assert sys.modules["data"].theirs and not {{"model", "train", "config"}} & set(sys.modules)
"""
    succeeds("-c", program, **there)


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


def test_each_layer_imports_only_those_below_it():
    for path in (ROOT / "nanokimi").rglob("*.py"):
        own = path.relative_to(ROOT / "nanokimi").parts[0].removesuffix(".py")
        (level,) = [i for i, names in enumerate(LAYERS) if own in names]
        allowed = {own, *PLUMBING}.union(*LAYERS[level + 1 :])
        if path.name == "__main__.py":  # `python -m` runs a command
            allowed.add("api")
        used = layers(path) | (packages(path) & {"train", "sample", "compare", "bench"})
        assert used <= allowed, path


def test_no_import_goes_in_a_circle():
    paths = [*ROOT.glob("*.py"), *ROOT.glob("data/*.py"), *ROOT.glob("nanokimi/**/*.py")]
    dotted = (".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths)
    modules = {name.removesuffix(".__init__"): path for name, path in zip(dotted, paths)}
    graph = {}
    for module, path in modules.items():
        names = {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
        graph[module] = names & modules.keys()
    assert "data.formats" in graph["data.documents"] and "nanokimi.run" in graph["train"]
    TopologicalSorter(graph).prepare()  # which raises at a cycle


def test_the_files_that_work_alone_import_little():
    assert packages(ROOT / "model.py") == {"torch"}
    assert packages(ROOT / "optimizer.py") == {"torch", "nanokimi"}
    assert layers(ROOT / "optimizer.py") == {"backend"}
    for path in (ROOT / "data").glob("*.py"):
        assert layers(path) <= PLUMBING, path
