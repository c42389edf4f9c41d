"""Most of these put a formula in train()'s place, so that the right answer is known."""

import json
import math
import os
import random
import re
import shutil
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, arms_of, build_model, configured, flags
from markdown_it import MarkdownIt

import compare
import train
from data import Dataset, dataset_for
from nanokimi import files, plots
from nanokimi.comparison import code, figure, folder, trials
from nanokimi.comparison import report as compare_report
from nanokimi.errors import Diverged, UserError
from nanokimi.loader import load
from nanokimi.plugins import models
from nanokimi.run import checkpoint, report
from nanokimi.run.metrics import read_metrics

PLUGIN = """import torch
def create(params, lr, weight_decay, gain=0):
    return torch.optim.SGD(params, lr)
"""
CRIPPLED = """import torch
all_parameters = True
def create(params, lr, weight_decay):
    return torch.optim.SGD(params, lr, maximize=True)
"""
MUON = """from nanokimi import Muon
def create(params, lr, weight_decay, momentum):
    return Muon(params, lr, weight_decay=weight_decay, momentum=momentum)
"""
RATELESS = """import torch
class Auto(torch.optim.SGD):
    def __init__(self, params, lr=1.0, gain=0):
        super().__init__(params, lr)
"""
BIGRAM = """from dataclasses import dataclass
from torch import nn

@dataclass
class ModelConfig:
    vocab_size: int
    block_size: int = 16
    width: int = 8

class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.embed = nn.Embedding(config.vocab_size, config.width)
        self.hidden = nn.Linear(config.width, config.width, bias=False)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, idx, targets=None):
        logits = self.head(self.hidden(self.embed(idx)))
        if targets is None:
            return logits, None
        return logits, nn.functional.cross_entropy(logits.mT, targets, ignore_index=-1)
"""


