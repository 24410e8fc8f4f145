"""GEMMs that serve several weights at once, or add to the residual stream. parts.cuh describes the kernels.

Parts are joined as `octavo.plan.block_steps` says.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

from octavo.formats import BLOCK, cdiv
from octavo.hopper import descriptors, gemm, quantize
from octavo.hopper.arrays import ITEM_BYTES, Array, round_up, small
from octavo.hopper.gemm import Epilogue
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.scaled import Scaled
from octavo.hopper.tiles import Tile

COPY = Kernel("copy_parts", "parts.cuh", "CopyParts", 256)
PLACE, _PLACED = Kernel("place_parts", "parts.cuh", "PlaceParts", 256), 4
_WEIGHT_PASSES = [
    quantize.kernel(dtype, *scalings, False, False)
    for dtype in ("bf16", "f32")
    for scalings in (("PER_TILE", "NONE"), ("NONE", "PER_TILE"))
]
TOGETHER = {one: one._replace(header="parts.cuh", type=template("Together", one.type)) for one in _WEIGHT_PASSES}


@functools.cache
def parts_epilogue(dtype: str, tile: Tile) -> Epilogue:
    slabs = min(tile.columns * ITEM_BYTES[dtype] // 128, 4)
    return Epilogue("parts", template("StoreParts", dtype, tile.columns, slabs), slabs, header="parts.cuh")


@functools.cache
def sum_epilogue(dtype: str, tile: Tile) -> Epilogue:
    return Epilogue("sum", template("StoreSum", dtype, tile.columns), tile.columns // 64, header="parts.cuh")


def starts(widths: Iterable[int]) -> list[int]:
    """Return where each part starts, and where the last one's padding ends."""
    return list(itertools.accumulate([round_up(width, BLOCK) for width in widths], initial=0))


def copy(context: Context, pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copy the first of each pair, a small vector or matrix of floats, to the second."""
    shapes = [source.stacked(2).shape for source, _ in pairs]
    parts = [
        {"from": small(source), "to": small(to), "rows": rows, "columns": columns}
        for (source, to), (rows, columns) in zip(pairs, shapes, strict=True)
    ]
    if parts:
        context.launch(COPY, cdiv(max([rows * columns for rows, columns in shapes]), COPY.threads), dict(parts=parts))


def place(context: Context, parts: Sequence[tuple[Array, int, int, float]], out: Array) -> None:
    """Set `out` to zero but for some matrices, each with its first row and column there and its factor."""
    described = [
        {"from": small(x), "row": row, "column": column, "rows": x.shape[0], "columns": x.shape[1], "factor": factor}
        for x, row, column, factor in parts
    ]
    whole = dict(to=small(out), rows=out.shape[0], columns=out.shape[1])
    for first in range(0, len(parts), _PLACED):
        arguments = dict(whole, parts=described[first : first + _PLACED], clears=first == 0)
        context.launch(PLACE, cdiv(out.shape[0] * out.shape[1], PLACE.threads), arguments)


def join(
    context: Context,
    weights: Sequence[Array | Scaled],
    shapes: Sequence[tuple[int, ...]],
    axis: int,
    gated: bool,
    more: Array | None = None,
) -> Operand:
    """Return weights [N, H] in tiles for a sum along `axis`; if `gated`, as a stack. Ready tiles keep their bits.

    Only padding that is summed over is written. Along axis -1, the contiguous columns of `more` may follow theirs.
    """
    (width, hidden), firsts = shapes[0], starts([shape[0] for shape in shapes])
    blocks, across = firsts[-1] // BLOCK, cdiv(hidden)
    steps = across + (cdiv(more.shape[1]) if more else 0)
    scales = context.empty((blocks, steps), "f32")
    shape = (1, blocks, hidden) if axis == -2 else (2, steps, width) if gated else (1, steps, firsts[-1])
    data, ready, passes = context.empty((*shape, BLOCK), "e4m3"), [], []
    for index, (weight, (rows, _), first) in enumerate(zip(weights, shapes, firsts, strict=False)):
        own = scales.view((cdiv(rows), across), scales.strides, first // BLOCK * steps)
        if axis == -2:
            room = Operand(
                data.view((1, cdiv(rows), hidden, BLOCK), data.strides, first * hidden), own.mT.stacked(), True
            )
        else:
            offset = index * data.strides[0] if gated else first * BLOCK
            room = Operand(data.view((1, across, rows, BLOCK), data.strides, offset), own.stacked(), True)
        if isinstance(weight, Scaled):
            ready.append((weight.scales, own))
            weight, room = weight.data, quantize.without_scales(room)
        passes.append(quantize.launch_of(weight if axis == -1 else weight.mT, room))
    _launch_together(context, passes)
    copy(context, ready)
    if gated:
        scales = scales.view((2, blocks // 2, steps), (blocks // 2 * steps, steps, 1))
    joined = Operand(data, (scales if axis == -1 else scales.mT).stacked(), True)
    if more:
        count, _, lines = shape
        last = data.view((count, steps - across, lines, BLOCK), data.strides, across * data.strides[1])
        own = joined.scales.view((count, cdiv(lines), steps - across), joined.scales.strides, across)
        source = more.view((count, lines, more.shape[1]), (lines * more.strides[0], *more.strides))
        quantize.quantize(context, source, Operand(last, own, True))
    return joined


def _launch_together(context: Context, passes: list[quantize.Launch]) -> None:
    kernels, ctas, arguments = zip(*passes, strict=True)
    if len(passes) in (2, 3) and len(set(kernels)) == 1 and kernels[0] in TOGETHER:
        joined = dict(parts=[*arguments], starts=[sum(ctas[:index]) for index in range(3)])
        passes = [(TOGETHER[kernels[0]], sum(ctas), joined)]
    for each in passes:
        context.launch(*each)


def multiply_apart(
    context: Context,
    a: Operand,
    b: Operand,
    bias: Array | None,
    outs: Sequence[Array | None],
    widths: Sequence[int],
    axis: int,
) -> None:
    """Set `outs`, as far as they are given, to the parts of a b^T + bias that are joined along axis 0 or 1."""
    firsts, dtype = starts(widths), next(filter(None, outs)).dtype
    schedule = gemm.dense(a.lines if axis else firsts[-2] + widths[-1])
    described = [descriptors.output(out, True, 0 if axis else first) for out, first in zip(outs, firsts, strict=False)]
    tile = gemm.choose_tile(context, schedule, a, [b])
    arguments = dict(parts=described, starts=firsts[:3], by_rows=axis == 0)
    gemm.launch(context, schedule, a, b, bias, tile, parts_epilogue(dtype, tile), arguments, False)


def multiply_add(context: Context, a: Operand, b: Operand, bias: Array | None, residual: Array, out: Array) -> None:
    """Set out = residual + (a b^T + bias). Both have 16-bit rows in whole vectors."""
    schedule = gemm.dense(a.lines)
    tile = gemm.choose_tile(context, schedule, a, [b])
    arguments = dict(out=descriptors.output(out), residual=descriptors.output(residual))
    gemm.launch(context, schedule, a, b, bias, tile, sum_epilogue(out.dtype, tile), arguments, False)
