"""The Triton kernel: alpha A B + beta addend for a batch, when the result is symmetric.

Every product of the Newton-Schulz iteration but one has a symmetric result. So only the tiles
on and below the diagonal are computed, and each is stored twice: about half the arithmetic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def symmetric_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as its own
    a_ptr, b_ptr, addend_ptr, out_ptr, alpha, beta, n, k,
    a_batch, a_row, a_col, b_batch, b_row, b_col,  # strides; addend and out are contiguous
    HAS_ADDEND: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # One program for each tile (i, j) of each matrix. Those above the diagonal leave at once.
    tiles = (n + TILE - 1) // TILE
    program = tl.program_id(0).to(tl.int64)  # a batch can hold more than 2^31 elements
    matrix, i, j = program // (tiles * tiles), program // tiles % tiles, program % tiles
    if j > i:
        return
    rows, cols = i * TILE + tl.arange(0, TILE), j * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, DEPTH)

    a_ptrs = a_ptr + matrix * a_batch + rows[:, None] * a_row + inner[None, :] * a_col
    b_ptrs = b_ptr + matrix * b_batch + inner[:, None] * b_row + cols[None, :] * b_col
    tile = tl.full((TILE, TILE), 0, tl.float32)
    for done in range(0, k, DEPTH):  # the masks trim tiles that hang over an edge
        a = tl.load(a_ptrs, (rows[:, None] < n) & (inner[None, :] < k - done), other=0.0)
        b = tl.load(b_ptrs, (inner[:, None] < k - done) & (cols[None, :] < n), other=0.0)
        tile = tl.dot(a, b, tile, input_precision="ieee")
        a_ptrs += DEPTH * a_col
        b_ptrs += DEPTH * b_row

    inside = (rows[:, None] < n) & (cols[None, :] < n)
    lower = matrix * n * n + rows[:, None] * n + cols[None, :]
    tile *= alpha
    if HAS_ADDEND:
        tile += beta * tl.load(addend_ptr + lower, inside).to(tl.float32)
    result = tile.to(out_ptr.dtype.element_ty)
    if i == j:  # its own mirror image: make it exactly so, and write it once
        result = tl.where(rows[:, None] >= cols[None, :], result, tl.trans(result))
    else:
        upper = matrix * n * n + cols[:, None] * n + rows[None, :]
        tl.store(out_ptr + upper, tl.trans(result), tl.trans(inside))
    tl.store(out_ptr + lower, result, inside)


def tiling(n: int, itemsize: int) -> dict[str, int]:
    """A rule, since autotuning takes minutes. All fit the 99 KB of shared memory of an RTX 30."""
    tile = 128 if n >= 768 and itemsize == 2 else 64
    return dict(TILE=tile, DEPTH=128 // itemsize, num_warps=tile // 16, num_stages=3)


def symmetric_product(
    A: Tensor, B: Tensor, alpha: float = 1.0, addend: Tensor | None = None, beta: float = 1.0
) -> Tensor:
    """A is (batch, n, k) and B is (batch, k, n), with any strides."""
    batch, n, k = A.shape
    out = A.new_empty(batch, n, n)
    tiles = tiling(n, A.element_size())
    grid = (batch * triton.cdiv(n, tiles["TILE"]) ** 2,)
    with torch.cuda.device_of(A):
        symmetric_kernel[grid](
            A, B, out if addend is None else addend.contiguous(), out, float(alpha), float(beta),
            n, k, *A.stride(), *B.stride(), HAS_ADDEND=addend is not None, **tiles,
        )  # fmt: skip
    return out
