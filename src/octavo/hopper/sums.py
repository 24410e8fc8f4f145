"""The deterministic sums that end a layer's forward and backward."""

import struct

from octavo.formats import cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array, Context, round_up, small
from octavo.hopper.groups import Groups, Order, Routing, fields
from octavo.hopper.kernel import Kernel, template

_THREADS = 256
_BYTES_PER_WARP = 1024

COMBINE = {t: Kernel("combine", "sums.cuh", template("Combine", t), _THREADS, 4) for t in ("bf16", "f16", "f32")}
ROW_PARTIALS = Kernel("sum_row_partials", "sums.cuh", "SumRowPartials", _THREADS)
BLOCK_PARTIALS = Kernel("sum_block_partials", "sums.cuh", "SumBlockPartials", _THREADS)
_COMBINE_ARGUMENTS = struct.Struct("3Q 4i")
_ROW_ARGUMENTS = struct.Struct("Q2i 4q 2Q i")
_BLOCK_ARGUMENTS = struct.Struct("Q2i 4q Q 4i")


def empty_addends(context: Context, order: Order, out: Array) -> Array:
    """Allocate the rows that `combine` sums into `out`."""
    return context.empty((out.shape[0] * order.top_k, round_up(out.shape[1], 16 // ITEM_BYTES[out.dtype])), out.dtype)


def combine(context: Context, rows: Array, order: Order, out: Array) -> None:
    """Sum each token's rows into `out` [T, C], which is contiguous."""
    tokens, columns = out.shape
    warps = cdiv(columns * ITEM_BYTES[out.dtype], _BYTES_PER_WARP)
    arguments = _COMBINE_ARGUMENTS.pack(
        rows.pointer, order.row_of_slot.pointer, out.pointer, tokens, order.top_k, columns, warps
    )
    context.launch(COMBINE[out.dtype], cdiv(tokens * warps, _THREADS // 32), arguments)


def row_partials(context: Context, partials: Array, routing: Routing, out: Array) -> None:
    """Sum `partials` [parts, rows] into each row's slot of `out`, which is contiguous."""
    parts, rows = partials.shape
    slots = 0 if routing.order is None else routing.order.slot_of_row.pointer
    arguments = _ROW_ARGUMENTS.pack(
        *fields(routing.groups), *small(out.view((rows,), (1,))), partials.pointer, slots, parts
    )
    context.launch(ROW_PARTIALS, cdiv(rows, _THREADS), arguments)


def block_partials(context: Context, partials: Array, groups: Groups | None, out: Array, sections: int = 1) -> None:
    """Sum each group's `partials` [blocks, C] into `out` [E, N] or [N]. C is `sections` equal, padded parts of N."""
    (blocks, pitch), columns = partials.shape, out.shape[-1]
    arguments = _BLOCK_ARGUMENTS.pack(
        *fields(groups), *small(out), partials.pointer, blocks, sections, columns // sections, pitch // sections
    )
    ctas = cdiv(columns, 32) * (1 if groups is None else groups.number)
    context.launch(BLOCK_PARTIALS, ctas, arguments)
