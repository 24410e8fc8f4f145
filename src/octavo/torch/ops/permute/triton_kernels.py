"""Row moves. A program has one token's block of columns and walks its slots, so a token is read or written once."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.triton import launcher, memory
from octavo.torch.triton.vectors import DTYPES

_MOST_WARPS = 4
# Columns a thread: by whole vectors, and by single elements.
_WIDE, _NARROW = 32, 8
# The rows among which one program looks for padding.
_SWEPT = tl.constexpr(32)


@dataclass(frozen=True)
class Variant:
    """Rows start and end on multiples of `vector` elements, which are `alignment` bytes."""

    dtype: Any
    vector: int
    alignment: int
    columns: int
    warps: int
    weighted: bool
    moved: bool = True
    dots: bool = False
    stages: int = 1


def _variant(matrices: list[Tensor], weights: Tensor | None, *flags: bool) -> Variant:
    width, size = matrices[0].shape[1], matrices[0].itemsize
    aligned = all((m.data_ptr() | m.stride(0) * size | width * size) % 16 == 0 for m in matrices)
    vector, each = (16 // size, _WIDE) if aligned else (1, _NARROW)
    # Few warps a program keep many rows in flight, and the last block of a row nearly full.
    warps = _MOST_WARPS if width % (32 * each * _MOST_WARPS) == 0 else 1
    return Variant(
        DTYPES[matrices[0].dtype], vector, vector * size, 32 * each * warps, warps, weights is not None, *flags
    )


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def dispatch(
    x: Tensor, destinations: Tensor, sources: Tensor, weights: Tensor | None, rows: Tensor | None, moved: bool
) -> list[Tensor]:
    x, destinations, sources = _dense_rows(x), destinations.contiguous(), sources.contiguous()
    weights, others = None if weights is None else weights.contiguous(), x if rows is None else _dense_rows(rows)
    (tokens, width), count = x.shape, len(sources)
    variant = _variant([x, others], weights, moved, rows is not None)
    blocks = cdiv(width, variant.columns)
    out = x.new_empty(count, width) if moved else None
    partial = None if rows is None else x.new_empty((blocks, *destinations.shape), dtype=torch.float32)
    launcher.launch(
        _dispatch,
        x.device,
        (tokens + (cdiv(count, _SWEPT.value) if moved else 0)) * blocks,
        *map(launcher.address, (x, others, destinations, sources, weights, out, partial)),
        *(x.stride(0), others.stride(0), tokens, destinations.shape[1], count, width, blocks),
        variant,
    )
    results = [] if out is None else [out]
    return results if partial is None else [*results, partial.sum(0) if blocks > 1 else partial[0]]


def combine(rows: Tensor, destinations: Tensor, weights: Tensor | None) -> Tensor:
    rows, destinations = _dense_rows(rows), destinations.contiguous()
    weights = None if weights is None else weights.contiguous()
    (count, width), (tokens, slots) = rows.shape, destinations.shape
    out, variant = rows.new_empty(tokens, width), _variant([rows], weights)
    blocks = cdiv(width, variant.columns)
    launcher.launch(
        _combine,
        rows.device,
        tokens * blocks,
        *map(launcher.address, (rows, destinations, weights, out)),
        *(rows.stride(0), slots, count, width, blocks),
        variant,
    )
    return out


@triton.jit
def _dispatch(
    x: tl.tensor,
    others: tl.tensor,
    destinations: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    x_stride: tl.tensor,
    others_stride: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    V: tl.constexpr,
) -> None:
    """The programs past the last token's write zeros to the rows that have no source."""
    token, block, first, column, inside = _locate(width, blocks, V)
    if token < tokens:
        values = tl.load(_at(x, token * x_stride + first, V) + column, inside, 0.0)
        for index in range(slots.to(tl.int32)):
            slot = token * slots + index
            row, dot = tl.load(memory.pointer(destinations, tl.int64) + slot), 0.0
            if (row >= 0) & (row < count):
                if V.dots:
                    other = tl.load(_at(others, row * others_stride + first, V) + column, inside, 0.0)
                if V.moved:
                    copy = values
                    if V.weighted:
                        copy = (values.to(tl.float32) * tl.load(memory.pointer(weights, tl.float32) + slot)).to(V.dtype)
                    tl.store(_at(out, row * width + first, V) + column, copy, inside)
                if V.dots:
                    dot = tl.sum(values.to(tl.float32) * other.to(tl.float32))
            if V.dots:
                tl.store(memory.pointer(partial, tl.float32) + block * tokens * slots + slot, dot)
    else:
        start = (token - tokens) * _SWEPT
        swept = start + tl.arange(0, _SWEPT)
        if tl.min(tl.load(memory.pointer(sources, tl.int64) + swept, swept < count, 0)) < 0:
            for step in range(tl.minimum(count - start, _SWEPT).to(tl.int32)):
                if tl.load(memory.pointer(sources, tl.int64) + start + step) < 0:
                    zeros = tl.zeros((V.columns,), tl.float32).to(V.dtype)
                    tl.store(_at(out, (start + step) * width + first, V) + column, zeros, inside)


@triton.jit
def _combine(
    rows: tl.tensor,
    destinations: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    V: tl.constexpr,
) -> None:
    token, _, first, column, inside = _locate(width, blocks, V)
    total = tl.zeros((V.columns,), tl.float32)
    for index in range(slots.to(tl.int32)):
        slot = token * slots + index
        row = tl.load(memory.pointer(destinations, tl.int64) + slot)
        if (row >= 0) & (row < count):
            values = tl.load(_at(rows, row * stride + first, V) + column, inside, 0.0).to(tl.float32)
            if V.weighted:
                values *= tl.load(memory.pointer(weights, tl.float32) + slot)
            total += values
    tl.store(_at(out, token * width + first, V) + column, total.to(V.dtype), inside)


@triton.jit
def _locate(width: tl.tensor, blocks: tl.tensor, V: tl.constexpr) -> tuple:
    """Return this program's token, its block, the block's first column, its columns and which of them exist."""
    token, block = tl.program_id(0) // blocks.to(tl.int32), tl.program_id(0) % blocks.to(tl.int32)
    first, column = block * V.columns, tl.arange(0, V.columns)
    return token.to(tl.int64), block, first, column, column < memory.round_up(width.to(tl.int32) - first, V.vector)


@triton.jit
def _at(address: tl.tensor, element: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return memory.pointer(address + element * (V.alignment // V.vector), V.dtype, V.alignment)
