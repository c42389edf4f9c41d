"""config/models/speedrun.py, against plain Python and against model.py."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from conftest import assert_resumes_exactly, command, weights_of
from torch.testing import assert_close

import nanokimi
from data import dataset_for
from data.batches import val_windows
from model import Kimi, ModelConfig
from nanokimi import start
from nanokimi.errors import UserError
from nanokimi.plugins import models
from nanokimi.run.resume import inherited_settings
from train import Settings, train

SIZES = dict(vocab_size=4, block_size=32, n_embd=16, n_experts=0)
TRICKS = dict(ngram_rows=101, ngram_dropout=2, attention_window=5)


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


@pytest.mark.parametrize("window", [0, 5])
def test_without_lookups_it_is_k2_on_each_window(window):
    model = random_model(ngram_orders=(), copy_orders=(), attention_window=window)
    idx = torch.randint(4, (2, 23))
    assert model.state_dict().keys() == k2_of(model).state_dict().keys()
    windows = [k2_of(model)(part)[0] for part in idx.split(window or 23, 1)]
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


@pytest.mark.parametrize("n_prompt", [1, 12])
def test_cached_logits_equal_uncached_ones(n_prompt):
    model = random_model()
    idx = torch.randint(4, (2, 23))
    cache = [[] for _ in model.blocks]
    pieces = [idx[:, :n_prompt], *idx[:, n_prompt:].split(1, 1)]
    logits = torch.cat([model(piece, cache=cache)[0] for piece in pieces], 1)
    assert_close(logits, model(idx)[0], rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="one more at a time"):
        model(idx, cache=cache)


@pytest.fixture
def speedrun(tiny):
    return partial(tiny, inherit=inherited_settings, model="speedrun", **TRICKS)


def test_a_run_counts_the_training_split_once_resumes_samples_and_fine_tunes(speedrun, capsys):
    last = assert_resumes_exactly(first := speedrun(dropout=0.1, gradient_accumulation_steps=2))
    tokens = dataset_for(first).train.tolist()
    counts = Counter(row_of(tokens, t, n, 101) for t in range(len(tokens)) for n in (2, 3))
    assert weights_of(first)["memory.counts"].tolist() == [counts[i] for i in range(101)]

    assert nanokimi.load(first.out_dir).generate("12 t", 20).startswith("12 t")
    assert "disagree" not in capsys.readouterr().err
    second = speedrun("second", init_from=first.out_dir, block_size=32)
    assert train(second)["val_loss"] < last["val_loss"]
    with pytest.raises(UserError, match="cannot start from .* with ngram_orders"):
        train(speedrun("third", init_from=first.out_dir, ngram_orders=(2, 4)))


def test_a_reset_empties_the_table_after_its_step_also_in_a_resumed_run(speedrun):
    def n_filled(cfg):
        return int(weights_of(cfg)["memory.table.weight"].any(1).sum())

    narrow = dict(ngram_rows=5000, ngram_dim=4, ngram_dropout=0, eval_interval=0)
    kept, emptied = (speedrun(f"{n}", ngram_resets=(n,), **narrow) for n in (7, 6))
    train(kept)
    train(emptied)
    assert_resumes_exactly(whole := speedrun(ngram_resets=(4,), **narrow))
    assert n_filled(emptied) == 0 < n_filled(whole) < n_filled(kept)


def test_fine_tuning_a_run_that_stopped_before_a_reset_keeps_the_table(speedrun):
    train(first := speedrun(ngram_resets=(12,), ngram_dropout=0, eval_interval=0))
    train(second := speedrun("second", init_from=first.out_dir, ngram_dropout=0, eval_interval=0))
    assert weights_of(second)["memory.table.weight"].any()


def test_a_flag_changes_only_its_own_setting_and_each_optimizer_keeps_its_rate(text):
    def chosen(**flags):
        return start.load_alone(Settings, [], dict(model="speedrun", dataset=text, **flags)).values

    assert chosen(ngram_rows=777) == chosen() | {"ngram_rows": 777}
    assert chosen()["learning_rate"] > 2 * chosen(optimizer="adamw")["learning_rate"]
    assert chosen()["ngram_resets"] and not chosen()["eval_interval"]
    assert chosen(max_iters=2)["eval_interval"]  # one pass needs no reset


def test_a_limit_counts_the_tokens_that_overlapping_windows_score():
    assert len(val_windows(np.arange(10_000), 10, max_tokens=50, n_shared=5)) == 10


BAD = dict(ngram_orders="[0,2]", copy_orders="[2,2]", ngram_resets="[1.5]", ngram_rows=0)
BAD |= dict(ngram_dropout="nan", attention_window=-1)


@pytest.mark.parametrize("name", BAD)
def test_a_bad_setting_is_refused_by_name(speedrun, name):
    with pytest.raises(UserError, match=f"{name} must"):
        train(speedrun(**{name: BAD[name]}))


def test_each_variant_of_the_ablation_takes_away_what_its_name_says():
    def settings(variant):
        return command("config/speedrun_ablation.py", f"config/speedrun_parts/{variant}.py").values

    tricks = dict(memory="ngram_orders", dropout="ngram_dropout", copy="copy_orders")
    tricks |= dict(windows="attention_window")
    for name, setting in tricks.items():
        assert [x for x in tricks.values() if not settings(f"no_{name}")[x]] == [setting]
        assert settings("all")[setting] and (name == "dropout" or not settings("none")[setting])
    assert settings("adamw")["optimizer"] == "adamw"
