"""The passes around an exchange of tokens: where each row lies, the rows themselves, and their sums."""

from typing import Any

from octavo.formats import cdiv
from octavo.hopper import sums
from octavo.hopper.arrays import ITEM_BYTES, Array, round_up, small
from octavo.hopper.kernel import Kernel
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.quantize import quantize

_THREADS, _WARPS = 256, 8

COUNT = Kernel("count_visits", "routes.cuh", "CountVisits", _THREADS)
NUMBER = Kernel("number_visits", "routes.cuh", "NumberVisits", 1024)
PLACE = Kernel("place_visits", "routes.cuh", "PlaceVisits", _THREADS)
PACK = Kernel("pack_cargo", "cargo.cuh", "PackCargo", 32 * _WARPS, 4)


def lay_out(
    context: Context, ids: Array, results: list[Array], share: int, chunks: int, room: int, most_slots: int
) -> None:
    """Fill the contiguous `results`, which routes.cuh describes: the clamped ids, places, lines and sizes."""
    (clamped, places, lines, sizes), (tokens, top_k) = results, ids.shape
    ranks, late = sizes.shape[0], sizes.shape[1] - 1
    arguments = dict(
        ids=small(ids), clamped=clamped, visits=context.empty((ranks, tokens), "i32"),
        before=context.empty((ranks, late), "i32"), sizes=sizes, places=places, lines=lines, tokens=tokens,
        rows=lines.shape[0], top_k=top_k, ranks=ranks, share=share, room=room, most_slots=most_slots, late=late,
        chunk_tokens=cdiv(tokens, chunks),
    )  # fmt: skip
    for kernel, ctas in ((COUNT, cdiv(tokens, _THREADS)), (NUMBER, ranks), (PLACE, cdiv(tokens, _THREADS))):
        context.launch(kernel, ctas, arguments)


def pack(
    context: Context, out: Array, parts: list[Array], starts: list[int], lines: Array, places: Array | None
) -> None:
    """Write these lines of the parts side by side, each from the word at which it `starts`.

    With `places` [lines, ranks], the ranks have equal rooms in `out`. In a row that is no line's place, the last part
    but one has all its bits set.
    """
    (rows, words), fields = out.shape, []
    for index, (part, first) in enumerate(zip(parts, starts, strict=True)):
        size, padding = ITEM_BYTES[part.dtype], 2**32 - 1 if index == len(parts) - 2 else 0
        strides = {"row_stride": part.strides[0] * size, "column_stride": part.strides[1] * size}
        where = {"first_word": first, "bytes": part.shape[1] * size, "shift": size.bit_length() - 1}
        fields.append({"data": part, "padding": padding} | strides | where)
    vectors = parts[0].shape[1] * ITEM_BYTES[parts[0].dtype] // 16 if parts[0].in_vectors() else 0
    rooms = {} if places is None else {"places": places, "ranks": places.shape[1], "room": rows // places.shape[1]}
    arguments = dict(parts=fields, lines=lines, out=out, rows=rows, words=words, vectors=vectors, **rooms)
    context.launch(PACK, cdiv(rows, _WARPS), arguments)


def quantize_and_pack(context: Context, out: Array, parts: list[Array], *others: Any) -> None:
    """`pack`, where the first part goes as two: its values in FP8 blocks, and their scales."""
    x, *notes = parts
    lines, width = x.shape
    data, scales = context.empty((lines, round_up(width, 16)), "e4m3"), context.empty((cdiv(width), lines), "f32").mT
    quantize(context, x, Operand(data.stacked(), scales.stacked(), False))
    pack(context, out, [data._replace(shape=x.shape), scales, *notes], *others)


def add_up(context: Context, out: Array, rows: Array, places: Array) -> None:
    """Sum the rows at each line's `places` into `out`. All are contiguous, and the rows are whole vectors."""
    sums.combine(context, rows, places, places.shape[1], out)
