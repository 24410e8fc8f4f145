"""Weights that a grouped GEMM quantises, or transposes, for itself. weights.cuh describes how."""

from typing import Any

from octavo.formats import BLOCK, cdiv
from octavo.hopper import maxima
from octavo.hopper.arrays import Array
from octavo.hopper.descriptors import tensor_map
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.scaled import Scaled
from octavo.hopper.tiles import BAND, Tile
from octavo.symbols import least

SHARED_BYTES = {"": 0, "staged": 80, "ahead": 80 + 96}
"""What the math warps meet in, and two more slots of the tile queue."""
# A batch has this many tiles, for both CTAs.
_BATCH_TILES = 16
# A batch is claimed this many waves of tiles before it is needed. At half a wave, the loaders wait for it.
_LEAD_WAVES = 2
_QUEUED = 3


def readable(values: Array) -> bool:
    """Whether the GEMM can quantise weights [E, lines, K] or [E, 2, lines, K], and store its results in boxes."""
    if values.dtype != "bf16" or values.shape[-2] % 8 or not all(values.strides):
        return False
    return values.in_vectors() or values.mT.in_vectors()


def turned(context: Context, q: Scaled, groups: int, halved: bool) -> Operand | None:
    """Return ready tiles [E, lines, K] or [2E, lines, K] for the GEMM to transpose, if they need that and it can."""
    data, halves = q.data, 1 + halved
    # A format with one scale for the whole matrix is `tiled` too, but has no scale for each tile.
    in_tiles = q.format.block == (BLOCK, BLOCK) and data.dtype == "e4m3"
    if not in_tiles or q.across or data.ndim != 3 or data.strides[-1] == 1:
        return None
    count, lines, length = data.shape
    if count != halves * groups or lines % 8 or not all(data.strides) or not data.mT.in_vectors():
        return None
    source = data.view((groups, 2, lines, length), (2 * data.strides[0], *data.strides)) if halved else data
    return Operand(context.empty((count, cdiv(length), lines, BLOCK), "e4m3"), q.scales, True, source=source)


def suit_stages(groups: Groups, column_tiles: int, sms: int) -> bool:
    """Whether each tile should quantise the weights that it reads: few others read them, and all SMs have tiles."""
    return groups.rows <= BLOCK * groups.number and 2 * least(groups.rows, groups.number) * column_tiles >= sms


def describe(source: Array, tile: Tile, gated: bool) -> dict[str, Any]:
    """Return the kernels' `Weights`."""
    (lines, length), transposed = source.shape[-2:], not source.in_vectors()
    source = source.mT if transposed else source
    shape, strides = (source.shape[0], *source.shape[-2:]), (source.strides[0], *source.strides[-2:])
    halves = [source.view(shape, strides, half * source.strides[1]) for half in range(source.ndim - 2)]
    return dict(
        halves=[tensor_map(half, BLOCK) for half in halves], lines=lines, half_blocks=cdiv(length),
        transposed=transposed, ready=source.dtype == "e4m3",
        pass_lines=BLOCK * (tile.passes == 2 and not gated), pass_blocks=cdiv(length) * gated,
    )  # fmt: skip


def batches(context: Context, groups: Groups, b: Operand, tile: Tile, column_tiles: int, ctas: int) -> dict[str, Any]:
    """Return how `BatchedWork` of weights_ahead.cuh fills an operand, after a launch that clears its counts."""
    count = cdiv(b.k_blocks, _BATCH_TILES // tile.passes)
    height = least(groups.rows // (groups.number * BLOCK) + 1, BAND)
    return dict(
        data=b.data, scales=b.scales, group_blocks=b.data.shape[0] // groups.number * b.k_blocks,
        progress=maxima.clear(context, context.empty((1 + groups.number * column_tiles,), "i32")),
        depth=b.k_blocks, batch_blocks=cdiv(b.k_blocks, count), batches=count,
        lead=_LEAD_WAVES * ctas * count // height, ahead=_QUEUED,
    )  # fmt: skip
