"""The public quantiser."""

import torch
from torch import Tensor

from octavo.formats import FP8_TILE, Format, cdiv
from octavo.torch import backends, checks
from octavo.torch.ops import arguments
from octavo.torch.ops.quantize import hopper, reference
from octavo.torch.quantized import Quantized, assemble

_BACKENDS = {"hopper": hopper, "reference": reference}


def quantize(
    x: Tensor,
    format: str | Format = "fp8_block",
    axis: int = -1,
    group_sizes: Tensor | None = None,
    *,
    both_axes: bool = False,
) -> Quantized:
    """Quantise `x` in blocks along `axis`, which should be the one that a GEMM will reduce. No gradient flows.

    Args:
        x: BF16, FP16 or FP32, of any shape and strides. Each trailing matrix is quantised on its own.
        format: "fp8_block", "fp8_tile", "fp8_tensor", "fp8_row", "mxfp8", "mxfp4", "nvfp4" or a `Format`.
        axis: for tiles, one of the last two; it picks the layout in memory, and either can be reduced.
        group_sizes: [E], for x [T, C]. Blocks restart at each group of rows, and rows past the last become zeros.
        both_axes: for fp8_tile, keeps a second copy of the data, so that a GEMM over either axis needs no transpose.
    """
    format = Format.named(format)
    checks.tensor("x", x)
    checks.dimensions("x", x.shape, "[..., C]", 1)
    axis = checks.axis(axis, x.ndim, format)
    if both_axes and (format.key != FP8_TILE.key or group_sizes is not None):
        raise ValueError("both_axes needs the format fp8_tile and no group_sizes")
    if group_sizes is not None:
        checks.tensor("group_sizes", group_sizes, checks.INTEGERS)
    backend = _BACKENDS[backends.choose(x.device, checks.any_empty(x, group_sizes), backends.unserved(format.key))]
    if x.requires_grad:
        x = x.detach()

    if group_sizes is not None:
        checks.dimensions("x", x.shape, "[T, C] with group_sizes", 2, 2)
        # A copy, because the layout stays what it is when the caller reuses the buffer.
        group_sizes = arguments.sizes(group_sizes, None, x.shape[0], x.device)
        group_sizes = group_sizes.clone(memory_format=torch.contiguous_format)
        if format.tiled or axis == -2:
            data, scales, *outer = backend.quantize_blocked(x, format, group_sizes)
            return assemble(data, scales, group_sizes, None, format, -2, x.dtype, x.shape[0], False, *outer)

    matrices = x[None] if x.ndim == 1 else x if axis == -1 else x.movedim(axis, -1)
    data, scales, *extra = backend.quantize(matrices, format, group_sizes, bool(both_axes))
    across, extra = (extra[0], []) if both_axes else (None, extra)
    length, odd = matrices.shape[-1], False
    if format.packed and length % 2:
        odd = True
    data = data[..., : cdiv(length, 2) if format.packed else length]
    if not format.tiled:
        scales = scales.movedim(0, -1)
    buffers = [data, scales, *extra]
    if x.ndim == 1:
        buffers = [buffer[0] for buffer in buffers]
    elif axis != -1:
        buffers = [buffer.movedim(-1, axis) for buffer in buffers]
    data, scales, *outer = buffers
    return assemble(data, scales, group_sizes, across, format, axis, x.dtype, None, odd, *outer)
