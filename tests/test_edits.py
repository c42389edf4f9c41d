"""Every edit takes effect, or the opening lines name what overrides it."""

import os
import re
import shutil
import sys

import pytest
import torch
from conftest import ROOT, TINY, configured, edited_model, edited_optimizer, flags, python, write

import nanokimi
from nanokimi import loader


@pytest.fixture
def weights(fit):
    return lambda **changes: fit(**changes).model.state_dict()


@pytest.mark.parametrize(
    "old, new, setting",
    [
        ("ns_steps: int = 5", "ns_steps: int = 1", dict(ns_steps=1)),
        ("nesterov: bool = True", "nesterov: bool = False", dict(nesterov=False)),
        ('nts = "jordan"', 'nts = "polar_express"', dict(ns_coefficients="polar_express")),
        ("momentum: float = 0.95", "momentum: float = 0.5", dict(momentum=0.5)),
        ("lr: float = 1e-3", "lr: float = 0.05", dict(learning_rate=0.05)),
        ("= (0.9, 0.95)", "= (0.9, 0.5)", dict(beta2=0.5)),
    ],
)
def test_a_default_in_a_copy_of_optimizer_py_acts_as_its_flag(weights, tmp_path, old, new, setting):
    edited = weights(optimizer=edited_optimizer(tmp_path, old, new))
    torch.testing.assert_close(edited, weights(**setting), rtol=0, atol=0)
    assert not torch.equal(edited["head.weight"], weights()["head.weight"])


def test_what_overrides_an_edited_default_is_named(weights, tmp_path, capsys):
    mine = edited_model(tmp_path, "n_layer: int = 2", "n_layer: int = 3")
    assert configured(model=mine).n_layer == 3 and not configured(model=mine).remarks
    weights(model=mine, quiet=False)
    assert "overridden your defaults give way to n_layer=2 (not 3)" in capsys.readouterr().out


def test_an_edit_to_model_py_after_its_import_trains_is_stored_and_is_noticed(text, tmp_path):
    skip = shutil.ignore_patterns(".*", "tests", "docs", "out", "__pycache__", "*venv*")
    clone = shutil.copytree(ROOT, tmp_path / "clone", ignore=skip)
    program = f"""
import pathlib, model, nanokimi
file = pathlib.Path("model.py")
for old, new in [("std: float = 0.2", "std: float = 0.002"), ("float = 0.002", "float = 20.00")]:
    file.write_text(file.read_text().replace(old, new))
    run = nanokimi.fit(**{TINY | {"max_iters": 0}}, dataset={str(text)!r})
    assert (run.folder / "code/model.py").read_text() == file.read_text()
    print(run.model.embed.weight.std().item())
file.write_text(file.read_text().replace("self.embed(idx)", "-self.embed(idx)"))
nanokimi.load(run.folder)
"""
    done = python("-c", program, cwd=clone)
    assert list(map(float, done.stdout.split())) == pytest.approx([0.002, 20], rel=0.2), done.stderr
    assert re.search(r"code has changed.*--model=\S+code.model\.py", done.stderr)


def test_a_copy_of_the_scripts_trains_the_model_py_beside_it(text, tmp_path):
    for name in ("train.py", "optimizer.py"):
        shutil.copy(ROOT / name, tmp_path)
    mine = edited_model(tmp_path, "std: float = 0.2", "std: float = 20.0")
    os.rename(mine, tmp_path / "model.py")
    values = TINY | dict(dataset=text, out_dir="run", max_iters=0)
    assert python("train.py", *flags(**values), cwd=tmp_path).returncode == 0
    assert nanokimi.load(tmp_path / "run").model.embed.weight.std() > 10


FILES = {
    "mine.py": "import parts.deep.a\nfrom loose import b\nfrom parts import c\n"
    "def total():\n    import late\n    return parts.deep.a.x + b.x + c.x + late.x",
    "parts/__init__.py": "",
    "parts/deep/__init__.py": "",
    "parts/deep/a.py": "from ..c import x",
    "parts/c.py": "x = 1",
    "loose/b.py": "import mine\nx = 10",
    "late.py": "x = 100",
}


def test_a_plug_ins_local_files_are_kept_and_run_again_after_an_edit(tmp_path):
    for name, source in FILES.items():
        write(tmp_path / name, source)
    mine = loader.load(tmp_path / "mine.py")
    assert mine.total() == 112 and loader.load(tmp_path / "mine.py") is mine
    assert loader.files_of(mine) == {tmp_path / name: FILES[name].encode() for name in FILES}
    assert not {"parts", "loose", "late"} & set(sys.modules)

    for name, total in [("parts/c.py", 114), ("late.py", 214)]:
        (tmp_path / name).write_text(FILES[name].replace("1", "2"))
        assert loader.load(tmp_path / "mine.py").total() == total


def test_a_class_in_a_config_file_is_refused_and_its_imports_are_read_anew(tmp_path):
    config = tmp_path / "config.py"
    config.write_text("import torch\noptimizer = torch.optim.SGD\n")
    with pytest.raises(nanokimi.errors.UserError, match="optimizer must be text"):
        configured(str(config))
    config.write_text("from common import N\nmax_iters = N\n")
    for n in (20, 30):
        (tmp_path / "common.py").write_text(f"N = {n}")
        assert configured(str(config)).max_iters == n


def test_a_config_file_reads_the_values_that_the_run_would_have(tmp_path):
    config = tmp_path / "config.py"
    config.write_text("learning_rate *= 2\nmomentum /= 2\n")
    usual = configured(optimizer="adamw").learning_rate
    assert configured(str(config), optimizer="adamw").learning_rate == 2 * usual
    mine = edited_optimizer(tmp_path, "momentum: float = 0.95", "momentum: float = 0.5")
    assert configured(str(config), optimizer=mine).momentum == 0.25


def test_a_subclasss_defaults_act_as_their_flags(weights):
    class Mine(nanokimi.Muon):
        def __init__(self, params, lr, momentum=0.1, ns_steps=1, **rest):
            super().__init__(params, lr, momentum=momentum, ns_steps=ns_steps, **rest)

    torch.testing.assert_close(weights(optimizer=Mine), weights(momentum=0.1, ns_steps=1))


def test_a_copy_may_rename_muon_but_an_import_of_it_is_no_copy(weights, tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text((ROOT / "optimizer.py").read_text().replace("Muon", "Mine"))
    torch.testing.assert_close(weights(optimizer=mine), weights(), rtol=0, atol=0)
    for source, message in [
        ("from optimizer import *\nclass Muon(Muon): pass", "must define create"),
        ("def create(params, lr): pass", "unexpected keyword argument 'weight_decay'"),
    ]:
        mine.write_text(source)
        with pytest.raises(nanokimi.errors.UserError, match=message):
            weights(optimizer=mine)


@pytest.mark.parametrize("patch", ["model.swiglu", "model.RMSNorm.forward"])
def test_a_plug_ins_patch_of_model_py_stays_with_it(tmp_path, monkeypatch, patch):
    monkeypatch.setitem(sys.modules, "nanokimi.model", loader.top_level("model"))  # to restore it
    monkeypatch.setattr(loader, "newest", {})
    (tmp_path / "mine.py").write_text(f"import model\n{patch} = None\n")
    assert eval(patch, vars(loader.load(tmp_path / "mine.py"))) is None
    assert eval(patch, {"model": loader.top_level("model")}) is not None
