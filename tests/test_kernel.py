"""The Triton kernels: in the interpreter, on a GPU if there is one, and compiled for others."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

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
BACKENDS = ("triton", "torch")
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
    "shape, coefficients",
    [((8, 70), "polar_express"), ((2, 48, 60), "polar_express"), ((128, 65), "jordan")],
)
def test_the_fused_kernel_is_within_1_percent_in_fp16(kernel, device, shape, coefficients):
    G = decaying(*shape, smallest=1e-8)
    X = newton_schulz(G.to(device), backend="triton", coefficients=coefficients, dtype="float16")
    assert relative_error(X, newton_schulz(G.double(), coefficients=coefficients)) < 0.01
    assert torch.linalg.svdvals(X).max() < 1.25


def test_the_fused_kernel_does_not_lift_its_own_rounding_in_a_matrix_of_rank_one(kernel, device):
    G = decaying(48, 1) @ decaying(1, 60)
    X = newton_schulz(G.to(device), backend="triton", dtype="float16")
    assert relative_error(X, exact(G)) < 0.01


def test_the_fused_kernel_takes_a_list_of_coefficients(kernel, device):
    G = decaying(5, 9)
    X = newton_schulz(G.to(device), 1, backend="triton", coefficients=[2, -1, 0])
    G = G / G.norm()
    assert relative_error(X, 2 * G - G @ G.T @ G) < 1e-5


@pytest.mark.parametrize("shape, steps", [((1, 1), 1), ((35, 33), 2)])
def test_in_fp32_the_fused_kernel_is_the_plain_form(kernel, device, shape, steps):
    G = decaying(*shape).to(device)
    fused, plain = (newton_schulz(G, steps, backend=b, dtype="float32") for b in BACKENDS)
    assert relative_error(fused, plain) < 1e-5
    assert relative_error(fused, exact(G, steps)) < 1e-5


def test_one_launch_takes_a_stack_of_awkward_gradients(kernel, device, monkeypatch):
    G = decaying(5, 9)
    rank_one = G[:, :1] @ G[:1]
    stack = torch.stack([G * 1e-25, G * 1e37, rank_one, 0 * G]).to(device)
    before = stack.clone()
    newton_schulz(G.to(device).repeat(2, 1, 1), backend="triton")  # the check
    launches = []
    kernel.fused_kernel.add_pre_run_hook(lambda *args, **kwargs: launches.append(1))
    tiny, huge, lifted, zero = newton_schulz(stack, backend="triton")
    assert len(launches) == 1
    assert relative_error(tiny, exact(G)) < 1e-3 and relative_error(huge, exact(G)) < 1e-3
    assert relative_error(lifted, exact(rank_one)) < 1e-3
    assert zero.eq(0).all() and torch.equal(stack, before)


def test_the_fused_kernel_keeps_the_gradients_dtype(kernel, device):
    G = decaying(9, 5).half().to(device)
    X = newton_schulz(G, 2, backend="triton")
    assert X.dtype == torch.float16 and relative_error(X, exact(G, 2)) < 1e-3


@pytest.fixture
def launches(kernel, monkeypatch):
    """The stacks that reach the fused kernel, where `auto` takes it as it does on a new card."""
    stacks = []
    fused = kernel.fused_newton_schulz
    monkeypatch.setattr(backend, "is_default_on", lambda device: True)
    monkeypatch.setattr(
        kernel, "fused_newton_schulz", lambda G, *x: stacks.append(G) or fused(G, *x)
    )
    return stacks


def test_auto_takes_the_kernel_once_it_has_agreed_on_real_matrices(launches, device, capsys):
    G = decaying(2, 5, 9).to(device)
    assert not newton_schulz(0 * G).any() and not launches
    for _ in range(3):
        assert relative_error(newton_schulz(G), exact(G)) < 0.01
    assert len(launches) == 1 + 3 and all(torch.equal(stack, G) for stack in launches)
    assert not capsys.readouterr().err


NORM = "    X = X / torch.linalg.matrix_norm(X, keepdim=True).clamp(min=1)\n"


@pytest.mark.parametrize(
    "edit",
    [
        ("X = a * X + B @ X", "X = a * X + 1.00001 * B @ X"),
        ("for a, b, c in triples:", "for a, b, c in triples[:4]:"),
        (NORM, "    X[:, 12:] = 0\n" + NORM),  # which no smaller matrix shows
        (NORM, "    X = X / X.norm()\n"),  # nor a lone one
    ],
)
def test_an_edited_loop_runs_as_written_and_one_line_says_so(
    launches, device, tmp_path, capsys, edit
):
    mine = load(Path(edited_optimizer(tmp_path, *edit)))
    for shape in [(2, 16, 16), (2, 20, 30)]:
        G = torch.randn(shape, device=device)
        assert torch.equal(mine.newton_schulz(G), mine.newton_schulz(G, backend="torch"))
    (line,) = capsys.readouterr().err.splitlines()
    assert "is edited" in line and not launches
    with pytest.raises(UserError, match="is edited"):
        mine.newton_schulz(G, backend="triton")


@pytest.mark.parametrize(
    "broken, reason", [(lambda G: 2 * G, "differs from torch"), (lambda G: 1 / 0, "division by")]
)
def test_a_kernel_that_is_wrong_or_cannot_compile_is_tried_once(
    launches, kernel, device, monkeypatch, capsys, broken, reason
):
    monkeypatch.setattr(
        kernel, "fused_newton_schulz", lambda G, *_: broken(launches.append(G) or G)
    )
    for shape in [(4, 4), (5, 9), (4, 4)]:
        G = torch.randn(shape, device=device)
        assert torch.equal(newton_schulz(G), newton_schulz(G, backend="torch"))
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line and len(launches) == 1


def test_asking_for_the_kernel_says_why_it_cannot_run(monkeypatch):
    fresh_kernel(monkeypatch, interpreted=False)
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU"):
        newton_schulz(torch.ones(2, 2), backend="triton")
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="install triton-windows"):
        patch.setattr(sys, "platform", "win32")
        newton_schulz(torch.ones(2, 2), backend="triton")


def test_a_kernel_that_cannot_be_built_or_trusted_is_explained(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    kernel = fresh_kernel(monkeypatch, interpreted=False)
    monkeypatch.setattr(kernel, "fused_newton_schulz", no_compiler)
    monkeypatch.setattr(backend, "why_no_kernel", lambda device: None)
    with pytest.raises(UserError, match="C compiler.*ns_backend=torch"):
        newton_schulz(torch.ones(2, 2), backend="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(UserError, match="bfloat16"):
        newton_schulz(torch.ones(2, 2), backend="triton", dtype="bfloat16")


SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 120: 101_376}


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
    dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", os.fspath(folder / "kernel.cubin")]
    if triton.__version__.startswith("3.9."):  # others allot the registers differently
        assert "STACK:0 " in subprocess.check_output(dump, text=True)  # nothing spills
    ptx = compiled.asm["ptx"]
    assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", ptx)  # 16 bytes a load
    assert not re.search(r"(ld|st)\.global\.b16", ptx)
    return ptx


def uses_tensor_cores(ptx):
    return bool(re.search(r"mma\.sync.*f32\.f16\.f16|wgmma\.mma_async.*f32\.f16\.f16", ptx))


@pytest.mark.parametrize(
    "arch, n", [(86, 256), (120, 256), *((arch, 1024) for arch in SHARED_BYTES)]
)
def test_the_symmetric_kernel_compiles_well(monkeypatch, tmp_path, arch, n):
    kernel = fresh_kernel(monkeypatch, interpreted=False)
    types = dict.fromkeys(["a_ptr", "b_ptr", "addend_ptr", "out_ptr"], "*fp16")
    types |= dict(alpha="fp32", beta="fp32")
    constants = dict(HAS_ADDEND=True, a_col=1, b_col=1)
    tiles = kernel.tiling(n, itemsize=2)
    ptx = compile_for(arch, kernel.symmetric_kernel, tiles, constants, types, tmp_path)
    assert uses_tensor_cores(ptx)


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
    assert uses_tensor_cores(ptx) == (dtype == "fp16")
    assert ".nc" not in ptx  # a load through the read-only cache could miss the program's stores
