"""Training on an NVIDIA GPU. The kernel's own GPU tests are in test_kernel.py."""

import warnings

import pytest
import torch
from spectra import decaying, exact, relative_error

import sample
from nanokimi import check
from nanokimi.backend import why_no_kernel
from nanokimi.errors import UserError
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
