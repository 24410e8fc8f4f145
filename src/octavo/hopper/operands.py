"""The GEMM's operands, in the layouts that it reads."""

from typing import NamedTuple

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array, round_up


class Operand(NamedTuple):
    """A stack of FP8 or 16-bit matrices [G, lines, K], to be reduced along K.

    `data` is either [G, lines, K] with rows in whole vectors, or blocked: [G, ceil(K / 128), lines, 128], contiguous
    and padded with zeros. 16-bit data may instead be `mn_major`, with its columns in whole vectors.

    `scales` is [G, lines, ceil(K / 128)] with any strides; if `tiled`, 128 lines count as one. whole-axis scales do not
    change along a sum. 16-bit data has only those, or none: a null pointer.

    If there is a `source`, the GEMM first fills `data` and `scales` from it, as `weights` says.
    """

    data: Array
    scales: Array
    tiled: bool
    whole_axis: bool = False
    source: Array | None = None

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
    def mn_major(self) -> bool:
        return self.data.strides[-1] != 1

    @property
    def type(self) -> str:
        """The kernels' name for its elements and their order."""
        return f"MnMajor<{self.data.dtype}>" if self.mn_major else self.data.dtype


def is_native(format: Format) -> bool:
    """Whether the FP8 tensor cores take it as it is: bytes, with fp32 scales that change at most every 128 along K."""
    return not format.packed and format.scale in ("pow2", "fp32") and format.block[1] in (BLOCK, None)


def plain(data: Array) -> Operand:
    """Return 16-bit data [lines, K], [G, lines, K] or blocked, as an operand with no scales."""
    return Operand(data.stacked(), Array(0, (1, 1, 1), (0, 0, 0), "f32"), False, True)


def whole_axis(data: Array, scales: Array) -> Operand:
    """Return an operand with whole-axis scales, in which an axis of one stands for all lines, or for all of K."""
    (_, lines, blocks), (matrix_stride, line_stride, block_stride) = scales.shape, scales.strides
    strides = matrix_stride, line_stride * (lines > 1), block_stride * (blocks > 1)
    return Operand(data, scales.view(scales.shape, strides), False, True)


def blocked(data: Array, scales: Array, tiled: bool, k_blocks: int | None = None) -> Operand:
    """View data [blocks, lines, 128] and scales [blocks, lines], or their first `k_blocks`, as one matrix."""
    k_blocks = data.shape[0] if k_blocks is None else k_blocks
    return Operand(
        data.view((1, k_blocks, *data.shape[1:]), (0, *data.strides)),
        scales.view((1, scales.shape[1], k_blocks), (0, scales.strides[1], scales.strides[0])),
        tiled,
    )


def layout(format: Format, axis: int, rows: int, columns: int, groups: int | None) -> list[tuple[tuple[int, ...], str]]:
    """Return the shapes and dtypes of the data and scales that take [rows, columns], quantised along `axis`.

    Rows start on cache lines. Lines are the scales' inner axis, since a GEMM reads those of many lines for one block.
    """
    if axis == -1:
        along = cdiv(columns, format.block[1])
        return [((rows, round_up(columns, BLOCK)), format.element), ((along, rows), "f32")]
    blocks = rows // BLOCK + (1 if groups is None else groups)
    return [((blocks, columns, BLOCK), format.element), ((blocks, cdiv(columns, format.block[0])), "f32")]


def view(format: Format, axis: int, rows: int, columns: int, groups: int | None, data: Array, scales: Array) -> Operand:
    """Return arrays that have `layout` as an operand."""
    if axis == -1:
        made = Operand(data.view((rows, columns), data.strides).stacked(), scales.mT.stacked(), False)
    else:
        made = blocked(data, scales, format.tiled, cdiv(rows) if groups is None else None)
    return whole_axis(made.data, made.scales) if format.block[1] is None else made


def join_pairs(halves: Operand) -> Operand:
    """Join each pair of blocked matrices along K. Their scales must be evenly spaced along the joined axis."""
    data, scales = halves.data, halves.scales
    pairs, k_blocks = data.shape[0] // 2, 2 * data.shape[1]
    k_stride = scales.strides[0] // data.shape[1]
    return Operand(
        data.view((pairs, k_blocks, *data.shape[2:]), (2 * data.strides[0], *data.strides[1:])),
        scales.view((pairs, scales.shape[1], k_blocks), (2 * scales.strides[0], scales.strides[1], k_stride)),
        halves.tiled,
        source=halves.source,
    )
