"""What released versions computed and stored. These fixtures are never regenerated."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT, contents
from safetensors import safe_open
from safetensors.torch import load_file

import nanokimi
from nanokimi.errors import UserError

STORED = ROOT / "tests" / "format1_b8fed38"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The runs beside their texts, in the current folder, with an empty cache."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("NANOKIMI_CACHE", str(tmp_path / "empty"))


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("model", ["k2", "k3", "gpt2", "speedrun"])
def test_five_steps_give_the_weights_that_b8fed38_gave(tmp_path, model, optimizer):
    ids = (np.arange(1200) ** 2 // 7 % 13).astype("<u2")
    ids[:1000].tofile(tmp_path / "train.bin")
    ids[1000:].tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate("abcdefghijklm"))}))
    frozen = ROOT / "tests" / "frozen" / f"{model}_{optimizer}.safetensors"
    with safe_open(frozen, "pt") as file:
        recorded = file.metadata()
    settings = json.loads(recorded["settings"])
    if model == "speedrun":
        settings["ngram_dim"] = 0  # the changelog's upgrade step

    run = nanokimi.fit(
        **settings, dataset=tmp_path, out_dir=tmp_path / "run", device="cpu", quiet=True
    )
    torch.testing.assert_close(run.model.state_dict(), load_file(frozen), rtol=0, atol=2e-4)
    assert run.metrics[-1]["val_loss"] == pytest.approx(float(recorded["val_loss"]), abs=1e-4)


def assert_opens(name, **arguments):
    logits, _ = nanokimi.load(name, **arguments).model(torch.tensor([[1, 2, 3, 4]]))
    assert logits[0, -1, :8].tolist() == pytest.approx(EXPECTED[name]["logits"], abs=1e-4)


def assert_resumes(name, **settings):
    run = nanokimi.fit(init_from="resume", out_dir=name, max_iters=7, quiet=True, **settings)
    expected = EXPECTED[name]["val_loss_at_step_7"]
    assert run.metrics[-1]["val_loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["speedrun", "soap", "by_name", "json_lines"])
def test_a_run_of_b8fed38_opens_and_resumes_with_the_cache_gone(stored, name):
    """Their texts are a plain one, a table, a sorted list and JSON Lines."""
    assert_opens(name)
    named = {"optimizer": "schedulefree.AdamWScheduleFree"} if name == "by_name" else {}
    assert_resumes(name, **named)


def test_the_fp8_shards_of_three_ranks_open_and_resume_on_one(stored):
    assert_opens("shards")
    assert_resumes("shards", first_moment_dtype="float32")


def test_a_run_of_b8fed38_works_with_its_own_copy_of_the_model(stored):
    assert_opens("speedrun", model="speedrun/code/speedrun.py")
    assert_resumes("speedrun", model="speedrun/code/speedrun.py")


def test_a_comparison_of_b8fed38_is_continued(stored, tmp_path, monkeypatch):
    monkeypatch.setattr("nanokimi.comparison.stats.is_bracketed", lambda _: True)  # fewer runs
    monkeypatch.setattr("gc.collect", lambda: None)  # which takes longer than a tiny run
    folder = tmp_path / "stored" / "comparison"
    runs = contents(folder / "runs")
    before = json.loads((folder / "results.json").read_bytes())
    settings = dict(word.removeprefix("--").split("=") for word in before["arguments"])
    after = nanokimi.compare(**settings, jobs=1)
    assert runs and runs.items() <= contents(folder / "runs").items()
    assert before.keys() <= after.keys()
    for old, new in zip(before["arms"], after["arms"], strict=True):
        assert old.keys() <= new.keys()


def test_a_run_of_d3f94e6_opens_whole(text, tmp_path, capsys):
    """It has K3, a plug-in's state, bpe and a probe."""
    run = shutil.copytree(ROOT / "tests" / "format1_k3", tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    loss = nanokimi.load(run).evaluate(text)["val_loss"]
    assert loss == pytest.approx(expected["evaluated"], abs=1e-4)
    resumed = nanokimi.fit(init_from="resume", out_dir=run, dataset=text, max_iters=7, quiet=True)
    loss = resumed.metrics[-1]["val_loss"]
    assert loss == pytest.approx(expected["val_loss_at_step_7"], abs=1e-3)
    assert not capsys.readouterr().err


def test_a_run_on_a_misread_file_opens_and_resumes_only_with_its_tokens(stored, monkeypatch):
    """b8fed38 read this table, which lacks the column, as plain text."""
    assert_opens("misread")
    assert nanokimi.load("misread").generate("a", 5).startswith("a")
    tuned = nanokimi.fit(init_from="misread", dataset="text.txt", out_dir="tuned", max_iters=1)
    assert tuned.metrics[-1]["step"] == 1
    with pytest.raises(UserError, match="misread it.*no longer in the cache.*--init_from"):
        assert_resumes("misread")

    monkeypatch.setenv("NANOKIMI_CACHE", "cache")
    with pytest.raises(UserError, match="it has changed"):
        os.utime("misread.csv", (2e9, 2e9))
        assert_resumes("misread")
    os.utime("misread.csv", (0, 0))
    assert_resumes("misread")
