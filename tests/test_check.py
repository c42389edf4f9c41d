"""`nanokimi check`, bench.py, and what can be known of a GPU without one."""

import json

import cuda_stand_in
import launches
import pytest
import torch
import torch.nn.functional as F
from conftest import build_model, build_optimizer, configured, k2
from spectra import decaying, relative_error
from torch.torch_version import TorchVersion

import bench
from nanokimi import check, device, paths
from nanokimi.errors import UserError
from optimizer import Muon


def keep_paths(monkeypatch, *names):
    every = paths.all_paths
    monkeypatch.setattr(paths, "all_paths", lambda on: [x for x in every(on) if x.name in names])


def test_a_cpu_passes_and_so_does_a_graph(monkeypatch, capsys):
    seen = cuda_stand_in.install(monkeypatch)
    check.main(check.CheckSettings(device="cpu"))
    machine, lines = capsys.readouterr().out.split("\n\n")
    assert torch.__version__ in machine and "GB" in machine
    not_ok = [line for line in lines.splitlines() if "ok: error" not in line]
    assert len(not_ok) == 2 and all("kernel" in x and "skipped" in x for x in not_ok)
    assert [graph.replays for graph in seen.graphs] == [4, 4]


def test_half_precision_passes_unless_its_mask_leaks(monkeypatch, capsys):
    attention = F.scaled_dot_product_attention

    def leaking(q, k, v, is_causal):
        return attention(q, k, v, is_causal=is_causal and q.dtype == torch.float32)

    keep_paths(monkeypatch, "K2 forward and backward", "K3 causality")
    check.main(check.CheckSettings(device="cpu", dtype="bfloat16"))
    monkeypatch.setattr(F, "scaled_dot_product_attention", leaking)
    with pytest.raises(UserError, match="K2 forward and backward; K3 causality"):
        check.main(check.CheckSettings(device="cpu", dtype="bfloat16"))
    assert capsys.readouterr().out.count("Avoid it with --dtype=float32") == 2


def test_a_path_that_raises_or_resumes_wrongly_is_named(monkeypatch, capsys):
    keep_paths(monkeypatch, "padded experts", "sparse tables", "save and resume")
    monkeypatch.setattr(k2, "run_padded", lambda *_, **__: 1 / 0)
    monkeypatch.setattr("nanokimi.run.state.restore_optimizer", lambda *_: None)
    with pytest.raises(UserError, match="failed: padded experts; save and resume$"):
        check.main(check.CheckSettings(device="cpu"))
    assert "division by zero. Avoid it with --n_experts=0" in capsys.readouterr().out


def test_a_card_without_kernels_is_passed_over_or_refused(monkeypatch, capsys):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nand so on")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch, "ones", lambda *_, device: torch.tensor(1.0))
    assert device.pick_device("auto").type == "cuda"
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert device.pick_device("auto").type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert "no kernel image" in line and "pytorch.org" in line
    with pytest.raises(UserError, match="device=cuda:0 is not available.*no kernel image"):
        device.pick_device("cuda:0")


@pytest.mark.parametrize("version, dtype", [("2.12.1", torch.float32), ("2.13.0", torch.bfloat16)])
def test_an_apple_gpu_gets_half_precision_only_where_it_is_causal(monkeypatch, version, dtype):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert device.pick_dtype("bfloat16", torch.device("mps")) == dtype


def test_the_plain_baseline_does_the_same_work_as_our_muon():
    ours, plain = ([torch.nn.Parameter(torch.zeros(40, 12))] for _ in "12")
    ours[0].grad = plain[0].grad = decaying(40, 12)
    Muon(ours).step()
    bench.plain_muon_step(plain, [torch.zeros(40, 12)])
    assert relative_error(plain[0], ours[0].detach()) < 1e-3


def test_jobs_are_timed_without_their_first_call(clock):
    costs = [9.0, 0.25]

    def job():
        clock.now += costs.pop(0)

    assert paths.seconds([job], torch.device("cpu"), 0) == [0.25]


def test_bench_prints_and_writes_every_table(monkeypatch, tmp_path, capsys):
    keep_paths(monkeypatch, "sparse tables", "CUDA graph")
    monkeypatch.setattr(paths, "seconds", lambda jobs, *_: [1.0] * len(jobs))
    monkeypatch.setattr(bench, "total_memory", lambda device: 1e9)  # too little for GPT-2's blocks
    bench.bench(bench.BenchSettings(device="cpu", json=str(tmp_path / "bench.json")))
    results, out = json.loads((tmp_path / "bench.json").read_text()), capsys.readouterr().out
    for title in ("training", "optimizers", "paths"):
        assert results[title] and f"\n{title}\n" in out
    assert {row["model"] for row in results["optimizers"]} == {"small, with experts"}
    assert [row["path"] for row in results["paths"]] == ["sparse tables"]


def test_a_gpus_step_reads_nothing_back_and_its_optimizer_launches_little():
    """Reading a value of the meta device is an error."""
    cfg = configured("config/shakespeare_gpu.py").replace(ns_backend="triton")
    with torch.device("meta"):
        model = build_model(cfg, 65)
        tokens = torch.zeros(cfg.batch_size, cfg.block_size, dtype=torch.long)
    optimizer = build_optimizer(model, cfg)
    model(tokens, tokens)[1].backward()
    with launches.stand_in_kernels():
        optimizer.step()  # which also makes its state
        assert 20 < launches.count(optimizer.step) <= 70
    assert 10 < launches.count(lambda: model.after_step(cfg.qk_clip, cfg.balance_rate)) <= 50
