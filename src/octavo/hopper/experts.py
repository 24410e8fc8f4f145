"""The launches of gated experts. docs/architecture.md has the data flow.

Each buffer is dropped after its last use, since together they would be several times the size of the layer's input.
"""

from typing import NamedTuple

from octavo.activations import SWIGLU, Activation
from octavo.formats import BLOCK, cdiv
from octavo.hopper import gemm, operands, sums
from octavo.hopper import quantize as passes
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Groups, Order, Routing
from octavo.hopper.operands import Operand


class Gradients(NamedTuple):
    """Contiguous buffers to fill, or None where a gradient is not needed. A weight's may be the transpose of one."""

    x: Array | None
    weights: Array | None
    gate_up: Array | None
    down: Array | None
    gate_up_bias: Array | None
    down_bias: Array | None


def halves(gate_up: Array) -> Array:
    """View [E, 2I, H] as [E, 2, I, H]."""
    (count, rows, hidden), (expert_stride, row_stride, column_stride) = gate_up.shape, gate_up.strides
    strides = expert_stride, rows // 2 * row_stride, row_stride, column_stride
    return gate_up.view((count, 2, rows // 2, hidden), strides)


def forward(
    context: Context,
    routing: Routing,
    x: Array,
    x_scales: Array | None,
    gate_up: Array | Operand,
    down: Array | Operand,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    y: Array,
    h: Array | None,
    saved_x: Operand | None,
    fast: bool,
    form: Activation = SWIGLU,
) -> None:
    """Fill y [T, H], and what backward will need: `h` for any gradient, and `saved_x` for that of `gate_up`.

    x is [T, H], in E4M3 if it has `x_scales`. `gate_up` is [E, 2, I, H], and `down` is [E, H, I]. `form` is a
    `sigmoid_gate`.
    """
    groups, row_weights, order = routing
    gate_up = passes.weight(context, gate_up)
    rows = saved_x if saved_x and not order else operands.empty_rows(context, groups.rows, x.shape[1])
    if order is None:
        passes.quantize(context, x, rows, scales=x_scales)
    else:
        passes.quantize(context, x, saved_x, scales=x_scales, scatter=(order, rows))
    activation = operands.empty_rows(context, groups.rows, gate_up.lines)
    gemm.swiglu(context, groups, rows, gate_up, gate_up_bias, row_weights, y.dtype, h, activation, fast, form)
    del rows, gate_up
    project(context, routing, activation, passes.weight(context, down), down_bias, y, fast)


def backward(
    context: Context,
    routing: Routing,
    dy: Array,
    h: Array,
    saved_x: Operand | None,
    transposed_gate_up: Array | Operand | None,
    transposed_down: Array | Operand,
    down_bias: Array | None,
    out: Gradients,
    fast: bool,
    gate_up_operands: tuple[Operand, Operand] | None = None,
    down_operands: tuple[Operand, Operand] | None = None,
    form: Activation = SWIGLU,
) -> None:
    """Fill `out`. `transposed_down` is [E, I, H].

    `transposed_gate_up` is [E, 2, H, I], and blocked if it is an operand. Only the gradient of x needs it. In place
    of a weight's gradient, its `_operands` may take the two that would be multiplied: dy or dh, and tiles of the input.
    """
    groups, row_weights, order = routing
    rows, hidden, padded = groups.rows, dy.shape[1], h.shape[1] // 2
    # The gradient of a row's weight has a part from each block of the activation, then from each block of the bias.
    bias_parts = cdiv(hidden) if down_bias and out.weights else 0
    partials = context.empty((padded // BLOCK + bias_parts, rows), "f32")
    bias_dots = partials.view((bias_parts, rows), partials.strides, padded // BLOCK * rows) if bias_parts else None

    # gate_up's gradient is written last, so until then it holds other buffers: first those of the down projection.
    early = context.inside(out.gate_up)
    down = passes.weight(early, transposed_down)
    width = down.lines
    dy_rows = operands.empty_rows(early, rows, hidden)
    dy_columns = out.down and operands.empty_blocked(early, 1, hidden, groups.blocks, False)
    dy_columns = down_operands[0] if down_operands else dy_columns
    dy_sums = out.down_bias and context.empty((groups.blocks, hidden), "f32")
    taken = passes.Sums(dy_sums, row_weights, bias_dots, down_bias)
    passes.quantize(context, dy, dy_rows, dy_columns, groups=groups, gather=order, chained=True, sums=taken)
    if out.down_bias and dy_sums:
        sums.block_partials(context, dy_sums, groups, out.down_bias)

    activation, dh = operands.empty_rows(early, rows, width), operands.empty_rows(context, rows, 2 * padded)
    gemm.swiglu_gradient(context, groups, dy_rows, down, row_weights, h, activation, dh, partials, fast, form)
    del dy_rows, down
    if out.weights:
        sums.row_partials(context, partials, routing, out.weights)
    if out.down and dy_columns:
        tiles = _tiles(early, groups, activation)
        gemm.weight_gradient(context, gemm.ragged_k(groups, hidden), dy_columns, tiles, out.down, fast)
        del tiles
    if down_operands:
        _tiles(context, groups, activation, columns=down_operands[1])
    del dy_columns, activation

    if out.x and transposed_gate_up:
        early = context.inside(out.gate_up)
        gate_up = operands.join_pairs(passes.weight(early, transposed_gate_up))
        project(early, routing, dh, gate_up, None, out.x, fast)
        del gate_up
    dh_columns = out.gate_up and operands.empty_blocked(context, 1, 2 * padded, groups.blocks, False)
    dh_columns = gate_up_operands[0] if gate_up_operands else dh_columns
    dh_sums = out.gate_up_bias and context.empty((groups.blocks, 2 * padded), "f32")
    if dh_columns or dh_sums:
        passes.quantize(context, dh.data, None, dh_columns, scales=dh.scales, groups=groups, sums=passes.Sums(dh_sums))
    del dh
    if out.gate_up_bias and dh_sums:
        sums.block_partials(context, dh_sums, groups, out.gate_up_bias, sections=2)
    if out.gate_up and dh_columns and saved_x:
        tiles = _tiles(context, groups, saved_x, order)
        gemm.weight_gradient(context, gemm.ragged_k(groups, width, sections=2), dh_columns, tiles, out.gate_up, fast)
    if gate_up_operands and saved_x:
        _tiles(context, groups, saved_x, order, gate_up_operands[1])


def project(
    context: Context, routing: Routing, rows: Operand, weight: Operand, bias: Array | None, out: Array, fast: bool
) -> None:
    """Multiply each row by its expert's weight, and sum the results of each token into `out`."""
    groups, row_weights, order = routing
    results = out if order is None else sums.empty_addends(context, order, out)
    schedule = gemm.ragged_m(groups, with_tail=order is None)
    gemm.multiply(context, schedule, rows, weight, results, fast, bias, bias_weights=row_weights)
    if order is not None:
        sums.combine(context, results, order, out)


def _tiles(
    context: Context, groups: Groups, rows: Operand, order: Order | None = None, columns: Operand | None = None
) -> Operand:
    """Return quantised rows, gathered if there is an `order`, as the tiled operand of a weight gradient."""
    columns = columns or operands.empty_blocked(context, 1, rows.data.shape[2], groups.blocks, True)
    passes.quantize(context, rows.data, None, columns, scales=rows.scales, groups=groups, gather=order)
    return columns
