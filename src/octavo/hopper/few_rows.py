"""The GEMM for few rows, which decodes MX and NVFP4 weights as it reads them. few_rows.cuh describes the kernel."""

import functools
from typing import NamedTuple

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import Array, round_up, small, strides
from octavo.hopper.descriptors import tensor_map
from octavo.hopper.gemm import usable_sms
from octavo.hopper.groups import Groups, fields
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.symbols import least

TILE_ROWS = (16, 32)
# Each 32 rows decode the weights again, so with more than this for each matrix it pays to decode them once.
MAX_ROWS = 64
# Four stages keep 32 KiB of FP4 weights in flight on each SM, which covers the memory's latency. More are slower.
MAX_STAGES = 4

_LINES, _STEP, _MATH_WARPS = 64, 256, 8
_SHARED_BYTES = 227 * 1024
_SUMS_AND_BARRIERS = _MATH_WARPS * 16 * (_LINES + 8) * 4 + 256


class Weights(NamedTuple):
    """A stack of quantised matrices [G, N, K], with blocks along K.

    `data` is [G, N, bytes of K] with rows in whole vectors. `scales` is bytes [G, blocks across N, blocks along K] with
    any strides. `factors` [G, 1, 1], or [1, 1], are tensor scales.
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
    left: Operand,
    b: Weights,
    out: Array,
    groups: Groups | None = None,
    bias: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    max_sms: int | None = None,
) -> None:
    """Set out = alpha * left b^T + bias + beta * out. No size may be zero.

    `left` is BF16 [M, K] with rows in whole vectors, and `bias` is [N] or [E, N]. Without `groups`,
    `b` has one matrix. Rows past the last group get beta * out.
    """
    a, lines = left.data.at(0), b.data.shape[1]
    (rows, length), factors = a.shape, b.factors and b.factors.stacked()
    row_factors = left.scales.view((rows,), left.scales.strides[1:2]) if left.scales.pointer else None
    group_factors = factors and factors.view(factors.shape[:1], factors.strides[:1])
    across, along = (size or 1 for size in b.format.block)
    ctas = usable_sms(context, max_sms)
    matrices = 1 if groups is None else least(groups.number, rows)
    usual_rows = cdiv(rows, matrices)
    tile_rows = next((size for size in TILE_ROWS if size >= usual_rows), TILE_ROWS[-1])
    # TMA is slow at filling in rows past the edge, so short operands get short boxes.
    box_rows, box_lines = least(tile_rows, rows), least(tile_lines(lines, matrices, ctas), lines)
    arguments = dict(
        activations=tensor_map(a, box_rows), weights=tensor_map(b.data, box_lines),
        scales=b.scales, **strides(b.scales, "scales_per_group", "scales_per_line", "scales_per_block"),
        out=small(out), bias=small(bias), row_factors=small(row_factors), group_factors=small(group_factors),
        groups=(fields(groups) or {}) | {"rows": rows}, alpha=alpha, beta=beta,
        lines=lines, tile_lines=box_lines, line_tiles=cdiv(lines, box_lines), box_rows=box_rows,
        steps=cdiv(length, _STEP), blocks=b.scales.shape[2], block_shift=along.bit_length() - 1,
        line_shift=across.bit_length() - 1, streamed=usual_rows <= tile_rows, leaves_sms=ctas < context.sm_count,
    )  # fmt: skip
    row_blocks = 1 if groups is None else rows // BLOCK + matrices + 1
    chosen = kernel(b.format.packed, b.format.scale != "two_level", _STEP // min(along, 32), tile_rows)
    context.launch(chosen, least(cdiv(lines, box_lines) * row_blocks, ctas), arguments)
