"""config/models/speedrun.py, against plain Python and against model.py."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from conftest import ROOT, assert_resumes_exactly, command, weights_of
from torch.testing import assert_close

import nanokimi
from data import dataset_for
from model import Kimi, ModelConfig
from nanokimi.errors import UserError
from nanokimi.plugins import models
from nanokimi.run.resume import inherited_settings
from train import train

SIZES = dict(vocab_size=4, block_size=32, n_embd=16, n_experts=0)
TRICKS = dict(ngram_rows=101, ngram_dropout=2, attention_window=5)
OFF = dict(ngram_orders=(), copy_orders=(), attention_window=0)


def random_model(**changes):
    """Large weights throughout, since those that start at zero would hide mistakes."""
    torch.manual_seed(0)
    model = models.new_model("speedrun", SIZES | TRICKS | changes)
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.5)
    model.before_training(np.random.default_rng(0).integers(4, size=200))
    return model.eval()


def k2_of(model):
    k2 = Kimi(ModelConfig(**SIZES)).eval()
    k2.load_state_dict({name: model.state_dict()[name] for name in k2.state_dict()})
    return k2


def row_of(tokens, t, n, n_rows):
    """The polynomial hash of the n tokens that end at t, in Python's unbounded integers."""
    ngram = ([-1] * n + tokens[: t + 1])[-n:]
    total = sum((token + 1) * 1_103_515_245 ** (i + 1) for i, token in enumerate(ngram))
    return total % (2**31 - 1) % n_rows


def suggestion(tokens, t, n):
    for end in range(t - 1, n - 2, -1):
        if tokens[end - n + 1 : end + 1] == tokens[t - n + 1 : t + 1]:
            return tokens[end + 1]
    return None


def test_with_every_trick_off_it_is_k2_and_with_windows_k2_on_each():
    idx = torch.randint(4, (2, 23))
    model = random_model(**OFF)
    assert model.state_dict().keys() == k2_of(model).state_dict().keys()
    assert_close(model(idx, idx), k2_of(model)(idx, idx))

    model = random_model(**OFF | dict(attention_window=5))
    windows = [k2_of(model)(window)[0] for window in idx.split(5, 1)]
    assert_close(model(idx)[0], torch.cat(windows, 1))


def test_the_logits_equal_those_of_plain_loops():
    model = random_model(attention_window=0, copy_orders=(1, 3))
    idx = torch.randint(4, (2, 32))
    counts = model.memory.counts.tolist()
    for tokens, logits in zip(idx.tolist(), model(idx)[0]):
        suggested = [[suggestion(tokens, t, n) for n in (1, 3)] for t in range(32)]
        inputs = []
        for t, token in enumerate(tokens):
            x = model.embed.weight[token] + model.copy.embed.weight[2 - suggested[t].count(None)]
            for row in (row_of(tokens, t, n, 101) for n in (2, 3)):
                repeats = max(0, counts[row] - 1)
                x = x + model.memory.table.weight[row] * repeats / (repeats + 2)
            inputs.append(x)

        k2 = k2_of(model)
        k2.embed = torch.nn.Embedding.from_pretrained(torch.stack(inputs))
        k2.head = torch.nn.Identity()
        hidden = k2(torch.arange(32)[None])[0][0]
        expected = model.head(hidden)
        for t in range(32):
            for token, bonus in zip(suggested[t], model.copy.trust(hidden[t])):
                if token is not None:
                    expected[t, token] += bonus
        assert_close(logits, expected, rtol=0, atol=1e-4)


def test_large_token_ids_hash_without_overflow():
    tokens = [2**20 - 1, 50256, 7, 2**20 - 2] * 3
    rows = random_model(ngram_orders=(1, 9)).memory.rows(torch.tensor([tokens]))[:, 0]
    assert rows.tolist() == [[row_of(tokens, t, n, 101) for t in range(12)] for n in (1, 9)]


def test_dropout_keeps_on_average_what_evaluation_weighs():
    memory = random_model().memory
    idx = torch.randint(4, (1, 12))
    expected = memory(idx)
    draws = memory.train()(idx.expand(4000, -1))
    assert draws.std(0).mean() > 0.1
    assert_close(draws.mean(0, keepdim=True), expected, rtol=0, atol=0.06)


