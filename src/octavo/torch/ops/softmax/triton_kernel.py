"""The softmax kernels. A program holds whole rows in registers, or reads a longer one twice."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.triton import launcher, vectors
from octavo.torch.triton.vectors import across, along, base, whole

_SHORTEST, _LONGEST, _CHUNK = 32, 16384, 8192
# The least that a program takes, and what each of its threads holds.
_ELEMENTS, _FORWARD, _BACKWARD = 2048, 32, 16
_HIDDEN = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Variant:
    dtype: Any
    width: int
    masked: bool
    long: bool
    rows: int
    columns: int
    warps: int
    stages: int = 1


class Rows(NamedTuple):
    """A tensor [rows, keys], by its strides."""

    address: int
    row: int
    key: int


class Mask(NamedTuple):
    """A mask [outer, inner, queries, keys], by its strides."""

    address: int = 0
    outer: int = 0
    inner: int = 0
    query: int = 0
    key: int = 0


class Shape(NamedTuple):
    rows: int
    inner: int
    queries: int
    keys: int
    reach: int  # how many keys the first query sees


def forward(x: Tensor, mask: Tensor | None, y: Tensor, scale: float, causal: bool) -> None:
    if mask is not None:
        mask = mask.expand(x.shape)[(None,) * (4 - x.ndim)].flatten(0, -4)
    _run(softmax, [x, y], mask, scale, causal)


def backward(dy: Tensor, y: Tensor, dx: Tensor, scale: float, causal: bool) -> None:
    _run(softmax_gradient, [dy, y, dx], None, scale, causal)


def _run(kernel: Any, tensors: list[Tensor], mask: Tensor | None, scale: float, causal: bool) -> None:
    x, (inner, queries, keys) = tensors[0], (1, 1, *tensors[0].shape)[-3:]
    tensors = [tensor.reshape(-1, keys) for tensor in tensors]
    width = vectors.width(8, *tensors, *([] if mask is None else [mask]))
    shape = Shape(len(tensors[0]), inner, queries, keys, keys - queries + 1 if causal else keys)
    # An element that is moved alone needs registers for its address.
    long = keys > (_LONGEST if width > 1 else _LONGEST // 4)
    columns = (_CHUNK if width > 1 else _CHUNK // 4) if long else triton.next_power_of_2(max(keys, _SHORTEST))
    held = 8 if width == 1 else _FORWARD if kernel is softmax and not long else _BACKWARD
    rows = max(_ELEMENTS // columns, 1)
    warps = min(rows * columns // (32 * held), 16)
    variant = Variant(vectors.DTYPES[x.dtype], width, mask is not None, long, rows, columns, warps)
    operands: list[Rows | Mask] = [Rows(launcher.address(tensor), *tensor.stride()) for tensor in tensors]
    if kernel is softmax:
        operands.append(Mask() if mask is None else Mask(launcher.address(mask), *mask.stride()))
    launcher.launch(kernel, x.device, cdiv(shape.rows, rows), *operands, shape, scale, variant)


@triton.jit
def softmax(x: Rows, y: Rows, mask: Mask, shape: Shape, scale: tl.tensor, V: tl.constexpr) -> None:
    row, seen, keys = _rows(shape, V)
    columns = tl.arange(0, V.columns)[None, :]
    if V.long:
        top, total = tl.full((V.rows, 1), _HIDDEN, tl.float32), tl.zeros((V.rows, 1), tl.float32)
        for first in range(0, tl.max(seen), V.columns):
            scores = _scores(x, mask, shape, row, seen, first + columns, scale, V)
            higher = tl.maximum(top, tl.max(scores, 1)[:, None])
            total = total * _exp(top - _finite(higher)) + tl.sum(_exp(scores - _finite(higher)), 1)[:, None]
            top = higher
        for first in range(0, tl.cast(shape.keys, tl.int32), V.columns):
            weights = _exp(_scores(x, mask, shape, row, seen, first + columns, scale, V) - _finite(top))
            _store(y, row, keys, first + columns, weights * _inverse(total), V)
    else:
        scores = _scores(x, mask, shape, row, seen, columns, scale, V)
        weights = _exp(scores - _finite(tl.max(scores, 1)[:, None]))
        _store(y, row, keys, columns, weights * _inverse(tl.sum(weights, 1)[:, None]), V)


@triton.jit
def softmax_gradient(dy: Rows, y: Rows, dx: Rows, shape: Shape, scale: tl.tensor, V: tl.constexpr) -> None:
    row, seen, keys = _rows(shape, V)
    columns = tl.arange(0, V.columns)[None, :]
    if V.long:
        dot = tl.zeros((V.rows, 1), tl.float32)
        for first in range(0, tl.max(seen), V.columns):
            grads, probabilities = _pair(dy, y, row, seen, first + columns, V)
            dot += tl.sum(grads * probabilities, 1)[:, None]
        for first in range(0, tl.cast(shape.keys, tl.int32), V.columns):
            grads, probabilities = _pair(dy, y, row, seen, first + columns, V)
            _store(dx, row, keys, first + columns, (grads - dot) * probabilities * scale, V)
    else:
        grads, probabilities = _pair(dy, y, row, seen, columns, V)
        dot = tl.sum(grads * probabilities, 1)[:, None]
        _store(dx, row, keys, columns, (grads - dot) * probabilities * scale, V)


@triton.jit
def _rows(shape: Shape, V: tl.constexpr) -> tuple:
    """Return this program's rows, and how many keys each sees and has: none, past the last row."""
    row = tl.program_id(0).to(tl.int64) * V.rows + tl.arange(0, V.rows)[:, None]
    keys = tl.where(row < shape.rows, shape.keys, 0)
    seen = tl.maximum(tl.minimum(row % shape.queries + shape.reach, keys), 0)
    return row, seen.to(tl.int32), keys.to(tl.int32)


