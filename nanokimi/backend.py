"""The seam to the Triton kernels, which must agree with optimizer.py before they replace it."""

import os
import sys
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from nanokimi.device import relative_error
from nanokimi.errors import UserError
from nanokimi.notes import note

Triples = list[tuple[float, float, float]]  # (a, b, c) for each step
Iterate = Callable[[Tensor, Triples, float, torch.dtype], Tensor]  # such as optimizer.iterate
Product = Callable[..., Tensor]  # alpha A B + beta addend, known to be symmetric

# The fused kernel gives a matrix to one multiprocessor, so its time grows with the cube of the
# shorter side while the rest of the card may idle. Above this side, launch a kernel a product.
MAX_FUSED_SIDE = 192
MAX_FUSED_LENGTH = 2**20  # the longer side; the kernel's offsets within a matrix have 32 bits

agreed: set[tuple] = set()  # each `iterate`, with the kinds of stack that the kernel got right
refused: dict[Iterate, str] = {}  # with the reason, which holds for every shape


class KernelUnavailable(UserError, RuntimeError):
    """backend="triton" was asked for by name, and cannot run here."""


def kernel_or(iterate: Iterate, backend: str, device: torch.device) -> Iterate:
    if backend == "torch" or (backend == "auto" and not is_default_on(device)):
        return iterate
    return partial(checked_kernel, iterate, backend)


@cache
def is_default_on(device: torch.device) -> bool:
    return device.type == "cuda" and not why_no_kernel(device)


def can_launch(device: torch.device) -> bool:
    if not is_default_on(device):
        return False
    try:
        kernel(torch.ones(1, 2, 2, device=device), [(1.0, 0.0, 0.0)], 1.0, torch.float32)
    except Exception:
        return False
    return True


def checked_kernel(
    iterate: Iterate, backend: str, G: Tensor, triples: Triples, eps: float, dtype: torch.dtype
) -> Tensor:
    kind = (iterate, len(G) > 1, G.shape[1:], G.dtype, G.device, tuple(triples), dtype)
    if kind in agreed:
        return kernel(G, triples, eps, dtype)
    if reason := why_not_in(dtype) or why_no_kernel(G.device):
        return instead(iterate, backend, reason)(G, triples, eps, dtype)
    if iterate not in refused:
        if not (G.any() and G.isfinite().all()):  # as behind a zero initialisation: no proof yet
            return iterate(G, triples, eps, dtype)
        reason = why_it_differs(iterate, G, triples, eps, dtype)
        if not reason:
            agreed.add(kind)
            return kernel(G, triples, eps, dtype)
        agreed.clear()
        refused[iterate] = reason
        if backend == "auto":
            note(f"not using the Triton kernel: {reason}")
    return instead(iterate, backend, refused[iterate])(G, triples, eps, dtype)


def instead(iterate: Iterate, backend: str, reason: str) -> Iterate:
    if backend == "triton":
        raise KernelUnavailable(f"the Triton kernel cannot run: {reason}. Use --ns_backend=torch")
    return iterate


def why_it_differs(
    iterate: Iterate, G: Tensor, triples: Triples, eps: float, dtype: torch.dtype
) -> str | None:
    # In float64, rounding hides no edit. That is slow on a GPU, so two matrices stand for all.
    largest = G.abs().amax((1, 2)).argsort(descending=True)[:2]
    two = G[largest].double()
    exact = iterate(two, triples, eps, torch.float64)
    if not relative_error(by_products(two, triples, eps, two.dtype, torch_product), exact) < 1e-7:
        return "Newton-Schulz is edited, so it runs as written"
    try:  # Triton needs a C compiler at its first launch, so only running it proves anything
        error = relative_error(kernel(G, triples, eps, dtype)[largest], exact)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        return str(failure).strip().partition("\n")[0]
    # The iteration magnifies rounding in a gradient's weakest directions, torch's as well.
    torchs_error = relative_error(iterate(two, triples, eps, dtype), exact)
    return None if error < 0.02 + 2 * torchs_error else f"it differs from torch by {error:.0%}"


def kernel(G: Tensor, triples: Triples, eps: float, dtype: torch.dtype) -> Tensor:
    kernels = import_module("nanokimi.kernel")  # which imports Triton
    _, rows, cols = G.shape
    if min(rows, cols) <= MAX_FUSED_SIDE and max(rows, cols) <= MAX_FUSED_LENGTH:
        return kernels.fused_newton_schulz(G, triples, eps, dtype)
    return by_products(G, triples, eps, dtype, kernels.symmetric_product)


def by_products(
    G: Tensor, triples: Triples, eps: float, dtype: torch.dtype, product: Product
) -> Tensor:
    """The unedited loop of optimizer.py, with each sum folded into a product."""
    X = G.to(torch.promote_types(G.dtype, torch.float32))
    X = X / X.abs().amax((1, 2), keepdim=True).clamp(min=max(eps, torch.finfo(X.dtype).tiny))
    X = (X / torch.linalg.matrix_norm(X, keepdim=True).clamp(min=1)).to(dtype)
    tall = X.size(1) > X.size(2)
    if tall:
        X = X.mT
    for a, b, c in triples:
        A = product(X, X.mT)  # X X^T
        B = product(A, A, alpha=c, addend=A, beta=b)  # b A + c A^2
        X = torch.baddbmm(X, B, X, beta=a)  # a X + B X
    return X.mT if tall else X


def torch_product(
    A: Tensor, B: Tensor, alpha: float = 1.0, addend: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    return A @ B if addend is None else torch.baddbmm(addend, A, B, alpha=alpha, beta=beta)


def why_no_kernel(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return why_no_triton()
    if os.environ.get("TRITON_INTERPRET") == "1":
        return why_no_interpreter()
    if device.type != "cuda":
        return f"it needs an NVIDIA GPU, and the device is {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs Ampere or newer, and {torch.cuda.get_device_name(device)} is older"
    return None


def why_no_triton() -> str:
    if sys.platform == "darwin":
        return "Triton is not installed, and does not exist for macOS"
    if sys.platform == "win32":
        return "Triton is not installed (pip install triton-windows, as in docs/scaling.md)"
    return "Triton is not installed (pip install triton)"


def why_no_interpreter() -> str | None:
    import triton

    if TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        return f"the interpreter of Triton {triton.__version__} needs a numpy older than 2.4"
    return None


def why_not_in(dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "it has no float64"
    if dtype == torch.bfloat16 and os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter gets bfloat16 products wrong"
    return None
