"""Choose between a Triton kernel and torch for a stack of matrices, by trying both."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from nanokimi.errors import UserError

Product = Callable[..., Tensor]  # a kernel, or the torch code that it stands in for
Triples = list[tuple[float, float, float]]  # (a, b, c) for each step
Trial = Callable[[Product], Tensor]  # runs the whole iteration with the one that it is given

# The fused kernel gives a matrix to one multiprocessor, so its time grows with the cube of the
# shorter side while the rest of the card may idle. Above this side, launch a kernel a product.
MAX_FUSED_SIDE = 192
MAX_FUSED_LENGTH = 2**20  # the longer side; the kernel's offsets within a matrix have 32 bits

chosen: dict[tuple, Product] = {}


class KernelUnavailable(UserError, RuntimeError):
    """backend="triton" was asked for by name, and cannot run here."""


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


def run(
    backend: str,
    plain: Product,
    G: Tensor,
    triples: Triples,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """Newton-Schulz on the stack G: by `plain`, a product at a time, or by the fused kernel."""
    _, rows, cols = G.shape
    if min(rows, cols) > MAX_FUSED_SIDE or max(rows, cols) > MAX_FUSED_LENGTH:
        return plain(G, triples, eps, dtype, backend)  # which comes to `choose` for its products

    key = ("fused", backend, dtype, G.device, G.dtype, G.shape)
    if key not in chosen:
        # Not G itself, which may be zero, or of so low a rank that rounding fills its update.
        generator = torch.Generator().manual_seed(0)  # the run's own random numbers stay put
        sample = torch.randn(G.shape, generator=generator, device="cpu").to(G)

        def trial(candidate: Product) -> Tensor:
            return candidate(sample, triples, eps, dtype)

        reason = why_not_in(dtype) or why_no_kernel(G.device)
        chosen[key] = decide("fused_newton_schulz", backend, trial, plain, reason)
    return chosen[key](G, triples, eps, dtype)


def choose(backend: str, X: Tensor, trial: Trial, plain: Product) -> Product:
    """The symmetric product to use on X: `plain`, or the kernel's."""
    key = (backend, X.device, X.dtype, X.shape, X.stride())
    if key not in chosen:
        reason = why_not_in(X.dtype) or why_no_kernel(X.device)
        will_time = backend == "auto" and not reason
        if will_time and not (X.any() and X.isfinite().all()):
            return plain  # zeros, as after a zero initialisation, would prove nothing
        chosen[key] = decide("symmetric_product", backend, trial, plain, reason)
    return chosen[key]


def decide(name: str, backend: str, trial: Trial, plain: Product, reason: str | None) -> Product:
    """`plain`, or the kernel of this name. A reason says why the kernel cannot run."""
    if backend == "triton":
        return require_kernel(name, trial, reason)
    return plain if reason else faster_of(name, trial, plain)


def load_kernel(name: str) -> Product:
    return getattr(import_module("nanokimi.kernel"), name)


def require_kernel(name: str, trial: Trial, reason: str | None) -> Product:
    """The kernel, or an error that says why not."""
    message = "the Triton kernel cannot run: {}. Use the torch back end (--ns_backend=torch)"
    if reason:
        raise KernelUnavailable(message.format(reason))
    try:
        kernel = load_kernel(name)
        if os.environ.get("TRITON_INTERPRET") != "1":
            trial(kernel)  # Triton needs a C compiler at its first launch
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelUnavailable(message.format(error)) from error
    return kernel


def faster_of(name: str, trial: Trial, plain: Product) -> Product:
    """The kernel if it runs, agrees with `plain` and is clearly faster; otherwise `plain`."""
    expected = trial(plain).float()
    try:  # Triton needs a C compiler at its first launch, so only running it proves anything
        kernel = load_kernel(name)
        difference = float((trial(kernel) - expected).norm() / expected.norm())
    except Exception as error:
        warnings.warn(f"not using the Triton kernel: {error}", stacklevel=2)
        return plain
    # The iteration magnifies rounding in a gradient's weakest directions, by hundreds.
    if not difference < 0.15:
        shape = tuple(expected.shape)
        why = f"it differs from torch by {difference:.0%}"
        warnings.warn(f"not using the Triton kernel for {shape}: {why}", stacklevel=2)
        return plain

    kernel_seconds = []
    plain_seconds = []
    for _ in range(5):
        kernel_seconds.append(seconds(trial, kernel))
        plain_seconds.append(seconds(trial, plain))
    return kernel if min(kernel_seconds) < 0.97 * min(plain_seconds) else plain


def seconds(trial: Trial, candidate: Product) -> float:
    start = time.perf_counter()
    trial(candidate)[0, 0, 0].item()  # reading a value waits for the GPU
    return time.perf_counter() - start
