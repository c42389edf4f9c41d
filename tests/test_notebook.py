"""Texts and classes in place of files, and nanokimi.compare, as a notebook uses them."""

import json
import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from conftest import TINY, assert_same_weights

import nanokimi
from nanokimi import Kimi, ModelConfig, Muon
from nanokimi.errors import Interrupted, UserError
from nanokimi.loader import top_level

TEXT = "".join(f"{n} mal {n} ist {n * n}, größer.\n" for n in range(100))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def fit(**changes):
    return nanokimi.fit(**TINY | dict(text=TEXT, min_lr_fraction=1.0) | changes)


class Tied(Kimi):
    def __init__(self, config):
        super().__init__(config)
        self.head.weight = self.embed.weight


class Halved(Muon):
    def orthogonalize(self, stack, group):
        return super().orthogonalize(stack, group) / 2


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr, factor=1.0):
        super().__init__(params, dict(lr=lr, factor=factor))

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    p -= group["lr"] * group["factor"] * p.grad.sign()


def test_a_string_trains_as_its_file_does_and_stays_with_the_run(tmp_path):
    Path("book.txt").write_text(TEXT, encoding="utf-8")
    few = dict(max_iters=2, n_embd=16, quiet=True)
    from_string = nanokimi.fit(text=TEXT, **few)
    assert_same_weights(from_string, nanokimi.fit(dataset="book.txt", **few))
    assert from_string.settings["vocab_size"] < 1024  # chosen for a small text

    whole = fit()
    shutil.move(fit(max_iters=3).folder, "moved")
    shutil.rmtree(Path(os.environ["NANOKIMI_CACHE"], "texts"))
    resumed = nanokimi.fit(init_from="resume", out_dir="moved", max_iters=6, quiet=True)
    assert_same_weights(resumed, whole)
    tuned = nanokimi.fit(init_from="moved", max_iters=0, quiet=True)
    assert tuned.metrics[-1]["val_loss"] == pytest.approx(whole.metrics[-1]["val_loss"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(dataset="book.txt"), "give one of the two"),
        (dict(text=" "), "must be a string"),
        (dict(text=Path("book.txt")), "goes in dataset"),
        (dict(model=dict), "no subclass of torch.nn.Module"),
        (dict(model=torch.nn.Linear), "must take a config alone"),
        (dict(optimizer=Tied), "no subclass of torch.optim.Optimizer"),
        (dict(model=torch.nn.ReLU()), "not an instance"),
        (dict(optimizer=Halved, optimizer_args={"momentun": 0.5}), "did you mean momentum"),
    ],
)
def test_what_is_given_wrongly_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        fit(**changes)


def test_unchanged_subclasses_give_the_weights_of_k2_and_muon():
    class SameKimi(Kimi):
        pass

    class SameMuon(Muon):
        pass

    class Slow(Muon):
        def __init__(self, params, lr, weight_decay):
            super().__init__(params, lr, weight_decay, momentum=0.5, ns_steps=3)

    settings = dict(adamw_learning_rate=0.003, beta2=0.9, weight_decay=0.2)
    stock = fit(momentum=0.5, ns_steps=3, **settings)
    same = fit(model=SameKimi, optimizer=SameMuon, momentum=0.5, ns_steps=3, **settings)
    assert_same_weights(same, stock)
    assert_same_weights(fit(optimizer=Slow, **settings), stock)


def test_the_given_optimizer_makes_the_steps():
    def first_step(**changes):
        folder = fit(
            max_iters=1, warmup_iters=1, weight_decay=0, inspect_interval=1, **changes
        ).folder
        lines = map(json.loads, (folder / "inspect.jsonl").read_text().splitlines())
        return next(line["update_rms"] for line in lines if line["name"] == "blocks.0.mlp.down")

    assert first_step(optimizer=Halved) == pytest.approx(first_step() / 2, rel=1e-4)
    signs = first_step(optimizer=SignDescent, learning_rate=0.01, optimizer_args={"factor": 3})
    assert signs == pytest.approx(0.03, rel=1e-4)


def test_a_run_of_classes_needs_them_again():
    classes = dict(model=Tied, optimizer=Halved)
    whole = fit(**classes)
    run = fit(max_iters=3, **classes).folder
    assert "class Tied(Kimi)" in (run / "code" / "classes" / "Tied.py").read_text(encoding="utf-8")
    with pytest.raises(UserError, match="is the class Tied.*model=Tied"):
        nanokimi.load(run)
    resuming = dict(init_from="resume", out_dir=run, max_iters=6, quiet=True)
    with pytest.raises(UserError, match="is the class Halved.*optimizer=Halved"):
        nanokimi.fit(**resuming, model=Tied)

    class Edited(Tied):
        def forward(self, idx, targets=None):
            return super().forward(idx // 2, targets)

    with pytest.raises(UserError, match="code has changed.*class as it was"):
        nanokimi.fit(**resuming, model=Edited, optimizer=Halved)
    assert_same_weights(nanokimi.fit(**resuming, **classes), whole)
    again = nanokimi.load(run, model=Tied)
    assert type(again.model) is Tied and again.generate("1", 9, seed=0) == whole.generate(
        "1", 9, seed=0
    )


def test_a_class_brings_its_settings_and_a_stopped_run_says_how_to_go_on():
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


def test_plot_gives_a_figure_of_the_runs_losses():
    trained = fit(log_interval=1)
    figure = trained.plot()
    assert list(figure.axes[0].lines[0].get_ydata()) == [line["loss"] for line in trained.metrics]


def test_compare_shows_spectra_and_reuses_what_it_may(capsys, monkeypatch):
    monkeypatch.setattr("nanokimi.comparison.stats.is_bracketed", lambda _: True)
    figures = []
    monkeypatch.setattr("nanokimi.plots.png", lambda figure: figures.append(figure) or b"")
    tiny = {name: TINY[name] for name in TINY if name not in ("quiet", "sample_tokens")}
    settings = tiny | dict(text=TEXT, optimizers=["adamw", Halved], trials=3, seeds=1)
    settings |= dict(max_iters=3, eval_tokens=16, final_eval_tokens=16)
    first = nanokimi.compare(**settings)
    assert "Spectra" not in capsys.readouterr().out

    results = nanokimi.compare(**settings, inspect_interval=3)
    assert results == json.loads(Path("out/compare/results.json").read_text())
    is_reused = [old["tuning"] == new["tuning"] for old, new in zip(first["arms"], results["arms"])]
    assert is_reused == [True, False]
    assert "for Halved" in Path("out/compare/report.md").read_text(encoding="utf-8")
    adamw, halved = figures[-1].axes[-2:]
    assert (adamw.get_title(), halved.get_title()) == ("A step of adamw", "A step of Halved")
    assert adamw.lines[0].get_ydata()[10] < 0.4 < 0.6 < halved.lines[0].get_ydata()[10]


def test_compare_spells_its_keywords_as_flags(monkeypatch):
    monkeypatch.setattr(top_level("compare"), "compare", lambda words, call: words)
    sweep = {"momentum": [0.9, 0.95], "muon:optimizer_args.betas": [(0.1, 0.2)]}
    assert nanokimi.compare("a.py", models=["k2", Tied], sweep=sweep, speedup=True, seeds=2) == [
        "a.py",
        "--models=k2,class:Tied",
        "--sweep=momentum=0.9,0.95",
        "--sweep=muon:optimizer_args.betas=(0.1, 0.2)",
        "--speedup",
        "--seeds=2",
    ]
