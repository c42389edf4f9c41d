"""The settings that follow the text, --size and --minutes."""

import json
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import assert_same_weights, command, edited_model, write

import nanokimi
from data.batches import train_batch
from docs import fit_sizes
from nanokimi import minutes, start
from nanokimi.errors import UserError
from nanokimi.plugins import models
from nanokimi.settings import checks, sizes
from nanokimi.settings.sizes import SIZES
from train import Settings


def test_each_size_is_about_four_times_the_work_of_the_last_at_a_lower_rate():
    def arithmetic(cfg):
        with torch.device("meta"):
            model = models.new_model("k2", cfg.values)
        weights = models.count_parameters(model)[1] - model.embed.weight.numel()
        attention = cfg.n_layer * cfg.block_size * cfg.n_embd
        return cfg.max_iters * cfg.tokens_per_step * (weights + attention)

    cfgs = [checks.with_widths(command(size=size, vocab_size=1024)) for size in SIZES]
    assert all(3.5 < larger / smaller < 4.5 for smaller, larger in pairwise(map(arithmetic, cfgs)))
    assert all(a.learning_rate > b.learning_rate for a, b in pairwise(cfgs))


def test_the_rules_are_what_the_kept_sweeps_give(monkeypatch):
    monkeypatch.setattr(fit_sizes, "train", lambda *run: pytest.fail(f"not kept: {run}"))
    assert fit_sizes.fit(["bible", "python", "foldoc"]) == (sizes.AT_SIZE_1, sizes.EXPONENTS)


def test_files_and_flags_override_the_size_and_the_rest_follows(tmp_path):
    own = command(size=3)
    config = write(tmp_path / "config.py", "size = 3\nn_layer += 2")
    cfg = command(config, max_iters=50, learning_rate=own.learning_rate / 2)
    assert (cfg.n_layer, cfg.n_embd, cfg.warmup_iters) == (own.n_layer + 2, own.n_embd, 5)
    assert cfg.adamw_learning_rate == pytest.approx(own.adamw_learning_rate / 2)


@pytest.mark.parametrize("values", [dict(size=13), dict(minutes=-1), dict(minutes=1, max_iters=5)])
def test_bad_values_are_refused_by_name_before_the_text_is_read(values):
    with pytest.raises(UserError, match=next(iter(values))):
        nanokimi.fit(dataset="missing.txt", **values)


