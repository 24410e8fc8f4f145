"""Quantised matrices in any format, as the kernels read them. coded.cuh has the struct."""

import struct
from typing import NamedTuple

from octavo.formats import Format, cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array
from octavo.hopper.source import divisor

_CODED = struct.Struct("8q 6I 6i")
_SCALE_TYPES = {"f32": 1, "u8": 2, "e4m3": 3}


def shift(length: int | None) -> int:
    """Return a block's side as a power of two, which for a whole axis is beyond any index."""
    return 31 if length is None else length.bit_length() - 1


class Coded(NamedTuple):
    """A stack of matrices [G, lines, length], quantised along their lines. Data and scales have any strides."""

    data: Array
    """[G, lines, the bytes of `length` elements]"""
    scales: Array
    """[G, blocks across the lines, blocks along them]"""
    format: Format
    length: int

    def describe(self, along_rows: bool = True, scaled: bool = True) -> tuple[int, bytes]:
        """Return the CTAs that cover the matrices, or their transposes, and their `Coded`."""
        order = 1 if along_rows else -1
        data, scales = (self.data, self.scales) if along_rows else (self.data.mT, self.scales.mT)
        rows, columns = (self.data.shape[1], self.length)[::order]
        vector = 4 if self.format.packed and along_rows else 8
        steps = [stride for size, stride in zip(data.shape[:2], data.strides, strict=False) if size > 1]
        in_vectors = data.strides[2] == 1 and not any(step % vector for step in (data.pointer, *steps))
        return data.shape[0] * cdiv(rows) * cdiv(columns), _CODED.pack(
            data.pointer, *data.strides,
            scales.pointer, *[stride * ITEM_BYTES[scales.dtype] for stride in scales.strides],
            *divisor(cdiv(columns)), *divisor(cdiv(rows)), rows, columns, *map(shift, self.format.block[::order]),
            _SCALE_TYPES[scales.dtype] if scaled else 0, in_vectors,
        )  # fmt: skip
