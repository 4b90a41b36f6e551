"""A batched matmul in Triton, fused with a layer's casts, bias, ReLU, ReLU backward and bias gradient.

A single run's update is bound by kernel launches, and a population's by memory bandwidth. In both cases a
matmul followed by a separate bias and ReLU kernel takes nearly twice as long as this kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _compute_matmul_tile(  # type: ignore[no-untyped-def]
    left, right, bias, gate, out, row_sum,
    left_strides, right_strides, bias_strides, gate_strides,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, RELU: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    # If `row_sum` is requested, one extra row of tiles computes it.
    tiles_m: tl.constexpr = (M + TILE_M - 1) // TILE_M + (row_sum is not None)
    tiles_n: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tile = tl.program_id(0)
    matrix = (tile // (tiles_m * tiles_n)).to(tl.int64)
    first_row = tile // tiles_n % tiles_m * TILE_M
    m = first_row + tl.arange(0, TILE_M)[:, None]
    n = tile % tiles_n * TILE_N + tl.arange(0, TILE_N)[None, :]
    k = tl.arange(0, TILE_K)
    left += matrix * left_strides[0] + m * left_strides[1] + k[None, :] * left_strides[2]
    right += matrix * right_strides[0] + k[:, None] * right_strides[1] + n * right_strides[2]

    if row_sum is not None:  # noqa: SIM102  # evaluated at compile time, unlike the inner condition
        if first_row >= M:
            rows = tl.zeros((TILE_K, TILE_N), tl.float32)
            for start in tl.range(0, K, TILE_K, loop_unroll_factor=4):
                rows += tl.load(right + start * right_strides[1], (start + k[:, None] < K) & (n < N), 0.0)
            tl.store(row_sum + matrix * N + n, tl.sum(rows, 0, keep_dims=True), n < N)
            return

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for start in range(0, K, TILE_K):
        a = tl.load(left + start * left_strides[2], (m < M) & (start + k[None, :] < K), 0.0)
        b = tl.load(right + start * right_strides[1], (start + k[:, None] < K) & (n < N), 0.0)
        if a.dtype == b.dtype:
            # "bf16x6" reaches float32 accuracy with six bfloat16 products, which run on the tensor cores.
            total = tl.dot(a, b, total, input_precision="bf16x6" if a.dtype == tl.float32 else None)
        else:
            # The bfloat16 operand has 8 significant bits, so two bfloat16 terms suffice for the float32 one.
            a_high, b_high = a.to(tl.bfloat16), b.to(tl.bfloat16)
            total = tl.dot(a_high, b_high, total)
            if a.dtype == tl.float32:
                total = tl.dot((a - a_high).to(tl.bfloat16), b_high, total)
            else:
                total = tl.dot(a_high, (b - b_high).to(tl.bfloat16), total)

    mask = (m < M) & (n < N)
    if bias is not None:
        total += tl.load(bias + matrix * bias_strides[0] + n * bias_strides[2], n < N)
    if RELU:
        total = tl.where(total < 0, 0.0, total)  # unlike tl.maximum, this propagates NaN
    if gate is not None:
        gates = tl.load(gate + matrix * gate_strides[0] + m * gate_strides[1] + n * gate_strides[2], mask)
        total = tl.where(gates <= 0, 0.0, total)
    tl.store(out + matrix * M * N + m * N + n, total, mask)


def _choose_tiling(left: Tensor, right: Tensor) -> dict[str, int]:
    """Choose the largest tiles that still occupy every multiprocessor. The values were tuned on an H100."""
    (matrix_count, m, k), n = left.shape, right.shape[2]
    gpu = torch.cuda.get_device_properties(left.device)

    def fit_tile(size: int, max_size: int) -> int:
        return max(16, min(max_size, triton.next_power_of_2(size)))

    is_bfloat16 = left.dtype == right.dtype == torch.bfloat16
    for max_m, max_n in [(128, 128)] * is_bfloat16 + [(64, 128), (64, 64), (64 if m >= 64 else 16, 32)]:
        tile_m, tile_n = fit_tile(m, max_m), fit_tile(n, max_n)
        tile_count = matrix_count * triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n)
        if is_gpu_full := tile_count >= 0.95 * gpu.multi_processor_count:
            break
    if is_bfloat16 or is_gpu_full:
        tile_k, stages = fit_tile(k, 64), 4 if is_bfloat16 and tile_m * tile_n <= 64 * 64 else 3
    else:  # with so few tiles, only the number of iterations over K matters
        tile_k, stages = fit_tile(k, 256), 2
    stage_bytes = tile_m * left.element_size() + tile_n * right.element_size()
    shared_bytes = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    # Half of the shared memory is reserved for splitting float32 operands into bfloat16 terms.
    while stages * stage_bytes * tile_k > shared_bytes / 2:
        tile_k //= 2
    warps = 8 if tile_m * tile_n == 128 * 128 else 4
    return {"TILE_M": tile_m, "TILE_N": tile_n, "TILE_K": tile_k, "num_warps": warps, "num_stages": stages}


def _allocate_results(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    relu: bool,
    dtype: torch.dtype,
    sum_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Allocate the outputs of `_launch_matmul`. This is also its fake implementation for tracing."""
    matrix_count, m, n = *left.shape[:2], right.shape[2]
    row_sum = [] if sum_dtype is None else [left.new_empty(matrix_count, 1, n, dtype=sum_dtype)]
    return [left.new_empty(matrix_count, m, n, dtype=dtype), *row_sum]


@torch.library.custom_op("antiexplore::fused_matmul", mutates_args=())
def _launch_matmul(
    left: Tensor,
    right: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    relu: bool,
    dtype: torch.dtype,
    sum_dtype: torch.dtype | None,
) -> list[Tensor]:
    """Compute `left @ right + bias`. Each operand is float32 or bfloat16.

    Args:
        left: `[matrices, m, k]`.
        right: `[matrices, k, n]`.
        bias: `[matrices, 1, n]`.
        gate: `[matrices, m, n]`. The result is zeroed where this is not positive, as in ReLU's backward pass.
        relu: Apply ReLU to the result.
        dtype: Data type of the result.
        sum_dtype: If given, also compute `right.sum(1, keepdim=True)` in this data type.

    Returns:
        The result `[matrices, m, n]`, followed by the row sum `[matrices, 1, n]` if it was requested.
    """
    results = _allocate_results(left, right, bias, gate, relu, dtype, sum_dtype)
    (matrix_count, m, k), n = left.shape, right.shape[2]
    tiling = _choose_tiling(left, right)
    row_sum = None if sum_dtype is None else results[1]
    tiles = (triton.cdiv(m, tiling["TILE_M"]) + (row_sum is not None)) * triton.cdiv(n, tiling["TILE_N"])
    strides = [None if tensor is None else tensor.stride() for tensor in (left, right, bias, gate)]
    _compute_matmul_tile[(matrix_count * tiles,)](
        left, right, bias, gate, results[0], row_sum, *strides, m, n, k, relu, **tiling
    )
    return results


_launch_matmul.register_fake(_allocate_results)
fused_matmul = torch.ops.antiexplore.fused_matmul.default
