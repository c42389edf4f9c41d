"""The code and the commands in the docs, taken from the pages and run."""

import math
import re
import runpy
import shlex
import sys
from functools import reduce
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, edited_model, flags, script
from matplotlib.image import imread

import sample
from nanokimi.backend import why_no_interpreter
from nanokimi.errors import UserError
from nanokimi.export import ExportSettings, export
from nanokimi.loader import load
from nanokimi.plugins import models
from nanokimi.run import checkpoint
from nanokimi.run.metrics import read_metrics
from optimizer import split_parameters
from train import train

DOCS = ROOT / "docs"


def section(page, heading):
    text = (DOCS / page).read_text(encoding="utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def block(text, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    (code,) = [code for kind, code in found if kind == language]
    return code


@pytest.fixture
def follow(text, tmp_path, monkeypatch):
    """Do what a section says, in an empty folder, and with a tiny model."""
    monkeypatch.chdir(tmp_path)

    def run(part, **changes):
        if named := re.search(r"Save \w+ as\s`(.*?)`", part):
            Path(named[1]).write_text(block(part, "python"), encoding="utf-8")
        for line in block(part, "").splitlines():
            _, name, *arguments = shlex.split(line)
            if name == "train.py":  # the page's own flags come last, and win
                arguments = flags(**TINY | {"dataset": text} | changes) + arguments
            path = str(name if Path(name).exists() else ROOT / name)
            monkeypatch.setattr(sys, "argv", [path, *arguments])
            runpy.run_path(path, run_name="__main__")

    return run


def test_your_own_optimizer(follow):
    part = section("modifying.md", "Your own optimizer")
    follow(part, max_iters=1, warmup_iters=1, learning_rate=0.01)
    # This matrix starts at zero, so it holds one update: of Muon's size, but uneven.
    update = checkpoint.find("out/normalized").weights()["blocks.0.mlp.down"]
    assert update.square().mean().sqrt().item() == pytest.approx(0.2 * 0.01, rel=1e-3)
    values = torch.linalg.svdvals(update)
    assert values[0] > 3 * values[7]


def edit_model(part, folder, monkeypatch, *more):
    """Apply a section's diff to a copy of model.py, which is then k2."""
    edits = []
    for old, new in re.findall(r"^-(.*\n)((?:\+.*\n)+)", block(part, "diff"), re.MULTILINE):
        edits += [old, re.sub(r"(?m)^\+", "", new)]
    path = Path(edited_model(folder, *edits, *more))
    shipped = models.shipped() | {"k2": path}
    monkeypatch.setattr(models, "shipped", lambda: shipped)
    return load(path)


def test_a_new_model(follow, capsys):
    follow(section("modifying.md", "A new model"))
    assert len(capsys.readouterr().out) == 100 + 1
    assert checkpoint.find("out/bigram").weights()["hidden.weight"].shape == (48, 48)


def test_a_new_loss_term(follow, tiny, tmp_path, monkeypatch):
    part = section("modifying.md", "A new loss term")
    plain = train(tiny(max_iters=1, learning_rate=0))
    edit_model(part, tmp_path, monkeypatch)
    follow(part, max_iters=1, learning_rate=0)
    (line,) = read_metrics(Path("out/z-loss"))
    assert line["val_loss"] == plain["val_loss"]
    assert line["loss"] - plain["loss"] == pytest.approx(0.01 * math.log(19) ** 2, rel=0.2)


def test_a_new_attention(follow, tmp_path, monkeypatch, capsys):
    part = section("modifying.md", "A new attention")
    added = block(part, "python") + "\n\nclass Block("
    changed = edit_model(part, tmp_path, monkeypatch, "class Block(", added)
    follow(part, learning_rate=0.02)
    assert len(capsys.readouterr().out) > 100

    saved = checkpoint.find("out/gated")
    torch.manual_seed(saved.settings["seed"])
    model = changed.Kimi(changed.ModelConfig(**saved.model_config)).eval()
    name = "blocks.0.attn.gate.weight"
    assert name in split_parameters(model)[0]["param_names"]
    first, last = model.get_parameter(name).flatten(), saved.weights()[name].flatten()
    assert 0.5 < torch.cosine_similarity(first, last, 0) < 0.9999  # decay alone would not turn it
    model.load_state_dict(saved.weights())
    cached, plain = (list(model.generate([1], 12, 0, use_cache=use)) for use in (True, False))
    assert cached == plain
    with pytest.raises(UserError, match="no place for the weight"):
        export(ExportSettings("out/gated", to="hf"))


def test_your_own_data(follow, capsys):
    follow(section("modifying.md", "Your own data"), max_iters=150, n_embd=64, warmup_iters=10)
    answer = capsys.readouterr().out
    assert re.fullmatch(r"<kimis>s[a-z]{4}\n", answer), "five letters, from the last, then the end"
    _, tokenizer = sample.load("out/words")
    assert tokenizer.decode(range(tokenizer.eot)) == "<>abcdefghijklmnopqrstuvwxyz"


def test_the_export_page_loads_its_model(tiny, tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    train(tiny())
    export(ExportSettings("run", to="my-model"))
    exec(block(section("export.md", "In transformers"), "python"), {})
    model, tokenizer = sample.load("run")
    greedy = tokenizer.decode(model.generate(tokenizer.encode("times"), 10, temperature=0))
    assert capsys.readouterr().out.endswith(f"\ntimes{greedy}\n")


def test_one_command_draws_every_picture_of_the_tour(text, tmp_path):
    folder = tmp_path / "images"
    done = script("docs/figures.py", *flags(max_iters=8, dataset=text, to=folder), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert " nan" not in done.stdout
    shown = set(re.findall(r"\(images/(.*?)\)", (DOCS / "tour.md").read_text(encoding="utf-8")))
    assert all((DOCS / "images" / name).is_file() for name in shown)
    drawn = {path.name for path in folder.iterdir()}
    interpreted = find_spec("triton") and not why_no_interpreter()
    assert drawn == shown - (set() if interpreted else {"triangle.png"})
    assert all(imread(folder / name)[..., :3].std() > 0.05 for name in drawn)


def test_the_tour_names_code_that_exists():
    page = (DOCS / "tour.md").read_text(encoding="utf-8")
    named = re.findall(r"`([\w.]+)` (?:and `([\w.]+)` )?in `(model|optimizer)\.py`", page)
    assert len(named) >= 5
    for *names, module in named:
        for name in filter(None, names):
            assert callable(reduce(getattr, name.split("."), sys.modules[module]))
