"""The numbers that a run prints can be believed: the baseline, causality and the warnings."""

import math
import random
from collections import Counter, defaultdict
from contextlib import nullcontext

import pytest
from conftest import ROOT, edited_model, write
from test_split import NAMES, sides

import nanokimi
from data import baseline, kneser_ney, load_dataset
from nanokimi.errors import UserError
from nanokimi.plugins import models
from nanokimi.run import causality, curves
from train import train


def words(n, seed=0):
    rng = random.Random(0)
    known = ["".join(rng.choices("aeioulmnrst", k=rng.randint(2, 7))) for _ in range(300)]
    odds = [1 / (rank + 1) for rank in range(300)]
    return " ".join(random.Random(seed).choices(known, odds, k=n))


# ---- The baseline ----


def textbook_kneser_ney(train, val, order=7):
    """Chen and Goodman (1998), section 3, with a dict for each order. Returns bits."""
    train, val = bytes(order - 1) + train, bytes(order - 1) + val
    counts = {order: Counter(train[i : i + order] for i in range(len(train) - order + 1))}
    for n in range(order - 1, 0, -1):
        counts[n] = Counter(gram[1:] for gram in counts[n + 1])

    tables = {}
    for n, grams in counts.items():
        n_with = Counter(grams.values())
        y = n_with[1] / (n_with[1] + 2 * n_with[2])
        discount = [0] + [k - (k + 1) * y * n_with[k + 1] / n_with[k] for k in (1, 2, 3)]
        if min(discount[1:]) <= 0 or not n_with[4]:  # KenLM's fallback
            discount = [0, 0.5, 1, 1.5]
        following = defaultdict(dict)
        for gram, count in grams.items():
            following[gram[:-1]][gram[-1]] = count
        tables[n] = following, discount

    bits = 0
    for i in range(order - 1, len(val)):
        p = 1 / 256
        for n in range(1, order + 1):
            following, discount = tables[n]
            if seen := following.get(val[i - n + 1 : i]):
                count = seen.get(val[i], 0)
                freed = sum(discount[min(c, 3)] for c in seen.values())
                p = (count - discount[min(count, 3)] + freed * p) / sum(seen.values())
        bits -= math.log2(p)
    return bits


def test_the_baseline_is_the_textbooks():
    text = (ROOT / "tests/format1_b8fed38/speedrun/code/model.py").read_bytes()
    train, val = text[:-1500], text[-1500:]
    assert kneser_ney.bits(train, val) == pytest.approx(textbook_kneser_ney(train, val), rel=1e-9)


@pytest.mark.parametrize("train", [b"a", b"abcdefghijkl" * 3, b"\0" * 9])
def test_its_probabilities_sum_to_one_on_any_text(train):
    total = sum(2 ** -kneser_ney.bits(train, bytes([byte])) for byte in range(256))
    assert total == pytest.approx(1)


