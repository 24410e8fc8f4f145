"""The GEMM's operands, in the layouts that it reads."""

from typing import NamedTuple

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array, Context, round_up


class Operand(NamedTuple):
    """A stack of FP8 or 16-bit matrices [G, lines, K], to be reduced along K.

    `data` is either [G, lines, K] with rows in whole vectors, or blocked: [G, ceil(K / 128), lines, 128], contiguous
    and padded with zeros. 16-bit data may instead lie `across`, with its columns in whole vectors.

    `scales` is [G, lines, ceil(K / 128)] with any strides; if `tiled`, 128 lines count as one. `outer` scales do not
    change along a sum. 16-bit data has only those, or none: a null pointer.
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
        shape = self.data.shape
        return shape[1] if len(shape) == 4 else cdiv(shape[2])

    @property
    def steps(self) -> int:
        """The GEMM's steps along K, each of 128 bytes."""
        shape, size = self.data.shape, ITEM_BYTES[self.data.dtype]
        return shape[1] * size if len(shape) == 4 else cdiv(shape[2] * size)

    @property
    def across(self) -> bool:
        return self.data.strides[-1] != 1

    @property
    def type(self) -> str:
        """The kernels' name for its elements and their order."""
        return f"Across<{self.data.dtype}>" if self.across else self.data.dtype


def is_native(format: Format) -> bool:
    """Whether the FP8 tensor cores take it as it is: bytes, with fp32 scales that change at most every 128 along K."""
    return not format.packed and format.scale in ("pow2", "fp32") and format.block[1] in (BLOCK, None)


def plain(data: Array) -> Operand:
    """Return 16-bit data [lines, K], [G, lines, K] or blocked, as an operand with no scales."""
    if len(data.shape) == 2:
        data = data.view((1, *data.shape), (0, *data.strides))
    return Operand(data, Array(0, (1, 1, 1), (0, 0, 0), "f32", None), False, True)


def outer(data: Array, scales: Array) -> Operand:
    """Return an operand with outer scales, in which an axis of one stands for all lines, or for all of K."""
    (_, lines, blocks), (matrix_stride, line_stride, block_stride) = scales.shape, scales.strides
    strides = matrix_stride, line_stride * (lines > 1), block_stride * (blocks > 1)
    return Operand(data, scales.view(scales.shape, strides), False, True)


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
