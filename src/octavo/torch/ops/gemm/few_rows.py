"""The Hopper GEMM of a few BF16 rows by MX or NVFP4 weights, which it reads once and never unpacks in memory."""

import torch
from torch import Tensor

from octavo.hopper import few_rows as kernels
from octavo.hopper.arrays import Array, Context, round_up
from octavo.torch import bridge
from octavo.torch.quantized import Quantized, assemble

# Each 32 rows decode the weights again, so with more than this it pays to decode them once.
MAX_ROWS = 64


def fits(a: Tensor | Quantized, b: Tensor | Quantized, group_sizes: Tensor | None = None) -> bool:
    """Whether `gemm` takes these operands, and is the fastest way. Groups count by their mean size."""
    if not isinstance(a, Tensor) or not isinstance(b, Quantized) or a.dtype != torch.bfloat16:
        return False
    if b.ndim != (2 if group_sizes is None else 3) or b.rows is not None or not kernels.decodes(b.format):
        return False
    # Tiles may have been quantised along N, and then FP4 is packed along it.
    along_k = b.axis == -2 or not b.format.packed
    matrices = 1 if group_sizes is None else b.shape[0]
    return along_k and b.shape[-1] > 0 and 0 < a.numel() <= MAX_ROWS * matrices * a.shape[-1]


def gemm(
    a: Tensor,
    b: Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    alpha: float,
    beta: float,
    a_scale: Tensor | None = None,
    max_sms: int | None = None,
) -> None:
    """Set out = alpha * a @ b + beta * out + bias, for operands that `fits` allows but with any number of rows.

    `a_scale` is a further fp32 factor on `a`, of one element or of one for each row. Operands are copied unless K is
    contiguous and their rows start on multiples of 16 bytes.
    """
    rows, target = (a, out) if a.ndim == 2 else (a.flatten(0, -2), out.flatten(0, -2))
    if not _readable(b.data, -2):
        data = _aligned(b.data.view(torch.uint8).mT).view(b.data.dtype).mT
        b = assemble(data, b.scales, None, None, b.format, b.axis, b.dtype, None, b.odd, b.tensor_scale)
    rows = rows if _readable(rows, -1) else _aligned(rows)
    factors = None if a_scale is None else a_scale.reshape(-1).expand(len(rows))
    bridge.launch(sequence, target, rows, b, group_sizes, bias, alpha, beta, factors, max_sms)
    # Flattening copies where strides cannot express it.
    if target.data_ptr() != out.data_ptr():
        out.copy_(target.view(out.shape))


def sequence(
    context: Context,
    out: Tensor,
    a: Tensor,
    b: Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    row_factors: Tensor | None = None,
    max_sms: int | None = None,
) -> None:
    """Launch a [M, K] @ b [K, N] or [E, K, N], whose rows along K are aligned."""
    factors: Array | None = None
    if b.tensor_scale is not None:
        stack = bridge.stack(b.tensor_scale)
        factors = stack.view(stack.shape[:1], stack.strides[:1])
    weights = kernels.Weights(bridge.stack(b.data).mT, bridge.stack(b.scales).mT, b.format, factors)
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, len(a))
    kernels.multiply(
        context, bridge.array(a), weights, bridge.array(out), groups, bridge.optional(bias),
        bridge.optional(row_factors), alpha=alpha, beta=beta, max_sms=max_sms,
    )  # fmt: skip


def _readable(x: Tensor, axis: int) -> bool:
    """Whether TMA can read x with `axis` innermost. Broadcast operands count as unreadable."""
    array = bridge.array(x) if axis == -1 else bridge.array(x).mT
    return array.in_vectors() and all(size == 1 or step for size, step in zip(array.shape, array.strides, strict=True))


def _aligned(x: Tensor) -> Tensor:
    *others, length = x.shape
    return x.new_empty(*others, round_up(length, 16))[..., :length].copy_(x)
