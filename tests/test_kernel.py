"""The Triton kernel: in Triton's interpreter, on a GPU if there is one, and compiled for others."""

import importlib
import os
import re
import subprocess

import pytest
import torch
from spectra import decaying, exact, relative_error

import optimizer
from nanokimi import backend
from optimizer import Muon, newton_schulz

triton = pytest.importorskip("triton", reason="Triton exists for Linux only")
has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def fresh_kernel(monkeypatch, interpreted):
    """Triton reads TRITON_INTERPRET when a kernel is defined."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
    monkeypatch.setattr(backend, "winners", {})
    return importlib.reload(importlib.import_module("nanokimi.kernel"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not has_gpu:
        pytest.skip("needs an NVIDIA GPU, Ampere or newer")
    if request.param == "cpu" and (reason := backend.why_no_interpreter()):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def kernel(monkeypatch, device):
    return fresh_kernel(monkeypatch, interpreted=device == "cpu")


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-6), (torch.float16, 1e-3)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 17, 5), (2, 64, 64), (2, 130, 75), (1, 770, 16)])
def test_products_match_float64(kernel, device, shape, dtype, tolerance):
    X = decaying(*shape, smallest=0.1).to(device, dtype)
    expected = X.double() @ X.double().mT
    for layout in (X, X.mT.contiguous().mT):
        A = kernel.symmetric_product(layout, layout.mT)
        assert relative_error(A, expected) < tolerance and torch.equal(A, A.mT)
    fused = kernel.symmetric_product(X, X.mT, alpha=2, addend=A, beta=-0.5)
    assert relative_error(fused, 2 * expected - 0.5 * A.double()) < tolerance


def test_only_the_lower_triangle_is_computed(kernel, device):
    A, B = torch.randn(2, 1, 150, 150, device=device)
    lower = (A @ B).tril()
    assert relative_error(kernel.symmetric_product(A, B), lower + lower.tril(-1).mT) < 1e-5


@pytest.mark.parametrize("shape", [(70, 70), (2, 40, 130), (130, 40)])
def test_a_whole_muon_step(kernel, device, shape, monkeypatch):
    monkeypatch.setattr(optimizer, "symmetric_product", None)  # torch's must not be used
    p = torch.nn.Parameter(torch.zeros(shape, device=device))
    p.grad = decaying(*shape).to(device)
    Muon([p], lr=1, backend="triton").step()
    expected = -0.2 * max(shape) ** 0.5 * exact(p.grad)
    assert relative_error(p, expected) < (0.05 if device == "cuda" else 1e-3)


@pytest.mark.parametrize("coefficients", optimizer.COEFFICIENTS)
@pytest.mark.parametrize("iterate", [optimizer.plain_iteration, optimizer.gram_iteration])
def test_fp16_stays_stable_on_a_decaying_spectrum(kernel, device, iterate, coefficients):
    G = decaying(1, 64, 256)
    triples = (optimizer.COEFFICIENTS[coefficients] * 5)[:5]
    X = iterate((G / G.norm()).to(device).half(), triples, kernel.symmetric_product)
    assert torch.linalg.svdvals(X.float()).max() < 1.25
    assert relative_error(X, newton_schulz(G.double(), coefficients=coefficients)) < 0.06


def choose(X, calls):
    def trial(product):
        calls.append(product)
        return product(X, X.mT)

    return backend.choose("auto", X, trial, optimizer.symmetric_product)


@pytest.mark.parametrize("kernel_is_faster", [True, False])
def test_auto_races_each_shape_once_and_keeps_the_faster(
    kernel, device, monkeypatch, kernel_is_faster
):
    X, calls = decaying(1, 8, 16).to(device), []
    faster = (kernel if kernel_is_faster else optimizer).symmetric_product
    clock = lambda: sum(1 if product is faster else 2 for product in calls)  # noqa: E731
    monkeypatch.setattr(backend.time, "perf_counter", clock)
    assert choose(0 * X, calls) is optimizer.symmetric_product and not calls
    assert choose(X, calls) is faster
    calls.clear()
    assert choose(X, calls) is faster and not calls


@pytest.mark.parametrize(
    "broken, reason",
    [(lambda A, B: 2 * A @ B, "differs from torch"), (lambda A, B: 1 / 0, "division by zero")],
)
def test_auto_warns_about_a_bad_kernel_and_uses_torch(kernel, device, monkeypatch, broken, reason):
    monkeypatch.setattr(kernel, "symmetric_product", broken)
    with pytest.warns(UserWarning, match=reason):
        assert choose(decaying(1, 8, 16).to(device), []) is optimizer.symmetric_product


def test_asking_for_the_kernel_says_why_it_cannot_run(monkeypatch):
    fresh_kernel(monkeypatch, interpreted=False)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        newton_schulz(torch.ones(2, 2), backend="triton")
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    with pytest.raises(RuntimeError, match="Triton is not installed"):
        newton_schulz(torch.ones(2, 2), backend="triton")


SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


@pytest.mark.parametrize("n", [96, 1024])
@pytest.mark.parametrize("arch", SHARED_BYTES)
def test_it_compiles_to_tensor_cores_wide_loads_and_no_spills(monkeypatch, tmp_path, arch, n):
    from triton.backends.compiler import GPUTarget

    kernel = fresh_kernel(monkeypatch, interpreted=False)
    tiles, names = kernel.tiling(n, itemsize=2), kernel.symmetric_kernel.arg_names
    options = {name: tiles.pop(name) for name in ("num_warps", "num_stages")}
    # What a launch on contiguous fp16 tells the compiler: unit strides, and multiples of 16.
    constants = dict(tiles, HAS_ADDEND=True, a_col=1, b_col=1)
    types = {name: "*fp16" if name.endswith("_ptr") else "i32" for name in names}
    types |= dict.fromkeys(["alpha", "beta"], "fp32") | dict.fromkeys(constants, "constexpr")
    aligned = [i for i, name in enumerate(names) if types[name] in ("*fp16", "i32")]
    hints = {(i,): [["tt.divisibility", 16]] for i in aligned}
    source = triton.compiler.ASTSource(kernel.symmetric_kernel, types, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)

    ptx = compiled.asm["ptx"]
    assert re.search(r"mma\.sync.*f32\.f16\.f16|wgmma\.mma_async.*f32\.f16\.f16", ptx)
    assert compiled.metadata.shared <= SHARED_BYTES[arch]
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)  # 16 bytes a load
    assert not re.search(r"(ld|st)\.global\.b16", ptx)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", os.fspath(tmp_path / "kernel.cubin")]
    assert "STACK:0 " in subprocess.check_output(dump, text=True)
