"""Most of these put a formula in train()'s place, so that the right answer is known."""

import csv
import json
import math
import os
import random
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from xml.etree import ElementTree

import pytest
import scipy.stats
from conftest import (
    ROOT,
    TINY,
    arms_of,
    build_model,
    contents,
    edited_model,
    flags,
    lines_of,
    write,
)
from markdown_it import MarkdownIt

import compare
import nanokimi
from data import dataset_for
from nanokimi import files, plots
from nanokimi.comparison import code, figure, folder, trials
from nanokimi.errors import Diverged, UserError
from nanokimi.plugins import models
from nanokimi.settings import sizes

PLUGIN = """import torch
def create(params, lr, weight_decay, gain=1):
    return torch.optim.SGD(params, lr)
"""
QUICK = ("--trials=3", "--seeds=1")
PICTURES = figure.pictures


@pytest.fixture
def run(text, tmp_path, monkeypatch):
    """run(*words): a tiny comparison, from a folder of its own."""
    values = TINY | dict(dataset=str(text), max_iters=96, warmup_iters=8, seed=7)
    values |= dict(learning_rate=0.01, weight_decay=0.1, dropout=0.0)
    (tmp_path / "base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in values.items()))
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    # These are slow, and each has a test of its own.
    monkeypatch.setattr(figure, "pictures", lambda _: {"compare.png": b"a plot"})
    monkeypatch.setattr(code, "training_files", lambda: {ROOT / "train.py"})
    monkeypatch.setattr(trials.gc, "collect", lambda: None)
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    return lambda *words: compare.compare(["base.py", "--seeds=3", *words])


@pytest.fixture
def calls(monkeypatch):
    """The settings of each run of the formula. In it, a token under Muon is worth
    1 + batch_size / 8 of AdamW's, and one under a plug-in is worth its `gain`."""
    cfgs = []

    def formula(cfg):
        cfgs.append(cfg)
        is_muon = cfg.optimizer == "muon"
        worth = 1 + cfg.batch_size / 8 if is_muon else cfg.optimizer_args.get("gain", 1)
        if cfg.learning_rate > 0.07 or worth < 0:
            raise Diverged
        best_rate = (0.02 if is_muon else 0.005) * (2 if cfg.weight_decay == 0.3 else 1)
        loss = 6 - 0.3 * math.log(worth * cfg.max_iters * cfg.tokens_per_step)
        loss += 0.1 * math.log(cfg.learning_rate / best_rate) ** 2 + abs(cfg.weight_decay - 0.3)
        loss += random.Random(cfg.seed).gauss(0, 0.2)
        loss += random.Random(f"{cfg.seed} {cfg.optimizer}").gauss(0, 0.001)
        earlier = loss + 1
        if cfg.values.get("dropout") == 0.1:  # stands for a text that is learnt by heart
            earlier = loss
            loss += cfg.max_iters / 96

        seconds = cfg.max_iters * (1.25 if is_muon else 1)
        lines = [
            dict(step=step, tokens=0, train_seconds=seconds * step / 2, loss=1, val_loss=value)
            | dict(val_bpb=value / (4 if cfg.tokenizer == "bpe" else 2), optimizer_bytes=8)
            for step, value in [(1, earlier), (2, loss)]
        ]
        Path(cfg.out_dir, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return lines[-1]

    monkeypatch.setattr(compare, "train", formula)
    return cfgs


@pytest.fixture
def figures(run, monkeypatch):
    drawn = []
    monkeypatch.setattr(figure, "pictures", PICTURES)
    monkeypatch.setattr(plots, "png", lambda figure: drawn.append(figure) or b"a plot")
    return drawn


def page():
    """As a browser gets it."""
    return MarkdownIt().enable("table").render(Path("out/compare/report.md").read_text("utf-8"))


def table_rows():
    return [re.findall(r"<td>(.*)</td>", row) for row in page().split("<tr>")]


def interval(losses, others, n_intervals):
    expected = scipy.stats.ttest_rel(losses, others).confidence_interval(1 - 0.05 / n_intervals)
    return pytest.approx(expected, abs=1e-6)


def column(results, arm, field):
    return [entry["arms"][arm].get(field) for entry in results["values"]]


# The method


def test_winners_are_tuned_then_judged_on_fresh_shared_seeds(run, calls):
    adamw, muon = compare.compare(["base.py"])["arms"]
    assert [adamw["best"], muon["best"]] == [{"learning_rate": 0.005}, {"learning_rate": 0.02}]
    for name in ("adamw", "muon"):
        assert [cfg.seed for cfg in calls if cfg.optimizer == name] == [7] * 5 + [8, 9, 10, 11, 12]
    assert [cfg.optimizer for cfg in calls[10:]] == ["adamw", "muon"] * 5
    assert muon["difference"] == pytest.approx(-0.3 * math.log(1.5), abs=0.005)
    assert muon["verdict"] == "better" and muon["interval"][1] - muon["interval"][0] < 0.01


def test_a_bad_start_earns_every_arm_more_runs_and_diverging_stops_nothing(run, calls):
    Path("far.py").write_text("per_optimizer = {'adamw': {'learning_rate': 3.0}}")
    adamw, muon = run("far.py")["arms"]
    assert len(adamw["tuning"]) == len(muon["tuning"]) > 5
    assert adamw["tuning"][0]["loss"] is None
    assert adamw["bracketed"] and 0.003 < adamw["best"]["learning_rate"] < 0.008


def test_an_arm_that_diverges_at_every_rate_is_reported_and_drawn(run, calls, figures):
    mine = run("--optimizers=muon,mine.py", "--optimizer_args.gain=-1", "--speedup")["arms"][1]
    assert mine["verdict"] == "diverged on 3 of 3 seeds" and mine["loss"] is None
    assert "mine diverged at every rate" in page() and figures


def test_a_sweep_is_followed_by_the_rate_again(run, calls):
    adamw, muon = run("--sweep", "weight_decay=0,0.1,0.3")["arms"]
    assert adamw["best"] == {"learning_rate": 0.01, "weight_decay": 0.3}
    assert muon["best"] == {"learning_rate": 0.04, "weight_decay": 0.3}
    assert len(set(Counter(cfg.optimizer for cfg in calls).values())) == 1


def test_a_sweep_for_one_arm_leaves_the_others_as_many_runs(run, calls):
    adamw, mine = run("--optimizers=adamw,mine.py", "--sweep=optimizer_args.gain=3,2")["arms"]
    assert set(adamw["best"]) == {"learning_rate"}
    assert mine["best"] == {"learning_rate": 0.005, "optimizer_args.gain": 3}
    assert len(adamw["tuning"]) == len(mine["tuning"]) == 5 + 2 + 2  # rates, gains, rates again


def test_a_setting_is_swept_only_in_the_arms_that_use_it(run):
    arms = arms_of(["base.py", "--optimizers=adamw,muon,mine.py,sgd", "--sweep=momentum=0.1"])
    assert [arm.name for arm in arms if arm.sweeps] == ["muon", "sgd"]


def test_what_follows_a_small_text_is_the_same_for_all_arms(run, text):
    write("plain.py", "")
    write("batch.py", "batch_size = 2")
    words = ["plain.py", f"--dataset={text}", "--variants=plain.py,batch.py"]
    arms = arms_of([*words, "--models=k2,speedrun"])
    for name in ("tokenizer", "vocab_size", "max_iters", "block_size", "dropout", "weight_decay"):
        assert len({arm.cfg.values[name] for arm in arms}) == 1, name
    assert [arm.cfg.batch_size == 2 for arm in arms] == ["batch" in arm.name for arm in arms]


@pytest.mark.parametrize("kind, ours", [("model", "k2"), ("optimizer", "muon")])
def test_an_unedited_copy_is_identical_to_the_original(run, text, monkeypatch, kind, ours):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    shutil.copy(ROOT / f"{kind}.py", "mine.py")
    words = flags(dataset=text, n_embd=16, batch_size=2, max_iters=3, warmup_iters=1)
    results = compare.compare([f"--{kind}s={ours},mine.py", *words, *QUICK])
    assert results["arms"][1]["verdict"] == "identical"
    assert list(results["unequal_settings"]) == [kind]


def test_a_flag_that_overrides_a_variant_is_named(run, capsys):
    write("slow.py", "momentum = 0.5\nweight_decay = 0.2")  # base.py has a decay too
    write("plain.py", "")
    arms_of(["base.py", "--variants=plain.py,slow.py", "--weight_decay=0", "--dropout=0.1"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "--weight_decay overrides the weight_decay of slow.py" in line


def test_an_edited_default_wins_over_the_default_config(text, tmp_path):
    mine = edited_model(tmp_path, "n_layer: int = 2", "n_layer: int = 3")
    arms = arms_of([f"--models=k2,{mine}", f"--dataset={text}"])
    assert [arm.cfg.n_layer for arm in arms] == [2, 3]


# The verdict and the report


def test_every_pair_is_judged_and_the_intervals_hold_together(run, calls):
    results = run("--optimizers=adamw,muon,mine.py", "--optimizer_args.gain=1.52", "--trials=3")
    losses = {arm["name"]: arm["losses"] for arm in results["arms"]}
    pairs = {(pair["arm"], pair["against"]): pair for pair in results["pairs"]}
    assert list(pairs) == [("muon", "adamw"), ("mine", "adamw"), ("mine", "muon")]
    for (arm, against), pair in pairs.items():
        assert pair["interval"] == interval(losses[arm], losses[against], 3)
    seeds = f"about {pairs['mine', 'muon']['seeds_needed']}"
    assert ["mine", "muon", "no clear difference", seeds] in [x[:2] + x[3:] for x in table_rows()]
    assert "mine has the lowest loss: it is better than adamw, and is not clearly" in page()


def test_the_report_tells_what_was_compared(run, calls, tiny, capsys):
    k2, gpt2 = run("--models=k2,gpt2", "--sweep=gpt2:batch_size=4,32", *QUICK)["arms"]
    unvisited_experts = 2 * 3 * 16 * 8  # two of four, each with three matrices
    assert k2["parameters"] - k2["active_parameters"] == unvisited_experts
    assert "python compare.py base.py --seeds=3 --models=k2,gpt2" in page()
    data = dataset_for(tiny())
    assert f"{len(data.train):,} tokens to train on" in page()
    assert f"gpt2: {gpt2['parameters']:,} parameters" in page()
    assert "tokenizer: char" in capsys.readouterr().out
    assert " n_embd=16 " in page()  # which stood in a config file
    assert "unequal numbers of tokens: 6,144 for k2, 49,152 for gpt2" in page()
    counting = 2 * data.baseline().bits_per_byte  # as the formula's val_loss is
    assert ["Kneser-Ney", f"{counting:.4f}"] in [cells[:2] for cells in table_rows()]


def test_names_stay_text_in_the_page_the_table_and_the_figure(run, calls, figures):
    names = ["_cost_$5_vs_$10", "a|b", "<b>`x`*y*&lt;[z](w)", "=1+1", "# @me"]
    for i, name in enumerate(names):
        Path(f"{name}.py").write_text(f"weight_decay = {i / 100}")
    variants = "--variants=" + ",".join(f"{name}.py" for name in names)
    arms = run(variants, "--seeds=2", "--trials=3", "--sweep==1+1:beta1=0.3")["arms"]
    assert [len(arm["best"]) for arm in arms] == [1, 1, 1, 2, 1]

    assert all(f"<tr>\n<td>{escape(name)}</td>" in page() for name in names)
    assert not re.search("<(b|em|a)[ >]", page())
    assert page().count("<code>") == page().count("<h1>") == 1

    with open("out/compare/table.csv", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [*names[:3], "'=1+1", names[4]]
    assert [[float(rows[3][end]) for end in ("low", "high")]] == [arms[3]["interval"]]

    svg = ElementTree.parse("out/compare/compare.svg")
    assert set(names) <= {element.text for element in svg.iterfind(".//{*}text")}
    drawn = [list(line.get_xdata()) for line in figures[0].axes[2].lines]
    assert all(arm["interval"] in drawn for arm in arms[1:])


def test_different_tokens_are_compared_in_bits_per_byte(run, calls):
    Path("bpe.py").write_text("tokenizer = 'bpe'\nvocab_size = 260")
    results = run("--variants=base.py,bpe.py", *QUICK)
    assert results["metric"] == "val_bpb"
    assert results["arms"][1]["loss"] == results["arms"][0]["loss"] / 2


# Other budgets, and other values


def test_speedup_comes_from_longer_retuned_runs(run, calls):
    results = run("--speedup", "--batch_size=6", "--max_iters=100")
    expected = dict(tokens=1.75, steps=1.75, seconds=1.75 / 1.25, reached=True)
    assert results["arms"][1]["speedup"] == pytest.approx(expected, rel=0.01)
    assert [(x["steps"], len(x["tuning"])) for x in results["longer"]] == [(150, 5), (200, 5)]


def test_no_speedup_is_claimed_without_a_clear_difference(run, calls):
    results = run("--speedup", "--optimizers=adamw,mine.py", "--optimizer_args.gain=1.01")
    assert results["arms"][1]["difference"] < 0 and "speedup" not in results["arms"][1]


def test_each_value_gets_the_same_tokens_and_its_speedup(run, calls, figures, monkeypatch):
    monkeypatch.setattr(figure, "pictures", lambda c: PICTURES(c) if c.across else {})
    results = run("--across", "batch_size=16,1,4", "--trials=3")
    assert [entry["value"] for entry in results["values"]] == [1, 4, 16]
    ratios = [speedup["tokens"] for speedup in column(results, 1, "speedup")]
    assert ratios == pytest.approx([1.125, 1.5, 3], rel=0.02)
    muons = {(c.batch_size, c.max_iters, c.warmup_iters) for c in calls if c.optimizer == "muon"}
    assert muons == {(1, 384, 32), (4, 96, 8), (16, 24, 2)}

    gaps, tokens, *_ = figures[-1].axes
    drawn = [list(line.get_ydata()) for line in gaps.lines + tokens.lines]
    assert all(line in drawn for line in [ratios, *column(results, 1, "interval")])
    assert "nats" in gaps.get_ylabel()

    # A value's own report is the ordinary one, and the joint intervals are wider.
    muon, adamw = column(results, 1, "losses")[1], column(results, 0, "losses")[1]
    own = json.loads(Path("out/compare/batch_size=4/results.json").read_bytes())["arms"][1]
    assert own["interval"] == interval(muon, adamw, 1)
    assert column(results, 1, "interval")[1] == interval(muon, adamw, 3)


def test_arms_that_are_behind_far_ahead_or_diverged(run, calls):
    across = "--across=optimizer_args.gain=-1,0.1,0.7,9"
    results = run("--optimizers=adamw,mine.py", across, *QUICK)
    diverged, hopeless, behind, ahead = column(results, 1, "speedup")
    assert diverged is None
    assert (hopeless["tokens"], hopeless["reached"]) == (0.25, False)
    assert (behind["tokens"], behind["reached"]) == (pytest.approx(0.7, rel=0.01), True)
    assert (ahead["tokens"], ahead["reached"]) == (4, False)
    assert "&lt;0.25x" in page() and "&gt;4.00x" in page()


def test_overfitting_is_told_and_ends_the_longer_budgets(run, calls):
    results = run("--across=dropout=0,0.1", *QUICK)
    assert [speedup["reached"] for speedup in column(results, 1, "speedup")] == [True, False]
    assert max(cfg.max_iters for cfg in calls) == 192
    assert re.findall(r"at (\S+): [^<]* overfit:", page()) == ["dropout=0.1"]


def test_values_stay_text_and_their_folders_stay_inside(run, calls, text):
    names = ["$a$_|<b>.txt", f"../{Path.cwd().name}/up*.txt"]
    for i, name in enumerate(names):
        Path(name).write_text(text.read_text() + "1 times" * i)
    assert run("--across=dataset=" + ",".join(names), "--no-speedup", *QUICK)["metric"] == "val_bpb"
    assert all(f"<td>{escape(name)}</td>" in page() for name in names)
    reports = [Path("out/compare", link) for link in re.findall(r'href="(.*?)"', page())]
    assert sorted(reports) == sorted(Path("out/compare").glob("*/report.md")) and len(reports) == 2


def test_a_size_replaces_the_default_config(run, text):
    text.write_text(text.read_text() * 250)  # a small text would get fewer steps
    for arm in arms_of([f"--dataset={text}", "--tokenizer=char", "--size=1"]):
        expected = sizes.SIZES[1]._asdict() | sizes.rates_for(1, "k2", arm.name)
        assert expected.items() <= arm.cfg.values.items()


# Running again


def test_only_what_has_changed_is_run_again(run, calls, text, monkeypatch):
    def rerun(*words):
        calls.clear()
        run("--optimizers=adamw,mine.py", *QUICK, *words)
        return {cfg.optimizer for cfg in calls}

    Path("mine.py").write_text("import rules\n" + PLUGIN)
    Path("rules.py").write_text("rule = 1")
    assert rerun("--optimizers=adamw") == {"adamw"} and "earlier command" not in page()
    assert rerun() == {"mine.py"} and "earlier command" in page()
    assert rerun(f"--dataset={shutil.copy(text, 'moved.txt')}") == set()
    Path("rules.py").write_text("rule = 2")
    assert rerun() == {"mine.py"}
    assert rerun("--threads=2") == {"adamw", "mine.py"}
    text.write_text(text.read_text() + "more")
    assert rerun() == {"adamw", "mine.py"}
    monkeypatch.setattr(code, "training_files", lambda: {ROOT / "sample.py"})  # as an upgrade
    assert rerun() == {"adamw", "mine.py"}


def test_the_key_covers_the_training_code_and_not_the_reports(tiny):
    paths = code.training_files() | code.plugin_files(tiny())
    for name in ("train.py", "model.py", "optimizer.py", "data/batches.py", "nanokimi/kernel.py"):
        assert ROOT / name in paths
    assert not any("compar" in str(path.relative_to(ROOT)) for path in paths)


@pytest.mark.parametrize("name", ["text.txt", "mine.py", "helper.py"])
def test_an_edit_during_a_comparison_stops_it_and_spoils_nothing(run, calls, monkeypatch, name):
    Path("helper.py").write_text("")
    Path("mine.py").write_text("import helper\n" + PLUGIN)
    original = Path(name).read_text()
    formula = compare.train

    def editing(cfg):
        if len(calls) == 1:
            Path(name).write_text(original + "\nedited = True\n")
        return formula(cfg)

    monkeypatch.setattr(compare, "train", editing)
    with pytest.raises(UserError, match=f"{name} changed during the comparison"):
        run("--optimizers=mine.py", *QUICK)
    assert not Path("out/compare/results.json").exists()

    Path(name).write_text(original)
    run("--optimizers=mine.py", *QUICK)
    # A run that may have read the other text is trained again. The code was read before the edit.
    assert [cfg.learning_rate for cfg in calls].count(0.005) == (3 if name == "text.txt" else 2)


def test_a_file_that_is_imported_only_in_training_counts_too(run, calls, tmp_path, monkeypatch):
    plugin, formula = write("mine.py", PLUGIN + "def late():\n    import late\n"), compare.train
    monkeypatch.setattr(compare, "train", lambda c: code.loader.load(plugin).late() or formula(c))

    def n_runs(late):
        write("late.py", late)
        code.loader.newest.pop(plugin.resolve(), None)  # as in a new process
        calls.clear()
        run("--optimizers=mine.py", *QUICK)
        return len(calls)

    assert [n_runs("x = 1"), n_runs("x = 1"), n_runs("x = 2")] == [4, 0, 4]
    monkeypatch.chdir(shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-copy")))
    assert n_runs("x = 3") == 4  # though the original's late.py is as it was


def test_a_stopped_comparison_continues_even_from_a_torn_result(run, calls, monkeypatch):
    expected = run("--out_dir=whole", *QUICK)["arms"]
    whole = len(calls)
    formula = compare.train

    def stopping(cfg):
        if len(calls) == whole + 3:
            raise KeyboardInterrupt
        return formula(cfg)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="same command"):
        patch.setattr(compare, "train", stopping)
        run(*QUICK)
    Path(calls[-1].out_dir, "result.json").write_text('{"step": ')
    assert [arm["losses"] for arm in run(*QUICK)["arms"]] == [arm["losses"] for arm in expected]
    assert len(calls) == 2 * whole + 1


# The folder, and bad input


@pytest.mark.parametrize("name", ["report.md", "runs/a", "n_layer=2/compare.svg"])
def test_a_folder_with_files_of_someone_elses_is_refused_untouched(run, calls, name):
    path = write(Path("paper", name), "mine")
    with pytest.raises(UserError, match="is not a comparison's"):
        run("--out_dir=paper", "--across=n_layer=1,2")
    assert contents("paper") == {path: b"mine"} and not calls


def test_an_edited_report_is_kept_and_only_that_even_after_a_kill(run, calls, monkeypatch):
    run(*QUICK)
    replace = os.replace

    def dying(source, target):
        if target.name == "table.csv":
            raise SystemExit
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", dying)
        run("--trials=3", "--seeds=2")
    Path("out/compare/report.md").write_text("My conclusions")
    run(*QUICK)
    kept = {path.name: path.read_text() for path in Path("out/compare").glob("*kept*")}
    assert kept == {"report-kept-1.md": "My conclusions"} and "Result" in page()


def keys_in(value, path=""):
    """The path of every key, through lists and dicts."""
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, path)}
    if isinstance(value, dict):
        return {path}.union(*(keys_in(item, f"{path}/{key}") for key, item in value.items()))
    return {path}


def test_the_folders_of_earlier_releases_are_continued(run, calls):
    # Written by commit bfb6d58, and by d3f94e6 under --across. Each has one of its runs.
    for name, words in [("comparison1", []), ("comparison2", ["--across=n_layer=1,2"])]:
        shutil.copytree(ROOT / "tests" / name, name)
        runs = contents(f"{name}/runs")
        stored = json.loads(Path(name, "results.json").read_bytes())
        results = run(f"--out_dir={name}", "--trials=3", "--seeds=2", *words)
        assert runs and runs.items() <= contents(f"{name}/runs").items()
        assert json.loads(Path(name, "results.json").read_bytes()) == results
    assert keys_in(stored) <= keys_in(results)
    assert not list(Path("comparison2").rglob("*kept*"))


def test_a_second_comparison_in_the_same_folder_is_refused(run, calls):
    with folder.claimed(Path("out/compare"), []), ThreadPoolExecutor() as pool:
        error = pool.submit(run).exception()
    assert "another comparison is running" in str(error) and not calls


@pytest.mark.parametrize(
    "words, message",
    [
        ("--optimizers=adamw,lbfgs", "does not fit"),
        ("--optimizers=muon,muon", "of its own"),
        ("--optimizer_args.gian=1", "gian"),
        ("--models=gpt2 --n_experts=2", "no arm has the setting 'n_experts'"),
        ("--variants=base.py,seed.py", "must share seed"),
        ("--sweep=weight_decy=0,1", "did you mean weight_decay"),
        ("--sweep=seed=1,2", "any setting but"),
        ("--sweep=adamw:momentum=0.5", "no effect"),
        ("--sweep=n_head=2,3", "does not split"),
        ("--trials=1000000000", "at most 100"),
        ("--out_dir=base.py", "not a folder"),
        ("--init_from=resume", "init_from=scratch"),
        ("--minutes=1", "--size=N"),
        ("--across=batch_size=2,2.0", "the same runs"),
        ("--across=batch_size=2,4 --sweep=block_size=8", "would undo"),
        ("--across=batch_size=4,256", "at batch_size=256: .* multiple of 64"),
        ("--across=n_embd=16,1048576", "at n_embd=1048576: .*GB"),
    ],
)
def test_bad_input_is_refused_before_any_run(run, calls, words, message):
    Path("seed.py").write_text("seed = 1")
    with pytest.raises(UserError, match=message):
        run(*words.split())
    assert not calls and not Path("out").exists()


# Real training


def test_a_crippled_optimizer_loses_and_leaked_text_is_told_once(run, text, capsys, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    write("mine.py", PLUGIN.replace("lr)", "lr, maximize=True)") + "all_parameters = True")
    text.write_text(2 * text.read_text())
    words = flags(n_layer=1, max_iters=3, warmup_iters=1, trials=3, val_split="end")
    for _ in range(2):  # the second time, from stored runs
        adamw, mine = run("--optimizers=adamw,mine.py", *words)["arms"]
        assert capsys.readouterr().err.count("is also in the training text") == 1
    assert mine["verdict"] == "worse" and not mine["bracketed"]
    assert adamw["optimizer_bytes"] == 2 * 4 * adamw["parameters"]
    runs = [Path("out/compare", trial["run"]) for trial in adamw["tuning"] + mine["tuning"]]
    assert len({lines_of(path)[0]["loss"] for path in runs}) == 1  # the same weights and batch
    assert not list(Path("out").rglob("*.safetensors"))


def test_a_model_that_sees_the_next_token_is_refused(run, tmp_path):
    mine = edited_model(tmp_path, "self.embed(idx)", "self.embed(idx.roll(-1, 1))")
    with pytest.raises(UserError, match="mine.py, optimizer=muon: the model is not causal"):
        run(f"--models={mine},k2")


def test_from_python_a_class_is_never_reused_and_spectra_are_drawn(figures, monkeypatch):
    class Mine(nanokimi.Muon):
        pass

    monkeypatch.setattr("nanokimi.comparison.stats.is_bracketed", lambda _: True)
    settings = dict(optimizers=["adamw", Mine], trials=3, seeds=1, max_iters=3, inspect_interval=3)
    with monkeypatch.context() as patch:
        patch.setattr(figure, "pictures", lambda _: {})
        first = nanokimi.compare("base.py", **settings)["arms"]
    second = nanokimi.compare("base.py", **settings)["arms"]
    assert [old["tuning"] == new["tuning"] for old, new in zip(first, second)] == [True, False]
    adamw, mine = (axes.lines[0].get_ydata() for axes in figures[-1].axes[-2:])
    assert adamw[10] < 0.4 < 0.6 < mine[10]


def test_from_python_keywords_become_flags(monkeypatch):
    monkeypatch.setattr(code.loader.top_level("compare"), "compare", lambda words, call: words)
    words = nanokimi.compare("a.py", sweep={"momentum": [0.9, 0.95]}, speedup=True, seeds=2)
    assert words == ["a.py", "--sweep=momentum=0.9,0.95", "--speedup", "--seeds=2"]


def test_the_default_jobs_fit_the_cores_and_the_memory(tiny, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 4)
    for memory, threads, jobs in [(3e9, 1, 4), (3e9, 2, 2), (1.5e9, 1, 2), (1e8, 1, 1)]:
        monkeypatch.setattr(trials, "total_memory", lambda _, memory=memory: memory)
        assert trials.default_jobs([tiny()], threads) == jobs


def test_the_shipped_comparison_of_models_matches_their_active_parameters(text):
    words = [str(ROOT / "config/compare_models.py"), "--models=gpt2,k2", f"--dataset={text}"]
    gpt2, k2 = (models.count_parameters(build_model(arm.cfg, 65)) for arm in arms_of(words))
    assert k2[1] == pytest.approx(gpt2[1], rel=0.03)


def test_the_comparison_for_a_gpu_fits_a_small_one(text):
    adamw, muon = arms_of([str(ROOT / "config/compare_gpu.py"), f"--dataset={text}"])
    assert trials.bytes_needed(muon.cfg) < 4e9
