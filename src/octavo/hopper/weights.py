"""Weights that a grouped GEMM quantises for itself. weights.cuh describes how."""

from typing import Any

from octavo.formats import BLOCK, cdiv
from octavo.hopper import maxima
from octavo.hopper.arrays import Array
from octavo.hopper.descriptors import tensor_map
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.tiles import BAND, Tile
from octavo.symbols import least

SHARED_BYTES = 80
ON, STEPS, WAVES, PREFETCH, FEW = True, 4, 4, 0, 128


def readable(values: Array) -> bool:
    """Whether the GEMM can quantise these weights, [E, lines, K] or [E, 2, lines, K], and store its results in boxes."""
    if not ON or values.dtype != "bf16" or values.shape[-2] % 8 or not all(values.strides):
        return False
    return values.in_vectors() or values.mT.in_vectors()


def suit_stages(groups: Groups, column_tiles: int, sms: int) -> bool:
    """Whether each tile should quantise the weights that it reads: few others read them, and all SMs have tiles."""
    return groups.rows <= FEW * groups.number and 2 * least(groups.rows, groups.number) * column_tiles >= sms


def describe(source: Array, tile: Tile, gated: bool) -> dict[str, Any]:
    """Return the kernels' `Weights`."""
    (lines, length), transposed = source.shape[-2:], not source.in_vectors()
    source = source.mT if transposed else source
    shape, strides = (source.shape[0], *source.shape[-2:]), (source.strides[0], *source.strides[-2:])
    halves = [source.view(shape, strides, half * source.strides[1]) for half in range(source.ndim - 2)]
    return dict(
        halves=[tensor_map(half, BLOCK) for half in halves], lines=lines, half_blocks=cdiv(length),
        transposed=transposed, pass_lines=BLOCK * (tile.passes == 2 and not gated), pass_blocks=cdiv(length) * gated,
    )  # fmt: skip


def batches(context: Context, groups: Groups, b: Operand, tile: Tile, column_tiles: int, ctas: int) -> dict[str, Any]:
    """Return how `BatchedWork` of weights_ahead.cuh fills an operand, after a launch that clears its counts."""
    count = cdiv(b.k_blocks, STEPS * 2 // tile.passes)
    height = least(groups.rows // (groups.number * BLOCK) + 1, BAND)
    return dict(
        data=b.data, scales=b.scales, group_blocks=b.data.shape[0] // groups.number * b.k_blocks,
        progress=maxima.clear(context, context.empty((1 + groups.number * column_tiles,), "i32")),
        batch_blocks=cdiv(b.k_blocks, count), batches=count,
        lead=WAVES * ctas * count // (4 * height), prefetch=PREFETCH,
    )  # fmt: skip