def test_it_is_the_same_under_any_tokenizer_and_says_when_it_counts_a_part(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(words(3000) + "é")
    by_bytes, by_bpe = (load_dataset(str(tmp_path / "a.txt"), t, 300) for t in ("byte", "bpe"))
    whole = by_bytes.baseline()
    assert whole == by_bpe.baseline() and not whole.remark
    monkeypatch.setattr(baseline, "MOST_COUNTED", 5000)
    part = by_bpe.baseline()
    assert "counted on" in part.remark and part.bits_per_byte > whole.bits_per_byte


def test_a_run_logs_prints_and_draws_it(tiny, text, capsys):
    cfg = tiny(quiet=False, val_split="end")
    last = train(cfg)
    content = text.read_bytes()
    cut = len(content) * 9 // 10
    expected = kneser_ney.bits(content[:cut], content[cut:]) / (len(content) - cut)
    assert last["baseline_bpb"] == pytest.approx(expected)
    shown = capsys.readouterr()
    assert f"{last['val_bpb'] / expected:.2f} times the baseline" in shown.out
    assert "note" not in shown.err

    figure = curves.draw({"run": nanokimi.load(cfg.out_dir).metrics})
    level = figure.axes[0].lines[-1].get_ydata()[0]
    assert level == pytest.approx(expected * math.log(2), abs=1e-3)  # a token is a byte
    assert "baseline_bpb" not in [axes.get_title() for axes in figure.axes]


def test_a_lists_line_ends_count_as_bytes_also_in_another_text(fit):
    run = fit(dataset=write("names.txt", "\n".join(NAMES)), max_iters=2)
    for result in run.metrics[-1], run.evaluate(write("unsorted.txt", "Lemon\nAstro\nMaria\n")):
        assert result["val_bpb"] == pytest.approx(result["val_loss"] / math.log(2))
    train, val = (side.encode() for side in sides("names.txt"))
    assert run.metrics[-1]["baseline_bpb"] == pytest.approx(kneser_ney.bits(train, val) / len(val))


# ---- Causality ----

CAUSAL = "is_causal=T > 1"
EXPERT = "return swiglu(x, gate, up, down)"
NORM = "logits = self.head(self.norm(x))"


@pytest.mark.parametrize(
    "old, new, mode",
    [
        (CAUSAL, "is_causal=False", "evaluation"),  # behind a projection that starts at zero
        (CAUSAL, "is_causal=T > 1 and not self.training", "training"),
        (NORM, "logits = self.head(self.norm(x - 0.1 * x.mean(1, keepdim=True)))", "evaluation"),
        (NORM, f"{NORM} + (0 if targets is None else targets[..., None])", "training"),
        (EXPERT, "return F.dropout(swiglu(x, gate, up, down), 0.5, self.training)", None),
        (NORM, f"self.calls = getattr(self, 'calls', 0) + 1; {NORM} * self.calls", None),
        (NORM, f"{NORM} + sum(moe.load.sum() for moe in self.moes)", None),
    ],
)
def test_a_model_that_sees_later_tokens_is_refused(old, new, mode, tmp_path, capsys):
    shape = dict(vocab_size=20, block_size=16, n_embd=16, dropout=0.2)
    model = models.new_model(edited_model(tmp_path, old, new), shape)
    with pytest.raises(UserError, match=f"not causal: in {mode} mode") if mode else nullcontext():
        causality.check(model, 20, 16)
    assert not capsys.readouterr().err


def test_it_is_refused_before_any_work(tiny, tmp_path):
    with pytest.raises(UserError, match="not causal"):
        train(tiny(model=edited_model(tmp_path, CAUSAL, "is_causal=False")))
    assert not (tmp_path / "run").exists()


# ---- Copied text and overfitting ----


@pytest.mark.parametrize("second_seed, is_named", [(0, True), (1, False)])
def test_a_book_that_is_there_twice_is_named(second_seed, is_named, fit, capsys):
    fit(text=[words(2000), words(2000, second_seed)], max_iters=1, val_split="end")
    assert ("also in the training text" in capsys.readouterr().err) == is_named


def test_overfitting_before_the_first_evaluation_is_named(fit, capsys):
    shape = dict(n_embd=32, n_layer=1, block_size=32, batch_size=8, dropout=0, weight_decay=0)
    fit(text=words(45), quiet=False, eval_interval=0, max_iters=120, **shape)
    assert "overfit" in capsys.readouterr().err


@pytest.mark.parametrize("seed, is_named", [(0, True), (1, False)])
def test_a_closing_sample_that_is_copied_is_named(seed, is_named, tiny, text, monkeypatch, capsys):
    text.write_text(words(500))
    monkeypatch.setattr("sample.sample", lambda _: [words(50, seed)])
    train(tiny(quiet=False, sample_tokens=9, max_iters=1))
    assert ("copied from the training text" in capsys.readouterr().err) == is_named