@pytest.mark.parametrize("n_prompt", [1, 5, 12])
def test_cached_logits_equal_uncached_ones(n_prompt):
    model = random_model()
    idx = torch.randint(4, (2, 23))
    cache = [[] for _ in model.blocks]
    pieces = [idx[:, :n_prompt], *idx[:, n_prompt:].split(1, 1)]
    logits = torch.cat([model(piece, cache=cache)[0] for piece in pieces], 1)
    assert_close(logits, model(idx)[0], rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="one more at a time"):
        model(idx, cache=cache)

    prompt = idx[0, :n_prompt].tolist()
    cached, plain = (list(model.generate(prompt, 40, 0, use_cache=on)) for on in (True, False))
    assert cached == plain


@pytest.fixture
def speedrun(tiny):
    return partial(tiny, inherit=inherited_settings, model="speedrun", **TRICKS)


def test_a_run_counts_the_training_split_once_and_resumes_bit_for_bit(speedrun):
    assert_resumes_exactly(whole := speedrun(dropout=0.1, gradient_accumulation_steps=2))

    tokens = dataset_for(whole).train.tolist()
    counts = Counter(row_of(tokens, t, n, 101) for t in range(len(tokens)) for n in (2, 3))
    assert weights_of(whole)["memory.counts"].tolist() == [counts[i] for i in range(101)]


def test_a_reset_empties_the_table_after_its_step_also_in_a_resumed_run(speedrun):
    def n_filled(cfg):
        return int(weights_of(cfg)["memory.table.weight"].any(1).sum())

    narrow = dict(ngram_rows=5000, ngram_dim=4, ngram_dropout=0, eval_interval=0)
    kept, emptied = (speedrun(f"{n}", ngram_resets=(n,), **narrow) for n in (7, 6))
    train(kept), train(emptied)
    assert_resumes_exactly(whole := speedrun(ngram_resets=(4,), **narrow))
    assert n_filled(emptied) == 0 < n_filled(whole) < n_filled(kept)


def test_a_run_samples_and_fine_tunes(speedrun, tmp_path, capsys):
    first = speedrun("first", max_iters=12)
    train(first)
    assert nanokimi.load(first.out_dir).generate("12 t", max_new_tokens=20).startswith("12 t")
    assert not capsys.readouterr().err

    second = speedrun("second", init_from=first.out_dir, block_size=32, max_iters=2)
    scratch = second.replace(init_from="scratch", out_dir=str(tmp_path / "scratch"))
    assert train(second)["val_loss"] < train(scratch)["val_loss"] - 0.3
    with pytest.raises(UserError, match="cannot start from .* with ngram_orders"):
        train(speedrun("third", init_from=first.out_dir, ngram_orders=(2, 4)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(ngram_orders="[0,2]"), "ngram_orders must list"),
        (dict(copy_orders="[2,2]"), "copy_orders must list"),
        (dict(copy_orders="[1.5]"), "copy_orders must list"),
        (dict(ngram_resets="[0]"), "ngram_resets must list"),
        (dict(ngram_rows=0), "ngram_rows must be from 1"),
        (dict(ngram_dropout="nan"), "ngram_dropout must be from 0"),
        (dict(attention_window=-1), "attention_window must be from 0"),
        (dict(ngram_rows=2**31 - 1, n_embd=4096), "these sizes need"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(speedrun, changes, message):
    with pytest.raises(UserError, match=message):
        train(speedrun("run", **changes))


@pytest.mark.parametrize("name", ["speedrun", "speedrun_quick", "speedrun_cpu"])
def test_each_config_has_a_checkpoint_under_200_mb(name):
    cfg = command(ROOT / "config" / f"{name}.py")
    with torch.device("meta"):
        model = models.new_model(cfg.model, cfg.values)
    assert 1e6 < sum(tensor.nbytes for tensor in model.state_dict().values()) < 180e6


def test_each_variant_of_the_ablation_takes_away_what_its_name_says():
    def tricks(file):
        cfg = command(ROOT / "config" / "speedrun_ablation.py", file)
        is_on = {
            "no_memory": cfg.ngram_orders,
            "no_dropout": cfg.ngram_dropout,
            "no_copy": cfg.copy_orders,
            "no_windows": cfg.attention_window,
            "adamw": cfg.optimizer == "muon",
        }
        return [name for name, value in is_on.items() if not value]

    variants = {file.stem: tricks(file) for file in ROOT.glob("config/speedrun_parts/[!_]*.py")}
    assert variants.pop("all") == []
    assert variants.pop("none") == ["no_memory", "no_copy", "no_windows"]
    assert len(variants) == 5 and all(off == [name] for name, off in variants.items())
