"""The definition of quantisation, in plain tensor code."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import codes, groups
from octavo.torch.codes import DATA_DTYPES, SCALE_DTYPES
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.scaling import Scaled, scale

E4M3 = torch.float8_e4m3fn
ROW_ALIGNMENT = 16


def allocate(x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool) -> list[Tensor]:
    """Return empty results of `quantize`."""
    (*stack, rows, columns), (across, along) = x.shape, format.block
    scales = (
        (*stack, cdiv(rows, across), cdiv(columns, along)) if format.tiled else (cdiv(columns, along), *stack, rows)
    )
    width = cdiv(columns, ROW_ALIGNMENT * (1 + format.packed)) * ROW_ALIGNMENT
    results = [
        x.new_empty((*stack, rows, width), dtype=DATA_DTYPES[format.element]),
        x.new_empty(scales, dtype=SCALE_DTYPES[format.scale]),
    ]
    if both_axes:
        results.append(x.new_empty((*stack, cdiv(rows), columns, BLOCK), dtype=E4M3))
    if format.scale == "two_level":
        results.append(x.new_empty((*stack, 1 if group_sizes is None else rows, 1), dtype=torch.float32))
    return results


def allocate_blocked(x: Tensor, format: Format, group_sizes: Tensor | None) -> list[Tensor]:
    """Return empty results of `quantize_blocked`. Without sizes, there is one group."""
    (rows, columns), (across, along) = x.shape, format.block
    blocks = rows // BLOCK + (1 if group_sizes is None else group_sizes.shape[0])
    results = [
        x.new_empty(blocks, columns, BLOCK // 2 if format.packed else BLOCK, dtype=DATA_DTYPES[format.element]),
        x.new_empty(blocks, cdiv(columns, across) * (BLOCK // (along or BLOCK)), dtype=SCALE_DTYPES[format.scale]),
    ]
    if format.scale == "two_level":
        results.append(x.new_empty(blocks, 1, 1, dtype=torch.float32))
    return results


@opaque(allocate)
def quantize(x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool) -> list[Tensor]:
    """Quantise x [..., R, C], of any strides, along C. Return contiguous buffers, padded with zeros:

    - data [..., R, C's bytes rounded up to 16];
    - scales [column blocks, ..., R], or [..., row blocks, column blocks] if the format is tiled;
    - with `both_axes`, which comes only with fp8_tile, the data again as [..., ceil(R / 128), C, 128];
    - with two levels of scales, the tensor scale [..., 1, 1], or with `group_sizes` that of each row's group [R, 1].

    `group_sizes` comes only with one-dimensional blocks of a matrix. Rows past the last group count as zeros.
    """
    results = allocate(x, format, group_sizes, both_axes)
    rows, columns = x.shape[-2:]
    if group_sizes is None:
        scaled = scale(x, format)
    else:
        share = functools.partial(groups.maxima, groups.row_groups(group_sizes, rows), len(group_sizes))
        scaled = scale(groups.live(x, group_sizes)[:, None], format, -1, share)
    data, scales = _encode(scaled, format)
    if group_sizes is not None:
        data, scales = data[:, 0], scales[:, 0]
    padding = results[0].shape[-1] * (1 + format.packed) - columns
    results[0].copy_(codes.pack(F.pad(data[..., :rows, :columns], (0, padding)), format))
    results[1].copy_(scales if format.tiled else scales.movedim(-1, 0))
    if both_axes:
        results[2].copy_(data[..., :columns].unflatten(-2, (cdiv(rows), BLOCK)).mT.view(E4M3))
    if scaled.tensor_scale is not None:
        results[2].copy_(scaled.tensor_scale.view(results[2].shape))
    return results


@opaque(allocate_blocked)
def quantize_blocked(x: Tensor, format: Format, group_sizes: Tensor) -> list[Tensor]:
    """Quantise x [T, C], of any strides, along T, starting a new run of 128 rows at each group.

    Return contiguous buffers, in which padding and spare runs count as zeros, and each run repeats a scale that it
    shares with others:

    - data [T // 128 + E, C, bytes of 128 elements];
    - scales [T // 128 + E, blocks across C * blocks along a run];
    - with two levels of scales, the tensor scale [T // 128 + E, 1, 1].
    """
    results = allocate_blocked(x, format, group_sizes)
    scaled = _scale_groups(x, format, -2, groups.blocks(group_sizes, x.shape[0]))
    data, scales = _encode(scaled, format)
    results[0].copy_(codes.pack(data[..., : x.shape[1]].mT, format))
    results[1].copy_(scales.mT.flatten(1))
    if scaled.tensor_scale is not None:
        results[2].copy_(scaled.tensor_scale.flatten(2))
    return results


def emulate(x: Tensor, format: Format, axis: int = -1, group_sizes: Tensor | None = None) -> Tensor:
    """Return in fp32 what x [..., R, C] dequantises to, with blocks along axis -1 or -2, in optional groups of rows.

    Rows past the last group affect no other row.
    """
    if group_sizes is None or (axis == -1 and format.per_line):
        return _rounded(scale(x, format, axis), format)[..., : x.shape[-2], : x.shape[-1]]
    blocks = groups.blocks(group_sizes, x.shape[0])
    return blocks.scatter(_rounded(_scale_groups(x, format, axis, blocks), format)[..., : x.shape[1]])


def _scale_groups(x: Tensor, format: Format, axis: int, blocks: groups.Blocks) -> Scaled:
    return scale(blocks.gather(x), format, axis, functools.partial(groups.maxima, blocks.group, len(blocks.first) - 1))


def _rounded(scaled: Scaled, format: Format) -> Tensor:
    multipliers = codes.multipliers(scaled.scales, scaled.tensor_scale)
    return _join(codes.round_(scaled.values, format.element).mul_(multipliers))


def _encode(scaled: Scaled, format: Format) -> tuple[Tensor, Tensor]:
    """Return a byte for each element, padded to whole blocks, and scales."""
    return _join(codes.encode(scaled.values, format.element)), scaled.scales[..., 0, :, 0]


def _join(blocks: Tensor) -> Tensor:
    return blocks.flatten(-2).flatten(-3, -2)
