"""Describes what a pass between GEMMs reads. source.cuh has the structs."""

import struct

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array
from octavo.hopper.groups import Groups, Order, fields

# How much of the source may be in use at a time, so that a row gathered many times is read from memory once.
_PANEL_BYTES = 2 << 20
_SOURCE = struct.Struct("5q 12I 4I Q2i Q")


def divisor(value: int) -> tuple[int, int, int]:
    """Return the fields of the kernels' `Divisor`."""
    shift = 31 + (value - 1).bit_length()
    return value, cdiv(1 << shift, value), shift


def describe(
    source: Array,
    groups: Groups | None = None,
    gather: Order | None = None,
    fill_tail: bool = False,
    spare_block: bool = False,
) -> tuple[int, bytes]:
    """Return the CTAs that cover `source` [R, C], which may have two leading axes, and its `Source`."""
    outer, inner, height, width = (1, 1, *source.shape)[-4:]
    row_blocks, column_blocks = cdiv(height), cdiv(width)
    panel = column_blocks
    if gather is not None:
        most = max(_PANEL_BYTES // (height * BLOCK * ITEM_BYTES[source.dtype]), 1)
        panel = next(size for size in range(min(most, panel), 0, -1) if column_blocks % size == 0)
    if groups is not None:
        height, row_blocks = groups.rows, groups.blocks + spare_block
    row_bytes = source.strides[-2] * ITEM_BYTES[source.dtype]
    return outer * inner * row_blocks * column_blocks, _SOURCE.pack(
        source.pointer, *(0, 0, *source.strides)[-4:],
        *divisor(panel), *divisor(row_blocks), *divisor(column_blocks // panel), *divisor(inner),
        height, width, row_bytes if row_bytes < 2**32 and source.in_vectors() else 0, fill_tail, *fields(groups),
        0 if gather is None else gather.token_of_row.pointer,
    )  # fmt: skip
