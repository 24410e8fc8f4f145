"""A language model's head and loss, for a chunk of tokens. logits.cuh and scores.cuh describe the kernels.

Where there is a `count` [1], only so many of the first rows are worked on. The others have ignored labels.
"""

import functools
from typing import Any, NamedTuple

from octavo.formats import BLOCK, FP8_BLOCK, FP8_TILE, Format, cdiv
from octavo.hopper import descriptors, gemm, groups, operands, quantize, sums, tiles
from octavo.hopper.arrays import Array, contiguous, round_up
from octavo.hopper.groups import Groups, Order
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.source import describe
from octavo.hopper.structs import layout_of
from octavo.plan.loss import Loss
from octavo.recipes import Recipe
from octavo.symbols import apply

LOSSES = Kernel("token_losses", "scores.cuh", "TokenLosses", 256)
# The chunks whose share of the weight's gradient one GEMM adds. A short sum would be bound by its fp32 output.
SPAN = 2


class Tokens(NamedTuple):
    """x [T, H], and contiguous vectors: int64 labels, fp32 losses to fill, and their gradients if one is wanted."""

    x: Array
    labels: Array
    losses: Array
    upstream: Array | None


def is_fused(recipe: Recipe) -> bool:
    """Whether the gradient's pass writes the operands of the recipe's backward."""
    own = [format.key for format in (FP8_BLOCK, FP8_TILE)] * 2
    formats = [format.key for format in (*(recipe.dgrad or ()), *(recipe.wgrad or ()))]
    return formats == own and not recipe.hadamard and not recipe.stochastic_rounding


def epilogue(capped: bool) -> gemm.Epilogue:
    return gemm.Epilogue("logits", template("Logits", capped), 4, header="logits.cuh")


@functools.cache
def gradient_kernel(dtype: str, capped: bool, quantized: bool, summing: bool) -> Kernel:
    body = template("LogitGradient", dtype, capped, quantized, summing)
    return Kernel("logit_gradient", "scores.cuh", body, 256, 3 if quantized and not summing else 2)


def _score(
    context: Context, tokens: Tokens, weight: Array, bias: Array | None, loss: Loss, table: Groups | None,
    logits: Array | None = None, upper: Array | None = None,
) -> dict[str, Any]:  # fmt: skip
    """Fill the losses, and any logits as logits.cuh says. Return what the gradient's pass needs beside them."""
    rows, columns = tokens.x.shape[0], weight.shape[0]
    parts = cdiv(columns, tiles.WIDE.columns), rows
    found = [context.empty(parts, "f32") if wanted else None for wanted in (True, True, loss.smoothing)]
    scores = scores_of([tokens.labels, *found, context.empty((rows,), "f32")], columns, loss)
    schedule = gemm.ragged_m(table, False) if table else gemm.dense(rows)
    arguments: dict[str, Any] = dict(out=descriptors.output(logits), upper=descriptors.output(upper), scores=scores)
    left, right = operands.plain(tokens.x), operands.plain(weight)
    gemm.launch(context, schedule, left, right, bias, tiles.WIDE, epilogue(bool(loss.cap)), arguments, True)
    gradients = logits and context.empty((rows, layout_of("TokenGradient").size), "u8")
    arguments = dict(
        scores=scores, upstream=tokens.upstream, gradients=gradients, losses=tokens.losses,
        ignore_index=loss.ignore_index, smoothing=loss.smoothing, z_loss=loss.z_loss,
    )  # fmt: skip
    context.launch(LOSSES, cdiv(rows, 32), arguments)
    return dict(scores=scores, gradients=gradients, upper=upper)


def scores_of(arrays: list[Any], columns: int, loss: Loss) -> dict[str, Any]:
    """Return the kernels' `Scores`, given its arrays in their order."""
    named = dict(zip(("labels", "tops", "sums", "totals", "picked"), arrays, strict=True))
    sizes = dict(rows=arrays[0].shape[0], columns=columns)
    return named | sizes | dict(scale=loss.scale, cap=loss.cap, inverse_cap=apply(_inverse, loss.cap))


def _inverse(cap: float) -> float:
    return cap and 1 / cap


