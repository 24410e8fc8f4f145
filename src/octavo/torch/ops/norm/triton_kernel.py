"""The norms' kernels. A program works on tiles of whole rows, which it keeps in registers.

Rows too wide for that are cut into chunks. A first kernel then takes each row's sums, and the usual one reads them.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from octavo.torch.ops.quantize.triton_emitted import Blocks, Copy, emit
from octavo.torch.triton.memory import pointer
from octavo.torch.triton.rows import Layout, Rows, load, rounded, store


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    whole: bool
    vector: int
    subtract_mean: bool
    zero_centered: bool


@dataclass(frozen=True)
class Forward:
    tile: Tile
    copy: Blocks
    warps: int
    x: Layout
    residual: Layout
    weight: Layout
    bias: Layout
    y: Layout
    total: Layout
    stages: int = 1


@dataclass(frozen=True)
class Backward:
    tile: Tile
    warps: int
    stages: int
    dy: Layout
    dtotal: Layout
    x: Layout
    weight: Layout
    dx: Layout
    dweight: Layout
    dbias: Layout


@triton.jit
def forward(
    x: Rows,
    residual: Rows,
    weight: Rows,
    bias: Rows,
    y: Rows,
    total: Rows,
    copy: Copy,
    statistics: tl.tensor,
    count: tl.tensor,
    vectors: tl.tensor,
    eps: tl.tensor,
    V: tl.constexpr,
) -> None:
    count, width = count.to(tl.int32), vectors.to(tl.int32) * V.tile.vector
    index, first = _place(width, V.tile)
    rows, columns = _rows(index, V.tile), first + tl.arange(0, V.tile.columns)[None, :]
    mask = (rows < count) & (columns < width)
    values = _input(x, residual, rows, columns, mask, V)
    gamma = _gamma(weight, rows, columns, mask, V)
    if V.total.given:
        store(total, rows, columns, values, mask, V.total)

    rstds = pointer(statistics, tl.float32) + rows
    if V.tile.whole:
        if V.tile.subtract_mean:
            mean = _mean(values, width)
            tl.store(rstds + count, mean, rows < count)
            values = tl.where(columns < width, values - mean, 0.0)
        rstd = _rstd(_mean(values * values, width) + eps)
        tl.store(rstds, rstd, rows < count)
    else:
        rstd = tl.load(rstds)
        if V.tile.subtract_mean:
            values -= tl.load(rstds + count)

    values = values * rstd * gamma
    if V.bias.given:
        values += load(bias, rows, columns, mask, V.bias)
    store(y, rows, columns, values, mask, V.y)
    if V.copy.length > 0:
        emit(copy, rounded(values, V.y), rows, first, count, width, V.copy)


@triton.jit
def measure(
    x: Rows,
    residual: Rows,
    weight: Rows,
    bias: Rows,
    y: Rows,
    total: Rows,
    copy: Copy,
    statistics: tl.tensor,
    count: tl.tensor,
    vectors: tl.tensor,
    eps: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the statistics of one wide row."""
    width, rows = vectors.to(tl.int32) * V.tile.vector, _rows(tl.program_id(0), V.tile)
    rstds, mean = pointer(statistics, tl.float32) + rows, tl.zeros((1, 1), tl.float32)
    for power in tl.static_range(1 if V.tile.subtract_mean else 2, 3):
        sums = tl.zeros((1, V.tile.columns), tl.float32)
        for first in tl.range(0, width, V.tile.columns):
            columns = first + tl.arange(0, V.tile.columns)[None, :]
            values = tl.where(columns < width, _input(x, residual, rows, columns, columns < width, V) - mean, 0.0)
            sums += values if power == 1 else values * values
        if power == 1:
            mean = _mean(sums, width)
            tl.store(rstds + count, mean)
        else:
            tl.store(rstds, _rstd(_mean(sums, width) + eps))


