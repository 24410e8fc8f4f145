"""The activations' kernels. A program takes a tile of the output, and its neighbours continue along the rows."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from octavo.activations import GELU_CUBIC, GELU_LINEAR
from octavo.torch.ops.activation import reference
from octavo.torch.ops.quantize.triton_emitted import Blocks, Copy, emit
from octavo.torch.triton.rows import Layout, Rows, load, rounded, store

_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)
_MOST_SQUARE = tl.constexpr(reference.GELU_MOST_SQUARE)


class Parameters(NamedTuple):
    alpha: float
    limit: float
    offset: float


@dataclass(frozen=True)
class Form:
    function: str
    gated: bool
    clamped: bool
    interleaved: bool
    rows: int
    columns: int
    vector: int


@dataclass(frozen=True)
class Forward:
    form: Form
    copy: Blocks
    warps: int
    x: Layout
    bias: Layout
    scale: Layout
    y: Layout
    stages: int = 1


@dataclass(frozen=True)
class Backward:
    form: Form
    steps: int
    warps: int
    stages: int
    dy: Layout
    x: Layout
    bias: Layout
    scale: Layout
    dx: Layout
    dbias: Layout
    dscale: Layout


@triton.jit
def forward(
    x: Rows,
    bias: Rows,
    scale: Rows,
    y: Rows,
    copy: Copy,
    parameters: Parameters,
    count: tl.tensor,
    vectors: tl.tensor,
    V: tl.constexpr,
) -> None:
    count, width = count.to(tl.int32), vectors.to(tl.int32) * V.form.vector
    band, chunk = _place(width, V.form)
    rows, first = band * V.form.rows + tl.arange(0, V.form.rows)[:, None], chunk * V.form.columns
    columns = first + tl.arange(0, V.form.columns)[None, :]
    gate, up = _load_halves(x, rows, first, rows < count, width, V.form, V.x)
    if V.bias.given:
        gate_bias, up_bias = _load_halves(bias, rows, first, rows < count, width, V.form, V.bias)
        gate, up = gate + gate_bias, up + up_bias
    values, _, _ = _evaluate(gate, up, parameters, V.form)
    if V.scale.given:
        values *= load(scale, rows, 0, rows < count, V.scale)
    store(y, rows, columns, values, (rows < count) & (columns < width), V.y)
    if V.copy.length > 0:
        emit(copy, rounded(values, V.y), rows, first, count, width, V.copy)


@triton.jit
def backward(
    dy: Rows,
    x: Rows,
    bias: Rows,
    scale: Rows,
    dx: Rows,
    dbias: Rows,
    dscale: Rows,
    parameters: Parameters,
    count: tl.tensor,
    vectors: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Leave partial sums in `dbias`, a row for each band of rows, and in `dscale`, one for each chunk of columns."""
    count, width = count.to(tl.int32), vectors.to(tl.int32) * V.form.vector
    band, chunk = _place(width, V.form)
    first, line = chunk * V.form.columns, tl.zeros((1, 1), tl.int32)
    columns = first + tl.arange(0, V.form.columns)[None, :]
    gate_sums = tl.zeros((V.form.rows, V.form.columns), tl.float32)
    up_sums = tl.zeros((V.form.rows, V.form.columns), tl.float32)
    top = band * (V.steps * V.form.rows) + tl.arange(0, V.form.rows)[:, None]
    if V.bias.given:
        gate_bias, up_bias = _load_halves(bias, top, first, top < count, width, V.form, V.bias)
    for step in tl.range(V.steps, num_stages=V.stages):
        rows = top + step * V.form.rows
        given = load(dy, rows, columns, (rows < count) & (columns < width), V.dy)
        gate, up = _load_halves(x, rows, first, rows < count, width, V.form, V.x)
        if V.bias.given:
            gate, up = gate + gate_bias, up + up_bias
        values, by_gate, by_up = _evaluate(gate, up, parameters, V.form)
        if V.dscale.given:
            store(dscale, line + chunk, rows, tl.sum(given * values, 1)[:, None], rows < count, V.dscale)
        if V.scale.given:
            given *= load(scale, rows, 0, rows < count, V.scale)
        dgate, dup = given * by_gate, given * by_up
        gate_sums += dgate
        up_sums += dup
        if V.dx.given:
            _store_halves(dx, rows, first, dgate, dup, rows < count, width, V.form, V.dx)
    if V.dbias.given:
        dgate, dup = tl.sum(gate_sums, 0)[None, :], tl.sum(up_sums, 0)[None, :]
        _store_halves(dbias, line + band, first, dgate, dup, line == 0, width, V.form, V.dbias)