def plain(context: Context, weight: Array, bias: Array | None, tokens: list[Any], loss: list[Any], out: Array) -> None:
    """Fill the losses, and the logits' gradient in the first V columns of `out` [T, V rounded up to 128]."""
    logits = out._replace(dtype="f16")
    found = _score(context, Tokens(*tokens), weight, bias, Loss(*loss), None, logits)
    ctas, source = describe(logits)
    kernel = gradient_kernel(out.dtype, bool(Loss(*loss).cap), False, False)
    context.launch(kernel, ctas, {"pass": dict(source=source), **found})


def quantized(
    context: Context,
    weight: Array,
    bias: Array | None,
    tokens: list[Any],
    loss: list[Any],
    count: Array,
    transposed: list[Array] | None,
    dx: Array | None,
    columns: list[Array] | None,
    dbias: Array | None,
) -> None:
    """Fill the losses, and in the default recipe whichever of `dx`, `columns` and `dbias` is given.

    Args:
        transposed: for dx, what `transpose` made of the weight.
        columns: for the logits' gradient as `weight_gradient` takes it, arrays that have `operands.layout` with V
            rounded up to 128.
    """
    chunk, vocabulary = Tokens(*tokens), weight.shape[0]
    rows = chunk.x.shape[0]
    table = groups.plan(context, count, rows)
    if chunk.upstream is None:
        _score(context, chunk, weight, bias, Loss(*loss), table)
        return
    by_rows, padded = _operand(context, FP8_BLOCK, -1, rows, vocabulary, None), round_up(vocabulary, BLOCK)
    logits, lines = contiguous(by_rows.data.pointer, (rows, padded // 2), "f16"), (cdiv(rows) * padded, BLOCK // 2)
    upper = contiguous(columns[0].pointer, lines, "f16") if columns else context.empty(lines, "f16")
    found = _score(context, chunk, weight, bias, Loss(*loss), table, logits, upper)
    partials = dbias and context.empty((table.blocks, vocabulary), "f32")
    ctas, source = describe(logits.view((rows, vocabulary), logits.strides), table)
    by_columns = operands.blocked(columns[0], columns[1], False) if columns else None
    targets = dict(by_rows=quantize.target(dx and by_rows), by_columns=quantize.target(by_columns))
    arguments = {"pass": dict(source=source, column_sums=partials, **targets), **found}
    context.launch(gradient_kernel("bf16", bool(Loss(*loss).cap), True, dbias is not None), ctas, arguments)
    if dx and transposed:
        gemm.multiply(context, gemm.ragged_m(table), by_rows, _transposed(weight, transposed), dx, False)
    if partials and dbias:
        sums.block_partials(context, partials, table, dbias)


def transpose(context: Context, weight: Array, transposed: list[Array]) -> None:
    """Quantise the weight [V, H] in tiles for a sum along V, into arrays that have `operands.layout`."""
    quantize.quantize(context, weight, None, _transposed(weight, transposed))


def weight_gradient(
    context: Context, x: Array, order: Array, count: Array, columns: list[Array], out: Array, beta: float
) -> None:
    """Set `out` [V, H] to beta * out, plus the product of `columns` and those rows of x that `order` lists."""
    rows, table = order.shape[0], groups.plan(context, count, order.shape[0])
    right = _operand(context, FP8_TILE, -2, rows, x.shape[1], 1)
    quantize.quantize(context, x, None, right, groups=table, gather=Order(1, order, order, order))
    left = operands.blocked(columns[0], columns[1], False)
    gemm.multiply(context, gemm.ragged_k(table, out.shape[0]), left, right, out.stacked(), False, beta=beta)


def _transposed(weight: Array, arrays: list[Array]) -> Operand:
    return operands.view(FP8_TILE, -2, weight.shape[0], weight.shape[1], None, *arrays)


def _operand(context: Context, format: Format, axis: int, rows: int, columns: int, groups: int | None) -> Operand:
    arrays = [context.empty(*each) for each in operands.layout(format, axis, rows, columns, groups)]
    return operands.view(format, axis, rows, columns, groups, *arrays)
