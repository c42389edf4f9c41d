"""compare.py --across. A formula takes train()'s place, so that the right answers are known."""

import json
import math
import random
import re
from html import escape
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import arms_of
from markdown_it import MarkdownIt
from test_compare import contents, kept, run  # noqa: F401

import compare
from nanokimi import plots
from nanokimi.comparison import figure, report, stats, trials
from nanokimi.errors import Diverged, UserError
from nanokimi.run import timing
from nanokimi.settings import sizes
from nanokimi.settings.checks import with_widths
from nanokimi.settings.sizes import SIZES

QUICK = ("--max_iters=96", "--warmup_iters=8", "--trials=3", "--seeds=2")
STEP_SECONDS = 2


def tokens(cfg):
    return cfg.max_iters * cfg.batch_size * cfg.gradient_accumulation_steps * cfg.block_size


@pytest.fixture
def across(run):  # noqa: F811
    return lambda *words: run(*QUICK, *words)


@pytest.fixture
def calls(monkeypatch):
    """Muon's token is worth 1 + batch_size / 8 of AdamW's, and a plug-in's is worth its `gain`.
    The best rate grows as the root of the batch."""
    cfgs = []

    def formula(cfg):
        cfgs.append(cfg)
        Path(cfg.out_dir).mkdir(parents=True, exist_ok=True)
        worth = {"adamw": 1, "muon": 1 + cfg.batch_size / 8}.get(cfg.optimizer)
        worth = worth or cfg.optimizer_args.get("gain", 1)
        if worth < 0:
            raise Diverged
        best_rate = 0.01 * (cfg.batch_size / 4) ** 0.5
        loss = 6 - 0.3 * math.log(worth * tokens(cfg))
        loss += 0.1 * math.log(cfg.learning_rate / best_rate) ** 2 + abs(cfg.weight_decay - 0.3)
        loss += random.Random(cfg.seed).gauss(0, 0.2)
        loss += random.Random(f"{cfg.seed} {cfg.optimizer}").gauss(0, 0.001)
        if cfg.dropout == 0.1:  # stands for a text that is learnt by heart
            loss += cfg.max_iters / 96

        steps = range(1, min(10, cfg.max_iters) + 1)
        lines = [dict(step=step, tokens=0, train_seconds=STEP_SECONDS * step) for step in steps]
        Path(cfg.out_dir, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        seconds = STEP_SECONDS * cfg.max_iters
        return dict(val_loss=loss, val_bpb=loss / 2, train_seconds=seconds, optimizer_bytes=8)

    monkeypatch.setattr(compare, "train", formula)
    # Checking the text and the folder after every run is slow, and has tests of its own.
    monkeypatch.setattr(trials.Trials, "refuse_edited_text", lambda *_: None)
    monkeypatch.setattr(trials, "saved_fingerprint", lambda _: "unread")
    return cfgs


def column(results, arm, field):
    return [entry["arms"][arm].get(field) for entry in results["values"]]


def test_each_value_is_tuned_on_the_same_tokens_and_its_speedup_found(across, calls, capsys):
    results = across("--across", "batch_size=16,1,4")
    out = " ".join(capsys.readouterr().out.split())
    assert "adamw sees 6,144 tokens" in out
    unclear = "no clear difference"
    verdicts = ["better" if high < 0 else unclear for _, high in column(results, 1, "interval")]
    assert re.findall(rf"\] (better|{unclear})", out) == verdicts == [unclear, "better", "better"]
    assert [entry["value"] for entry in results["values"]] == [1, 4, 16]
    for arm in (0, 1):
        assert [best["learning_rate"] for best in column(results, arm, "best")] == [
            0.005,
            0.01,
            0.02,
        ]
    ratios = [speedup["tokens"] for speedup in column(results, 1, "speedup")]
    assert ratios == pytest.approx([1.125, 1.5, 3], rel=0.01)

    muons = [cfg for cfg in kept(calls) if cfg.optimizer == "muon"]
    assert {tokens(cfg) for cfg in muons} == {96 * 4 * 16}
    assert {(cfg.batch_size, cfg.warmup_iters) for cfg in muons} == {(1, 32), (4, 8), (16, 2)}

    # Only the budgets that are needed, and each from the last one's rate, so in three runs.
    longer = [[row["steps"] for row in entry["longer"]] for entry in results["values"]]
    assert longer == [[768], [192], [48, 96]]
    assert len([cfg for cfg in kept(calls) if tokens(cfg) > 96 * 4 * 16]) == 4 * (3 + 2)
    assert json.loads(Path("out/compare/results.json").read_bytes()) == results


def test_a_values_own_report_is_the_ordinary_one_and_the_joint_intervals_are_wider(across, calls):
    results = across("--across=n_embd=16,32", "--no-speedup", "--seeds=3")
    own = json.loads(Path("out/compare/n_embd=32/results.json").read_bytes())
    calls.clear()
    assert across("--n_embd=32", "--seeds=3")["arms"] == own["arms"]
    assert not calls and not own["longer"]

    # Student's t with two degrees of freedom has a closed form.
    t = {level: level * math.sqrt(2 / (1 - level**2)) for level in (0.95, 0.975)}
    low, high = column(results, 1, "interval")[1]
    own_low, own_high = own["arms"][1]["interval"]
    assert (high - low) / (own_high - own_low) == pytest.approx(t[0.975] / t[0.95], rel=1e-3)


def test_widths_left_at_zero_follow_each_value(across, calls):
    across("--across=n_embd=16,32", "--no-speedup")
    assert {(cfg.n_embd, with_widths(cfg).mlp_dim) for cfg in calls} == {(16, 32), (32, 64)}


def test_arms_that_are_behind_far_ahead_or_diverged(across, calls, capsys):
    results = across("--optimizers=adamw,mine.py", "--across=optimizer_args.gain=-1,0.1,0.7,9")
    diverged, hopeless, behind, ahead = column(results, 1, "speedup")
    assert diverged is None
    assert (hopeless["tokens"], hopeless["reached"]) == (0.25, False)
    assert (behind["tokens"], behind["reached"]) == (pytest.approx(0.7, rel=0.01), True)
    assert (ahead["tokens"], ahead["reached"]) == (4, False)
    out = capsys.readouterr().out
    assert "<0.25x" in out and ">4.00x" in out and "mine diverged on 2 of 2 seeds" in out
    page = Path("out/compare/optimizer_args.gain=0.1/report.md").read_text(encoding="utf-8")
    assert "less than 0.25 times the steps" in page

    shorter = {(cfg.max_iters, cfg.warmup_iters) for cfg in kept(calls) if cfg.max_iters < 96}
    assert shorter == {(48, 4), (24, 2)}

    # The baseline does not take the argument, so its runs serve for every value.
    assert len([cfg for cfg in kept(calls) if (cfg.optimizer, cfg.max_iters) == ("adamw", 96)]) < 12


def test_a_baseline_that_longer_runs_make_worse_is_not_trained_longer_still(across, calls, capsys):
    results = across("--across=dropout=0,0.1")
    assert [speedup["reached"] for speedup in column(results, 1, "speedup")] == [True, False]
    assert max(cfg.max_iters for cfg in calls) == 192
    assert "adamw x2 is no better than adamw" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("thorough, steps, decays", [(False, 192, {0.3}), (True, 144, {0, 0.3})])
def test_longer_budgets_keep_the_swept_winner_or_sweep_again(
    across, calls, thorough, steps, decays
):
    words = "--across=batch_size=2,4", "--sweep=weight_decay=0,0.3"
    across(*words, *["--speedup"] * thorough)
    longer = [cfg for cfg in kept(calls) if (cfg.batch_size, cfg.max_iters) == (4, steps)]
    assert {cfg.weight_decay for cfg in longer} == decays


def test_a_doubled_budget_overstates_a_power_laws_speedup_by_little():
    losses = [1 + cost**-0.5 for cost in (1, 2)]
    for true in (1.1, 1.4, 1.9):
        assert true < stats.cost_to_reach(1 + true**-0.5, losses, [1, 2]) < 1.031 * true


def test_steps_that_do_not_divide_are_rounded_with_a_note(across, calls, capsys):
    results = across("--across=block_size=16,20", "--no-speedup")
    assert column(results, 0, "steps") == [96, 77]
    assert "76.80 steps are rounded to 77: +0.3% tokens" in capsys.readouterr().err


def test_an_arm_that_ignores_the_setting_is_trained_once(across, calls, capsys):
    across("--across=momentum=0.5,0.9", "--no-speedup")
    optimizers = [cfg.optimizer for cfg in kept(calls)]
    assert (optimizers.count("adamw"), optimizers.count("muon")) == (5, 10)
    assert capsys.readouterr().err.count("momentum applies only to muon") == 1


def expectation(out):
    """The runs that the plan counts as left, and its least and most minutes."""
    runs = sum(map(int, re.findall(r"^\d+ +\d+ +\d+ +[\d,]+ +(\d+)", out, re.MULTILINE)))
    minutes = re.search(r"Expect (\d+) min to (\d+) min", out)
    return runs, *map(int, minutes.groups() if minutes else ())


def test_it_says_first_how_long_and_stored_runs_count_as_nothing(
    across, calls, capsys, monkeypatch
):
    def clock():
        """Only the steps take time, and compiling Muon's kernels, once."""
        compiling = 1000 * any(cfg.optimizer == "muon" for cfg in calls)
        return compiling + STEP_SECONDS * sum(cfg.max_iters for cfg in calls)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=clock))
    words = "--final_eval_tokens=1", "--eval_tokens=1", "--max_iters=24"
    across("--across=n_layer=1,2", *words)
    out = capsys.readouterr().out
    assert out.index("Expect") < out.index("[1/")
    runs, least, most = expectation(out)
    minutes = STEP_SECONDS * sum(cfg.max_iters for cfg in kept(calls)) / 60
    assert (runs, least) == (20, 20 * 24 * STEP_SECONDS / 60)
    assert least < minutes < most

    calls.clear()
    across("--across=n_layer=1,2", *words)
    assert not calls and "Every run is done" in capsys.readouterr().out

    across("--across=n_layer=1,2,3", *words)
    assert {cfg.n_layer for cfg in calls} == {3}
    assert expectation(capsys.readouterr().out)[:2] == (10, 8)