@pytest.fixture
def run(text, tmp_path, monkeypatch):
    """run(*words): a tiny comparison, from a folder of its own."""
    values = TINY | dict(dataset=str(text), learning_rate=0.01, weight_decay=0.1, seed=7)
    values["per_optimizer"] = {"adamw": {"learning_rate": 0.01}}
    (tmp_path / "base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in values.items()))
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    # These are slow, and each has a test of its own.
    monkeypatch.setattr(report, "plot_loss", lambda *_: None)
    monkeypatch.setattr(compare_report, "draw", lambda results, path: path.write_text("plot"))
    monkeypatch.setattr(files.os, "fsync", lambda _: None)
    monkeypatch.setattr(trials.gc, "collect", lambda: None)
    return lambda *words: compare.compare(["base.py", *words])


@pytest.fixture
def calls(monkeypatch):
    """The settings of each run of the formula. In it, Muon gets 1.7 steps out of one."""
    cfgs = []

    def formula(cfg):
        cfgs.append(cfg)
        Path(cfg.out_dir).mkdir(parents=True, exist_ok=True)
        if cfg.learning_rate > 0.07:
            raise Diverged
        muon = cfg.optimizer == "muon"
        best_rate = (0.02 if muon else 0.005) * (2 if cfg.weight_decay == 0.3 else 1)
        loss = 5 - 0.3 * math.log(cfg.max_iters * (1.7 if muon else 1))
        loss += 0.1 * math.log(cfg.learning_rate / best_rate) ** 2 + abs(cfg.weight_decay - 0.3)
        loss += random.Random(cfg.seed).gauss(0, 0.2) - cfg.optimizer_args.get("gain", 0)
        loss += random.Random(f"{cfg.seed} {cfg.optimizer}").gauss(0, 0.001)
        seconds = cfg.max_iters * (1.25 if muon else 1)
        lines = [dict(step=n, tokens=0, train_seconds=n) for n in range(1, 9)]
        Path(cfg.out_dir, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        bpb = loss / (4 if cfg.tokenizer == "bpe" else 2)
        return dict(val_loss=loss, val_bpb=bpb, train_seconds=seconds, optimizer_bytes=8)

    monkeypatch.setattr(compare, "train", formula)
    return cfgs


def kept(calls):
    """Without the warm-ups."""
    return [cfg for cfg in calls if Path(cfg.out_dir).parent.name == "runs"]


def test_winners_are_tuned_then_judged_on_fresh_shared_seeds(run, calls, capsys):
    adamw, muon = run()["arms"]
    assert capsys.readouterr().out.splitlines()[1].startswith(f"plan: {len(calls)} runs")
    assert [adamw["best"], muon["best"]] == [{"learning_rate": 0.005}, {"learning_rate": 0.02}]
    for name in ("adamw", "muon"):
        assert [cfg.seed for cfg in calls if cfg.optimizer == name] == [7] * 5 + [8, 9, 10]
    assert (
        muon["verdict"] == "better" and muon["interval"][1] - muon["interval"][0] < muon["spread"]
    )
    assert muon["difference"] == pytest.approx(-0.3 * math.log(1.7), abs=0.005)


def test_a_bad_start_earns_every_arm_more_runs_and_diverging_stops_nothing(run, calls):
    Path("far.py").write_text("per_optimizer = {'adamw': {'learning_rate': 3.0}}")
    adamw, muon = run("far.py")["arms"]
    assert len(adamw["tuning"]) == len(muon["tuning"]) > 5
    assert adamw["tuning"][0]["loss"] is None
    assert adamw["bracketed"] and 0.003 < adamw["best"]["learning_rate"] < 0.008


def test_a_rate_that_is_never_bracketed_is_reported(run, calls, capsys):
    adamw, muon = run("--learning_rate=1e12")["arms"]
    assert muon["verdict"] == "diverged on 3 of 3 seeds" and muon["loss"] is None
    assert "the best rate of adamw is not bracketed" in capsys.readouterr().out
    page = Path("out/compare/report.md").read_text(encoding="utf-8")
    assert "the best rate of muon is not bracketed" in page


def test_a_sweep_is_followed_by_the_rate_again(run, calls):
    adamw, muon = run("--sweep", "weight_decay=0,0.1,0.3")["arms"]
    assert adamw["best"] == {"learning_rate": 0.01, "weight_decay": 0.3}
    assert muon["best"] == {"learning_rate": 0.04, "weight_decay": 0.3}
    assert len(set(Counter(cfg.optimizer for cfg in kept(calls)).values())) == 1


def test_a_sweep_for_one_arm_leaves_the_others_as_many_runs(run, calls):
    words = "--sweep=optimizer_args.gain=0.5,0.25", "--sweep=adamw:schedule=wsd,cosine"
    adamw, mine = run("--optimizers=adamw,mine.py", *words)["arms"]
    assert set(adamw["best"]) == {"learning_rate", "schedule"}
    assert mine["best"] == {"learning_rate": 0.005, "optimizer_args.gain": 0.5}
    assert len({t["run"] for t in adamw["tuning"]}) == len({t["run"] for t in mine["tuning"]})


def test_speedup_comes_from_longer_retuned_runs(run, calls):
    results = run("--speedup", "--max_iters=100", "--optimizers=adamw,muon")
    expected = dict(tokens=1.7, steps=1.7, seconds=1.7 / 1.25, reached=True)
    assert results["arms"][1]["speedup"] == pytest.approx(expected, rel=0.01)
    assert [(x["steps"], len(x["tuning"])) for x in results["longer"]] == [(150, 5), (200, 5)]


def test_a_speedup_beyond_the_longest_budget_is_only_a_bound(run, calls, capsys):
    # The plug-in gains 1 nat, and 4 times the steps gain 0.3 ln 4 = 0.42.
    words = "--speedup", "--optimizers=adamw,mine.py", "--max_iters=100", "--seeds=1"
    results = run(*words, "--optimizer_args.gain=1")
    assert [row["steps"] for row in results["longer"]] == [150, 200, 300, 400]
    assert results["arms"][1]["speedup"] == dict(tokens=4, steps=4, seconds=4, reached=False)
    assert "needs more than 4.00 times the steps" in capsys.readouterr().out


def test_no_speedup_is_claimed_without_a_clear_difference(run, calls, capsys):
    results = run("--speedup", "--optimizers=adamw,mine.py", "--optimizer_args.gain=0.0015")
    mine = results["arms"][1]
    assert mine["difference"] < 0 and mine["verdict"] == "no clear difference"
    assert "speedup" not in mine and not results["longer"]
    assert "--speedup has nothing to measure" in capsys.readouterr().err


def test_muons_settings_are_swept_only_where_they_count(run, calls):
    run("--optimizers=adamw,muon,normuon,mine.py,sgd,adam", "--sweep", "momentum=0.11", "--seeds=1")
    assert {cfg.optimizer for cfg in calls if cfg.momentum == 0.11} == {"muon", "normuon", "sgd"}


def test_hopeless_comparisons_are_refused_before_any_run(run, calls):
    Path("dense.py").write_text("n_experts = 0")
    Path("moe.py").write_text("n_experts = 8")
    for words, message in [
        (["--variants=dense.py,moe.py", "--n_experts=2"], "dense and moe have the same settings"),
        (["--n_embd=1048576"], "GB"),
        (["--sweep", "weight_decay= "], "NAME=X,Y"),
    ]:
        with pytest.raises(UserError, match=message):
            run(*words)
    assert not calls


def test_only_what_has_changed_is_run_again(run, calls, text, monkeypatch):
    def rerun(*words):
        calls.clear()
        run("--optimizers=adamw,muon,mine.py", "--seeds=1", "--trials=3", *words)
        return {cfg.optimizer for cfg in calls}

    everything = {"adamw", "muon", "mine.py"}
    Path("mine.py").write_text("import rules\n" + PLUGIN)
    Path("rules.py").write_text("rule = 1")
    assert rerun("--optimizers=adamw,muon") == {"adamw", "muon"}
    assert rerun() == {"mine.py"}
    assert rerun(f"--dataset={shutil.copy(text, 'moved.txt')}") == set()
    Path("mine.py").write_text("import rules\n" + PLUGIN + "edited = True")
    assert rerun() == {"mine.py"}
    Path("rules.py").write_text("rule = 22")
    assert rerun() == {"mine.py"}
    assert rerun("--grad_clip=0.123") == everything
    text.write_text(text.read_text() + "more")
    assert rerun() == everything
    monkeypatch.setattr(code, "own_version", lambda: "upgraded")
    assert rerun() == everything


def test_a_packages_class_is_an_arm_with_its_own_start_and_version(run, calls, monkeypatch):
    Path("rateless.py").write_text(RATELESS)
    monkeypatch.syspath_prepend(Path.cwd())
    words = ["--optimizers=adamw,rateless.Auto", "--sweep=rateless.Auto:optimizer_args.gain=0.5"]
    try:
        adamw, auto = run(*words, "--seeds=1")["arms"]
        assert auto["name"] == "rateless.Auto" and auto["best"]["optimizer_args.gain"] == 0.5
        assert [arm["tuning"][0]["point"]["learning_rate"] for arm in (adamw, auto)] == [0.01, 1]

        calls.clear()
        version = code.library_version
        monkeypatch.setattr(code, "library_version", lambda name: version(name) and "upgraded")
        run(*words, "--seeds=1")
        assert {cfg.optimizer for cfg in calls} == {"rateless.Auto"}
    finally:
        del sys.modules["rateless"]


def test_the_key_covers_the_training_code_and_not_the_reports(tiny):
    names = {
        path.relative_to(ROOT).as_posix()
        for path in [*code.Code().files(tiny()), *code.training_files()]
    }
    assert {"model.py", "optimizer.py", "data/batches.py", "nanokimi/kernel.py"} <= names
    assert not any("compar" in name for name in names)


@pytest.mark.parametrize("name", ["text.txt", "mine.py", "helper.py"])
def test_an_edit_during_a_comparison_stops_it_and_spoils_nothing(run, calls, monkeypatch, name):
    Path("helper.py").write_text("")
    Path("mine.py").write_text("import helper\n" + PLUGIN)
    original = Path(name).read_text()
    formula = compare.train

    def editing(cfg):
        if len(calls) == 3:
            Path(name).write_text(original + "\nedited = True\n")
        return formula(cfg)

    monkeypatch.setattr(compare, "train", editing)
    with pytest.raises(UserError, match=f"{name} changed during the comparison"):
        run("--optimizers=adamw,mine.py")
    assert not Path("out/compare/results.json").exists()

    Path(name).write_text(original)
    run("--optimizers=adamw,mine.py")
    assert calls[4] == calls[3]  # the doubtful run is the first to be trained again


def test_real_runs_notice_an_edited_text_without_hashing_it_again(run, text, monkeypatch):
    reads = []

    def editing(cfg):
        if cfg.learning_rate != 0.01:
            text.write_text(text.read_text() + "1 times")
        return train.train(cfg)

    monkeypatch.setattr(compare, "dataset_for", lambda cfg: reads.append(cfg) or dataset_for(cfg))
    monkeypatch.setattr(compare, "train", editing)
    with pytest.raises(UserError, match="text.txt changed during the comparison"):
        run("--max_iters=1", "--sweep=beta1=0.1,0.2")
    assert len(reads) == 1
    assert len(list(Path("out/compare/runs").iterdir())) == 2


def test_a_module_edited_after_its_import_is_run_anew(run, calls, monkeypatch):
    Path("imported").mkdir()
    Path("imported/__init__.py").write_text("gain = 1")
    Path("mine.py").write_text("import imported\n" + PLUGIN)
    monkeypatch.syspath_prepend(Path.cwd())
    __import__("imported")  # by the user, so reading the plug-in again does not import it again
    try:
        run("--optimizers=mine.py", "--seeds=1")
        Path("imported/__init__.py").write_text("gain = 22")
        calls.clear()
        run("--optimizers=mine.py", "--seeds=1")
        assert calls and load(Path("mine.py")).imported.gain == 22
    finally:
        del sys.modules["imported"]


def contents(path):
    return {file: file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


@pytest.mark.parametrize(
    "name", ["report.md", "results.json", "compare.png", "runs", "runs/monday/events"]
)
def test_a_folder_with_files_of_someone_elses_is_refused_untouched(run, calls, name):
    path = Path("paper", name)
    path.parent.mkdir(parents=True)
    path.write_text("# Comparison\n\nof my own")
    with pytest.raises(UserError, match="is not a comparison's"):
        run("--out_dir=paper")
    assert contents("paper") == {path: b"# Comparison\n\nof my own"}
    assert not calls


def test_an_edited_or_linked_report_is_not_replaced(run, calls):
    run("--seeds=1")
    page = Path("out/compare/report.md")
    shutil.copy(page, "kept.md")
    page.write_bytes(page.read_bytes() + b"\nMy conclusions")
    with pytest.raises(UserError, match="has been edited"):
        run("--seeds=2")
    page.unlink()
    page.symlink_to(Path("kept.md").resolve())
    with pytest.raises(UserError, match="is not a comparison's"):
        run("--seeds=2")
    page.unlink()
    assert len(run("--seeds=2")["arms"][0]["losses"]) == 2


def test_a_folder_of_the_first_release_is_continued(run, calls, capsys):
    # Written by commit bfb6d58. It has one of its runs, and its picture as a kill would cut it.
    shutil.copytree(ROOT / "tests" / "comparison1", "old")
    runs = contents("old/runs")
    results = run("--out_dir=old", "--seeds=1")
    assert json.loads(Path("old/results.json").read_bytes()) == results
    assert runs and runs.items() <= contents("old/runs").items()
    assert "are kept" in capsys.readouterr().err


def test_a_folder_of_the_second_release_is_continued(run, calls, capsys):
    # Written by commit d3f94e6, under --across. It has one of its runs, and not its pictures.
    shutil.copytree(ROOT / "tests" / "comparison2", "old")
    runs = contents("old/runs")
    stored = json.loads(Path("old/results.json").read_bytes())
    results = run("--out_dir=old", "--across=n_layer=1,2", "--trials=3", "--seeds=2")
    assert runs and runs.items() <= contents("old/runs").items()
    assert json.loads(Path("old/results.json").read_bytes()) == results
    assert keys_in(stored) <= keys_in(results)


def keys_in(value, path=""):
    """The path of every key, through lists and dicts."""
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item, path)}
    if isinstance(value, dict):
        return {path}.union(*(keys_in(item, f"{path}/{key}") for key, item in value.items()))
    return {path}


def test_a_kill_while_the_reports_are_written_locks_nobody_out(run, calls, monkeypatch):
    run("--seeds=1")
    replace = os.replace
    for seeds, name in enumerate(["results.json", "report.md", "compare.png"], 2):

        def dying(source, target, fatal=Path("out/compare", name)):
            if target == fatal:
                raise SystemExit
            replace(source, target)

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(os, "replace", dying)
            run(f"--seeds={seeds}")
    assert len(run("--seeds=2")["arms"][0]["losses"]) == 2


def test_a_second_comparison_in_the_same_folder_is_refused(run, calls):
    with folder.claimed(Path("out/compare")), ThreadPoolExecutor() as pool:
        error = pool.submit(run).exception()
    assert "another comparison is running" in str(error)
    assert not calls
    assert run()["arms"]


def test_names_stay_text_and_lines_fit_a_terminal(run, calls, monkeypatch, capsys):
    names = ["_cost_$5_vs_$10", "a|b", "<b>`x`*y*&lt;[z](w)", "=1+1", "long" * 25]
    for i, name in enumerate(names):
        Path(f"{name}.py").write_text(f"qk_clip = {i}")
    figures = []
    save = plots.save
    monkeypatch.setattr(compare_report, "draw", figure.draw)
    monkeypatch.setattr(plots, "save", lambda *args: figures.append(args[0]) or save(*args))
    variants = "--variants=" + ",".join(f"{name}.py" for name in names)
    results = run(variants, "--seeds=2", "--trials=3", "--sweep==1+1:weight_decay=0.3")
    assert [len(arm["best"]) for arm in results["arms"]] == [1, 1, 1, 2, 1]

    page = Path("out/compare/report.md").read_text(encoding="utf-8")
    html = MarkdownIt().enable("table").render(page)
    for name in names:
        assert f"<tr>\n<td>{escape(name)}</td>" in html
    assert f"Differences from {names[0]} are" in html
    assert "<b>" not in html and "<em>" not in html and html.count("<code>") == 1

    assert Path("out/compare/compare.png").read_bytes().startswith(b"\x89PNG")
    gaps = figures[0].axes[2]
    for labels in (figures[0].legends[0].get_texts(), gaps.get_yticklabels()):
        assert [label.get_text().removesuffix(" (baseline)") for label in labels[:4]] == names[:4]
    drawn = [list(line.get_xdata()) for line in gaps.lines]
    assert all(arm["interval"] in drawn for arm in results["arms"][1:])

    lines = capsys.readouterr().out.splitlines()
    assert max(len(line) for line in lines if names[-1] not in line) <= 80


@pytest.mark.parametrize(
    "words, message",
    [
        ("--eval_interval=3", "--eval_interval has no effect"),
        ("--overwrite", "--overwrite has no effect"),
        ("--out_dir=", "goes to out/compare"),
        ("--optimizers=adamw,lion --ns_steps=3", "no effect: ns_steps (with optimizer=lion)"),
        ("--models=k2,gpt2 --sweep=qk_clip=5", "qk_clip applies only to k2"),
        ("--sweep=momentum=0.5", "momentum applies only to muon"),
        ("--variants=a.py,base.py --qk_clip=5", "--qk_clip overrides the qk_clip of a.py"),
    ],
)
def test_what_has_no_effect_gets_a_note(run, calls, capsys, words, message):
    Path("a.py").write_text("qk_clip = 1\nn_experts = 0")
    run("--trials=3", "--seeds=1", *words.split())
    assert capsys.readouterr().err.count(message) == 1


def test_sweeps_of_one_setting_add_up(run):
    arms = arms_of(["base.py", "--sweep=beta1=0.1,0.1", "--sweep=muon:beta1=0.2"])
    assert [arm.sweeps for arm in arms] == [{"beta1": [0.1]}, {"beta1": [0.1, 0.2]}]


def test_evaluation_is_bounded_unless_asked_otherwise(run, calls, capsys):
    assert run("--seeds=1")["final_eval_tokens"] == 0  # this text is within the bound
    tiny_shakespeare_split = 111_540
    assert all(tiny_shakespeare_split < cfg.final_eval_tokens < 200_000 for cfg in calls)
    assert run("--seeds=1", "--final_eval_tokens=100")["final_eval_tokens"] == 100
    assert "The losses are on 100 tokens" in capsys.readouterr().out
    run("--seeds=1", "--final_eval_tokens=0")
    assert calls[-1].final_eval_tokens == 0


def test_models_are_tuned_alike_and_counted(run, calls):
    Path("bigram.py").write_text(BIGRAM)
    k2, gpt2, bigram = run("--models=k2,gpt2,bigram.py", "--seeds=1")["arms"]
    assert [k2["name"], gpt2["name"], bigram["name"]] == ["k2", "gpt2", "bigram"]
    assert len(set(Counter(cfg.model for cfg in kept(calls)).values())) == 1
    assert {cfg.optimizer for cfg in calls} == {"muon"}
    vocab_size = len(set("times is.\n0123456789"))
    assert bigram["parameters"] == bigram["active_parameters"] == 2 * 8 * vocab_size + 8 * 8
    unvisited_experts = 2 * 3 * 16 * 8  # two of four, each with three matrices
    assert k2["parameters"] - k2["active_parameters"] == unvisited_experts
    assert f"{k2['active_parameters']:,}" in Path("out/compare/report.md").read_text("utf-8")


def test_a_setting_goes_to_the_models_that_have_it(run, capsys):
    Path("bigram.py").write_text(BIGRAM)
    Path("wide.py").write_text("width = 12")
    Path("plain.py").write_text("")
    words = "--models=k2,bigram.py --variants=plain.py,wide.py --n_experts=2 --sweep=width=4,6"
    arms = arms_of(["base.py", *words.split()])
    assert [arm.name for arm in arms] == ["k2 plain", "bigram plain", "bigram wide"]
    assert [arms[0].cfg.n_experts, arms[1].cfg.width, arms[2].cfg.width] == [2, 8, 12]
    assert [list(arm.sweeps) for arm in arms] == [[], ["width"], ["width"]]
    notes = capsys.readouterr().err
    assert len([line for line in notes.splitlines() if "n_experts" in line]) == 1
    assert "width applies only to bigram" in notes


@pytest.mark.parametrize("word", ["--n_experts=2", "--sweep=n_experts=2", "--variants=a.py,b.py"])
def test_a_setting_that_no_model_has_is_refused(run, word):
    Path("bigram.py").write_text(BIGRAM)
    Path("a.py").write_text("n_experts = 2\ngrad_clip = 2")
    Path("b.py").write_text("")
    with pytest.raises(UserError, match="n_experts"):
        arms_of(["base.py", "--models=gpt2,bigram.py", word])


@pytest.mark.parametrize("flag", ["--models=k2,bigram.py", "--optimizers=muon,mine.py"])
def test_a_bug_in_a_users_file_keeps_its_traceback(run, flag):
    Path("bigram.py").write_text(BIGRAM.replace("super().__init__()", "1 / 0"))
    Path("mine.py").write_text(PLUGIN.replace("params, lr)", "params, lr / 0)"))
    with pytest.raises(ZeroDivisionError):
        run(flag)


def table_rows(path="out/compare/report.md"):
    """The cells of a report's tables, as a browser shows them."""
    html = MarkdownIt().enable("table").render(Path(path).read_text(encoding="utf-8"))
    return [re.findall(r"<td>(.*)</td>", row) for row in html.split("<tr>")]


def test_kneser_ney_is_a_row_in_the_comparisons_unit(run, calls, tiny, capsys):
    bits_per_byte = dataset_for(tiny()).baseline().bits_per_byte
    Path("bpe.py").write_text("tokenizer = 'bpe'\nvocab_size = 260")
    # The formula's val_loss is twice its val_bpb.
    for words, loss in [([], 2 * bits_per_byte), (["--variants=base.py,bpe.py"], bits_per_byte)]:
        assert run("--seeds=1", *words)["kneser_ney"]["baseline_bpb"] == bits_per_byte
        assert ["Kneser-Ney", f"{loss:.4f}"] in [cells[:2] for cells in table_rows()]
        assert re.search(rf"^Kneser-Ney +{loss:.4f}$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("level, is_drawn", [(4.4, True), (40, False)])
def test_kneser_ney_is_a_line_unless_it_is_far_off(run, calls, monkeypatch, level, is_drawn):
    figures = []
    monkeypatch.setattr(compare_report, "draw", figure.draw)
    monkeypatch.setattr(plots, "save", lambda drawn, path: figures.append(drawn) or path.touch())
    monkeypatch.setattr(Dataset, "baseline", lambda _: (level / 2, "counted on a part"))
    run("--seeds=1")
    by_rate = figures[0].axes[3]
    assert ([level, level] in [list(line.get_ydata()) for line in by_rate.lines]) == is_drawn
    assert (by_rate.get_ylim()[0] < level < by_rate.get_ylim()[1]) == is_drawn
    assert "(counted on a part)" in Path("out/compare/report.md").read_text(encoding="utf-8")


def test_a_real_model_that_sees_the_next_token_is_refused(run):
    Path("bigram.py").write_text(BIGRAM)
    Path("peeking.py").write_text(BIGRAM.replace("self.embed(idx)", "self.embed(idx.roll(-1, 1))"))
    with pytest.raises(UserError, match="peeking.py: the model is not causal"):
        run("--models=bigram.py,peeking.py")
    assert not Path("out").exists()


def test_overfitting_and_leaked_text_are_told_once_even_from_stored_runs(
    run, calls, text, monkeypatch, capsys
):
    formula = compare.train

    def with_curve(cfg):
        result = formula(cfg)
        val_losses = [3, 2, 2.5 if cfg.optimizer == "muon" else 1.9]
        lines = [
            dict(step=n, tokens=0, train_seconds=n, loss=1, val_loss=v)
            for n, v in enumerate(val_losses, 1)
        ]
        Path(cfg.out_dir, "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
        return result

    monkeypatch.setattr(compare, "train", with_curve)
    text.write_text(2 * text.read_text())
    for _ in range(2):
        run("--val_split=end")
        said = " ".join("".join(capsys.readouterr()).split())
        assert said.count(" overfit:") == 1 and "Warning: muon overfit" in said
        assert said.count("is also in the training text") == 1


def test_a_model_says_which_settings_are_not_worth_sweeping(run):
    def swept(*sweeps):
        words = ["--models=k2,k3", "--nope", "--quantile_balancing"]
        arms = arms_of(["base.py", *words, *(f"--sweep={s}" for s in sweeps)])
        return [list(arm.sweeps) for arm in arms]

    assert swept("rope_theta=10") == [["rope_theta"], []]
    assert swept("nope=false", "rope_theta=10") == [["rope_theta"], ["nope", "rope_theta"]]
    assert swept("balance_rate=0") == [["balance_rate"], ["balance_rate"]]


def test_the_report_lists_the_settings_that_differ_and_who_swept_them(run, calls, capsys):
    Path("own.py").write_text("per_optimizer = {'adamw': {'beta2': 0.5}}")
    words = "--optimizers=adamw,muon,mine.py", "--sweep=muon:weight_decay=0.3", "--seeds=1"
    run("own.py", *words, "--optimizer_args.gain=0.25")
    assert sorted(cells for cells in table_rows() if len(cells) == 3) == [
        ["beta2", "no arm", "0.5 for adamw; 0.95 for muon, mine"],
        ["learning_rate", "every arm", "0.005 for adamw, mine; 0.04 for muon"],
        ["optimizer", "no arm", "adamw for adamw; muon for muon; mine.py for mine"],
        ["optimizer_args.gain", "no arm", "not given for adamw, muon; 0.25 for mine"],
        ["weight_decay", "muon", "0.1 for adamw, mine; 0.3 for muon"],
    ]
    out = " ".join(capsys.readouterr().out.split())
    assert "not the same for all arms: beta2, optimizer_args.gain." in out


@pytest.mark.parametrize("flag", ["--n_layer=1", "--size=1", "--across=n_layer=1,2"])
def test_muon_ties_with_a_plug_in_that_is_muon_on_every_seed(run, text, monkeypatch, flag):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    Path("same.py").write_text(MUON)
    # No config file, which would give both arms the same rates and decay whatever their recipe.
    Path("empty.py").touch()
    words = flags(dataset=text, tokenizer="char", n_embd=16, n_head=2, block_size=16, batch_size=2)
    words += flags(n_experts=4 if flag == "--n_layer=1" else 0)  # which is quicker
    words += flags(optimizers="muon,same.py", max_iters=3, trials=3, seeds=2, device="cpu")
    results = compare.compare(["empty.py", *words, "--final_eval_tokens=64", flag])
    for entry in results.get("values", [results]):
        muon, same = entry["arms"]
        assert muon["losses"] == same["losses"] and len(set(same["losses"])) == 2
        assert same["verdict"] == "no clear difference"
        assert list(entry["unequal_settings"]) == ["optimizer"]


def test_a_timed_run_never_comes_cold(run, calls):
    run("--seeds=1")
    calls.clear()
    run("--seeds=2")
    assert [cfg.optimizer for cfg in calls] == ["adamw", "adamw", "muon", "muon"]
    assert kept(calls) == calls[1::2]


def test_variants_with_different_tokenizers_are_compared_in_bits_per_byte(run, calls):
    Path("a.py").write_text("n_experts = 0")
    Path("b.py").write_text("qk_clip = 0")
    Path("c.py").write_text("tokenizer = 'bpe'\nvocab_size = 260")
    results = run("--variants=a.py,b.py")
    assert results["metric"] == "val_loss"
    assert [arm["settings"]["n_experts"] for arm in results["arms"]] == [0, TINY["n_experts"]]
    assert results["arms"][1]["verdict"] == "no clear difference"
    results = run("--variants=a.py,c.py")
    assert results["metric"] == "val_bpb" and results["arms"][1]["verdict"] == "better"


@pytest.mark.parametrize(
    "words, message",
    [
        ("--optimizers=adamw,lbfgs", "does not fit"),
        ("--optimizers=muon,muon", "of its own"),
        ("--optimizers=muon,", "of its own"),
        ("--optimizer=muon", "--optimizers=A,B"),
        ("--optimizer_args.gian=1", "gian"),
        ("--sweep=weight_decy=0,1", "did you mean weight_decay"),
        ("--sweep=weight_decay=0,-1", "0 or more"),
        ("--sweep=weight_decay", "NAME=X,Y"),
        ("--sweep=seed=1,2", "any setting but"),
        ("--sweep=soap:beta1=0.5", "the arms are adamw, muon"),
        ("--sweep=n_head=2,3", "does not split"),
        ("--variants=base.py,seed.py", "must share.*differ in"),
        ("--seeds=0", "1 or more"),
        ("--seeds=1000000000", "at most 100"),
        ("--trials=1000000000", "at most 100"),
        pytest.param(f"--sweep=grad_clip={','.join(map(str, range(9999)))}", "at most 100", id="n"),
        pytest.param(f"--optimizers={','.join(map(str, range(101)))}", "at most 100", id="arms"),
        ("--optimizers=", "empty entry"),
        ("--models=", "empty entry"),
        ("--variants=", "empty entry"),
        ("--sweep=", "NAME=X,Y"),
        ("--sweep=optimizer_args.eps=1,,2", "nothing left empty"),
        ("--sweep=log_interval=1,2", "no effect"),
        ("--sweep=adamw:momentum=0.5", "no effect"),
        ("--out_dir=base.py", "not a folder"),
        pytest.param("--out_dir=caf\udce9", "not UTF-8", id="latin-1"),
        ("--max_iters=0", "max_iters > 0"),
        ("--init_from=resume", "init_from=scratch"),
    ],
)
def test_bad_input_is_refused_before_any_run(run, calls, words, message):
    Path("seed.py").write_text("seed = 1")
    with pytest.raises(UserError, match=message):
        run(words)
    assert not calls


def test_a_crippled_optimizer_is_caught_in_real_training(run, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    Path("crippled.py").write_text(CRIPPLED)
    results = run("--optimizers=adamw,crippled.py", "--trials=3", *flags(n_layer=1, max_iters=10))
    adamw, crippled = results["arms"]
    assert crippled["verdict"] == "worse" and not crippled["bracketed"]
    model = build_model(configured(**adamw["settings"]), len(set("times is.\n0123456789")))
    assert adamw["optimizer_bytes"] == 2 * sum(p.nbytes for p in model.parameters())

    out = Path("out/compare")
    assert json.loads((out / "results.json").read_bytes()) == results
    assert f"{adamw['loss']:.4f}" in (out / "report.md").read_text(encoding="utf-8")
    assert not list(out.rglob("*.safetensors"))
    with pytest.raises(UserError, match="no run under out/"):
        checkpoint.find_run("")


def test_a_stopped_comparison_continues_even_from_torn_files(run, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    Path("bigram.py").write_text(BIGRAM)
    words = ["--models=bigram.py", *flags(trials=3, seeds=1, checkpoint_interval=2)]
    expected = run(*words, "--out_dir=whole")["arms"][0]
    train_batch = train.train_batch
    steps = []

    def counting(*arguments):
        steps.append(arguments[-1])
        if len(steps) == 11:
            raise KeyboardInterrupt
        return train_batch(*arguments)

    monkeypatch.setattr(train, "train_batch", counting)
    with pytest.raises(KeyboardInterrupt, match="same command"):
        run(*words, "--out_dir=stopped")

    whole_run = [1, 2, 3, 4, 5, 6]
    for torn, steps_again in [
        ("nothing", [5, 6]),
        ("result.json", whole_run + [5, 6]),
        ("config.json", whole_run),
        ("optimizer.safetensors", whole_run),
    ]:
        for path in shutil.copytree(Path("stopped"), Path(f"{torn}-torn")).rglob(torn):
            path.write_bytes(path.read_bytes()[:20])
        del steps[11:]
        found = run(*words, f"--out_dir={torn}-torn")["arms"][0]
        assert steps[11:] == steps_again + 2 * whole_run
        assert found["tuning"] == expected["tuning"]
        assert found["loss"] == expected["loss"]


def test_arms_start_from_the_same_weights_and_see_the_same_batches(run, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    words = flags(optimizers="muon,soap", trials=3, seeds=1, n_layer=1, max_iters=1)
    muon, soap = (arm["tuning"] + arm["finals"] for arm in run(*words)["arms"])
    first_losses = []
    for result in muon + soap:
        first_losses.append(read_metrics(Path("out/compare", result["run"]))[0]["loss"])
    assert first_losses[:4] == first_losses[4:]
    assert len(set(first_losses)) == 2  # the tuning seed and the fresh one


@pytest.mark.parametrize("name", ["compare.py", "compare_gpu.py"])
def test_the_shipped_comparisons_load(name):
    cfg = configured(ROOT / "config" / name)
    with torch.device("meta"):
        assert sum(p.numel() for p in build_model(cfg, 257).parameters()) < 10**7
    assert cfg.dataset == "python" and not cfg.out_dir


def test_the_shipped_comparison_of_models_matches_their_active_parameters():
    arms = arms_of([str(ROOT / "config/compare_models.py"), "--models=gpt2,k2"])
    gpt2, k2 = (models.count_parameters(build_model(a.cfg, 65)) for a in arms)
    assert k2[1] == pytest.approx(gpt2[1], rel=0.03)
    manual = (ROOT / "docs/results.md").read_text(encoding="utf-8")
    assert all(f"{count:,}" in manual for count in (*gpt2, *k2))
