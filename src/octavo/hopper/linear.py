"""The launches of a linear layer, dense or grouped."""

from octavo.formats import cdiv
from octavo.hopper import gemm, operands, sums
from octavo.hopper import quantize as passes
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand


def forward(
    context: Context,
    x: Array,
    ready_x: Operand | None,
    weight: Array | Operand,
    bias: Array | None,
    groups: Groups | None,
    y: Array,
    x_columns: Operand | None,
    fast: bool,
) -> None:
    """Set y = x weight^T + bias, and fill `x_columns`, in tiles, if the weight's gradient will be needed."""
    tiles = passes.weight(context, weight)
    rows = ready_x or operands.empty_rows(context, *x.shape)
    if ready_x is None or x_columns is not None:
        passes.quantize(context, x, None if ready_x else rows, x_columns, groups=groups)
    gemm.multiply(context, gemm.by_rows(x.shape[0], groups), rows, tiles, y, fast, bias)


def backward(
    context: Context,
    dy: Array,
    x_columns: Operand | None,
    transposed_weight: Array | Operand | None,
    groups: Groups | None,
    dx: Array | None,
    dweight: Array | None,
    dbias: Array | None,
    fast: bool,
    dy_columns: Operand | None = None,
) -> None:
    """Fill the gradients that are not None. `dx` needs `transposed_weight`, and `dweight` needs `x_columns`.

    In place of `dweight`, `dy_columns` may take its other operand.
    """
    tokens, width = dy.shape
    blocks = cdiv(tokens) if groups is None else groups.blocks
    rows = None if dx is None else operands.empty_rows(context, tokens, width)
    columns = dy_columns if dweight is None else operands.empty_blocked(context, 1, width, blocks, False)
    partials = None if dbias is None else context.empty((blocks, width), "f32")
    passes.quantize(context, dy, rows, columns, groups=groups, sums=passes.Sums(partials))
    if dbias and partials:
        sums.block_partials(context, partials, groups, dbias)
    if dx and rows and transposed_weight:
        gemm.multiply(context, gemm.by_rows(tokens, groups), rows, passes.weight(context, transposed_weight), dx, fast)
    if dweight and columns and x_columns:
        gemm.weight_gradient(context, gemm.by_columns(width, groups), columns, x_columns, dweight, fast)