def test_it_continues_after_each_stop_and_repeats_nothing(across, calls, monkeypatch):
    expected = across("--across=batch_size=4,16", "--out_dir=whole")
    whole = len(kept(calls))
    calls.clear()
    formula = compare.train
    stops = [0, 7, 17]  # while it times steps, among the fresh seeds, at the second value

    def stopping(cfg):
        if len(kept(calls)) == stops[0]:
            del stops[0]
            raise KeyboardInterrupt
        return formula(cfg)

    while stops:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="same command"):
            patch.setattr(compare, "train", stopping)
            across("--across=batch_size=4,16")
    assert across("--across=batch_size=4,16")["values"] == expected["values"]
    assert len(kept(calls)) == whole


def test_texts_are_compared_in_bits_per_byte_and_their_names_stay_text(
    across, calls, text, monkeypatch, capsys
):
    names = ["$a$_|<b>.txt", "../up*.txt", "long" * 15 + ".txt"]
    Path("work").mkdir()
    for i, name in enumerate(names):
        Path("work", name).write_text(text.read_text() + "1 times" * i)
    Path("work/base.py").write_text(Path("base.py").read_text())
    monkeypatch.chdir("work")
    figures = []
    monkeypatch.setattr(report, "draw", figure.draw)
    save = plots.save
    monkeypatch.setattr(plots, "save", lambda *args: figures.append(args[0]) or save(*args))
    results = across("--across=dataset=" + ",".join(names), "--out_dir=o")
    assert results["metric"] == "val_bpb"

    html = MarkdownIt().enable("table").render(Path("o/report.md").read_text(encoding="utf-8"))
    links = re.findall(r'<a href="(.*?)">(.*?)</a>', html.partition("<h2>")[0])
    assert [label for _, label in links] == [escape(f"dataset={name}") for name in names]
    assert all(Path("o", target).resolve().parent.parent.name == "o" for target, _ in links)
    assert all(Path("o", target).is_file() for target, _ in links)

    gaps, ratios, *_ = figures[-1].axes
    assert [label.get_text() for label in gaps.get_xticklabels()[:2]] == names[:2]
    drawn = [list(line.get_ydata()) for line in gaps.lines + ratios.lines]
    assert all(interval in drawn for interval in column(results, 1, "interval"))
    assert [speedup["tokens"] for speedup in column(results, 1, "speedup")] in drawn
    lines = capsys.readouterr().out.splitlines()
    assert max(len(line) for line in lines if not line.startswith("o/")) <= 80


