import json

import pytest
import torch
from spectra import decaying, exact, relative_error

import bench
from optimizer import Muon


def test_the_plain_baseline_does_the_same_work_as_our_muon():
    ours, plain = ([torch.nn.Parameter(torch.zeros(40, 12))] for _ in "12")
    ours[0].grad = plain[0].grad = G = decaying(40, 12)
    Muon(ours).step(), bench.plain_muon_step(plain, [torch.zeros(40, 12)])
    assert relative_error(plain[0], ours[0].detach()) < 1e-3
    assert relative_error(bench.plain_newton_schulz(G.double()), exact(G)) < 1e-4


def test_jobs_are_timed_without_their_first_call(monkeypatch):
    now, costs = [0.0], iter([9.0] + [0.25] * 99)
    monkeypatch.setattr(bench.time, "perf_counter", lambda: now[0])
    jobs = {
        "a": lambda: now.insert(0, now[0] + next(costs)),
        "b": lambda: now.insert(0, now[0] + 1),
    }
    assert bench.seconds(jobs, torch.device("cpu")) == pytest.approx({"a": 0.25, "b": 1})


def test_every_table_is_printed_and_written(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bench, "seconds", lambda jobs, *_: dict.fromkeys(jobs, 1.0))
    bench.bench(bench.BenchSettings(device="cpu", json=str(tmp_path / "bench.json")))
    results, out = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().out
    for title in ("training", "sampling", "newton_schulz", "optimizers"):
        assert results[title] and f"\n{title}\n" in out
    for row in results["newton_schulz"]:
        assert 0.01 < row["error"] < 0.3 if "bf16" in row["back end"] else 0 < row["error"] < 1e-3
