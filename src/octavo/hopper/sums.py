"""The deterministic sums that end a layer's forward and backward."""

from octavo.formats import cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array, round_up, small
from octavo.hopper.groups import Groups, Routing, fields
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.program import Context

_THREADS = 256
_BYTES_PER_WARP = 1024

COMBINE = {t: Kernel("combine", "sums.cuh", template("Combine", t), _THREADS, 4) for t in ("bf16", "f16", "f32")}
ROW_PARTIALS = Kernel("sum_row_partials", "sums.cuh", "SumRowPartials", _THREADS)
BLOCK_PARTIALS = Kernel("sum_block_partials", "sums.cuh", "SumBlockPartials", _THREADS)


def empty_addends(context: Context, rows: int, out: Array) -> Array:
    """Allocate the rows that `combine` sums into `out`."""
    return context.empty((rows, round_up(out.shape[1], 16 // ITEM_BYTES[out.dtype])), out.dtype)


def combine(context: Context, rows: Array, row_of_slot: Array, top_k: int, out: Array) -> None:
    """Sum each token's rows into `out` [T, C], which is contiguous. Of int64 rows, the low words are read."""
    tokens, columns = out.shape
    warps = cdiv(columns * ITEM_BYTES[out.dtype], _BYTES_PER_WARP)
    arguments = dict(
        rows=rows, row_of_slot=row_of_slot, slot_stride=ITEM_BYTES[row_of_slot.dtype] // 4, out=out,
        tokens=tokens, top_k=top_k, columns=columns, warps_per_token=warps,
    )  # fmt: skip
    context.launch(COMBINE[out.dtype], cdiv(tokens * warps, _THREADS // 32), arguments)


def row_partials(context: Context, partials: Array, routing: Routing, out: Array) -> None:
    """Sum `partials` [parts, rows] into each row's slot of `out`, which is contiguous."""
    parts, rows = partials.shape
    arguments = dict(
        groups=fields(routing.groups), out=small(out.view((rows,), (1,))), partials=partials,
        slot_of_row=routing.order and routing.order.slot_of_row, parts=parts,
    )  # fmt: skip
    context.launch(ROW_PARTIALS, cdiv(rows, _THREADS), arguments)


def block_partials(context: Context, partials: Array, groups: Groups | None, out: Array, sections: int = 1) -> None:
    """Sum each group's `partials` [blocks, C] into `out` [E, N] or [N]. C is `sections` equal, padded parts of N."""
    (blocks, pitch), columns = partials.shape, out.shape[-1]
    arguments = dict(
        groups=fields(groups), out=small(out), partials=partials,
        blocks=blocks, sections=sections, width=columns // sections, pitch=pitch // sections,
    )  # fmt: skip
    ctas = cdiv(columns, 32) * (1 if groups is None else groups.number)
    context.launch(BLOCK_PARTIALS, ctas, arguments)