def test_sizes_come_from_the_presets_and_not_from_the_default_config(across, calls, text, capsys):
    text.write_text(text.read_text() * 250)  # a small text would get fewer steps
    words = [f"--dataset={text}", "--tokenizer=char", "--trials=3", "--seeds=1", "--tensorboard"]
    results = compare.compare([*words, "--across=size=1,2", "--no-speedup"])
    assert column(results, 0, "steps") == [SIZES[1].max_iters, SIZES[2].max_iters]
    for size, optimizer in product((1, 2), ("adamw", "muon")):
        first = next(cfg for cfg in kept(calls) if (cfg.size, cfg.optimizer) == (size, optimizer))
        assert sizes.settings_for(size, "k2", optimizer).items() <= first.values.items()
    assert not any(cfg.tensorboard for cfg in calls)
    assert "--tensorboard has no effect" in capsys.readouterr().err

    calls.clear()
    compare.compare([*words, "--size=2"])
    assert not calls

    Path("small.py").write_text("size = 1")
    (arm,) = arms_of(["--variants=small.py", "--n_layer=7"])
    assert arm.cfg.max_iters == SIZES[1].max_iters
    assert "override the size's n_layer" in capsys.readouterr().err


def test_a_file_of_someone_elses_in_a_values_folder_is_refused_untouched(across, calls):
    path = Path("out/compare/n_layer=2/report.md")
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(UserError, match="is not a comparison's"):
        across("--across=n_layer=1,2")
    assert contents("out") == {path: b"mine"} and not calls


