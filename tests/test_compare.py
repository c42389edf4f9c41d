"""Most of these put a formula in train()'s place, so that the right answer is known."""

import json
import math
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TINY, flags

import compare
import train
from nanokimi import settings
from nanokimi.comparison import report as compare_report
from nanokimi.comparison import trials
from nanokimi.errors import Diverged, UserError
from nanokimi.run import checkpoint, report

PLUGIN = """import torch
def create(params, lr, weight_decay, gain=0):
    return torch.optim.SGD(params, lr)
"""
CRIPPLED = """import torch
all_parameters = True
def create(params, lr, weight_decay):
    return torch.optim.SGD(params, lr, maximize=True)
"""


@pytest.fixture
def run(text, tmp_path, monkeypatch):
    """run(*words): a tiny comparison, from a folder of its own."""
    values = TINY | dict(dataset=str(text), learning_rate=0.01, weight_decay=0.1, seed=7)
    values["per_optimizer"] = {"adamw": {"learning_rate": 0.01}}
    (tmp_path / "base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in values.items()))
    (tmp_path / "mine.py").write_text(PLUGIN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "plot_loss", lambda *_: None)
    monkeypatch.setattr(trials.gc, "collect", lambda: None)
    return lambda *words: compare.compare(["base.py", *words])


@pytest.fixture
def calls(monkeypatch):
    """The settings of each run of the formula. In it, Muon gets 1.7 steps out of one."""
    seen = []

    def formula(cfg):
        seen.append(cfg)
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
        bpb = loss / (4 if cfg.tokenizer == "bpe" else 2)
        return dict(val_loss=loss, val_bpb=bpb, train_seconds=seconds, optimizer_bytes=8)

    monkeypatch.setattr(compare, "train", formula)
    monkeypatch.setattr(compare_report, "draw", lambda *_: None)
    return seen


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
    expected = dict(steps=1.7, seconds=1.7 / 1.25, reached=True)
    assert results["arms"][1]["speedup"] == pytest.approx(expected, rel=0.01)
    assert [(x["steps"], len(x["tuning"])) for x in results["longer"]] == [(150, 5), (200, 5)]


def test_a_speedup_beyond_the_longest_budget_is_only_a_bound(run, calls, capsys):
    run("--speedup", "--optimizers=adamw,mine.py", "--optimizer_args.gain=1", "--seeds=1")
    assert "needs more than 4.00 times the steps" in capsys.readouterr().out


def test_no_speedup_is_claimed_without_a_clear_difference(run, calls):
    results = run("--speedup", "--optimizers=adamw,mine.py", "--optimizer_args.gain=0.0015")
    assert results["arms"][1]["difference"] < 0 and not results["longer"]


def test_muons_settings_are_swept_only_where_they_count(run, calls):
    run("--optimizers=adamw,muon,normuon,mine.py,sgd,adam", "--sweep", "momentum=0.11", "--seeds=1")
    assert {cfg.optimizer for cfg in calls if cfg.momentum == 0.11} == {"muon", "normuon", "sgd"}


def test_hopeless_comparisons_are_refused_before_any_run(run, calls):
    Path("dense.py").write_text("n_experts = 0"), Path("moe.py").write_text("n_experts = 8")
    for words, message in [
        (["--variants=dense.py,moe.py", "--n_experts=2"], "dense and moe have the same settings"),
        (["--n_embd=1048576"], "GB"),
        (["--sweep", "weight_decay= "], "NAME=X,Y"),
    ]:
        with pytest.raises(UserError, match=message):
            run(*words)
    assert not calls


def test_only_what_has_changed_is_run_again(run, calls, text, tmp_path, monkeypatch):
    def rerun(*words):
        calls.clear()
        run("--optimizers=adamw,muon,mine.py", "--seeds=1", *words)
        return {cfg.optimizer for cfg in calls}

    everything = {"adamw", "muon", "mine.py"}
    monkeypatch.setitem(trials.TRAINING_CODE, tmp_path, "code.py")
    Path("code.py").write_text("one")
    assert rerun("--optimizers=adamw,muon") == {"adamw", "muon"}
    assert rerun() == {"mine.py"}
    assert rerun(f"--dataset={shutil.copy(text, 'moved.txt')}") == set()
    Path("mine.py").write_text(PLUGIN + "edited = True")
    assert rerun() == {"mine.py"}
    assert rerun("--grad_clip=0.123") == everything
    text.write_text(text.read_text() + "more")
    assert rerun() == everything
    Path("code.py").write_text("two")
    assert rerun() == everything


def test_the_files_that_the_key_covers_exist():
    for root, patterns in trials.TRAINING_CODE.items():
        assert all(list(root.glob(pattern)) for pattern in patterns.split())


def test_a_timed_run_never_comes_cold(run, calls):
    run("--seeds=1")
    calls.clear()
    run("--seeds=2")
    assert [cfg.optimizer for cfg in calls] == ["adamw", "adamw", "muon", "muon"]
    assert kept(calls) == calls[1::2]


def test_variants_with_different_tokenizers_are_compared_in_bits_a_byte(run, calls):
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
        ("--variants=base.py,seed.py", "share their dataset and seed"),
        ("--seeds=0", "1 or more"),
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
    model = train.build_model(
        train.Settings(**adamw["settings"]), len(set("times is.\n0123456789"))
    )
    assert adamw["optimizer_bytes"] == 2 * sum(p.nbytes for p in model.parameters())

    out = Path("out/compare")
    assert json.loads((out / "results.json").read_bytes()) == results
    assert f"{adamw['loss']:.4f}" in (out / "report.md").read_text(encoding="utf-8")
    assert (out / "compare.png").read_bytes().startswith(b"\x89PNG")
    assert not list(out.rglob("*.safetensors"))
    with pytest.raises(UserError, match="no run under out/"):
        checkpoint.find_run("")


def test_an_interrupted_comparison_continues_inside_its_run(run, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    monkeypatch.setattr(compare_report, "draw", lambda *_: None)
    words = ["--optimizers=muon", *flags(trials=3, seeds=1, n_layer=1, checkpoint_interval=2)]
    expected = run(*words, "--out_dir=whole")["arms"][0]
    real, steps = train.train_batch, []

    def counting(*arguments):
        steps.append(arguments[-1])
        if len(steps) == 11:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(train, "train_batch", counting)
    with pytest.raises(KeyboardInterrupt, match="same command"):
        run(*words)
    found = run(*words)["arms"][0]
    assert steps[11:] == [5, 6] + 2 * [1, 2, 3, 4, 5, 6]
    assert (found["tuning"], found["loss"]) == (expected["tuning"], expected["loss"])


def test_arms_start_from_the_same_weights_and_see_the_same_batches(run, monkeypatch):
    monkeypatch.setattr(compare, "EXTRA_TRIALS", 0)
    monkeypatch.setattr(compare_report, "draw", lambda *_: None)
    words = flags(optimizers="muon,soap", trials=3, seeds=1, n_layer=1, max_iters=1)
    muon, soap = (arm["tuning"] + arm["finals"] for arm in run(*words)["arms"])
    first = [[report.read_metrics(Path("out/compare", x["run"]))[0]["loss"] for x in runs]
             for runs in (muon, soap)]  # fmt: skip
    assert first[0] == first[1] and len(set(first[0])) == 2


@pytest.mark.parametrize("name", ["compare.py", "compare_gpu.py"])
def test_the_shipped_comparisons_load(name):
    cfg = settings.load(train.Settings, [str(ROOT / "config" / name)], {})
    with torch.device("meta"):
        assert sum(p.numel() for p in train.build_model(cfg, 257).parameters()) < 10**7
    assert cfg.dataset == "python" and not cfg.out_dir
