"""Launch the GEMM family: a scheduler, a loader and an epilogue around one mainloop. gemm.cuh describes the kernel."""

import functools
import itertools
import operator
from typing import Any, NamedTuple

from octavo.activations import SWIGLU, Activation
from octavo.formats import BLOCK, cdiv
from octavo.hopper import descriptors, gates, tiles, weights
from octavo.hopper.arrays import ITEM_BYTES, Array, round_up, small
from octavo.hopper.flags import Chunks
from octavo.hopper.groups import Groups, fields
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.tiles import Tile
from octavo.symbols import apply, least, most, settle

# What `Claims` of schedulers.cuh counts safely.
_MOST_CLAIMED = 2**25
_GELU_MODES = ("none", "forward", "gradient")
# A further A and B, in blocks of 128 like the first, whose product joins the sum.
Second = tuple[Operand, Operand] | None


class Epilogue(NamedTuple):
    name: str
    type: str
    slabs: int
    gated: bool = False
    header: str = "gemm.cuh"


class Levels(NamedTuple):
    """Bytes [rows, columns] and their steps [column blocks, rows], as levels.cuh has them."""

    data: Array
    steps: Array


class Schedule(NamedTuple):
    """The tiles of a GEMM, as in `Work` of schedulers.cuh."""

    scheduler: str
    groups: Groups | None
    rows: int
    matrices: int = 1
    with_tail: bool = False
    chunks: Chunks | None = None

    def row_tiles(self) -> tuple[int, int]:
        """Return the likely number of row tiles, and a bound on it."""
        tiles = cdiv(self.rows) * self.matrices
        if self.groups is None:
            return tiles, tiles + (0 if self.chunks is None else len(self.chunks.sizes))
        if self.scheduler == "RaggedK":
            return tiles * self.groups.number, tiles * self.groups.number
        groups = least(self.groups.number, self.rows)
        return most(tiles + groups // 2, groups), tiles + groups + 1


def dense(rows: int, matrices: int = 1) -> Schedule:
    """[G, M, K] by [G, N, K]. An operand that is one matrix serves the whole stack."""
    return Schedule("Dense", None, rows, matrices)


def ragged_m(groups: Groups, with_tail: bool = True) -> Schedule:
    """[T, K] by [E, N, K], into [T, N]. Without `with_tail`, the rows past the last group are left unwritten."""
    return Schedule("RaggedM", groups, groups.rows, 1, with_tail)


def ragged_k(groups: Groups, rows: int, sections: int = 1) -> Schedule:
    """Blocked [M, T] by [N, T], into [E, M, N]. M is `sections` times `rows`, and in A each is padded to 128."""
    return Schedule("RaggedK", groups, rows, sections)


def chunked(chunks: Chunks) -> Schedule:
    """[M, K], or a stack of incoming chunks [P, most rows, K], by [N, K], into [M, N].

    If one matrix A is MN-major, each chunk starts on a multiple of 8 rows.
    """
    return Schedule("Chunked", None, sum(chunks.sizes), chunks=chunks)


def chunked_tile(scales: str) -> Tile:
    """Overlap pays only for large products, so there is no choice of tile."""
    return tiles.SQUARE if scales == "BY_COLUMN" else tiles.WIDE


@functools.cache
def kernel(
    scheduler: str,
    tile: Tile,
    epilogue: Epilogue,
    scales: str,
    bias: bool,
    fast: bool,
    types: tuple[str, str] = ("e4m3", "e4m3"),
    two_sums: bool = False,
    quantizing: str = "",
) -> Kernel:
    """`quantizing` says where a GEMM under ragged M quantises its own weights, if it does: "ahead" or "staged"."""
    room = tiles.WIDE if quantizing == "staged" else tile
    stages, header = tiles.stages(room, epilogue.slabs, scales, bias), epilogue.header
    loader = template("Loader", *room, stages, epilogue.gated, scales, *types)
    name = "_".join(filter(None, ("gemm", scheduler.lower(), quantizing, epilogue.name, f"128x{tile.columns}")))
    if two_sums:
        header, loader = "two_sums.cuh", template("TwoSums", loader)
    if quantizing == "staged":
        header, loader = "weights_staged.cuh", template("StagedWeights", loader, tile.passes)
    elif quantizing:
        header, scheduler = "weights_ahead.cuh", "RaggedAhead"
    shared_bytes = tiles.shared_bytes(room, stages, epilogue.slabs, scales, bias)
    shared_bytes += weights.SHARED_BYTES[quantizing]
    body = template("Gemm", scheduler, loader, epilogue.type, bias, fast)
    return Kernel(name, header, body, threads=384, cluster=2, shared_bytes=shared_bytes)


@functools.cache
def store_epilogue(dtype: str, writing: str, tile: Tile) -> Epilogue:
    # Staging a whole tile of 16-bit results lets the next mainloop start at once, which is worth more than a stage.
    slabs = min(tile.columns * (4 if writing == "BLEND" else ITEM_BYTES[dtype]) // 128, 4)
    return Epilogue(writing.lower(), template("Store", dtype, writing, tile.columns, slabs), slabs)


def swiglu_epilogue(dtype: str, gate: str = gates.SILU, levels: bool = False) -> Epilogue:
    return Epilogue("swiglu", template("Swiglu", dtype, gate, "u8" if levels else dtype), 5 - 2 * levels, gated=True)


def swiglu_gradient_epilogue(dtype: str, gate: str = gates.SILU) -> Epilogue:
    return Epilogue("swiglu_gradient", template("SwigluGradient", dtype, gate), max(2 * ITEM_BYTES[dtype], 3))


def _scales(a: Operand, members: list[Operand]) -> str:
    b = members[0]
    if a.whole_axis and b.whole_axis:
        return "WHOLE_AXIS"
    return "BY_PASS" if b.tiled or (b.whole_axis and not any(m.scales.strides[1] for m in members)) else "BY_COLUMN"


def usable_sms(context: Context, max_sms: int | None = None) -> int:
    """Return how many SMs a GEMM may take."""
    allowed = min(max(context.sm_count - context.spare_sms, 2), context.sm_count)
    sms: int = least(max_sms or allowed, allowed)
    return sms


def choose_tile(
    context: Context,
    schedule: Schedule,
    a: Operand,
    members: list[Operand],
    adding: bool = False,
    max_sms: int | None = None,
) -> Tile:
    steps = a.steps // schedule.groups.number if schedule.groups and schedule.scheduler == "RaggedK" else a.steps
    tile: Tile = settle(apply(
        tiles.choose, schedule.row_tiles()[0], members[0].lines, steps if adding else 0, usable_sms(context, max_sms),
        _scales(a, members) == "BY_COLUMN", adding, members[0].mn_major,
    ))  # fmt: skip
    return tile


def launch(
    context: Context,
    schedule: Schedule,
    a: Operand,
    b: Operand | list[Operand],
    bias: Array | None,
    tile: Tile,
    epilogue: Epilogue,
    epilogue_arguments: dict[str, Any],
    fast: bool,
    max_sms: int | None = None,
    second: Second = None,
) -> None:
    members, table = b if isinstance(b, list) else [b], None
    if isinstance(b, list):
        table = descriptors.upload(context, "Operand", [descriptors.operand(member, tile.columns // 2) for member in b])
        # The kernel asks this one whether columns have scales of their own.
        b = next((member for member in b if member.scales.strides[1]), b[0])
    tile_columns = tile.pass_columns if epilogue.gated else tile.columns
    column_tiles, sixteen = cdiv(b.lines, tile_columns), ITEM_BYTES[a.data.dtype] == 2
    unpadded = schedule.scheduler == "RaggedK" and a.mn_major
    k_blocks, more = least(a.steps, b.steps), least(second[0].steps, second[1].steps) if second else 0
    sms, tile_count = usable_sms(context, max_sms), round_up(schedule.row_tiles()[1] * column_tiles, 2)
    ctas, is_dense = least(tile_count, sms // 2 * 2), schedule.scheduler == "Dense"
    ahead = apply(tiles.ahead, k_blocks, tile.columns) if is_dense else 2
    claiming = is_dense and ahead * ctas < tile_count < _MOST_CLAIMED
    work: dict[str, Any] = dict(
        claims=dict(word=context.empty((1,), "i64") if claiming else None), ahead=ahead,
        leaves_sms=apply(operator.lt, sms, context.sm_count),
        groups=fields(schedule.groups), rows=schedule.rows, matrices=schedule.matrices,
        k_blocks=k_blocks + more, column_tiles=column_tiles, tile_columns=tile_columns, band=tiles.BAND,
        with_tail=schedule.with_tail, step_shift=7 - sixteen, unpadded=unpadded,
        **(schedule.chunks.fields() if schedule.chunks else {}),
    )  # fmt: skip

    def describe(a: Operand, b: Operand) -> dict[str, Any]:
        return dict(
            # TMA is slow at filling in rows past the edge, so a short A gets short boxes.
            a=descriptors.operand(a, round_up(least(a.lines, BLOCK), 16) // 2, 1, unpadded),
            b=descriptors.operand(b, tile.columns // 2, 1 + epilogue.gated, unpadded),
        )

    operands = describe(a, b) | dict(members=table)
    operands |= dict(second=describe(*second), second_k_blocks=more) if second else {}
    quantizing = ""
    if b.source and schedule.groups:
        source = weights.describe(b.source, tile, epilogue.gated)
        if b.source.dtype == "bf16" and not second and weights.suit_stages(schedule.groups, column_tiles, sms):
            quantizing = "staged"
            operands |= dict(b=dict(map=source["halves"][0], rows=b.lines), weights=source)
        else:
            # Even a cluster that gets no tile helps to quantise.
            quantizing, ctas = "ahead", sms // 2 * 2
            work |= weights.batches(context, schedule.groups, b, tile, column_tiles, ctas) | dict(weights=source)
    scales = _scales(a, members)
    # A sum can stay in the tensor cores only if no scale changes along it.
    fast = sixteen or (fast and scales == "WHOLE_AXIS")
    biased = bias is not None or scales == "WHOLE_AXIS"
    chosen = kernel(
        schedule.scheduler, tile, epilogue, scales, biased, fast, (a.type, b.type), bool(second), quantizing
    )
    context.launch(chosen, ctas, dict(operands=operands, epilogue=epilogue_arguments, bias=small(bias), work=work))


def multiply(
    context: Context,
    schedule: Schedule,
    a: Operand,
    b: Operand | list[Operand],
    out: Array | list[Array],
    fast: bool,
    bias: Array | None = None,
    *,
    bias_weights: Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    alphas: Array | None = None,
    betas: Array | None = None,
    gelu: str = "none",
    pre_activation: Array | None = None,
    max_sms: int | None = None,
    transposed: bool = False,
    second: Second = None,
) -> None:
    """Set out = f(alpha * a b^T + bias_weights * bias) + beta * out.

    Args:
        a, b: both FP8, or of one 16-bit type. Under ragged K both are blocked or both are MN-major; under ragged M, a
            is K-major. A list has a matrix for each group, all of one `type`.
        out: a list has a matrix for each group, and under ragged M as many rows as it.
        bias: [N] or [E, N]; its weights are [M].
        alphas, betas: [E], each group's further factor and its beta.
        gelu: "forward", which saves f's input in `pre_activation` if there is one; "gradient", which reads it there.
        max_sms: at least 2, since CTAs work in pairs.
        transposed: write out's columns in boxes, which `weight_gradient` asks for where it can be done.
    """
    outs, members = out if isinstance(out, list) else [out], b if isinstance(b, list) else [b]
    dtype, columns = outs[0].dtype, members[0].lines
    boxes = all(out.in_vectors() or not out.shape[0] for out in outs) and columns * ITEM_BYTES[dtype] % 16 == 0
    boxes &= betas is None and gelu == "none"
    writing = "OVERWRITE" if boxes and beta == 0 else "ADD" if boxes and beta == 1 and dtype == "f32" else "BLEND"
    if transposed:
        writing, outs = "TRANSPOSED", [outs[0].mT]
    ragged_k = schedule.scheduler == "RaggedK"
    if schedule.chunks is not None:
        tile, writing = chunked_tile(_scales(a, members)), "BLEND" if writing == "ADD" else writing
    elif second or members[0].source:
        # Only experts have these, and they have tiles enough. Each further tile would be a dozen more kernels.
        tile = tiles.WIDE
    else:
        tile = choose_tile(context, schedule, a, members, writing == "ADD", max_sms)
    table = None
    if isinstance(out, list):
        first_rows = itertools.accumulate([0 if ragged_k else member.shape[0] for member in out], initial=0)
        described = [descriptors.output(m, writing != "BLEND", at) for m, at in zip(out, first_rows, strict=False)]
        table = descriptors.upload(context, "Output", described)
    saved = pre_activation and pre_activation.view(pre_activation.shape[-2:], pre_activation.strides[-2:])
    arguments = dict(
        out=descriptors.output(outs[0], writing != "BLEND"), members=table,
        row_weights=small(bias and bias_weights), alphas=small(alphas), betas=small(betas),
        gelu=dict(
            mode=_GELU_MODES.index(gelu), saved=small(saved), matrix_stride=pre_activation and pre_activation.strides[0]
        ),
        guard=schedule.groups and schedule.groups.guard, alpha=alpha, beta=beta, stacked=ragged_k or outs[0].ndim == 3,
    )  # fmt: skip
    launch(context, schedule, a, b, bias, tile, store_epilogue(dtype, writing, tile), arguments, fast, max_sms, second)


def weight_gradient(context: Context, schedule: Schedule, dy: Operand, x: Operand, out: Array, fast: bool) -> None:
    """Set out = dy x^T, where `out` [..., N, K] is contiguous, or is the transpose of a contiguous [in, out] kernel."""
    if out.strides[-1] == 1:
        multiply(context, schedule, dy, x, out, fast)
    elif dy.whole_axis:
        multiply(context, schedule._replace(rows=x.lines), x, dy, out.mT, fast)
    else:
        # Only A has a scale for each line at full speed, so these operands cannot change places.
        multiply(context, schedule, dy, x, out, fast, transposed=schedule.rows % 64 == 0 and out.mT.in_vectors())


def _swiglu_arguments(
    h: Array | Levels | None,
    activation: Operand,
    row_weights: Array | None,
    gradient: Operand | None = None,
    partials: Array | None = None,
) -> dict[str, Any]:
    rows, half = activation.lines, activation.k_blocks * BLOCK
    padded = activation.data.view((rows, half), activation.data.strides[1:])
    h, steps = h if isinstance(h, Levels) else (h, None)
    return dict(
        h=descriptors.output(h), h_steps=steps, activation=descriptors.output(padded),
        gradient=descriptors.output(gradient and gradient.data), row_weights=small(row_weights),
        activation_scales=activation.scales, gradient_scales=gradient and gradient.scales, weight_partials=partials,
        rows=rows, half=half,
    )  # fmt: skip


def _by_rows(groups: Groups | None, rows: int) -> Schedule:
    return ragged_m(groups, False) if groups else dense(rows)


def swiglu(
    context: Context,
    groups: Groups | None,
    x: Operand,
    gate_up: Operand,
    bias: Array | None,
    row_weights: Array | None,
    dtype: str,
    h: Array | Levels | None,
    activation: Operand,
    form: Activation = SWIGLU,
    second: Second = None,
) -> None:
    """Compute h = x gate_up^T + bias, rounded to `dtype`, and quantise row_weights * form(h) into `activation`.

    `gate_up` is [2E, I, H]. `h`, if wanted, is [rows, 2 * I rounded up to 128]; without groups, it is `Levels`.
    `activation` has `operands.layout`.
    """
    gate, parameters = gates.describe(form)
    arguments = _swiglu_arguments(h, activation, row_weights) | parameters
    epilogue = swiglu_epilogue(dtype, gate, groups is None)
    launch(context, _by_rows(groups, x.lines), x, gate_up, bias, tiles.WIDE, epilogue, arguments, False, None, second)


def swiglu_gradient(
    context: Context,
    groups: Groups | None,
    dy: Operand,
    down: Operand,
    row_weights: Array | None,
    h: Array | Levels,
    activation: Operand,
    gradient: Operand,
    partials: Array | None,
    form: Activation = SWIGLU,
    second: Second = None,
) -> None:
    """From dy down^T and h, make `activation` again, h's `gradient`, and the row weights' `partials` [blocks, rows]."""
    gate, parameters = gates.describe(form)
    arguments = _swiglu_arguments(h, activation, row_weights, gradient, partials) | parameters
    epilogue = swiglu_gradient_epilogue("u8" if isinstance(h, Levels) else h.dtype, gate)
    launch(context, _by_rows(groups, dy.lines), dy, down, None, tiles.SQUARE, epilogue, arguments, False, None, second)
