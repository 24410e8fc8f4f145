"""The transpose kernel. In FP4, two bytes one above the other are a square of four elements, which is turned first."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.triton import launcher, vectors
from octavo.torch.triton.vectors import across, along, base, whole


@dataclass(frozen=True)
class Variant:
    width: int
    packed: bool
    tile: int  # bytes along a line of the source, and along one of the result
    warps: int = 4
    stages: int = 1


class Bytes(NamedTuple):
    """A stack of matrices: each one's size, and the strides."""

    address: int
    lines: int
    length: int
    matrix: int
    line: int
    byte: int


def run(data: Tensor, result: Tensor, packed: bool) -> None:
    """`data` is a stack, and `result` is contiguous with lines of whole vectors."""
    width = vectors.width(16, data)
    variant = Variant(width, packed, 32 if width == 1 else 64 if packed else 128)
    source, target = (
        Bytes(launcher.address(t), *t.shape[1:], *t.stride()) for t in (data, result.view(-1, *result.shape[-2:]))
    )
    programs = len(data) * cdiv(source.length, variant.tile) * cdiv(target.length, variant.tile)
    launcher.launch(transpose, data.device, programs, source, target, variant)


@triton.jit
def transpose(source: Bytes, target: Bytes, V: tl.constexpr) -> None:
    wide, tall = tl.cdiv(source.length, V.tile).to(tl.int32), tl.cdiv(target.length, V.tile).to(tl.int32)
    band = tl.program_id(0) // wide
    columns = tl.program_id(0) % wide * V.tile + tl.arange(0, V.tile)
    matrix, rows = band // tall, band % tall * V.tile + tl.arange(0, V.tile)
    if V.packed:
        upper, lower = _load(source, matrix, 2 * rows, columns, V), _load(source, matrix, 2 * rows + 1, columns, V)
        _store(target, matrix, 2 * columns, rows, (upper & 15) | (lower << 4))
        _store(target, matrix, 2 * columns + 1, rows, (upper >> 4) | (lower & 240))
    else:
        _store(target, matrix, columns, rows, _load(source, matrix, rows, columns, V))


@triton.jit
def _at(x: Bytes, matrix: tl.tensor, lines: tl.tensor, bytes: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    offsets = across(matrix, x.matrix, WIDTH) + across(lines[:, None], x.line, WIDTH)
    mask = (lines[:, None] < x.lines) & (bytes[None, :] < whole(x.length, WIDTH))
    return base(x.address, tl.uint8, WIDTH) + offsets + along(bytes[None, :], x.byte, WIDTH), mask


@triton.jit
def _load(source: Bytes, matrix: tl.tensor, lines: tl.tensor, bytes: tl.tensor, V: tl.constexpr) -> tl.tensor:
    pointers, mask = _at(source, matrix, lines, bytes, V.width)
    return tl.load(pointers, mask, 0)


@triton.jit
def _store(target: Bytes, matrix: tl.tensor, lines: tl.tensor, bytes: tl.tensor, values: tl.tensor) -> None:
    pointers, mask = _at(target, matrix, lines, bytes, 16)
    tl.store(pointers, tl.trans(values), mask)
