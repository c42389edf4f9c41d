"""nanokimi.fit, nanokimi.load and `nanokimi evaluate`."""

import json
import math
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, TINY, command, contents

import nanokimi
from nanokimi import api, evaluate
from nanokimi.errors import UserError


@pytest.fixture
def trained(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return nanokimi.fit(**TINY | dict(tokenizer="bpe", vocab_size=270), dataset=text)


def test_fit_resolves_settings_as_the_command_line_does(text, tmp_path):
    (tmp_path / "mine.py").write_text("seed = 5\nweight_decay = 0.5")
    values = TINY | dict(optimizer="adamw", dataset=text, out_dir=tmp_path / "run", seed=6)
    fitted = nanokimi.fit(tmp_path / "mine.py", **values)
    written = json.loads((tmp_path / "run" / "config.json").read_text())
    assert (written["learning_rate"], written["weight_decay"], written["seed"]) == (0.008, 0.5, 6)
    assert fitted.metrics[-1]["step"] == 6 and fitted.folder == tmp_path / "run"
    longer = nanokimi.fit(init_from="resume", out_dir=fitted.folder, max_iters=8, quiet=True)
    assert longer.metrics[-1]["step"] == 8
    with pytest.raises(UserError, match="did you mean n_layer"):
        nanokimi.fit(n_layers=2)


def test_fit_returns_what_load_does(trained):
    loaded = nanokimi.load(trained.folder)
    assert trained.folder.parent == Path("out") and nanokimi.load().folder == trained.folder
    assert loaded.metrics == trained.metrics and loaded.tokenizer == trained.tokenizer
    torch.testing.assert_close(loaded.model.state_dict(), trained.model.state_dict())


def test_generate_gives_the_prompt_and_its_continuation(trained):
    ids = trained.model.generate(trained.tokenizer.encode("3 times"), 9, temperature=0)
    expected = "3 times" + trained.tokenizer.decode(ids)
    assert trained.generate("3 times", max_new_tokens=9, temperature=0) == expected
    assert trained.generate("3", 30, seed=1) == trained.generate("3", 30, seed=1)
    assert trained.generate("3", 30) != trained.generate("3", 30)
    with pytest.raises(UserError, match="temperature must be 0 or more"):
        trained.generate("3", temperature=-1)


def test_evaluate_covers_the_whole_text_and_makes_no_run(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(api, "EVALUATED_AT_ONCE", 40)
    words = "é 12 times 12 is 144.\n" * 11
    (tmp_path / "other.txt").write_text(words, encoding="utf-16")
    ids = torch.tensor(trained.tokenizer.encode(words))
    nats = 0
    for t in range(len(ids) - 1):  # a window of 16 starts every 8 tokens, and a part every 48
        start = max(t // 48 * 48, t // 8 * 8 - 8)
        nats += F.cross_entropy(
            trained.model(ids[None, start : t + 1])[0][0, -1], ids[t + 1]
        ).item()
    n_bytes = len(words.encode()) - 1
    expected = {"val_loss": nats / (len(ids) - 1), "val_bpb": nats / math.log(2) / n_bytes}
    assert trained.evaluate(tmp_path / "other.txt") == pytest.approx(expected, rel=1e-5)
    assert not trained.model.training

    before = contents("out")
    evaluate.main(["other.txt", "--device=cpu"])
    assert f"val_loss {expected['val_loss']:.4f}\n" in capsys.readouterr().out
    assert contents("out") == before
    with pytest.raises(UserError, match="name one text"):
        evaluate.main([])


def test_a_notebook_gets_one_bar_in_place_of_many_lines(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    nanokimi.fit(**TINY | dict(quiet=False, log_interval=1), dataset=text, out_dir=tmp_path / "run")
    shown = capsys.readouterr().out
    assert "\r6/6 |" in shown and "step 3:" not in shown


@pytest.mark.parametrize("name", ["shakespeare_quick", "shakespeare_cpu", "compare"])
def test_each_shipped_cpu_config_learns(name, tmp_path):
    """It beats the best model that knows only how common each character is, and clearly."""
    words = "".join(f"{n} times {n} is {n * n}.\n" for n in range(100, 900))
    (tmp_path / "text.txt").write_text(words)
    odds = torch.tensor([words.count(char) / len(words) for char in set(words)])
    cfg = command(ROOT / "config" / f"{name}.py")
    shorter = dict(max_iters=40, warmup_iters=5, batch_size=640 // cfg.block_size, quiet=True)
    fitted = nanokimi.fit(
        f"config/{name}.py", **shorter, dataset=tmp_path / "text.txt", out_dir=tmp_path / "run"
    )
    assert fitted.metrics[-1]["val_loss"] < 0.7 * -(odds * odds.log()).sum()
