import json

import launches
import pytest
import torch
from conftest import build_model, build_optimizer, configured
from spectra import decaying, exact, relative_error

import bench
from nanokimi import paths
from optimizer import Muon


def test_the_plain_baseline_does_the_same_work_as_our_muon():
    ours, plain = ([torch.nn.Parameter(torch.zeros(40, 12))] for _ in "12")
    ours[0].grad = plain[0].grad = G = decaying(40, 12)
    Muon(ours).step(), bench.plain_muon_step(plain, [torch.zeros(40, 12)])
    assert relative_error(plain[0], ours[0].detach()) < 1e-3
    assert relative_error(paths.plain_newton_schulz(G.double()), exact(G)) < 1e-4


def test_jobs_are_timed_without_their_first_call(monkeypatch):
    now, costs = [0.0], iter([9.0] + [0.25] * 99)
    monkeypatch.setattr(paths.time, "perf_counter", lambda: now[0])
    jobs = {
        "a": lambda: now.insert(0, now[0] + next(costs)),
        "b": lambda: now.insert(0, now[0] + 1),
    }
    assert paths.seconds(list(jobs.values()), torch.device("cpu"), 2) == pytest.approx([0.25, 1])


def test_every_table_is_printed_and_written(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(paths, "seconds", lambda jobs, *_: [1.0] * len(jobs))
    monkeypatch.setattr(bench, "total_memory", lambda device: 1e9)  # too little for GPT-2's blocks
    bench.bench(bench.BenchSettings(device="cpu", json=str(tmp_path / "bench.json")))
    results, out = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().out
    for title in ("training", "optimizers", "paths"):
        assert results[title] and f"\n{title}\n" in out
    assert {row["model"] for row in results["optimizers"]} == {"small, with experts"}
    assert all(row["error"] < 1e-3 for row in results["paths"])
    assert max(map(len, out.splitlines()[1:])) <= 80


def test_a_gpus_step_reads_nothing_back_and_its_optimizer_launches_little():
    cfg = configured("config/shakespeare_gpu.py").replace(ns_backend="triton")
    with torch.device("meta"):
        model = build_model(cfg, 65)
        tokens = torch.zeros(cfg.batch_size, cfg.block_size, dtype=torch.long)
    optimizer = build_optimizer(model, cfg)
    assert count(lambda: model(tokens, tokens)[1].backward())[1] == 0
    with launches.stand_in_kernels():
        count(optimizer.step)  # which also makes its state
        stepping = count(optimizer.step)
    clipping = count(lambda: model.after_step(cfg.qk_clip, cfg.balance_rate))
    assert stepping[0] <= 70 and clipping[0] <= 50 and stepping[1] == clipping[1] == 0


def count(job):
    with launches.Counter() as counter:
        job()
    return counter.launches, counter.reads


def test_a_steps_count_is_the_sum_of_its_lines_and_sees_a_read():
    def muon_step(cls, n_matrices):
        params = [torch.nn.Parameter(torch.empty(8, 8, device="meta")) for _ in range(n_matrices)]
        for p in params:
            p.grad = torch.empty_like(p)
        muon = cls(params, backend="triton")
        with launches.stand_in_kernels():
            count(muon.step)  # which also makes the momentum
            return count(muon.step)

    class Reading(Muon):
        def orthogonalize(self, stack, group):
            return stack if stack.any() else super().orthogonalize(stack, group)

    # Two for the momentum, one to stack, the fused kernel, the decay and the step.
    assert muon_step(Muon, 1) == muon_step(Muon, 20) == (6, 0)
    assert muon_step(Reading, 1) == (6, 1)
