"""Training on an NVIDIA GPU. The kernel's own GPU tests are in test_kernel.py."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from conftest import build_model, build_optimizer, weights_of, world_of
from spectra import decaying, exact, relative_error

import sample
from nanokimi import check
from nanokimi.backend import why_no_kernel
from nanokimi.errors import UserError
from nanokimi.settings.checks import with_widths
from optimizer import newton_schulz
from train import train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("shape", [(9, 48, 96), (3, 384, 192), (1024, 1024), (2, 3072, 768)])
def test_newton_schulz_matches_float64(shape, backend):
    G = decaying(*shape)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "not using the Triton kernel")
        assert relative_error(newton_schulz(G.cuda(), backend=backend), exact(G)) < 0.05


@pytest.mark.parametrize(
    "changes", [dict(dtype="float32"), dict(dtype="float16"), {}, dict(compile=True)], ids=str
)
def test_training_follows_the_cpu_and_moves_back_to_it(tiny, changes):
    shared = dict(max_iters=20, n_embd=32, qk_clip=2.0)
    cfg = tiny("gpu", device="cuda", sample_tokens=20, quiet=False, **shared, **changes)
    on_gpu = train(cfg)["val_loss"]
    assert on_gpu == pytest.approx(train(tiny("cpu", **shared))["val_loss"], abs=0.05)
    assert sample.load(cfg.out_dir)[0].head.weight.device.type == "cpu"
    moved = cfg.replace(init_from="resume", max_iters=30, compile=False, dtype="auto")
    assert train(moved.replace(device="cpu"))["val_loss"] < on_gpu
    assert train(moved.replace(max_iters=40))["val_loss"] < on_gpu


@pytest.mark.parametrize("dtype", ["auto", "float16", "float32"])
def test_every_path_passes_its_check(capsys, dtype):
    check.main(check.CheckSettings(device="cuda", dtype=dtype))
    assert "ok: error" in capsys.readouterr().out.splitlines()[-1]  # the CUDA graph


@pytest.mark.parametrize("changes", [{}, dict(dtype="float16"), dict(model="k3")], ids=str)
def test_cuda_graphs_are_used_and_follow_the_eager_run(tiny, capsys, changes):
    shared = dict(device="cuda", max_iters=20, n_embd=32, batch_size=32, dropout=0.1, **changes)
    shared |= dict(gradient_accumulation_steps=2, short_context_fraction=0.5, eval_interval=5)
    graphed = train(tiny("graphed", cuda_graph=True, **shared))["val_loss"]
    assert "cuda_graph" not in capsys.readouterr().err
    assert graphed == pytest.approx(train(tiny("eager", **shared))["val_loss"], abs=0.02)


def test_a_step_never_waits_for_the_gpu(tiny):
    def waits(steps):
        cfg = tiny(str(steps), device="cuda", n_layer=4, max_iters=steps, log_interval=0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                train(cfg)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchronizing" in str(warning.message) for warning in caught)

    waits(3)  # settles the back end of each shape
    assert waits(15) == waits(5)


def test_running_out_of_memory_is_explained(tiny):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3e8 / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(UserError, match="out of memory.*batch_size"):
            train(tiny(device="cuda", n_embd=256, batch_size=8000))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("dtype, tolerance", [("auto", 0.04), ("float32", 1e-3), ("bfloat16", 0.2)])
@pytest.mark.parametrize("shape", [(200, 128, 192), (3, 384, 192), (7, 67, 131)])
def test_the_fused_kernels_threads_wait_for_each_other(shape, dtype, tolerance):
    """The interpreter has one thread, so only a GPU can show a missing barrier."""
    if reason := why_no_kernel(torch.device("cuda")):
        pytest.skip(reason)
    G = decaying(*shape)
    first, *others = (newton_schulz(G.cuda(), backend="triton", dtype=dtype) for _ in range(20))
    assert relative_error(first, exact(G)) < tolerance
    assert all(torch.equal(first, other) for other in others)


# ---- Scaling: NCCL with one rank, bf16 products, pinned memory, and no stalls ----

BASE = dict(device="cuda", ns_backend="torch", n_embd=64, max_iters=4, learning_rate=0.01)
BASE |= dict(gradient_accumulation_steps=2, batch_size=16, qk_clip=0.5, eval_interval=2)
SMALL = dict(master_weights=True, first_moment_dtype="float8", second_moment_dtype="bfloat16")
SMALL |= dict(offload="both", activation_checkpointing=True)


@pytest.fixture(scope="module")
def as_rank():
    """as_rank(cfg) trains as the only rank of a job, whose group is made by the first call."""

    def run(cfg):
        with pytest.MonkeyPatch.context() as patch:
            job = dict(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            for name, value in dict(job, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo").items():
                patch.setenv(name, value)
            return train(cfg)

    yield run
    if dist.is_initialized():
        dist.destroy_process_group()


def distance(cfg, reference):
    """How far two runs ended from each other, as a share of how far the second moved."""
    a, b = (weights_of(x) for x in (cfg, reference))
    start = build_model(with_widths(reference), len(b["head.weight"])).state_dict()
    apart, moved = (torch.cat([(x[k] - b[k]).flatten() for k in b]).norm() for x in (a, start))
    return float(apart / moved)


def stepper(cfg):
    cfg = with_widths(cfg)
    world = world_of(cfg)
    model = world.place(build_model(cfg, 32))
    optimizer = world.place_optimizer(build_optimizer(model, cfg))
    rows = np.random.default_rng(0).integers(32, size=(cfg.batch_size, cfg.block_size + 1))

    def step():
        for x, y in world.micro_batches(rows):
            with torch.autocast("cuda", world.dtype):
                loss = model(x, y)[1]
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        model.after_step(cfg.qk_clip, cfg.balance_rate)

    return step, model, optimizer


@pytest.mark.parametrize("stage", range(4))
def test_every_stage_runs_on_nccl(tiny, as_rank, stage):
    # Newton-Schulz runs in fp16 here, and magnifies the last bit of a gradient.
    alone = tiny("alone", **BASE, dtype="float32")
    ranked = tiny("ranked", **BASE, dtype="float32", zero_stage=stage)
    assert as_rank(ranked)["val_loss"] == pytest.approx(train(alone)["val_loss"], abs=0.01)
    assert "nccl" in dist.get_backend_config()
    assert distance(ranked, alone) < 0.15


@pytest.mark.parametrize("stage", range(4))
def test_every_stage_runs_in_little_memory_and_resumes_alone(tiny, as_rank, stage):
    plain, small = tiny("plain", **BASE), tiny("small", **BASE, **SMALL, zero_stage=stage)
    assert as_rank(small)["val_loss"] == pytest.approx(train(plain)["val_loss"], abs=0.05)
    assert distance(small, plain) < 0.5
    plain, small = (cfg.replace(init_from="resume", max_iters=6) for cfg in (plain, small))
    assert train(small)["val_loss"] == pytest.approx(train(plain)["val_loss"], abs=0.05)


def test_fp16_and_the_automatic_back_end_run_sharded(tiny, as_rank):
    alone = tiny("alone", **BASE, dtype="float16")
    ranked = tiny("ranked", **BASE | dict(ns_backend="auto"), dtype="float16", zero_stage=3)
    assert as_rank(ranked)["val_loss"] == pytest.approx(train(alone)["val_loss"], abs=0.05)


@pytest.mark.parametrize("offload", ["first", "second", "both"])
def test_offloaded_moments_are_pinned_and_change_nothing(tiny, offload):
    results = []
    for where in ("none", offload):
        _, model, optimizer = stepper(tiny(**BASE, first_moment_dtype="float8", offload=where))
        for _ in range(3):
            for p in model.parameters():
                p.grad = torch.randn_like(p)
            optimizer.step()
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)
    for state in optimizer.state.values():
        for name in state.keys() - {"step"}:
            on_host = offload in ("both", "second" if name == "exp_avg_sq" else "first")
            assert state[name].is_pinned() if on_host else state[name].is_cuda


@pytest.mark.parametrize("settings", [{}, SMALL], ids=["plain", "small"])
def test_a_dense_step_never_waits_for_the_gpu(tiny, settings):
    step, model, _ = stepper(tiny(**BASE, **settings, n_experts=0))
    step()
    before = model.head.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert before.dtype == (torch.bfloat16 if settings else torch.float32)
    assert not torch.equal(model.head.weight, before)


def test_activation_checkpointing_lowers_the_peak(tiny):
    peaks = []
    for on in (False, True):
        sizes = dict(n_layer=8, block_size=256, batch_size=32, activation_checkpointing=on)
        step = stepper(tiny(**BASE | sizes))[0]
        step()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < 0.6 * peaks[0]