@pytest.mark.parametrize(
    "words, message",
    [
        ("--across=batch_siz=2,4", "did you mean batch_size"),
        ("--across=batch_size", "NAME=X,Y"),
        ("--across=batch_size=2,,4", "NAME=X,Y"),
        ("--across=batch_size=2", "two values or more"),
        ("--across=batch_size=2,4,2", "batch_size=2 twice"),
        ("--across=batch_size=2,2.0", "the same runs"),
        ("--across=vocab_size=300,400", "the same runs"),
        ("--across=mlp_dim=0,32", "the same runs"),
        pytest.param("--across=n_layer=" + ",".join(map(str, range(99999))), "at most 20", id="n"),
        ("--across=seed=1,2", "cannot vary seed"),
        ("--across=out_dir=a,b", "cannot vary out_dir"),
        ("--across=learning-rate=1,2", "tuned at every value"),
        ("--across=log_interval=1,2", "no effect"),
        ("--across=n_layer=1,2 --across=n_embd=16,32", "one setting"),
        ("--across=n_layer=1,2 --n_layer=3", "leave out --n_layer"),
        ("--across=n_layer=1,2 --sweep=n_layer=3", "both --across and --sweep"),
        ("--across=batch_size=2,4 --sweep=block_size=8", "same number of tokens"),
        ("--across=batch_size=4,256", "at batch_size=256: .* multiple of 64"),
        ("--across=batch_size=4,0", "at batch_size=0: batch_size must be above 0"),
        ("--across=n_head=2,3", "at n_head=3: .*does not split"),
        ("--across=n_embd=16,1048576", "at n_embd=1048576: .*GB"),
        ("--across=dataset=text.txt,none.txt", "at dataset=none.txt"),
        ("--across=optimizer_args.betas=(0.8,0.9),(0.9,0.99)", r"at .*=\(0.8,0.9\): .*betas"),
        ("--across=momentum=0.5,0.9 --optimizers=adamw", "no arm uses it"),
        ("--across=size=1,2", "the same shape and steps"),
        ("--across=size=1,99", "at size=99: size must be from 1"),
        ("--across=minutes=1,2", "size"),
        ("slow.py", "--size=N"),
        ("--minutes=1", "--size=N"),
        ("--sweep=size=1,2", "--across size"),
    ],
)
def test_bad_input_is_refused_before_any_work(across, calls, words, message):
    Path("slow.py").write_text("minutes = 1")
    with pytest.raises(UserError, match=message):
        across(*words.split())
    assert not calls and not Path("out").exists()


def test_real_runs_see_the_same_tokens_and_draw_nothing(across, monkeypatch):
    monkeypatch.setattr("nanokimi.run.report.plot_loss", lambda *_: pytest.fail("a trial drew"))
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    words = "--optimizers=muon", "--n_layer=1", "--max_iters=2", "--seeds=1"
    results = across("--across=gradient_accumulation_steps=1,2", *words)
    assert column(results, 0, "steps") == [2, 1]
    runs = Path("out/compare/runs").iterdir()
    assert [trials.read_result(folder)["tokens"] for folder in runs] == [2 * 4 * 16] * 8
