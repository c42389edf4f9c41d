"""Copies of each release's files, kept in tests/released, work with today's package."""

import runpy
import sys

import pytest
import torch
from conftest import ROOT, TINY, command, flags, weights_of

import nanokimi
from train import train

FIRST = ROOT / "tests" / "released" / "bfb6d58"
SECOND = ROOT / "tests" / "released" / "d3f94e6"
each_release = pytest.mark.parametrize("release", [FIRST, SECOND], ids=lambda path: path.name)


@pytest.fixture
def released(monkeypatch):
    def run(path, **values):
        monkeypatch.setattr(sys, "argv", [path.name, *flags(**values)])
        runpy.run_path(str(path), run_name="__main__")

    return run


@each_release
@pytest.mark.parametrize("more", [{}, dict(dtype="float16"), dict(master_weights=True)], ids=str)
def test_its_train_py_gives_todays_weights_and_runs_move_both_ways(
    released, release, text, tmp_path, more
):
    shared = TINY | dict(dataset=text, min_lr_fraction=1, qk_clip=0.5, **more)
    train(command(**shared, out_dir=tmp_path / "today"))
    released(release / "train.py", **shared | dict(max_iters=2), out_dir=tmp_path / "run")
    train(command(init_from="resume", out_dir=tmp_path / "run", max_iters=4))
    released(release / "train.py", init_from="resume", out_dir=tmp_path / "run", max_iters=6)
    mixed, today = weights_of(tmp_path / "run"), weights_of(tmp_path / "today")
    torch.testing.assert_close(mixed, today, rtol=0, atol=0)


@each_release
def test_its_sample_py_and_prepare_py(released, release, tiny, text, capsys):
    cfg = tiny()
    train(cfg)
    greedy = dict(temperature=0, max_new_tokens=9)
    released(release / "sample.py", out_dir=cfg.out_dir, prompt="12", **greedy)
    assert capsys.readouterr().out == nanokimi.load(cfg.out_dir).generate("12", **greedy) + "\n"
    released(release / "prepare.py", dataset=text, tokenizer="byte")
    assert "of 257" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, path",
    [
        ("k2", FIRST / "model.py"),
        ("k2", SECOND / "model.py"),
        ("k3", SECOND / "config" / "models" / "k3.py"),
        ("gpt2", SECOND / "config" / "models" / "gpt2.py"),
    ],
)
def test_its_models_are_plug_ins_with_todays_results(name, path, tiny, capsys):
    old, new = tiny("old", model=str(path), qk_clip=0.5), tiny("new", model=name, qk_clip=0.5)
    assert train(old)["val_loss"] == pytest.approx(train(new)["val_loss"], abs=1e-4)
    nanokimi.load(old.out_dir, model=name)
    assert "changed" not in capsys.readouterr().err


@pytest.mark.parametrize("path", sorted(FIRST.parent.glob("*/config/optimizers/*.py")))
def test_its_optimizers_are_plug_ins_that_learn(path, tiny):
    cfg = tiny(optimizer=str(path), learning_rate=0.01)
    last = train(cfg)
    assert last["val_loss"] < nanokimi.load(cfg.out_dir).metrics[0]["loss"]




def test_a_plug_in_may_import_all_of_model_py(tiny, tmp_path):
    (tmp_path / "star.py").write_text("from model import *\nassert nn.Linear and MoE.K")
    assert train(tiny(model=str(tmp_path / "star.py")))["step"] == 6
