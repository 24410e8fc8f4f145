"""The definition of quantisation, in plain tensor code."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import groups
from octavo.torch.library import opaque

E4M3 = torch.float8_e4m3fn
ROW_ALIGNMENT = 16


def allocate(x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool) -> list[Tensor]:
    """Return empty results of `quantize`."""
    *stack, rows, columns = x.shape
    scales = (*stack, cdiv(rows), cdiv(columns)) if format.tiled else (cdiv(columns), *stack, rows)
    return [
        x.new_empty((*stack, rows, cdiv(columns, ROW_ALIGNMENT) * ROW_ALIGNMENT), dtype=E4M3),
        x.new_empty(scales, dtype=torch.float32),
        *([x.new_empty((*stack, cdiv(rows), columns, BLOCK), dtype=E4M3)] if both_axes else []),
    ]


def allocate_blocked(x: Tensor, format: Format, group_sizes: Tensor | None) -> list[Tensor]:
    """Return empty results of `quantize_blocked`. Without sizes, there is one group."""
    rows, columns = x.shape
    blocks = rows // BLOCK + (1 if group_sizes is None else group_sizes.shape[0])
    return [
        x.new_empty(blocks, columns, BLOCK, dtype=E4M3),
        x.new_empty(blocks, cdiv(columns) if format.tiled else columns, dtype=torch.float32),
    ]


@opaque(allocate)
def quantize(x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool) -> list[Tensor]:
    """Quantise x [..., R, C], of any strides, along C. Return contiguous buffers, padded with zeros:

    - data [..., R, C rounded up to 16];
    - scales [ceil(C / 128), ..., R] for 1x128 blocks, or [..., ceil(R / 128), ceil(C / 128)] for tiles;
    - with `both_axes`, which comes only with tiles, the data again as [..., ceil(R / 128), C, 128].

    `group_sizes` comes only with 1x128 blocks of a matrix. Rows past the last group become zeros with scale 1.
    """
    results = allocate(x, format, group_sizes, both_axes)
    rows, columns = x.shape[-2:]
    data, scales = _encode(x if group_sizes is None else groups.live(x, group_sizes), format.block)
    results[0].copy_(data[..., :rows, : results[0].shape[-1]])
    results[1].copy_(scales if format.tiled else scales.movedim(-1, 0))
    if both_axes:
        results[2].copy_(data[..., :columns].unflatten(-2, (cdiv(rows), BLOCK)).mT)
    return results


@opaque(allocate_blocked)
def quantize_blocked(x: Tensor, format: Format, group_sizes: Tensor) -> list[Tensor]:
    """Quantise x [T, C], of any strides, along T, starting a new block at each group. Return contiguous buffers:

    - data [T // 128 + E, C, 128];
    - scales [T // 128 + E, C] for 1x128 blocks, or [T // 128 + E, ceil(C / 128)] for tiles.

    Padding and spare blocks are zeros, and a block of only zeros has scale 1.
    """
    results = allocate_blocked(x, format, group_sizes)
    data, scales = _encode(groups.blocks(group_sizes, x.shape[0]).gather(x), format.block[::-1])
    results[0].copy_(data[..., : x.shape[1]].mT)
    results[1].copy_(scales[:, 0])
    return results


def emulate(x: Tensor, format: Format, axis: int = -1, group_sizes: Tensor | None = None) -> Tensor:
    """Return in fp32 what x [..., R, C] dequantises to, with blocks along axis -1, or along -2 in optional groups."""
    if group_sizes is not None:
        blocks = groups.blocks(group_sizes, x.shape[0])
        return blocks.scatter(emulate(blocks.gather(x), format, axis))
    values, scales = _scale(x, format.block if axis == -1 else format.block[::-1])
    # Adding 1.5 * 2^23 steps makes fp32 round to whole steps, several times faster on a CPU than two casts. E4M3's
    # step is 2^-3 of a value's power of two, and at least 2^-9.
    shift = (values.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**-6).mul_(1.5 * 2**20)
    return _join(values.add_(shift).sub_(shift).mul_(scales))[..., : x.shape[-2], : x.shape[-1]]


def _encode(x: Tensor, block: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return E4M3 data, padded to whole blocks, and scales."""
    values, scales = _scale(x, block)
    # A NaN's sign depends on the hardware, so the byte is set by hand.
    codes = values.to(E4M3).view(torch.uint8).masked_fill_(scales.isnan(), 0x7F)
    return _join(codes).view(E4M3), scales[..., 0, :, 0]


def _scale(x: Tensor, block: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Return x / scales as [..., row blocks, block rows, column blocks, block columns], and scales to match."""
    (rows, columns), (height, width) = x.shape[-2:], block
    if rows % height or columns % width:
        x = F.pad(x, (0, -columns % width, 0, -rows % height))
    x = x.float().reshape(*x.shape[:-2], cdiv(rows, height), height, cdiv(columns, width), width)
    amax = x.abs().amax((-3, -1), keepdim=True)
    # 448 is 1.75 * 2^8, so the exponent goes up by one exactly when amax's mantissa is over 1.75.
    exponent = (((amax.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_(min=1)
    scales = (exponent << 23).view(torch.float32).masked_fill_(amax == 0, 1).masked_fill_(~amax.isfinite(), math.nan)
    return x / scales, scales


def _join(blocks: Tensor) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)
