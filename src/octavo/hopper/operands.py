"""Quantised operands, in the two layouts that the GEMM reads."""

from typing import NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import Array, Context, round_up


class Operand(NamedTuple):
    """A stack of E4M3 matrices [G, lines, K], to be reduced along K.

    `data` is either [G, lines, K] with rows in whole vectors, or blocked: [G, ceil(K / 128), lines, 128], contiguous
    and padded with zeros. `scales` is [G, lines, ceil(K / 128)] with any strides; if `tiled`, 128 lines count as one.
    """

    data: Array
    scales: Array
    tiled: bool
    outer: bool = False

    @property
    def lines(self) -> int:
        return self.data.shape[-2]

    @property
    def k_blocks(self) -> int:
        return self.scales.shape[2]


def _scales(context: Context, matrices: int, lines: int, k_blocks: int, tiled: bool) -> Array:
    # Lines are the inner axis, since a GEMM reads the scales of many lines for one block.
    return context.empty((matrices, k_blocks, cdiv(lines) if tiled else lines), "f32").mT


def empty_rows(context: Context, lines: int, length: int) -> Operand:
    """Allocate one matrix by rows, which start on cache lines, with 1x128 scales."""
    pitch = round_up(length, BLOCK)
    data = context.empty((1, lines, pitch), "e4m3")
    return Operand(data.view((1, lines, length), data.strides), _scales(context, 1, lines, cdiv(length), False), False)


def empty_blocked(context: Context, matrices: int, lines: int, k_blocks: int, tiled: bool) -> Operand:
    data = context.empty((matrices, k_blocks, lines, BLOCK), "e4m3")
    return Operand(data, _scales(context, matrices, lines, k_blocks, tiled), tiled)


def blocked(data: Array, scales: Array, tiled: bool, k_blocks: int | None = None) -> Operand:
    """View data [blocks, lines, 128] and scales [blocks, lines], or their first `k_blocks`, as one matrix."""
    k_blocks = data.shape[0] if k_blocks is None else k_blocks
    return Operand(
        data.view((1, k_blocks, *data.shape[1:]), (0, *data.strides)),
        scales.view((1, scales.shape[1], k_blocks), (0, scales.strides[1], scales.strides[0])),
        tiled,
    )


def join_pairs(halves: Operand) -> Operand:
    """Join each pair of blocked matrices along K. Their scales must be evenly spaced along the joined axis."""
    data, scales = halves.data, halves.scales
    pairs, k_blocks = data.shape[0] // 2, 2 * data.shape[1]
    k_stride = scales.strides[0] // data.shape[1]
    return Operand(
        data.view((pairs, k_blocks, *data.shape[2:]), (2 * data.strides[0], *data.strides[1:])),
        scales.view((pairs, scales.shape[1], k_blocks), (2 * scales.strides[0], scales.strides[1], k_stride)),
        halves.tiled,
    )
