"""The pass between GEMMs, which quantises, gathers, scatters and transposes. quantize.cuh describes the kernel."""

import functools
from typing import Any, NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import Array, round_up, small, strides
from octavo.hopper.groups import Groups, Order
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.source import describe


class Sums(NamedTuple):
    """Partial sums to take of the source's values. All are fp32 and contiguous."""

    column_sums: Array | None = None
    """[row blocks, columns], of the rows times `row_weights`."""
    row_weights: Array | None = None
    bias_dots: Array | None = None
    """[column blocks, rows], of each row times its group's `bias`."""
    bias: Array | None = None


NO_SUMS = Sums()
Launch = tuple[Kernel, int, dict[str, Any]]


@functools.cache
def kernel(dtype: str, rows: str, columns: str, chained: bool, sums: bool, element: str = "e4m3") -> Kernel:
    parts = [name for name, scaling in (("rows", rows), ("columns", columns)) if scaling != "NONE"] + ["sums"] * sums
    name = "_".join(["repack" if dtype == "e4m3" else "quantize", *parts])
    # As many CTAs as the registers allow, since each waits on memory for most of its life.
    crowded = dtype == "f32" or sums or (rows == "PER_TILE" and columns != "NONE")
    ctas_per_sm = 2 if crowded else 4 if dtype == "e4m3" else 3
    return Kernel(
        name, "quantize.cuh", template("Quantize", dtype, rows, columns, chained, sums, element), 256, ctas_per_sm
    )


def target(operand: Operand | None, given: Array | None = None) -> dict[str, Any] | None:
    """Return a `Target` of quantize.cuh."""
    if operand is None:
        return None
    data, scales = operand.data, operand.scales
    if data.ndim == 4:
        layout = dict(block_stride=data.strides[1], line_stride=BLOCK, length=data.shape[1] * BLOCK)
    else:
        layout = dict(block_stride=BLOCK, line_stride=data.strides[1], length=round_up(data.shape[2], 16))
    return dict(
        data=data, matrix_stride=data.strides[0], **layout,
        scales=scales, **strides(scales, "scale_matrix_stride", "scale_line_stride", "scale_block_stride"),
        given=given, **(strides(given, "given_member_stride", "given_line_stride") if given else {}),
    )  # fmt: skip


def _scaling(operand: Operand | None, unchanged: bool) -> str:
    if operand is None:
        return "NONE"
    return "UNCHANGED" if unchanged else "GIVEN" if operand.whole_axis else "PER_TILE" if operand.tiled else "PER_LINE"


def quantize(context: Context, *arguments: Any, **options: Any) -> None:
    """Make the launch that `launch_of` describes."""
    context.launch(*launch_of(*arguments, **options))


def launch_of(
    source: Array,
    rows: Operand | None = None,
    columns: Operand | None = None,
    *,
    scales: Array | None = None,
    groups: Groups | None = None,
    fill_tail: bool = False,
    gather: Order | None = None,
    scatter: tuple[Order, Operand] | None = None,
    chained: bool = False,
    sums: Sums = NO_SUMS,
    given: tuple[Array | None, Array | None] = (None, None),
    amax: Array | None = None,
) -> Launch:
    """Quantise `source` [R, C], with up to two leading axes, into `rows` [G, R, C] and `columns` [G, C, R].

    Args:
        source: any strides. If E4M3, its rows are copied as they are; and so are its columns, unless it has `scales`.
        scales: [..., R, ceil(C / 128)], those of an E4M3 source.
        groups: restart the blocks of `columns` at each group. The rows past the last group are skipped.
        fill_tail: write those rows, or the spare blocks of `columns`, as zeros instead.
        gather: take each row from its token's.
        scatter: also put each token's row in all its places in this operand.
        chained: make `columns` from the values in `rows`.
        given: for `rows` and `columns` with whole-axis scales, the amax [matrices or groups, lines] of each line.
        amax: take `given` as the factors themselves, and raise this cleared array to each matrix's or group's amax.
    """
    has_sums = sums.column_sums is not None or sums.bias_dots is not None
    symmetric = scales is None and groups is None and scatter is None and not has_sums and not chained
    if symmetric and source.strides[-2] == 1 and source.strides[-1] != 1:
        source, rows, columns, given = source.mT, columns, rows, given[::-1]
    # Rows in the tail may need one block more than the groups' bound.
    ctas, described = describe(source, groups, gather, fill_tail, fill_tail and columns is None)
    order, scattered = scatter or (None, None)
    arguments = dict(
        source=described, scales=scales, scale_row_stride=scales and scales.strides[-2],
        scale_block_stride=scales and scales.strides[-1], scatter=order and order.row_of_slot,
        copies=order and order.top_k, by_rows=target(rows, given[0]), scattered=target(scattered),
        by_columns=target(columns, given[1]), row_weights=small(sums.row_weights), bias=small(sums.bias),
        column_sums=sums.column_sums, bias_dots=sums.bias_dots, amax=amax,
    )  # fmt: skip
    # Bytes that are only moved may be of either FP8 type.
    encoded, first = source.dtype in ("e4m3", "e5m2"), rows or columns
    by_rows, by_columns = _scaling(rows or scattered, encoded), _scaling(columns, encoded and scales is None)
    dtype, element = ("e4m3", "e4m3") if encoded else (source.dtype, first.data.dtype if first else "e4m3")
    chosen = kernel(dtype, by_rows, by_columns, chained and columns is not None, has_sums, element)
    return chosen, ctas, arguments


def without_scales(operand: Operand) -> Operand:
    """Return a target for `quantize` that takes the data alone."""
    return operand._replace(scales=operand.scales._replace(pointer=0))


def adopt(context: Context, data: Array, scales: Array, tiled: bool, blocked: bool = False) -> Operand:
    """Return data [G, lines, K] of any strides as an operand. It is copied if the GEMM cannot read it where it is."""
    if not blocked and data.in_vectors() and data.strides[1]:
        return Operand(data, scales, tiled)
    matrices, lines, length = data.shape
    operand = Operand(context.empty((matrices, cdiv(length), lines, BLOCK), data.dtype), scales, tiled)
    quantize(context, data, without_scales(operand))
    return operand