@triton.jit
def backward(
    dy: Rows,
    dtotal: Rows,
    x: Rows,
    weight: Rows,
    dx: Rows,
    dweight: Rows,
    dbias: Rows,
    statistics: tl.tensor,
    means: tl.tensor,
    count: tl.tensor,
    vectors: tl.tensor,
    teams: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Teams take tiles of rows in turn, and each leaves one row of partial sums in `dweight` and `dbias`."""
    count, width = count.to(tl.int32), vectors.to(tl.int32) * V.tile.vector
    team, first = _place(width, V.tile)
    columns = first + tl.arange(0, V.tile.columns)[None, :]
    line = team + tl.zeros((1, 1), tl.int32)
    gamma = _gamma(weight, line, columns, columns < width, V)
    weight_sums = tl.zeros((V.tile.rows, V.tile.columns), tl.float32)
    bias_sums = tl.zeros((V.tile.rows, V.tile.columns), tl.float32)
    for index in tl.range(team, (count + (V.tile.rows - 1)) // V.tile.rows, teams.to(tl.int32), num_stages=V.stages):
        rows = _rows(index, V.tile)
        mask = (rows < count) & (columns < width)
        given = load(dy, rows, columns, mask, V.dy)
        normal, rstd = _normal(x, statistics, rows, columns, count, mask, V)
        weight_sums += given * normal
        bias_sums += given
        if V.dx.given:
            scaled, known = given * gamma, pointer(means, tl.float32) + rows
            result = scaled - normal * (_mean(scaled * normal, width) if V.tile.whole else tl.load(known))
            if V.tile.subtract_mean:
                result -= _mean(scaled, width) if V.tile.whole else tl.load(known + count)
            result *= rstd
            if V.dtotal.given:
                result += load(dtotal, rows, columns, mask, V.dtotal)
            store(dx, rows, columns, result, mask, V.dx)
    if V.dweight.given:
        store(dweight, line, columns, tl.sum(weight_sums, 0)[None, :], columns < width, V.dweight)
    if V.dbias.given:
        store(dbias, line, columns, tl.sum(bias_sums, 0)[None, :], columns < width, V.dbias)


@triton.jit
def project(
    dy: Rows,
    dtotal: Rows,
    x: Rows,
    weight: Rows,
    dx: Rows,
    dweight: Rows,
    dbias: Rows,
    statistics: tl.tensor,
    means: tl.tensor,
    count: tl.tensor,
    vectors: tl.tensor,
    teams: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Write the two means that `backward` needs of one wide row."""
    width, rows = vectors.to(tl.int32) * V.tile.vector, _rows(tl.program_id(0), V.tile)
    products, sums = tl.zeros((1, V.tile.columns), tl.float32), tl.zeros((1, V.tile.columns), tl.float32)
    for first in tl.range(0, width, V.tile.columns):
        columns = first + tl.arange(0, V.tile.columns)[None, :]
        scaled = load(dy, rows, columns, columns < width, V.dy) * _gamma(weight, rows, columns, columns < width, V)
        normal, _ = _normal(x, statistics, rows, columns, count, columns < width, V)
        products += scaled * normal
        sums += scaled
    known = pointer(means, tl.float32) + rows
    tl.store(known, _mean(products, width))
    tl.store(known + count, _mean(sums, width))


@triton.jit
def _place(width: tl.tensor, T: tl.constexpr) -> tuple:
    """Return this program's number among those with its columns, and the first of them."""
    if T.whole:
        index, first = tl.program_id(0), 0
    else:
        chunks = (width + (T.columns - 1)) // T.columns
        index, first = tl.program_id(0) // chunks, tl.program_id(0) % chunks * T.columns
    return index, first


@triton.jit
def _rows(index: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return index * T.rows + tl.arange(0, T.rows)[:, None]


@triton.jit
def _input(x: Rows, residual: Rows, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    values = load(x, rows, columns, mask, V.x)
    if V.residual.given:
        values = rounded(values + load(residual, rows, columns, mask, V.residual), V.total)
    return values


@triton.jit
def _gamma(weight: Rows, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, V: tl.constexpr) -> tl.tensor:
    gamma = load(weight, rows, columns, mask, V.weight)
    if V.tile.zero_centered:
        gamma += 1.0
    return gamma


@triton.jit
def _normal(
    x: Rows,
    statistics: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    V: tl.constexpr,
) -> tuple:
    rstds = pointer(statistics, tl.float32) + rows
    values, rstd = load(x, rows, columns, mask, V.x), tl.load(rstds, rows < count, 0.0)
    if V.tile.subtract_mean:
        values -= tl.load(rstds + count, rows < count, 0.0)
    return values * rstd, rstd


@triton.jit
def _mean(values: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1)[:, None] / width.to(tl.float32)


@triton.jit
def _rstd(variance: tl.tensor) -> tl.tensor:
    return tl.where(variance == float("inf"), float("nan"), tl.rsqrt(variance))
