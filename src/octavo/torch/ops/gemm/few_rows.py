"""The Hopper GEMM of a few rows by MX or NVFP4 weights, which it reads once and never unpacks in memory."""

import math

from torch import Tensor

from octavo.hopper import few_rows as kernels
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.quantized import Quantized


def fits(a: Tensor | Quantized, b: Tensor | Quantized, group_sizes: Tensor | None = None) -> bool:
    """Whether `multiply` takes b, and is the fastest way for this many rows. Groups count by their mean size."""
    if not isinstance(b, Quantized) or b.group_sizes is not None or not kernels.decodes(b.format):
        return False
    # Tiles may have been quantised along N, and then FP4 is packed along it.
    if a.ndim != 2 or b.ndim != (2 if group_sizes is None else 3) or (b.format.packed and b.axis != -2):
        return False
    if b.tensor_scale is not None and b.tensor_scale.shape[-2:] != (1, 1):
        return False
    if b.ndim == 3 and len(b.data) > 1 and not b.data.stride(0):
        return False
    return a.shape[0] <= kernels.MAX_ROWS * math.prod(b.shape[:-2])


def multiply(
    context: Context,
    a: Operand,
    b: Quantized,
    groups: Groups | None,
    bias: Tensor | None,
    out: Tensor,
    alpha: float,
    beta: float,
    max_sms: int | None,
) -> None:
    """Set out = alpha * a b^T + beta * out + bias, for BF16 a [M, K] and b [N, K] or [E, N, K], in rows along K."""
    factors: Array | None = None
    if b.tensor_scale is not None:
        stack = bridge.stack(b.tensor_scale)
        factors = stack.view(stack.shape[:1], stack.strides[:1])
    weights = kernels.Weights(bridge.stack(b.data), bridge.stack(b.scales), b.format, factors)
    row_factors = a.scales.view((a.lines,), a.scales.strides[1:2]) if a.scales.pointer else None
    kernels.multiply(
        context, a.data.at(0), weights, bridge.array(out), groups, bridge.optional(bias), row_factors,
        alpha=alpha, beta=beta, max_sms=max_sms,
    )  # fmt: skip
