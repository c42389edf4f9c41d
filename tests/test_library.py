"""nanokimi.fit and nanokimi.load, also with texts and classes in place of files."""

import math
import os
import shutil
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT, assert_same_weights, command, contents, write

import nanokimi
from nanokimi import Kimi, ModelConfig, Muon, api, evaluate
from nanokimi.errors import Interrupted, UserError


@pytest.fixture
def trained(fit):
    return fit(tokenizer="bpe", vocab_size=270, log_interval=1)


def test_fit_returns_what_load_does_and_plots_its_losses(trained):
    loaded = nanokimi.load()
    assert (loaded.folder, loaded.metrics) == (trained.folder, trained.metrics)
    torch.testing.assert_close(loaded.model.state_dict(), trained.model.state_dict())
    drawn = trained.plot().axes[0].lines[0].get_ydata()
    assert list(drawn) == [line["loss"] for line in trained.metrics]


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
        logits, _ = trained.model(ids[None, start : t + 1])
        nats += F.cross_entropy(logits[0, -1], ids[t + 1]).item()
    n_bytes = len(words.encode()) - 1
    expected = {"val_loss": nats / (len(ids) - 1), "val_bpb": nats / math.log(2) / n_bytes}
    assert trained.evaluate(tmp_path / "other.txt") == pytest.approx(expected, rel=1e-5)
    assert not trained.model.training

    before = contents("out")
    evaluate.main(["other.txt", "--device=cpu"])
    assert f"val_loss {expected['val_loss']:.4f}\n" in capsys.readouterr().out
    assert contents("out") == before


def test_a_notebook_gets_one_bar_in_place_of_many_lines(fit, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    fit(quiet=False, log_interval=1)
    shown = capsys.readouterr().out
    assert "\r6/6 |" in shown and "step 3:" not in shown


@pytest.mark.parametrize("name", ["shakespeare_quick", "shakespeare_cpu", "compare"])
def test_each_shipped_cpu_config_learns(name, tmp_path):
    """It beats the best model that knows only how common each character is, and clearly."""
    words = "".join(f"{n} times {n} is {n * n}.\n" for n in range(100, 900))
    paths = dict(dataset=write(tmp_path / "text.txt", words), out_dir=tmp_path / "run")
    odds = torch.tensor([words.count(char) / len(words) for char in set(words)])
    cfg = command(ROOT / "config" / f"{name}.py")
    shorter = dict(max_iters=40, warmup_iters=5, batch_size=640 // cfg.block_size, quiet=True)
    fitted = nanokimi.fit(f"config/{name}.py", **shorter, **paths)
    assert fitted.metrics[-1]["val_loss"] < 0.7 * -(odds * odds.log()).sum()


# Texts and classes


class Tied(Kimi):
    def __init__(self, config):
        super().__init__(config)
        self.head.weight = self.embed.weight


class Halved(Muon):
    def orthogonalize(self, stack, group):
        return super().orthogonalize(stack, group) / 2


def test_a_string_trains_as_its_file_does_and_stays_with_the_run(fit):
    words = "".join(f"{n} mal {n} ist {n * n}, größer.\n" for n in range(100))
    whole = fit(dataset=write("book.txt", words), min_lr_fraction=1)
    shutil.move(fit(text=words, max_iters=3, min_lr_fraction=1).folder, "moved")
    shutil.rmtree(Path(os.environ["NANOKIMI_CACHE"], "texts"))
    assert_same_weights(nanokimi.fit(init_from="resume", out_dir="moved", max_iters=6), whole)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(text="words", dataset="book.txt"), "give one of the two"),
        (dict(text=Path("book.txt")), "goes in dataset"),
        (dict(model=torch.nn.Linear), "must take a config alone"),
        (dict(optimizer=Tied), "no subclass of torch.optim.Optimizer"),
        (dict(model=torch.nn.ReLU()), "not an instance"),
        (dict(optimizer=Halved, optimizer_args={"momentun": 0.5}), "did you mean momentum"),
    ],
)
def test_what_is_given_wrongly_is_refused(fit, changes, message):
    with pytest.raises(UserError, match=message):
        fit(**changes)


def test_unchanged_subclasses_give_the_weights_of_k2_and_muon(fit):
    classes = dict(model=type("Same", (Kimi,), {}), optimizer=type("Too", (Muon,), {}))
    settings = dict(momentum=0.5, ns_steps=3, adamw_learning_rate=0.003, weight_decay=0.2)
    assert_same_weights(fit(**classes, **settings), fit(**settings))


def test_the_given_optimizer_makes_the_steps(fit):
    def after(steps, **changes):
        return fit(max_iters=steps, weight_decay=0, **changes).model.blocks[0].mlp.down

    torch.testing.assert_close(after(1, optimizer=Halved), (after(0) + after(1)) / 2)


def test_a_run_of_classes_needs_them_again(fit):
    class Edited(Tied):
        def forward(self, idx, targets=None):
            return super().forward(idx // 2, targets)

    classes = dict(model=Tied, optimizer=Halved, min_lr_fraction=1)
    run = fit(max_iters=3, **classes).folder
    with pytest.raises(UserError, match="is the class Tied.*model=Tied"):
        nanokimi.load(run)
    assert type(nanokimi.load(run, model=Tied).model) is Tied
    resuming = dict(init_from="resume", out_dir=run)
    with pytest.raises(UserError, match="is the class Halved.*optimizer=Halved"):
        fit(**resuming, model=Tied)
    with pytest.raises(UserError, match="code has changed.*class as it was"):
        fit(**resuming, model=Edited, optimizer=Halved)
    assert_same_weights(fit(**resuming, **classes), fit(**classes))


def test_a_class_brings_its_settings_and_a_stopped_run_says_how_to_go_on(fit):
    @dataclass(kw_only=True)
    class Config(ModelConfig):
        stops: bool = False

    class Stopping(Kimi):
        def __init__(self, config: Config):
            super().__init__(config)

        def after_step(self, *args):
            if self.config.stops:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted, match=r"nanokimi\.fit\(.*, model=Stopping\)"):
        fit(model=Stopping, stops=True)
