"""The definition of a GEMM. It also serves unquantised operands, with PyTorch's own kernels where they fit."""

import math

import torch
from torch import Tensor

from octavo.torch import groups
from octavo.torch.library import opaque
from octavo.torch.ops.gemm.products import product
from octavo.torch.quantized import Quantized


@opaque(lambda *_: None, mutates="out")
def gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    alpha: float,
    beta: float,
    fast_accumulation: bool,
) -> None:
    """Set out = alpha * a @ b + beta * out + bias in fp32, rounded once. If beta is 0, `out` is not read.

    - Dense, without `group_sizes`: [..., M, K] @ [K, N] or [..., K, N], with bias [N].
    - Ragged M: [T, K] @ [E, K, N], with bias [E, N]. Rows past the last group get beta * out alone. `a` has the
      blocked layout if it is tiled.
    - Ragged K: [M, T] @ [T, N] -> [E, M, N], with bias [E, N]. Quantised operands have the blocked layout.

    Every tensor may have any strides, and any size may be zero. If an operand carries other sizes than `group_sizes`,
    the result is NaN. Other backends get only two `Quantized` operands.
    """
    if isinstance(a, Tensor) and isinstance(b, Tensor) and bias is None and alpha == 1 and beta == 0:
        native = _native(a, b, group_sizes) if a.is_cuda and a.dtype == b.dtype == out.dtype else None
        if native is not None:
            out.copy_(native)
            return
    result = product(values(a), values(b), group_sizes)
    if alpha != 1:
        result *= alpha
    if beta != 0:
        result += beta * out.float()
    if bias is not None:
        result += broadcast(bias, group_sizes, result)
    if group_sizes is not None:
        result = spoil_if_regrouped(result, group_sizes, a.shape[1 if b.ndim == 2 else 0], a, b)
    out.copy_(result)


def values(operand: Tensor | Quantized) -> Tensor:
    return operand.dequantize(torch.float32) if isinstance(operand, Quantized) else operand


def broadcast(bias: Tensor, group_sizes: Tensor | None, result: Tensor) -> Tensor:
    """Return the bias in a shape that adds to `result`."""
    if group_sizes is None:
        return bias
    return groups.per_row(bias, group_sizes, len(result)) if result.ndim == 2 else bias[:, None]


def spoil_if_regrouped(result: Tensor, group_sizes: Tensor, rows: int, *operands: Tensor | Quantized | None) -> Tensor:
    """Fill `result` with NaN if an operand was quantised in other groups: a device cannot raise."""
    for q in operands:
        if isinstance(q, Quantized) and q.group_sizes is not None:
            differs = groups.offsets(q.group_sizes, rows) != groups.offsets(group_sizes, rows)
            result.masked_fill_(differs.any(), math.nan)
    return result


def _native(a: Tensor, b: Tensor, group_sizes: Tensor | None) -> Tensor | None:
    """Return the product from one CUDA kernel in the operands' dtype, or None if PyTorch has none for them."""
    if group_sizes is None:
        with torch.autocast("cuda", enabled=False):
            return a @ b
    # Elsewhere than on Hopper and Blackwell, PyTorch loops over groups on the host.
    if a.dtype != torch.bfloat16 or torch.cuda.get_device_capability(a.device)[0] not in (9, 10):
        return None
    ragged_k = b.ndim == 2
    rows = a.mT if ragged_k else a
    if not (0 < len(group_sizes) < 1024 and _aligned(rows) and (_aligned(b) or (not ragged_k and _aligned(b.mT)))):
        return None
    if b.shape[-1] % 8:
        return None
    bounds = groups.offsets(group_sizes, len(rows))
    result = torch._grouped_mm(a, b, bounds[1:].int())
    # The kernel leaves empty groups and the rows past the last group unwritten.
    if ragged_k:
        return result.masked_fill_((bounds.diff() == 0)[:, None, None], 0)
    return groups.live(result, group_sizes)


def _aligned(x: Tensor) -> bool:
    return min(x.shape) > 1 and x.is_contiguous() and x.shape[-1] % 8 == 0 and x.data_ptr() % 16 == 0
