"""The Triton kernels: in the interpreter, on a GPU if there is one, and compiled for others."""

import importlib
import re
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from conftest import edited_optimizer
from spectra import decaying, exact, relative_error

import optimizer
from nanokimi import backend
from nanokimi.errors import UserError
from nanokimi.loader import load
from optimizer import Muon, newton_schulz

triton = pytest.importorskip("triton", reason="Triton exists for Linux only")
has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def fresh_kernel(monkeypatch, interpreted):
    """Triton reads TRITON_INTERPRET when a kernel is defined."""
    monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
    monkeypatch.setattr(backend, "agreed", set())
    monkeypatch.setattr(backend, "refused", {})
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
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 64, 64), (2, 130, 75), (1, 770, 16)])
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


@pytest.mark.parametrize("shape", [(2, 40, 70), (70, 40)])
def test_a_whole_muon_step_by_symmetric_products(kernel, device, shape, monkeypatch):
    monkeypatch.setattr(backend, "MAX_FUSED_SIDE", 39)  # the interpreter is slow on large ones
    monkeypatch.setattr(kernel, "fused_newton_schulz", None)
    p = torch.nn.Parameter(torch.zeros(shape, device=device))
    p.grad = decaying(*shape).to(device)
    Muon([p], lr=1, backend="triton").step()
    expected = -0.2 * max(shape) ** 0.5 * exact(p.grad)
    assert relative_error(p, expected) < (0.05 if device == "cuda" else 1e-3)


@pytest.mark.parametrize("coefficients", optimizer.COEFFICIENTS)
def test_fp16_stays_stable_on_a_decaying_spectrum(kernel, device, coefficients):
    G = decaying(1, 64, 256)
    triples = (optimizer.COEFFICIENTS[coefficients] * 5)[:5]
    X = backend.by_products(G.to(device), triples, 1e-30, torch.float16, kernel.symmetric_product)
    assert torch.linalg.svdvals(X.float()).max() < 1.25
    assert relative_error(X, newton_schulz(G.double(), coefficients=coefficients)) < 0.06


@pytest.mark.parametrize(
    "G, coefficients",
    [
        (decaying(2, 8, 70, smallest=1e-8), "polar_express"),
        (decaying(128, 65, smallest=1e-8), "jordan"),
        (decaying(48, 1) @ decaying(1, 60), "jordan"),  # where it could lift its own rounding
        (decaying(9, 5).half(), [2, -1, 0]),
    ],
)
def test_the_fused_kernel_is_within_1_percent_in_fp16(kernel, device, G, coefficients):
    X = newton_schulz(G.to(device), backend="triton", coefficients=coefficients, dtype="float16")
    assert relative_error(X, newton_schulz(G.double(), coefficients=coefficients)) < 0.01


def test_the_fused_kernel_takes_a_stack_of_awkward_gradients_in_fp32(kernel, device):
    G = decaying(35, 33)
    stack = torch.stack([G * 1e-25, G * 1e37, 0 * G]).to(device)
    before = stack.clone()
    tiny, huge, zero = newton_schulz(stack, 2, backend="triton", dtype="float32")
    assert relative_error(tiny, exact(G, 2)) < 1e-5 and relative_error(huge, exact(G, 2)) < 1e-5
    assert zero.eq(0).all() and torch.equal(stack, before)


@pytest.fixture
def fused(kernel, monkeypatch):
    """A spy on the fused kernel, which `auto` takes as it does on a new card."""
    monkeypatch.setattr(backend, "is_default_on", lambda device: True)
    monkeypatch.setattr(kernel, "fused_newton_schulz", Mock(wraps=kernel.fused_newton_schulz))
    return kernel.fused_newton_schulz


def test_auto_takes_the_kernel_once_it_has_agreed_on_real_matrices(fused, device, capsys):
    G = decaying(2, 5, 9).to(device)
    assert not newton_schulz(0 * G).any() and not fused.called
    for _ in range(2):
        assert relative_error(newton_schulz(G), exact(G)) < 0.01
    assert fused.call_count == 1 + 2 and not capsys.readouterr().err


def assert_falls_back(newton_schulz, device, capsys, reason):
    for shape in [(2, 16, 16), (2, 20, 30)]:
        G = torch.randn(shape, device=device)
        assert torch.equal(newton_schulz(G), newton_schulz(G, backend="torch"))
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    with pytest.raises(UserError, match=f"{reason}.*ns_backend=torch"):
        newton_schulz(G, backend="triton")


