import json
from functools import partial

import pytest
import torch
from spectra import decaying, exact, relative_error

import bench
from nanokimi import launches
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
    monkeypatch.setattr(bench, "emulates_bf16", lambda device: True)  # or its rows take seconds
    bench.bench(bench.BenchSettings(device="cpu", json=str(tmp_path / "bench.json")))
    results, out = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().out
    for title in ("training", "sampling", "newton_schulz", "optimizers", "launches"):
        assert results[title] and f"\n{title}\n" in out
    assert all(0 < row["error"] < 1e-3 for row in results["newton_schulz"])
    assert max(map(len, out.splitlines()[1:])) <= 80

    counts = {row["part"]: row for row in results["launches"]}
    assert counts["optimizer"]["launches"] <= 70 < counts["optimizer, torch back end"]["launches"]
    assert counts["optimizer"]["launches"] + counts["QK-Clip and balancing"]["launches"] <= 120
    assert not any(row["reads"] for row in counts.values())


def test_a_cpu_with_bf16_units_is_shown_their_error(monkeypatch):
    monkeypatch.setattr(bench, "seconds", lambda jobs, *_: dict.fromkeys(jobs, 1.0))
    monkeypatch.setattr(bench, "emulates_bf16", lambda device: False)
    rows = bench.time_newton_schulz((1, 48, 96), torch.device("cpu"), peak=1.0)
    errors = {row["back end"]: row["error"] for row in rows}
    assert errors["plain fp32"] < 1e-3 and 0.01 < errors["plain bf16"] < 0.3


def test_a_4_gb_card_skips_what_it_cannot_hold(monkeypatch, capsys):
    def time_optimizers(name, shapes, device):
        if "384" in name:  # the estimate can be wrong
            raise torch.OutOfMemoryError
        return [name]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3.2e9, 4e9))
    monkeypatch.setattr(bench, "time_optimizers", time_optimizers)
    assert bench.bench_optimizers(torch.device("cuda")) == ["small, with experts"]
    assert "skipping 6 GPT-2 blocks of 2048" in capsys.readouterr().err


def count(job):
    with launches.Counter() as counter:
        job()
    return counter.launches, counter.reads


def test_launches_and_reads_are_counted_as_cuda_makes_them():
    x = torch.empty(2, 4, 4, device="meta")
    assert count(lambda: (x.mT[0] + 1).view(4, 4)) == (1, 0)
    assert count(lambda: torch.baddbmm(x, x, x)) == (2, 0)  # it first copies the addend
    assert count(lambda: (x.sum().item(), x.tolist())) == (1, 2)
    assert count(lambda: torch._foreach_add_([x] * 64, [x] * 64)) == (1, 0)
    assert count(lambda: torch._foreach_add([x] * 64, [x] * 64)) == (2, 0)  # a third list
    assert count(lambda: torch._foreach_add_([x] * 5, [x.mT] * 5)) == (5, 0)
    assert count(lambda: torch._foreach_mul_([x] * 5, [x[..., :1]] * 5)) == (5, 0)
    assert count(lambda: torch._foreach_mul_([x.new_empty(2**25)], 2)) == (2, 0)

    # Each limit, from both sides.
    assert [count(partial(torch.cat, [x] * n))[0] for n in (64, 65)] == [1, 2]
    assert [count(partial(torch._foreach_sqrt_, [x] * n))[0] for n in (96, 97)] == [1, 2]
    assert count(lambda: torch._foreach_add_([x] * 65, [x] * 65)) == (2, 0)
    assert count(lambda: torch._foreach_mul_([x.new_empty(320 * 2**16)], 2)) == (1, 0)
    half = x.half()
    assert count(lambda: torch._foreach_sqrt_([x, half, x])) == (3, 0)
    assert count(lambda: (torch.ones(4) + 1).sum().item()) == (0, 0)  # the host's own work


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