@triton.jit
def _at(x: Rows, row: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return base(x.address, V.dtype, V.width) + across(row, x.row, V.width) + along(columns, x.key, V.width)


@triton.jit
def _load(pointers: tl.tensor, seen: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, columns < whole(seen + (V.width - 1), V.width), 0.0)


@triton.jit
def _store(x: Rows, row: tl.tensor, keys: tl.tensor, columns: tl.tensor, values: tl.tensor, V: tl.constexpr) -> None:
    tl.store(_at(x, row, columns, V), values.to(V.dtype), columns < whole(keys, V.width))


@triton.jit
def _scores(
    x: Rows,
    mask: Mask,
    shape: Shape,
    row: tl.tensor,
    seen: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    scores, shown = _load(_at(x, row, columns, V), seen, columns, V).to(tl.float32) * scale, columns < seen
    if V.masked:
        matrix = row // shape.queries
        start = base(mask.address, tl.uint8, V.width) + across(row % shape.queries, mask.query, V.width)
        start += across(matrix // shape.inner, mask.outer, V.width) + across(matrix % shape.inner, mask.inner, V.width)
        shown &= _load(start + along(columns, mask.key, V.width), seen, columns, V) == 0
    return tl.where(shown, scores, _HIDDEN)


@triton.jit
def _pair(dy: Rows, y: Rows, row: tl.tensor, seen: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tuple:
    grads = _load(_at(dy, row, columns, V), seen, columns, V).to(tl.float32)
    probabilities = _load(_at(y, row, columns, V), seen, columns, V).to(tl.float32)
    return tl.where(probabilities == 0, 0.0, grads), probabilities


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on results under 2^-126."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    return tl.where(top == _HIDDEN, 0.0, top)


@triton.jit
def _inverse(total: tl.tensor) -> tl.tensor:
    return tl.where(total == 0, 0.0, 1 / total)