@pytest.mark.parametrize(
    "edit",
    [
        ("X = a * X + B @ X", "X = a * X + 1.00001 * B @ X"),
        ("torch.linalg.matrix_norm(X, keepdim=True)", "X.norm()"),  # which no lone matrix shows
    ],
)
def test_an_edited_loop_runs_as_written(fused, device, tmp_path, capsys, edit):
    mine = load(Path(edited_optimizer(tmp_path, *edit)))
    assert_falls_back(mine.newton_schulz, device, capsys, "is edited")
    assert not fused.called


@pytest.mark.parametrize(
    "fault, reason",
    [(lambda G, *_: 2 * G, "differs from torch"), (RuntimeError("no C compiler"), "C compiler")],
)
def test_a_kernel_that_is_wrong_or_cannot_be_built_is_tried_once(
    fused, device, capsys, fault, reason
):
    fused.side_effect = fault
    assert_falls_back(newton_schulz, device, capsys, reason)
    assert fused.call_count == 1


def test_asking_for_the_kernel_says_why_it_cannot_run(monkeypatch):
    fresh_kernel(monkeypatch, interpreted=False)
    with pytest.raises(UserError, match="needs an NVIDIA GPU"):
        newton_schulz(torch.ones(2, 2), backend="triton")
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="Triton is not installed"):
        newton_schulz(torch.ones(2, 2), backend="triton")


SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}
TENSOR_CORES = re.compile(r"(mma\.sync|wgmma\.mma_async).*f32\.f16\.f16")


def compile_for(arch, function, tiles, constants, types, folder):
    """The PTX, once the kernel is known to fit the card's shared memory and its registers."""
    from triton.backends.compiler import GPUTarget

    options = {name: tiles.pop(name) for name in list(tiles) if name.islower()}
    constants = constants | tiles
    types = types | dict.fromkeys(constants, "constexpr")
    types = {name: types.get(name, "i32") for name in function.arg_names}
    # What a launch on contiguous tensors of round sizes tells the compiler.
    hints = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, kind) in enumerate(types.items())
        if kind not in ("fp32", "constexpr") and name != "steps"
    }
    source = triton.compiler.ASTSource(function, types, constants, hints)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)

    assert compiled.metadata.shared <= SHARED_BYTES[arch]
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    if triton.__version__.startswith("3.9."):  # others allot the registers differently
        assert "STACK:0 " in subprocess.check_output(dump, text=True)  # nothing spills
    ptx = compiled.asm["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)  # 16 bytes a load
    assert not re.search(r"(ld|st)\.global\.b16", ptx)
    return ptx


@pytest.mark.parametrize("arch, n", [(86, 256), *((arch, 1024) for arch in SHARED_BYTES)])
def test_the_symmetric_kernel_compiles_well(monkeypatch, tmp_path, arch, n):
    kernel = fresh_kernel(monkeypatch, interpreted=False)
    types = dict.fromkeys(["a_ptr", "b_ptr", "addend_ptr", "out_ptr"], "*fp16")
    types |= dict(alpha="fp32", beta="fp32")
    constants = dict(HAS_ADDEND=True, a_col=1, b_col=1)
    tiles = kernel.tiling(n, itemsize=2)
    ptx = compile_for(arch, kernel.symmetric_kernel, tiles, constants, types, tmp_path)
    assert TENSOR_CORES.search(ptx)


@pytest.mark.parametrize(
    "arch, dtype, unit_stride",  # the RTX 30, 40 and 50; a tall matrix has unit rows
    [(86, "fp16", "col"), (89, "fp16", "row"), (120, "fp16", "col"), (86, "fp32", "col")],
)
def test_the_fused_kernel_compiles_well(monkeypatch, tmp_path, arch, dtype, unit_stride):
    kernel = fresh_kernel(monkeypatch, interpreted=False)
    types = dict.fromkeys(["g_ptr", "out_ptr", "x32_ptr", "triples_ptr"], "*fp32")
    types |= dict(scratch_ptr=f"*{dtype}", eps="fp32")
    constants = {f"g_{unit_stride}": 1, f"out_{unit_stride}": 1}
    tiles = kernel.fused_tiling(torch.float16 if dtype == "fp16" else torch.float32)
    ptx = compile_for(arch, kernel.fused_kernel, tiles, constants, types, tmp_path)
    assert bool(TENSOR_CORES.search(ptx)) == (dtype == "fp16")
    assert ".nc" not in ptx  # a load through the read-only cache could miss the program's stores
