"""Tensors [..., C] as rows for kernels that work on tiles of them, in whole vectors where C allows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.triton import launcher, memory
from octavo.torch.triton.memory import pointer
from octavo.torch.triton.vectors import DTYPES

# Elements: 16 bytes of a 16-bit type.
VECTOR = 8


class Rows(NamedTuple):
    """Contiguous rows under up to three leading axes. Strides count vectors. With no axes, every row is the same."""

    address: int = 0
    stride: int = 0
    inner: int = 1
    middle_stride: int = 0
    middle: int = 1
    outer_stride: int = 0


@dataclass(frozen=True)
class Layout:
    """What a kernel's variant knows of `Rows`. Rows that are `given` no tensor are never touched."""

    given: bool = False
    dtype: tl.dtype = tl.float32
    axes: int = 1
    vector: int = 1


def readable(x: Tensor | None, vector: int) -> Tensor | None:
    """Return x, or a copy if `describe` cannot take it. So the order of a sum depends on no stride or address."""
    if x is None:
        return None
    if x.data_ptr() % (16 if vector > 1 else 1) == 0:
        if x.is_contiguous():
            return x
        axes = _leading(x)
        if x.stride(-1) == 1 and len(axes) <= 3 and all(stride % vector == 0 for _, stride in axes):
            return x
    return x.clone(memory_format=torch.contiguous_format)


def describe(x: Tensor | None, vector: int) -> tuple[Rows, Layout]:
    if x is None:
        return Rows(), Layout()
    if x.ndim > 1 and x.is_contiguous():
        return Rows(launcher.address(x), x.shape[-1] // vector), Layout(True, DTYPES[x.dtype], 1, vector)
    axes = _leading(x)
    words = [word for size, stride in axes for word in (stride // vector, size)]
    return Rows(launcher.address(x), *words[:5]), Layout(True, DTYPES[x.dtype], len(axes), vector)


def _leading(x: Tensor) -> list[tuple[int, int]]:
    """Return the size and stride of each leading axis, innermost first, with those joined that are evenly spaced."""
    axes: list[tuple[int, int]] = []
    for size, stride in zip(x.shape[-2::-1], x.stride()[-2::-1], strict=True):
        if axes and stride == math.prod(axes[-1]):
            axes[-1] = axes[-1][0] * size, axes[-1][1]
        elif size > 1:
            axes.append((size, stride))
    return axes


@triton.jit
def load(x: Rows, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """Return in fp32 the tile of int32 `rows` [R, 1] and `columns` [1, C], with zeros where `mask` is false."""
    return tl.load(_pointers(x, rows, L) + columns, mask, 0.0).to(tl.float32)


@triton.jit
def store(x: Rows, rows: tl.tensor, columns: tl.tensor, values: tl.tensor, mask: tl.tensor, L: tl.constexpr) -> None:
    tl.store(_pointers(x, rows, L) + columns, values.to(L.dtype), mask)


@triton.jit
def rounded(values: tl.tensor, L: tl.constexpr) -> tl.tensor:
    return values.to(L.dtype).to(tl.float32)


@triton.jit
def _pointers(x: Rows, rows: tl.tensor, L: tl.constexpr) -> tl.tensor:
    if L.axes == 0:
        offsets = rows * 0
    elif L.axes == 1:
        offsets = rows * x.stride
    else:
        inner = tl.cast(x.inner, tl.uint32)
        above = rows.to(tl.uint32) // inner
        offsets = (rows.to(tl.uint32) - above * inner).to(tl.int64) * x.stride
        if L.axes == 3:
            middle = tl.cast(x.middle, tl.uint32)
            top = above // middle
            above -= top * middle
            offsets += top.to(tl.int64) * x.outer_stride
        offsets += above.to(tl.int64) * x.middle_stride
    return pointer(x.address, L.dtype, 2 * L.vector if L.vector > 1 else 1) + offsets * L.vector


@dataclass(frozen=True)
class _Sum:
    vector: int
    rows: int = 256
    columns: int = 32
    warps: int = 8
    stages: int = 1


def add_up(partials: Tensor, out: Tensor) -> None:
    """Fill contiguous `out`, of N elements, with the column sums of contiguous fp32 `partials` [P, N]."""
    count, width = partials.shape
    vector = VECTOR if width % VECTOR == 0 else 1
    variant = _Sum(vector) if count > 128 else _Sum(vector, 8, 1024)
    addresses = launcher.address(partials), launcher.address(out), memory.KINDS[out.dtype]
    launcher.launch(_add_up, out.device, cdiv(width, variant.columns), *addresses, count, width // vector, variant)


@triton.jit
def _add_up(
    partials: tl.tensor, out: tl.tensor, kind: tl.tensor, count: tl.tensor, vectors: tl.tensor, V: tl.constexpr
) -> None:
    width, columns = vectors * V.vector, tl.program_id(0) * V.columns + tl.arange(0, V.columns)
    first = pointer(partials, tl.float32, 16 if V.vector > 1 else 4) + columns[None, :]
    total = tl.zeros((V.rows, V.columns), tl.float32)
    for start in tl.range(0, count, V.rows):
        rows = start + tl.arange(0, V.rows)[:, None]
        total += tl.load(first + rows * width, (rows < count) & (columns < width)[None, :], 0.0)
    memory.store(out, kind, 0, columns, tl.sum(total, 0), columns < width, 1)
