"""Attention in 8 bits, for heads of up to 128, on the jobs of `attention`. attention8_tiles.cuh describes its operands.

Forward quantises q, k and v into `Tiles`, and backward reads only those.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.formats import BLOCK
from octavo.hopper import attention
from octavo.hopper.arrays import Array
from octavo.hopper.attention import Scores, head_rows
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.program import Context
from octavo.hopper.structs import TensorMap
from octavo.symbols import least

MAX_HEAD_SIZE = 128
_SLAB_BYTES = BLOCK * MAX_HEAD_SIZE
TILE_BYTES = 2 * _SLAB_BYTES


class Tiles(NamedTuple):
    """u8 [count, TILE_BYTES] and f32 [count, 2]: those of q, then of k, then of v, each by head and slot."""

    codes: Array
    scales: Array


class _Operand(NamedTuple):
    codes: int
    scales: int
    heads: int
    slots: int


@functools.cache
def tiles_kernel(dtype: str) -> Kernel:
    return Kernel("attention8_tiles", "attention8_tiles.cuh", template("AttentionTiles", dtype), 256, 2)


@functools.cache
def forward_kernel(dtype: str, copies: bool = False) -> Kernel:
    return attention.persistent("attention8_forward", template("Attention8Forward", dtype, copies))


@functools.cache
def backward_kernel(dtype: str, owns_keys: bool) -> Kernel:
    type = template("Attention8Keys" if owns_keys else "Attention8Queries", dtype)
    return attention.persistent("attention8_backward", type)


def forward(
    context: Context,
    inputs: list[Array],
    scores: Scores,
    y: Array,
    lse: Array,
    tiles: Tiles,
    copy: Sequence[Array] = (),
) -> None:
    """Write what `attention.forward` does, and the tiles of q, k and v."""
    (q, k, _), operands = inputs, _operands(tiles, inputs, scores)
    parts = [
        _part(x, operand, attention.job_layout(q, k, scores, index > 0, BLOCK), rotated=index < 2, centred=index == 1)
        for index, (x, operand) in enumerate(zip(inputs, operands, strict=True))
    ]
    _quantize(context, q.dtype, tiles.codes.shape[0], dict(operands=parts))
    boxes = dict(own=[_boxes(operands[0])], streams=[_boxes(operands[1]), _boxes(operands[2], 1)])
    arguments = boxes | attention.outputs(y, lse, copy)
    attention.run(context, forward_kernel(q.dtype, bool(copy)), q, k, scores, arguments, in_slots=True)


def backward(
    context: Context, tiles: Tiles, y: Array, dy: Array, lse: Array, scores: Scores, gradients: list[Array]
) -> None:
    """Write the gradients of q, k and v."""
    (dq, dk, dv), (q, k, v) = gradients, _operands(tiles, gradients, scores)
    count, peaks = q.heads * q.slots, context.empty((k.heads, k.slots, 2), "i32")
    codes, scales = context.empty((count, TILE_BYTES), "u8"), context.empty((count, 2), "f32")
    upstream = _Operand(codes.pointer, scales.pointer, q.heads, q.slots)
    shared: dict[str, Any] = dict(means=context.empty(lse.shape, "f32"), peaks=peaks)
    part = _part(dy, upstream, attention.job_layout(dq, dk, scores, False, BLOCK))
    arguments = shared | dict(operands=[part], y=head_rows(y), peak_count=math.prod(peaks.shape))
    _quantize(context, y.dtype, count, arguments)
    sides = [[_boxes(q), _boxes(upstream)], [_boxes(k), _boxes(v)]]
    with attention.divided(context, dq, dk, dv) as shares:
        for owns_keys, out in ((False, [dq]), (True, shares)):
            arguments = shared | dict(own=sides[owns_keys], streams=sides[not owns_keys], out=[*map(head_rows, out)])
            arguments |= dict(lse=lse, kept_stride=lse.shape[1])
            kernel, keys = backward_kernel(y.dtype, owns_keys), shares[0] if owns_keys else None
            attention.run(context, kernel, dq, dk, scores, arguments, keys, in_slots=True)


def _quantize(context: Context, dtype: str, count: int, arguments: dict[str, Any]) -> None:
    kernel = tiles_kernel(dtype)
    context.launch(kernel, least(count, kernel.ctas_per_sm * context.sm_count), arguments | dict(count=count))


def _operands(tiles: Tiles, like: list[Array], scores: Scores) -> list[_Operand]:
    found, first = [], 0
    for x, marks in zip(
        like, [(scores.q_bounds, scores.q_lengths), *[(scores.k_bounds, scores.k_lengths)] * 2], strict=True
    ):
        slots = x.shape[0] * attention.slots(x.shape[1], *marks)
        found.append(_Operand(tiles.codes.at(first).pointer, tiles.scales.at(first).pointer, x.shape[2], slots))
        first += x.shape[2] * slots
    return found


def _part(x: Array, to: _Operand, layout: dict[str, Any], **changes: bool) -> dict[str, Any]:
    """Return a `TiledHeads`."""
    return dict(
        layout=layout, rows=head_rows(x), tiles=to.codes, scales=to.scales, heads=to.heads, slots=to.slots, **changes
    )


def _boxes(x: _Operand, first_slab: int = 0) -> dict[str, Any]:
    """Return a `HeadBoxes`."""
    start, rows = x.codes + first_slab * _SLAB_BYTES, (2 - first_slab) * BLOCK
    map = TensorMap("u8", start, x.heads * x.slots, rows, MAX_HEAD_SIZE, TILE_BYTES, MAX_HEAD_SIZE, BLOCK)
    return dict(map=map, scales=x.scales, head_step=x.slots)
