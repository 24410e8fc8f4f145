"""Launch the GEMM family: a scheduler, a loader and an epilogue around one mainloop. gemm.cuh describes the kernel."""

import functools
import itertools
import struct
from typing import NamedTuple

from octavo.activations import SWIGLU, Activation
from octavo.formats import BLOCK, cdiv
from octavo.hopper import descriptors, gates, tiles
from octavo.hopper.arrays import ITEM_BYTES, Array, Context, pointer, round_up, small
from octavo.hopper.flags import Chunks
from octavo.hopper.groups import Groups, fields
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.tiles import Tile

# Each mirrors a struct of the kernels. One that holds a tensor map is padded to a multiple of 64 bytes.
_OPERANDS = struct.Struct("192s 192s Q 56x")
_STORE = struct.Struct("192s Q 12q 6q Q 2f i 20x")
_SWIGLU = struct.Struct("192s 192s 192s 4q 3Q 2i")
_BIAS_AND_WORK = struct.Struct("4q Q2i 9i")
_GELU_MODES = ("none", "forward", "gradient")


class Epilogue(NamedTuple):
    name: str
    type: str
    slabs: int
    gated: bool = False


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
        groups = min(self.groups.number, self.rows)
        return max(tiles + groups // 2, groups), tiles + groups + 1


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

    If one matrix A lies across, each chunk starts on a multiple of 8 rows.
    """
    return Schedule("Chunked", None, sum(chunks.sizes), chunks=chunks)


def chunked_tile(scales: str) -> Tile:
    """Overlap pays only for large products, so there is no choice of tile."""
    return tiles.SQUARE if scales == "BY_COLUMN" else tiles.WIDE


def by_rows(tokens: int, groups: Groups | None) -> Schedule:
    """A layer's forward GEMM, or that of its input's gradient."""
    return dense(tokens) if groups is None else ragged_m(groups)


def by_columns(width: int, groups: Groups | None) -> Schedule:
    """The GEMM of a layer's weight gradient."""
    return dense(width) if groups is None else ragged_k(groups, width)


@functools.cache
def kernel(
    scheduler: str,
    tile: Tile,
    epilogue: Epilogue,
    scales: str,
    bias: bool,
    fast: bool,
    types: tuple[str, str] = ("e4m3", "e4m3"),
) -> Kernel:
    stages = tiles.stages(tile, epilogue.slabs, scales, bias)
    loader = template("Loader", *tile, stages, epilogue.gated, scales, *types)
    return Kernel(
        f"gemm_{scheduler.lower()}_{epilogue.name}_128x{tile.columns}",
        "gemm.cuh",
        template("Gemm", scheduler, loader, epilogue.type, bias, fast),
        threads=384,
        cluster=2,
        shared_bytes=tiles.shared_bytes(tile, stages, epilogue.slabs, scales, bias),
    )


@functools.cache
def store_epilogue(dtype: str, writing: str, tile: Tile) -> Epilogue:
    # Staging a whole tile of 16-bit results lets the next mainloop start at once, which is worth more than a stage.
    slabs = min(tile.columns * (4 if writing == "BLEND" else ITEM_BYTES[dtype]) // 128, 4)
    return Epilogue(writing.lower(), template("Store", dtype, writing, tile.columns, slabs), slabs)


def swiglu_epilogue(dtype: str, gate: str = gates.SILU) -> Epilogue:
    return Epilogue("swiglu", template("Swiglu", dtype, gate), 5, gated=True)


def swiglu_gradient_epilogue(dtype: str, gate: str = gates.SILU) -> Epilogue:
    return Epilogue("swiglu_gradient", template("SwigluGradient", dtype, gate), 2 * ITEM_BYTES[dtype])


def _scales(a: Operand, members: list[Operand]) -> str:
    b = members[0]
    if a.outer and b.outer:
        return "OUTER"
    return "BY_PASS" if b.tiled or (b.outer and not any(m.scales.strides[1] for m in members)) else "BY_COLUMN"


def _launch(
    context: Context,
    schedule: Schedule,
    a: Operand,
    b: Operand | list[Operand],
    bias: Array | None,
    tile: Tile,
    epilogue: Epilogue,
    epilogue_arguments: bytes,
    fast: bool,
    max_sms: int | None = None,
) -> None:
    members, table = b if isinstance(b, list) else [b], None
    if isinstance(b, list):
        table = descriptors.upload(context, b"".join([descriptors.operand(context, m, tile.columns // 2) for m in b]))
        # The kernel asks this one whether columns have scales of their own.
        b = max(b, key=lambda member: member.scales.strides[1])
    tile_columns = tile.pass_columns if epilogue.gated else tile.columns
    column_tiles, sixteen = cdiv(b.lines, tile_columns), ITEM_BYTES[a.data.dtype] == 2
    unpadded = schedule.scheduler == "RaggedK" and a.across
    work = _BIAS_AND_WORK.pack(
        *small(bias), *fields(schedule.groups), schedule.rows, schedule.matrices, min(a.steps, b.steps),
        column_tiles, tile_columns, tiles.BAND, schedule.with_tail, 7 - sixteen, unpadded,
    )  # fmt: skip
    if schedule.chunks is not None:
        work += schedule.chunks.pack()
    operands = _OPERANDS.pack(
        # TMA is slow at filling in rows past the edge, so a short A gets short boxes.
        descriptors.operand(context, a, round_up(min(a.lines, BLOCK), 16) // 2, 1, unpadded),
        descriptors.operand(context, b, tile.columns // 2, 1 + epilogue.gated, unpadded),
        pointer(table),
    )
    sms = min(max_sms or context.device.sm_count, context.device.sm_count)
    ctas = min(round_up(schedule.row_tiles()[1] * column_tiles, 2), sms // 2 * 2)
    scales = _scales(a, members)
    # Fast accumulation keeps a sum in units of one scale a row, which a scale for each column rules out.
    fast = sixteen or (fast and scales != "BY_COLUMN")
    biased = bias is not None or scales == "OUTER"
    chosen = kernel(schedule.scheduler, tile, epilogue, scales, biased, fast, (a.type, b.type))
    context.launch(chosen, ctas, operands + epilogue_arguments + work)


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
) -> None:
    """Set out = f(alpha * a b^T + bias_weights * bias) + beta * out.

    Args:
        a, b: both FP8, or of one 16-bit type. Under ragged K both are blocked or both lie across; under ragged M, a
            does not lie across. A list has a matrix for each group, all of one `type`.
        out: a list has a matrix for each group, and under ragged M as many rows as it.
        bias: [N] or [E, N]; its weights are [M].
        alphas, betas: [E], each group's further factor and its beta.
        gelu: "forward", which saves f's input in `pre_activation` if there is one; "gradient", which reads it there.
        max_sms: at least 2, since CTAs work in pairs.
        transposed: write out's columns in boxes, which `weight_gradient` asks for where it can be done.
    """
    outs, members = out if isinstance(out, list) else [out], b if isinstance(b, list) else [b]
    dtype, columns = outs[0].dtype, members[0].lines
    boxes = all(out.in_vectors() for out in outs if out.shape[0]) and columns * ITEM_BYTES[dtype] % 16 == 0
    boxes &= betas is None and gelu == "none"
    writing = "OVERWRITE" if boxes and beta == 0 else "ADD" if boxes and beta == 1 and dtype == "f32" else "BLEND"
    if transposed:
        writing, outs = "TRANSPOSED", [outs[0].mT]
    ragged_k = schedule.scheduler == "RaggedK"
    steps = a.steps // schedule.groups.number if schedule.groups and ragged_k else a.steps
    tile = tiles.choose(
        schedule.row_tiles()[0], columns, steps, context.device.sm_count,
        _scales(a, members) == "BY_COLUMN", writing == "ADD", members[0].across,
    )  # fmt: skip
    if schedule.chunks is not None:
        tile, writing = chunked_tile(_scales(a, members)), "BLEND" if writing == "ADD" else writing
    table = None
    if isinstance(out, list):
        first_rows = itertools.accumulate([0 if ragged_k else member.shape[0] for member in out], initial=0)
        packed = [
            descriptors.output(context, m, writing != "BLEND", at) for m, at in zip(out, first_rows, strict=False)
        ]
        table = descriptors.upload(context, b"".join(packed))
    saved = pre_activation and pre_activation.view(pre_activation.shape[-2:], pre_activation.strides[-2:])
    arguments = _STORE.pack(
        descriptors.output(context, outs[0], writing != "BLEND"), pointer(table),
        *small(None if bias is None else bias_weights), *small(alphas), *small(betas),
        _GELU_MODES.index(gelu), *small(saved), pre_activation.strides[0] if pre_activation else 0,
        0 if schedule.groups is None else schedule.groups.guard, alpha, beta, ragged_k or len(outs[0].shape) == 3,
    )  # fmt: skip
    _launch(context, schedule, a, b, bias, tile, store_epilogue(dtype, writing, tile), arguments, fast, max_sms)


def weight_gradient(context: Context, schedule: Schedule, dy: Operand, x: Operand, out: Array, fast: bool) -> None:
    """Set out = dy x^T, where `out` [..., N, K] is contiguous, or is the transpose of a contiguous [in, out] kernel."""
    if out.strides[-1] == 1:
        multiply(context, schedule, dy, x, out, fast)
    elif dy.outer:
        multiply(context, schedule._replace(rows=x.lines), x, dy, out.mT, fast)
    else:
        # Only A has a scale for each line at full speed, so these operands cannot change places.
        multiply(context, schedule, dy, x, out, fast, transposed=schedule.rows % 64 == 0 and out.mT.in_vectors())


def _swiglu_arguments(
    context: Context,
    parameters: bytes,
    h: Array | None,
    activation: Operand,
    row_weights: Array | None,
    gradient: Operand | None = None,
    partials: Array | None = None,
) -> bytes:
    rows, half = activation.lines, activation.k_blocks * BLOCK
    padded = activation.data.view((rows, half), activation.data.strides[1:])
    outputs = [descriptors.output(context, out) for out in (h, padded, gradient and gradient.data)]
    scales = [0 if operand is None else operand.scales.pointer for operand in (activation, gradient)]
    arguments = _SWIGLU.pack(*outputs, *small(row_weights), *scales, pointer(partials), rows, half)
    # The struct is aligned as its tensor maps are.
    return arguments + parameters.ljust(round_up(len(parameters), 64), b"\0")


def swiglu(
    context: Context,
    groups: Groups,
    x: Operand,
    gate_up: Operand,
    bias: Array | None,
    row_weights: Array | None,
    dtype: str,
    h: Array | None,
    activation: Operand,
    fast: bool,
    form: Activation = SWIGLU,
) -> None:
    """Compute h = x gate_up^T + bias, rounded to `dtype`, and quantise row_weights * form(h) into `activation`.

    `gate_up` is [2E, I, H]. `h`, if wanted, is [rows, 2 * I rounded up to 128]. `activation` comes from `empty_rows`.
    """
    gate, parameters = gates.describe(form)
    arguments = _swiglu_arguments(context, parameters, h, activation, row_weights)
    epilogue = swiglu_epilogue(dtype, gate)
    _launch(context, ragged_m(groups, False), x, gate_up, bias, tiles.WIDE, epilogue, arguments, fast)


def swiglu_gradient(
    context: Context,
    groups: Groups,
    dy: Operand,
    down: Operand,
    row_weights: Array | None,
    h: Array,
    activation: Operand,
    gradient: Operand,
    partials: Array,
    fast: bool,
    form: Activation = SWIGLU,
) -> None:
    """From dy down^T and h, make `activation` again, h's `gradient`, and the row weights' `partials` [blocks, rows]."""
    gate, parameters = gates.describe(form)
    arguments = _swiglu_arguments(context, parameters, h, activation, row_weights, gradient, partials)
    epilogue = swiglu_gradient_epilogue(h.dtype, gate)
    _launch(context, ragged_m(groups, False), dy, down, None, tiles.SQUARE, epilogue, arguments, fast)
