"""The GEMM for few rows, which decodes MX and NVFP4 weights as it reads them. few_rows.cuh describes the kernel."""

import functools
import struct
from typing import NamedTuple

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import Array, Context, round_up, small
from octavo.hopper.descriptors import tensor_map
from octavo.hopper.groups import Groups
from octavo.hopper.kernel import Kernel, template

TILE_ROWS = (16, 32)
# Each 32 rows decode the weights again, so with more than this for each matrix it pays to decode them once.
MAX_ROWS = 64
# Four stages keep 32 KiB of FP4 weights in flight on each SM, which covers the memory's latency. More are slower.
MAX_STAGES = 4

_LINES, _STEP, _MATH_WARPS = 64, 256, 8
_SHARED_BYTES = 227 * 1024
_SUMS_AND_BARRIERS = _MATH_WARPS * 16 * (_LINES + 8) * 4 + 256
_ARGUMENTS = struct.Struct("128s 128s Q3q 16q Q2i 2f 9i")


class Weights(NamedTuple):
    """A stack of quantised matrices [G, N, K], with blocks along K.

    `data` is [G, N, bytes of K] with rows in whole vectors. `scales` is bytes [G, blocks across N, blocks along K] with
    any strides. `factors` [G] are tensor scales.
    """

    data: Array
    scales: Array
    format: Format
    factors: Array | None = None


def decodes(format: Format) -> bool:
    """Whether the kernel takes weights in this format. An element times its scale is then exact in BF16."""
    return format.element in ("e2m1", "e4m3") and format.scale not in ("pow2", "fp32") and format.block[1] is not None


@functools.cache
def kernel(fp4: bool, powers: bool, blocks: int, rows: int) -> Kernel:
    stage_bytes = _STEP * (_LINES // (1 + fp4) + 2 * rows) + blocks * _LINES * 2
    stages = min((_SHARED_BYTES - _SUMS_AND_BARRIERS) // stage_bytes, MAX_STAGES)
    return Kernel(
        "gemm_few_rows",
        "few_rows.cuh",
        template("FewRows", fp4, powers, blocks, rows, stages),
        threads=32 * (_MATH_WARPS + stages),
        shared_bytes=stages * stage_bytes + _SUMS_AND_BARRIERS,
    )


def tile_lines(lines: int, matrices: int, ctas: int) -> int:
    """Return the lines of a tile: the fewest that take no more waves than whole tiles would."""
    waves = cdiv(cdiv(lines, _LINES) * matrices, ctas)
    return round_up(cdiv(lines, waves * ctas // matrices), 8)


def multiply(
    context: Context,
    a: Array,
    b: Weights,
    out: Array,
    groups: Groups | None = None,
    bias: Array | None = None,
    row_factors: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    max_sms: int | None = None,
) -> None:
    """Set out = alpha * row_factors * a b^T + bias + beta * out. No size may be zero.

    `a` is BF16 [M, K] with rows in whole vectors, `row_factors` is [M], and `bias` is [N] or [E, N]. Without `groups`,
    `b` has one matrix. Rows past the last group get beta * out.
    """
    (rows, length), lines = a.shape, b.data.shape[1]
    across, along = (size or 1 for size in b.format.block)
    ctas = min(context.device.sm_count, max_sms or context.device.sm_count)
    matrices = 1 if groups is None else min(groups.number, rows)
    usual_rows = cdiv(rows, matrices)
    tile_rows = next((size for size in TILE_ROWS if size >= usual_rows), TILE_ROWS[-1])
    # TMA is slow at filling in rows past the edge, so short operands get short boxes.
    box_rows, box_lines = min(tile_rows, rows), min(tile_lines(lines, matrices, ctas), lines)
    arguments = _ARGUMENTS.pack(
        tensor_map(context, a.view((1, *a.shape), (0, *a.strides)), box_rows), tensor_map(context, b.data, box_lines),
        b.scales.pointer, *b.scales.strides, *small(out), *small(bias), *small(row_factors), *small(b.factors),
        *((0, 0) if groups is None else (groups.table.pointer, groups.number)), rows, alpha, beta,
        lines, box_lines, cdiv(lines, box_lines), box_rows, cdiv(length, _STEP), b.scales.shape[2],
        along.bit_length() - 1, across.bit_length() - 1, usual_rows <= tile_rows,
    )  # fmt: skip
    row_blocks = 1 if groups is None else rows // BLOCK + matrices + 1
    chosen = kernel(b.format.packed, b.format.scale != "two_level", _STEP // min(along, 32), tile_rows)
    context.launch(chosen, min(cdiv(lines, box_lines) * row_blocks, ctas), arguments)
