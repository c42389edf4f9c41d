"""Choose the device and the precision, and say in one line when they are not the best."""

import ctypes
import math
import os
import platform
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from nanokimi.errors import UserError
from nanokimi.notes import note

GET_CUDA = "this torch is CPU-only; https://pytorch.org/get-started has the CUDA build's command"
M_TRIM_THRESHOLD = -1  # the numbers of two options of glibc's malloc
M_MMAP_THRESHOLD = -3
MKL_FUNCTIONS = (
    "acos", "asin", "atan", "cos", "erf", "erfc", "erfinv", "exp", "log", "log10", "log2", "sin",
    "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
# torch's words, on GPUs, on Linux and on Windows.
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
NO_COMPILER = ("C compiler", "C++ compiler", "Compiler: cl", "working triton installation")


def pick_device(name: str) -> torch.device:
    # Before torch 2.13, on an Apple GPU attention can see ahead, and sorting is not stable.
    has_mps = torch.backends.mps.is_available()
    if name == "auto":
        name = "mps" if has_mps and torch.__version__ >= "2.13" else "cpu"
        if torch.cuda.device_count():
            if reason := why_unusable(torch.device("cuda")):
                note(f"using the {name}: {reason}")
            else:
                name = "cuda"
        elif shutil.which("nvidia-smi") and not torch.version.cuda:
            note(f"there is an NVIDIA card, but {GET_CUDA}")
    kind, _, index = name.partition(":")
    counts = {"cpu": 1, "mps": int(has_mps), "cuda": torch.cuda.device_count()}
    if kind not in counts or not (index or "0").isdecimal():
        raise UserError(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= counts[kind]:
        is_cpu_build = kind == "cuda" and not torch.version.cuda
        why = GET_CUDA if is_cpu_build else f"torch finds {counts[kind]}"
        raise UserError(f"device={name} is not available: {why}")
    device = torch.device(kind, int(index)) if index else torch.device(kind)
    if kind == "cuda" and (reason := why_unusable(device)):
        raise UserError(f"device={name} is not available: {reason}")
    warm_up_vector_math()
    return device


def why_unusable(device: torch.device) -> str | None:
    """torch also lists a card that it has no kernels for. Only running one tells."""
    if device.index is None:  # under torchrun, each rank tries its own
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        device = torch.device("cuda", index)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own runs to many lines
            torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        reason = str(error).strip().partition("\n")[0]
        return (
            f"torch {torch.__version__} cannot use this NVIDIA card ({reason}). It may need a "
            "newer driver, or a build for an older CUDA from https://pytorch.org/get-started"
        )
    return None


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    # is_bf16_supported() counts emulation, so ask for the generation instead.
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        if name != "float16" and not has_tensor_cores(device):  # without them, fp16 is slow
            name = "float32"
        elif name != "float32":
            name = "float16"
        how = "float16 with loss scaling" if name == "float16" else name
        note(f"{device_name(device)} is older than Ampere: using {how} and the torch back end")
    elif name == "auto":  # on most CPUs, half precision is many times slower
        name = "bfloat16" if device.type == "cuda" else "float32"
    elif device.type == "mps" and name != "float32" and torch.__version__ < "2.13":
        # pytorch/pytorch#195910
        note(f"using float32: before torch 2.13, attention in {name} sees ahead on an Apple GPU")
        name = "float32"
    return getattr(torch, name)


def warm_up_vector_math() -> None:
    """If several threads make a process's first call of one of MKL's functions together, one may
    get a low-precision version (pytorch/pytorch#188792), and a resumed run would not repeat an
    unbroken one. A single number is computed on one thread."""
    for dtype in (torch.float32, torch.float64):
        number = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in MKL_FUNCTIONS:
            getattr(torch, name)(number)


def keep_freed_memory() -> None:
    """glibc returns large freed blocks to the system, and every step faults them in again.

    This changes the whole process, so the commands call it and the library does not.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**30)
        mallopt(M_MMAP_THRESHOLD, 2**25)


@contextmanager
def explaining_failures(device: torch.device, how_to_shrink: str) -> Iterator[None]:
    """A message in place of a traceback, where the machine is at fault and not the code."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        text = str(error).strip()
        if isinstance(error, MemoryError) or any(words in text for words in OUT_OF_MEMORY):
            raise UserError(f"out of memory on the {device}: {how_to_shrink}") from None
        if any(words in text for words in NO_COMPILER):
            reason = text.splitlines()[0]
            raise UserError(f"{reason}\nUse --compile=false --ns_backend=torch instead") from None
        raise


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu, {torch.get_num_threads()} threads" if device.type == "cpu" else "Apple GPU"


def synchronize(device: torch.device) -> None:
    """Wait for a GPU to finish, as one must before reading the clock."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def relative_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over that of what was expected, on whichever devices they are."""
    expected = expected.detach().cpu().double()
    difference = found.detach().cpu().double() - expected
    return float(difference.norm() / expected.norm().clamp(min=1e-30))


def total_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [math.inf]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):  # a container's limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def has_tensor_cores(device: torch.device) -> bool:
    """Before Ampere only the name tells: a GTX 1660 has an RTX 2060's capability, and none."""
    if torch.cuda.get_device_capability(device) >= (8, 0):
        return True
    name = torch.cuda.get_device_name(device)
    return any(model in name for model in ("RTX", "V100", "TITAN V", "Tesla T4"))