@triton.jit
def _place(width: tl.tensor, F: tl.constexpr) -> tuple:
    chunks = (width + (F.columns - 1)) // F.columns
    return tl.program_id(0) // chunks, tl.program_id(0) % chunks


@triton.jit
def _load_halves(
    x: Rows, rows: tl.tensor, first: tl.tensor, live: tl.tensor, width: tl.tensor, F: tl.constexpr, L: tl.constexpr
) -> tuple:
    """Return the gate and up for the output's columns from `first`. With no gate, both are the input."""
    if F.interleaved:
        columns = 2 * first + tl.arange(0, 2 * F.columns)[None, :]
        pairs = load(x, rows, columns, live & (columns < 2 * width), L)
        gate, up = tl.split(tl.reshape(pairs, (F.rows, F.columns, 2)))
    else:
        columns = first + tl.arange(0, F.columns)[None, :]
        gate = load(x, rows, columns, live & (columns < width), L)
        up = load(x, rows, columns + width, live & (columns < width), L) if F.gated else gate
    return gate, up


@triton.jit
def _store_halves(
    out: Rows,
    rows: tl.tensor,
    first: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    F: tl.constexpr,
    L: tl.constexpr,
) -> None:
    if F.interleaved:
        columns = 2 * first + tl.arange(0, 2 * F.columns)[None, :]
        pairs = tl.reshape(tl.join(gate, up), (gate.shape[0], 2 * F.columns))
        store(out, rows, columns, pairs, live & (columns < 2 * width), L)
    else:
        columns = first + tl.arange(0, F.columns)[None, :]
        store(out, rows, columns, gate, live & (columns < width), L)
        if F.gated:
            store(out, rows, columns + width, up, live & (columns < width), L)


@triton.jit
def _evaluate(gate: tl.tensor, up: tl.tensor, parameters: Parameters, F: tl.constexpr) -> tuple:
    """Return the activation and its slopes by the gate and by up. Comparisons are written so as to keep a NaN."""
    if F.clamped:
        limit = parameters.limit
        high, beyond = gate > limit, tl.abs(up) > limit
        value, slope = _function(tl.where(high, limit, gate), parameters.alpha, F)
        up = tl.where(beyond, tl.where(up < 0, -limit, limit), up) + parameters.offset
        result, by_gate, by_up = value * up, tl.where(high, 0.0, slope * up), tl.where(beyond, 0.0, value)
    else:
        result, by_gate = _function(gate, parameters.alpha, F)
        by_up = result
        if F.gated:
            result, by_gate = result * up, by_gate * up
    return result, by_gate, by_up


@triton.jit
def _function(x: tl.tensor, alpha: tl.tensor, F: tl.constexpr) -> tuple:
    if F.function == "relu":
        value = tl.where(x < 0, 0.0, x)
        slope = tl.where(x > 0, 1.0, value)
    elif F.function == "srelu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif F.function == "sigmoid":
        value = _sigmoid(x, 1.0)
        slope = value * (1 - value)
    else:
        steepness, derivative = alpha, alpha
        if F.function == "gelu":
            square = tl.minimum(x * x, _MOST_SQUARE)
            steepness, derivative = _LINEAR + _CUBIC * square, _LINEAR + 3 * _CUBIC * square
        sigmoid = _sigmoid(x, steepness)
        value = x * sigmoid
        slope = sigmoid + value * (1 - sigmoid) * derivative
    return value, slope


@triton.jit
def _sigmoid(x: tl.tensor, steepness: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp2(x * (steepness * -1.4426950408889634)))
