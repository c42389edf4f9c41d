"""The training loop: what a step depends on, what is logged, and what is refused."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    assert_same_weights,
    build_model,
    configured,
    k2,
    lines_of,
    weights_of,
    world_of,
)
from torch.overrides import TorchFunctionMode

import sample
from data import dataset_for, load_dataset
from data.batches import train_batch, val_windows
from nanokimi import device
from nanokimi.errors import Diverged, UserError
from nanokimi.run import Run, checkpoint, updates, watch
from nanokimi.settings import checks
from nanokimi.settings.checks import with_widths
from optimizer import create_optimizer
from train import lr_factor, train


@pytest.mark.plots
def test_it_learns_and_reports(tiny, capsys):
    cfg = tiny(max_iters=40, n_embd=32, batch_size=16, quiet=False, sample_tokens=20)
    result = train(cfg)
    log = lines_of(cfg)
    assert result == log[-1]
    assert result["val_loss"] < 0.6 * log[0]["loss"]
    assert [line["tokens"] for line in log] == [line["step"] * 16 * 16 for line in log]
    assert all(a["train_seconds"] < b["train_seconds"] for a, b in zip(log, log[1:]))
    assert sum(result["expert_load"][0]) == pytest.approx(1) and result["max_logit"] > 0
    assert (Path(cfg.out_dir) / "loss.png").read_bytes().startswith(b"\x89PNG")
    out = capsys.readouterr().out
    assert "\r" not in out and len(out.split("loss.png\n")[1].strip()) >= 15  # the sample
    total = sum(p.numel() for p in sample.load(cfg.out_dir)[0].parameters())
    assert f"{total:,} parameters, {total - (4 - 2) * 3 * 32 * 16:,} active" in out


@pytest.mark.parametrize("size", [3, 4])
def test_a_size_beyond_the_fitted_ones_is_called_extrapolated(tiny, capsys, size):
    train(tiny(size=size, max_iters=0, quiet=False))
    assert ("extrapolated" in capsys.readouterr().out) == (size == 4)


def test_the_last_evaluation_covers_the_whole_split(tiny):
    cfg = tiny(eval_tokens=20, eval_interval=2, eval_overlap=False, tokenizer="bpe", vocab_size=280)
    result = train(cfg)
    model, tokenizer = sample.load(cfg.out_dir)
    val = torch.tensor(load_dataset(cfg.dataset, tokenizer).val.astype(np.int64))
    assert (len(val) - 1) % 16, "the last window should be ragged"
    pairs = zip(val[:-1].split(16), val[1:].split(16))
    nats = sum(F.cross_entropy(model(x[None])[0][0], y, reduction="sum").item() for x, y in pairs)
    n_bytes = len(tokenizer.decode(val[1:].tolist()).encode())
    assert result["val_loss"] == pytest.approx(nats / (len(val) - 1), rel=1e-5)
    assert result["val_bpb"] == pytest.approx(nats / math.log(2) / n_bytes, rel=1e-5)


def test_evaluating_and_logging_more_often_changes_no_weight(tiny):
    shared = dict(dropout=0.1, qk_clip=0.5, balance_rate=0.1)
    rarely = tiny("rarely", eval_interval=0, log_interval=0, **shared)
    often = tiny("often", eval_interval=1, log_interval=1, checkpoint_interval=1, **shared)
    train(rarely)
    train(often)
    assert_same_weights(rarely, often)


def test_the_loop_is_the_one_that_a_reader_would_write(tiny):
    muon = dict(momentum=0.6, nesterov=False, ns_steps=3, ns_coefficients="polar_express")
    cfg = tiny(
        max_iters=3, warmup_iters=2, schedule="linear", min_lr_fraction=0.0, learning_rate=0.05,
        adamw_learning_rate=0.1, weight_decay=0.4, beta1=0.5, beta2=0.7, grad_clip=0.3,
        qk_clip=0.4, balance_rate=0.1, **muon,
    )  # fmt: skip
    train(cfg)
    data = load_dataset(cfg.dataset, "char")
    model = build_model(cfg, data.tokenizer.vocab_size)
    optimizer = create_optimizer(model, weight_decay=0.4, betas=(0.5, 0.7), **muon)
    for step, lr in [(1, 0.025), (2, 0.05), (3, 0.05)]:
        rows = torch.from_numpy(train_batch(data.train, 16, 4, cfg.seed, step))
        model(rows[:, :-1], rows[:, 1:])[1].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3) > 0.3
        for group in optimizer.param_groups:
            group["lr"] = lr if group["use_muon"] else 2 * lr
        optimizer.step()
        optimizer.zero_grad()
        assert model.after_step(0.4, 0.1)["max_logit"] > 0.4
    torch.testing.assert_close(weights_of(cfg), model.state_dict())


def test_dropout_takes_effect(tiny):
    assert train(tiny("plain"))["val_loss"] != train(tiny(dropout=0.3))["val_loss"]


def test_the_clock_stops_for_evaluating_inspecting_drawing_and_saving(tiny, clock, monkeypatch):
    def slow_down(owner, name, seconds):
        work = getattr(owner, name)

        def slow(*arguments):
            clock.now += seconds
            return work(*arguments)

        monkeypatch.setattr(owner, name, slow)

    slow_down(k2.Kimi, "forward", 1)
    for owner, name in [(checkpoint, "save"), (updates, "spectrum"), (watch.Watch, "update")]:
        slow_down(owner, name, 100)
    cfg = tiny(eval_interval=2, checkpoint_interval=1, inspect_interval=2)
    assert train(cfg)["train_seconds"] == 6


def test_a_compiled_run_loads_without_compiling(tiny, monkeypatch):
    calls, real = [], torch.compile

    def keep(graph, example_inputs):
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda f: real(f, backend=keep))
    torch.compiler.reset()
    compiled, eager = (tiny(str(c), compile=c, n_layer=1, max_iters=2) for c in (True, False))
    train(compiled)
    train(eager)
    assert calls[0] is calls[1] is not calls[2]  # both steps have one graph, and evaluating another
    calls.clear()
    model, _ = sample.load(compiled.out_dir)
    model(torch.tensor([[1]]))
    torch.testing.assert_close(model.state_dict(), weights_of(eager))
    assert not calls


def test_short_steps_come_first_and_keep_the_number_of_tokens(tiny, monkeypatch, capsys):
    shapes, forward = [], k2.Kimi.forward

    def watched(model, x, y=None):
        if model.training and torch.is_grad_enabled():
            shapes.append(tuple(x.shape))
        return forward(model, x, y)

    monkeypatch.setattr(k2.Kimi, "forward", watched)
    train(tiny(max_iters=5, short_context_fraction=0.4, short_context_factor=3, quiet=False))
    assert shapes == [(8, 8)] * 2 + [(4, 16)] * 3
    assert "using short_context_factor=2" in capsys.readouterr().err  # 3 does not divide 16


def test_accumulation_is_the_same_step_as_a_larger_batch(tiny):
    shared = dict(qk_clip=0.5, log_interval=1, max_iters=4, short_context_fraction=0.5)
    whole = tiny("whole", batch_size=6, **shared)
    pieces = tiny("pieces", batch_size=2, gradient_accumulation_steps=3, **shared)
    train(whole)
    train(pieces)
    assert_same_weights(whole, pieces, atol=1e-4)
    for a, b in zip(lines_of(whole), lines_of(pieces), strict=True):
        for key in ["loss", "grad_norm", "max_logit", "tokens"]:
            assert a[key] == pytest.approx(b[key], rel=1e-4)


@pytest.mark.parametrize(
    "odd",
    [
        dict(max_iters=0),
        dict(max_iters=2, warmup_iters=2, schedule="cosine"),
        dict(warmup_iters=0, decay_fraction=0, eval_interval=6, grad_clip=0, qk_clip=0),
        dict(block_size=1, batch_size=1, n_experts=0, n_layer=1, max_iters=2),
        dict(n_experts=1, experts_per_token=1, n_dense_layers=0, q_rank=5, optimizer="adamw"),
    ],
    ids=str,
)
def test_odd_settings_finish_evaluate_and_save(tiny, odd):
    cfg = tiny(**odd)
    assert math.isfinite(train(cfg)["val_loss"])
    steps = [line["step"] for line in lines_of(cfg)]
    assert steps == sorted(set(steps))
    assert checkpoint.find(cfg.out_dir).step == steps[-1] == cfg.max_iters


def test_schedules():
    cfg = configured(max_iters=110, warmup_iters=10, min_lr_fraction=0.1, decay_fraction=0.5)
    for schedule, at_86 in [("linear", 0.25), ("wsd", 0.5), ("cosine", math.sin(math.pi / 8) ** 2)]:
        factors = [lr_factor(step, cfg.replace(schedule=schedule)) for step in range(1, 111)]
        assert factors[:11] == pytest.approx([*np.arange(1, 11) / 10, 1])
        assert factors[85] == pytest.approx(0.1 + 0.9 * at_86)
        assert factors[-1] == pytest.approx(0.1, abs=0.02)
        assert factors[10:] == sorted(factors[10:], reverse=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_trains_and_keeps_the_bias_in_fp32(tiny, dtype):
    half, full = tiny("half", dtype=dtype), tiny("full")
    assert 0 < abs(train(half)["val_loss"] - train(full)["val_loss"]) < 0.1
    assert lines_of(half)[0]["grad_norm"] == pytest.approx(lines_of(full)[0]["grad_norm"], rel=0.05)
    bias = weights_of(half)["blocks.1.mlp.router_bias"]
    assert bias.dtype == torch.float32 and bias.any()


@pytest.mark.parametrize("rate", [30, 1e12])
def test_divergence_stops_and_keeps_the_last_good_checkpoint(tiny, rate):
    train(cfg := tiny())
    good = weights_of(cfg)
    with pytest.raises(Diverged, match="learning_rate.*step-000006"):
        train(cfg.replace(init_from="resume", max_iters=40, learning_rate=rate, log_interval=0))
    torch.testing.assert_close(weights_of(cfg), good, rtol=0, atol=0)
    assert math.isfinite(train(cfg.replace(init_from="resume", max_iters=8))["val_loss"])
    json.dumps(lines_of(cfg), allow_nan=False)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_ranks_of_one_machine_must_fit_its_memory_together(tiny, monkeypatch, device):
    cfg = with_widths(tiny(n_embd=256))
    data, world = dataset_for(cfg), world_of(cfg)
    weights = sum(p.nbytes for p in build_model(cfg, data.tokenizer.vocab_size).parameters())
    world.device = torch.device(device)
    monkeypatch.setattr(checks, "total_memory", lambda _: 6 * weights)
    Run(cfg, world).check_fit(data)
    world.ranks_here = 8
    with pytest.raises(UserError, match="the cpu has.*nproc_per_node"):
        Run(cfg, world).check_fit(data)


@pytest.mark.parametrize(
    "bad, words",
    [
        (dict(block_size=50_000), "too short.*block_size=\\d+ or less"),
        (dict(n_embd=2**20), "GB.*batch_size"),
        (dict(batch_size=10**10), "GB.*batch_size"),
        (dict(n_layer=10**9), "n_layer must be at most 1,000"),
        (dict(init_from=""), "init_from is empty"),
        (dict(dropout=1.0), "dropout must be below 1"),
        (dict(batch_size=0), "batch_size must be above 0"),
        (dict(learning_rate=math.nan), "learning_rate must be"),
        (dict(device="cuda:99"), "cuda:99 is not available"),
        (dict(ns_backend="triton"), "triton cannot run: (it needs an NVIDIA|Triton is not)"),
    ],
    ids=str,
)
def test_refusals_come_before_any_work(tiny, bad, words):
    with pytest.raises(UserError, match=words):
        train(tiny(**bad))
    assert not Path(tiny().out_dir).exists()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."),
        MemoryError(),
    ],
    ids=["cuda", "windows", "numpy"],
)
def test_out_of_memory_names_the_settings_that_shrink_the_run(tiny, monkeypatch, error):
    def full(*args, **kwargs):
        raise error

    monkeypatch.setattr(torch.Tensor, "backward", full)
    with pytest.raises(UserError, match="batch_size.*gradient_accumulation_steps.*block_size"):
        train(tiny())


def test_a_card_that_torch_cannot_use_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    assert device.pick_device("auto").type == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert "NVIDIA" in line and "CPU-only" in line and "pytorch.org" in line


@pytest.mark.parametrize(
    "card, capability, dtype",
    [
        ("GeForce GTX 1660 Ti", (7, 5), torch.float32),
        ("GeForce RTX 2060", (7, 5), torch.float16),
        ("GeForce RTX 3060", (8, 6), torch.bfloat16),
    ],
)
def test_precision_follows_the_card(monkeypatch, capsys, card, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card)
    assert device.pick_dtype("auto", torch.device("cuda")) == dtype
    assert ("and the torch back end" in capsys.readouterr().err) == (capability[0] < 8)


def test_settings_that_have_no_effect_get_one_line(tiny, capsys):
    train(tiny("plain", quiet=False, max_iters=0))
    assert capsys.readouterr().err == ""
    idle = dict(momentum=0.5, decay_fraction=0.1, zero_stage=3, balance_rate=0.1)
    train(tiny(quiet=False, max_iters=0, optimizer="adamw", schedule="linear", n_experts=0, **idle))
    (line,) = capsys.readouterr().err.splitlines()
    assert all(name in line for name in idle)
    tiny(quiet=False, n_dense_layers=2, expert_dim=8)
    assert "expert_dim (with no expert layer)" in capsys.readouterr().err


def test_each_of_mkls_functions_is_first_called_on_a_single_number(tiny):
    """torch's own header says which functions it takes from MKL."""
    header = Path(torch.__file__).parent / "include/ATen/cpu/vml.h"
    from_mkl = set(re.findall(r"(?m)^IMPLEMENT_VML_MKL\((\w+),", header.read_text()))
    first_sizes = {}

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in from_mkl:
                first_sizes.setdefault(func.__name__, args[0].numel())
            return func(*args, **kwargs or {})

    with Watch():
        train(tiny(max_iters=1))
    assert "sqrt" in from_mkl and first_sizes == dict.fromkeys(from_mkl, 1)


def test_an_epoch_visits_each_window_once_and_depends_on_the_seed():
    tokens = np.arange(1005, dtype=np.uint16)
    rows = np.concatenate([train_batch(tokens, 10, 9, seed=1, step=s) for s in range(1, 23)])
    assert (np.diff(rows) == 1).all()
    for epoch in (rows[:99], rows[99:]):
        assert (np.diff(np.sort(epoch[:, 0])) == 10).all()
    assert (rows[:99] != rows[99:]).any()
    assert (train_batch(tokens, 10, 9, seed=2, step=1) != rows[:9]).any()
    assert (train_batch(tokens[:11], 10, 3, seed=1, step=5) == tokens[:11]).all()


def test_a_bounded_evaluation_spreads_over_the_split():
    windows = val_windows(np.arange(10_000), 10, max_tokens=50)
    assert windows[:, 0].tolist() == [0, 2000, 4000, 6000, 8000]