class Machine:
    """A pretended clock, on which a token of a model of width 48 takes 30 microseconds."""

    def __init__(self, monkeypatch, n_tokens, widest=1000):
        self.now = 0.0
        self.widest = widest
        data = SimpleNamespace(train=range(n_tokens), val=range(200_000))
        monkeypatch.setattr(minutes, "prepare", lambda cfg: data)
        monkeypatch.setattr(start, "for_its_text", lambda cfg: cfg)
        monkeypatch.setattr(minutes, "time", SimpleNamespace(monotonic=lambda: self.now))

    def train(self, cfg):
        if cfg.n_embd > self.widest:
            raise UserError("out of memory")
        per_token = 30e-6 * cfg.n_embd / 48
        tokens = cfg.gradient_accumulation_steps * cfg.batch_size * cfg.block_size
        lines = []
        for step in range(1, cfg.max_iters + 1):
            lines.append(dict(step=step, tokens=0, train_seconds=0.3 + step * tokens * per_token))
        evaluated = cfg.final_eval_tokens or (400_000 if cfg.eval_overlap else 200_000)
        if cfg.eval_interval:
            evaluated += cfg.eval_tokens * (cfg.max_iters // cfg.eval_interval)
        self.now += lines[-1]["train_seconds"] + evaluated * per_token / 3
        (Path(cfg.out_dir) / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def run(self, folder, *configs, **flags):
        cfg = start.load_settings(Settings, list(configs), flags | dict(out_dir=folder), self.train)
        self.train(cfg)
        return cfg


@pytest.mark.parametrize("asked", [0.2, 5, 60])
def test_minutes_ends_on_time_with_about_a_sizes_own_steps(asked, monkeypatch, tmp_path):
    machine = Machine(monkeypatch, n_tokens=10**9)
    cfg = machine.run(tmp_path, minutes=asked)
    assert 0.9 < machine.now / (60 * asked) < 1.05
    assert 0.4 < cfg.max_iters / SIZES[cfg.size].max_iters < 2.1


def test_minutes_stays_within_the_text_the_memory_and_the_users_shape(monkeypatch, tmp_path):
    assert Machine(monkeypatch, 30_000).run(tmp_path, minutes=9).size == 2
    assert Machine(monkeypatch, 10**9, widest=100).run(tmp_path, minutes=9).size == 3
    assert Machine(monkeypatch, 10**9).run(tmp_path, minutes=9, size=2).size == 2
    machine = Machine(monkeypatch, 10**9)
    cfg = machine.run(tmp_path, "config/shakespeare_cpu.py", minutes=9)
    assert (cfg.size, cfg.n_embd) == (0, 80) and 0.9 < machine.now / 540 < 1.05
    with pytest.raises(UserError, match="give more minutes"):
        Machine(monkeypatch, 10**9).run(tmp_path, minutes=0.01)


def test_minutes_on_a_small_text_ends_early_and_says_so(monkeypatch, tmp_path, capsys):
    cfg = Machine(monkeypatch, 5000).run(tmp_path, minutes=600)
    assert cfg.size == 1 and 40 < cfg.max_iters * cfg.tokens_per_step / 5000 <= 45
    assert "ends early" in capsys.readouterr().err


def test_the_printed_flags_repeat_the_run_and_it_resumes(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(minutes, "steps_in", lambda *_: 11)  # whatever this machine's speed
    monkeypatch.setattr(minutes, "MOST_TIMED_SECONDS", 0)
    values = dict(dataset=text, tokenizer="char", block_size=8, batch_size=2, sample_tokens=0)
    config = write(tmp_path / "config.py", "max_iters = 500")
    timed = nanokimi.fit(config, minutes=1, out_dir=tmp_path / "timed", **values)
    assert "--size=1 --max_iters=11" in capsys.readouterr().out

    again = nanokimi.fit(config, size=1, max_iters=11, out_dir=tmp_path / "again", **values)
    assert_same_weights(timed, again)
    resumed = nanokimi.fit(config, minutes=1, init_from="resume", out_dir=timed.folder, **values)
    assert resumed.metrics == timed.metrics


# ---- The text ----


def chosen(kilobytes, *configs, **flags):
    """The settings for so much text, of which a merged token is three bytes. Has their passes."""
    cfg = command(*configs, **flags)
    n_bytes = int(1000 * kilobytes)

    def n_tokens(settings):
        return n_bytes // 3 if settings["tokenizer"] == "bpe" else n_bytes

    text = sizes.Text(n_bytes, n_tokens)
    values = cfg.values | sizes.choose(cfg.values, start.free_settings(cfg), text)
    passes = values["max_iters"] * cfg.replace(**values).tokens_per_step / n_tokens(values)
    return SimpleNamespace(**values, passes=passes)


def test_less_text_gets_fewer_ids_and_more_against_overfitting():
    small, middle, usual = map(chosen, (10, 100, 4000))
    assert vars(usual).items() > command().values.items()
    assert small.tokenizer == "byte" and middle.vocab_size < usual.vocab_size
    assert small.dropout > middle.dropout > 0 and small.weight_decay > middle.weight_decay
    assert small.eval_interval <= small.max_iters / 8


@pytest.mark.parametrize("size", [0, 5])
def test_the_rule_has_no_cliff(size):
    runs = [chosen(100 * 1.1**n, size=size) for n in range(40)]  # up to 4 MB
    assert all(run.passes <= 45 and (run.dropout or run.passes < 8) for run in runs)
    for less, more in pairwise(runs):
        assert abs(less.dropout - more.dropout) < 0.04
        assert 0.8 < more.weight_decay / less.weight_decay < 1.2
        assert 1 <= more.max_iters / less.max_iters < 1.15


def test_given_settings_win_and_the_rest_follow_them(tmp_path):
    config = tmp_path / "config.py"
    config.write_text("dropout = 0.0\nper_optimizer = {'adamw': {'weight_decay': 0.03}}")
    cfg = chosen(10, config, optimizer="adamw", vocab_size=1024, max_iters=4000)
    assert (cfg.dropout, cfg.weight_decay, cfg.tokenizer, cfg.max_iters) == (0, 0.03, "bpe", 4000)
    assert chosen(10, max_iters=5).dropout == 0 < chosen(10, max_iters=200).dropout
    assert chosen(10).eval_overlap and not chosen(10, val_split="end").eval_overlap

    edit = ("ngram_rows: int = 2**18", "ngram_rows: int = 77")
    mine = edited_model(tmp_path, *edit, original="config/models/speedrun.py")
    assert chosen(10, model=mine).ngram_rows == 77 and chosen(10, model=mine).ngram_resets


@pytest.mark.parametrize("flags", [{}, dict(batch_size=1)])
def test_the_speedruns_table_sees_the_text_once_between_resets(flags):
    cfg = chosen(20, model="speedrun", **flags)
    batch = np.arange(20_000), cfg.block_size, cfg.batch_size, cfg.seed
    assert len(cfg.ngram_resets) > 3
    for first, last in pairwise([0, *cfg.ngram_resets, cfg.max_iters]):
        seen = np.concatenate([train_batch(*batch, s)[:, 1:] for s in range(first + 1, last + 1)])
        assert len(np.unique(seen)) > 0.9 * max(20_000, seen.size)


def test_a_run_says_what_it_chose_and_later_runs_keep_it(text, tmp_path, capsys):
    values = dict(dataset=text, n_embd=16, max_iters=12, sample_tokens=0, min_lr_fraction=1)
    first = nanokimi.fit(**values, out_dir=tmp_path / "run").settings
    shown = " ".join(capsys.readouterr().out.split())
    assert f"weight_decay={first['weight_decay']}" in shown and first["weight_decay"] > 0.03

    resumed = nanokimi.fit(init_from="resume", out_dir=tmp_path / "run", max_iters=20).settings
    assert resumed == first | {"max_iters": 20}

    tuned = nanokimi.fit(init_from=tmp_path / "run", out_dir=tmp_path / "tuned", quiet=True)
    assert tuned.settings["max_iters"] < 20 and tuned.settings["weight_decay"] == 0.03
