"""Choose between the Triton kernel and torch for a batch of matrices, by trying both."""

import os
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

Product = Callable[..., Tensor]

winners: dict[tuple, Product] = {}


def why_no_kernel(device: torch.device) -> str | None:
    if find_spec("triton") is None:
        return "Triton is not installed (it exists for Linux only)"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return why_no_interpreter()
    if device.type != "cuda":
        return f"it needs an NVIDIA GPU, and the device is {device.type}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs Ampere or newer, and {torch.cuda.get_device_name(device)} is older"
    return None


def why_no_interpreter() -> str | None:
    import triton

    if TorchVersion(triton.__version__) < "3.7" and TorchVersion(np.__version__) >= "2.4":
        return f"the interpreter of Triton {triton.__version__} needs a numpy older than 2.4"
    return None


def choose(backend: str, X: Tensor, trial: Callable[[Product], Tensor], plain: Product) -> Product:
    """The product to use on X. `trial` runs the whole iteration with the one that it is given."""
    key = (backend, X.device, X.dtype, X.shape, X.stride())
    if key not in winners:
        reason = "it has no float64" if X.dtype == torch.float64 else why_no_kernel(X.device)
        if backend == "triton":
            if reason:
                raise RuntimeError(f"the Triton kernel cannot run: {reason}")
            from nanokimi.kernel import symmetric_product

            winners[key] = symmetric_product
        elif reason:
            winners[key] = plain
        elif X.any() and X.isfinite().all():
            winners[key] = race(trial, plain, X)
        else:  # zeros, as in the first step after a zero initialisation, would prove nothing
            return plain
    return winners[key]


def race(trial: Callable[[Product], Tensor], plain: Product, X: Tensor) -> Product:
    expected = trial(plain).float()
    try:  # Triton needs a C compiler at its first launch, so only running it proves anything
        from nanokimi.kernel import symmetric_product

        error = float((trial(symmetric_product) - expected).norm() / expected.norm())
        # The iteration magnifies fp16 rounding in a gradient's weakest directions, by hundreds.
        if not error < 0.15:
            raise ArithmeticError(f"it differs from torch by {error:.0%}")
    except Exception as error:
        warnings.warn(f"not using the Triton kernel for {tuple(X.shape)}: {error}", stacklevel=2)
        return plain

    def seconds(product: Product) -> float:
        start = time.perf_counter()
        trial(product)[0, 0, 0].item()  # reading a value waits for the GPU
        return time.perf_counter() - start

    kernel_times, torch_times = zip(
        *[(seconds(symmetric_product), seconds(plain)) for _ in range(5)]
    )
    clearly_faster = min(kernel_times) < 0.97 * min(torch_times)
    return symmetric_product if clearly_faster else plain
