"""Count the kernel launches that code would cost on an NVIDIA GPU, without one.

Run the code on the meta device: it takes a GPU's paths, and computes nothing. One torch operation
counts as one launch, except where torch's CUDA code is known to do otherwise.
"""

import math
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from conftest import Operations

from nanokimi import backend

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
RESHAPES = {"_unsafe_view", "squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_"}
COPY_THEN_MULTIPLY = {"addmm", "baddbmm"}

# A launch's arguments hold only so many pointers: these are the lower limits in torch's CUDA code.
FOREACH_TENSORS = {1: 96, 2: 64, 3: 48, 4: 36, 5: 30}  # by the number of lists
FOREACH_CHUNKS = 320
FOREACH_CHUNK_SIZE = 65536
CAT_TENSORS = 64


def count(job):
    with Operations() as operations:
        job()
    return sum(map(launches, operations.seen))


def launches(operation):
    func, args, results = operation.func, operation.args, operation.results
    name = func.overloadpacket.__name__
    is_free = func.is_view or func.namespace == "profiler" or name in ALLOCATIONS | RESHAPES
    if is_free or any(x.is_cpu for x in results):
        return 0
    if name.startswith("_foreach_"):
        lists = [x for x in args if isinstance(x, list | tuple) and x and torch.is_tensor(x[0])]
        return foreach_launches(lists, in_place=not results)
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / CAT_TENSORS)
    return 2 if name in COPY_THEN_MULTIPLY else 1


def foreach_launches(lists, in_place):
    """Lists whose layouts differ fall back to a launch for each tensor."""
    first = lists[0]
    for tensors in zip(*lists):
        layouts = {(x.dtype, x.shape, x.stride()) for x in tensors}
        is_dense = torch.empty_like(tensors[0]).stride() == tensors[0].stride()
        if len(layouts) > 1 or not is_dense or tensors[0].dtype != first[0].dtype:
            return len(first)
    most_tensors = FOREACH_TENSORS[len(lists) if in_place else len(lists) + 1]
    chunks = sum(math.ceil(x.numel() / FOREACH_CHUNK_SIZE) for x in first)
    return max(math.ceil(len(first) / most_tensors), math.ceil(chunks / FOREACH_CHUNKS))


@contextmanager
def stand_in_kernels():
    """Let backend="triton" run on the meta device, with one torch operation for each kernel."""
    stand_ins = SimpleNamespace(
        fused_newton_schulz=lambda G, *_: G.clone(),
        symmetric_product=lambda A, B, **_: torch.bmm(A, B),
    )
    with (
        patch.object(backend, "import_module", lambda _: stand_ins),
        patch.object(backend, "checked_kernel", lambda _, __, *args: backend.kernel(*args)),
    ):
        yield
