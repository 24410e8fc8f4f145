"""Launch the GEMM family: a scheduler, a loader and an epilogue around one mainloop. gemm.cuh describes the kernel."""

import functools
import struct
from typing import NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper import tiles
from octavo.hopper.arrays import ITEM_BYTES, Array, Context, round_up, small
from octavo.hopper.groups import Groups, fields
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.tiles import Tile

# Each mirrors a struct of the kernels. One that holds a tensor map is padded to a multiple of 64 bytes.
_OPERAND = struct.Struct("128s 5q 4i 2h i")
_OUTPUT = struct.Struct("128s 4q 2i 24x")
_STORE = struct.Struct("192s 4q Q 2f i 12x")
_SWIGLU = struct.Struct("192s 192s 192s 4q 3Q 2i")
_BIAS_AND_WORK = struct.Struct("4q Q2i 7i")

_SLAB_ROWS = 64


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

    def row_tiles(self) -> tuple[int, int]:
        """Return the likely number of row tiles, and a bound on it."""
        tiles = cdiv(self.rows) * self.matrices
        if self.groups is None:
            return tiles, tiles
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


@functools.cache
def kernel(scheduler: str, tile: Tile, epilogue: Epilogue, column_scales: bool, bias: bool, fast: bool) -> Kernel:
    stages = tiles.stages(tile, epilogue.slabs, column_scales, bias)
    loader = template("Loader", *tile, stages, epilogue.gated, column_scales)
    return Kernel(
        f"gemm_{scheduler.lower()}_{epilogue.name}_128x{tile.columns}",
        "gemm.cuh",
        template("Gemm", scheduler, loader, epilogue.type, bias, fast),
        threads=384,
        cluster=2,
        shared_bytes=tiles.shared_bytes(tile, stages, epilogue.slabs, column_scales, bias),
    )


@functools.cache
def store_epilogue(dtype: str, writing: str, tile: Tile) -> Epilogue:
    # Staging a whole tile of 16-bit results lets the next mainloop start at once, which is worth more than a stage.
    slabs = min(tile.columns * (4 if writing == "BLEND" else ITEM_BYTES[dtype]) // 128, 4)
    return Epilogue(writing.lower(), template("Store", dtype, writing, tile.columns, slabs), slabs)


def swiglu_epilogue(dtype: str) -> Epilogue:
    return Epilogue("swiglu", template("Swiglu", dtype), 5, gated=True)


def swiglu_gradient_epilogue(dtype: str) -> Epilogue:
    return Epilogue("swiglu_gradient", template("SwigluGradient", dtype), 2 * ITEM_BYTES[dtype])


def _map(context: Context, array: Array, box_rows: int) -> bytes:
    matrices, rows, columns = (1, *array.shape)[-3:]
    matrix_stride, row_stride, _ = (0, *array.strides)[-3:]
    if not matrix_stride:
        matrices = 1
    # The stride of an axis of one may be anything, but the driver checks it.
    row_stride = row_stride if rows > 1 else round_up(columns, 16)
    strides = matrix_stride if matrices > 1 else rows * row_stride, row_stride
    return context.device.tensor_map(array.pointer, array.dtype, (matrices, rows, columns), strides, box_rows)


def _operand(context: Context, operand: Operand, box_rows: int, matrices_per_group: int) -> bytes:
    data, scales, tiled, _ = operand
    stacked = matrices_per_group * (data.shape[0] > 1)
    x_per_k, z_per_k, z_per_matrix = BLOCK, 0, int(data.strides[0] != 0)
    if len(data.shape) == 4:
        matrices, k_blocks, lines, _ = data.shape
        data = data.view((matrices * k_blocks, lines, BLOCK), (lines * BLOCK, BLOCK, 1))
        x_per_k, z_per_k, z_per_matrix = 0, 1, k_blocks
    matrix_stride, row_stride, k_stride = scales.strides
    return _OPERAND.pack(
        _map(context, data, box_rows), scales.pointer, stacked * matrix_stride, row_stride, k_stride, matrix_stride,
        stacked * z_per_matrix, z_per_matrix, data.shape[1], box_rows, x_per_k, z_per_k, 7 * tiled,
    )  # fmt: skip


def _output(context: Context, out: Array | None, boxes: bool = True) -> bytes:
    if out is None:
        return b""
    tensor_map = _map(context, out, _SLAB_ROWS) if boxes else b""
    return _OUTPUT.pack(tensor_map, out.pointer, *(0, *out.strides)[-3:], out.shape[-1], ITEM_BYTES[out.dtype])


def _launch(
    context: Context,
    schedule: Schedule,
    a: Operand,
    b: Operand,
    bias: Array | None,
    tile: Tile,
    epilogue: Epilogue,
    epilogue_arguments: bytes,
    fast: bool,
) -> None:
    tile_columns = tile.pass_columns if epilogue.gated else tile.columns
    column_tiles = cdiv(b.lines, tile_columns)
    work = _BIAS_AND_WORK.pack(
        *small(bias), *fields(schedule.groups), schedule.rows, schedule.matrices,
        a.k_blocks, column_tiles, tile_columns, tiles.BAND, schedule.with_tail,
    )  # fmt: skip
    # TMA is slow at filling in rows past the edge, so a short A gets short boxes.
    operands = _operand(context, a, round_up(min(a.lines, BLOCK), 16) // 2, 1)
    operands += _operand(context, b, tile.columns // 2, 1 + epilogue.gated)
    ctas = min(round_up(schedule.row_tiles()[1] * column_tiles, 2), context.device.sm_count // 2 * 2)
    # Fast accumulation keeps a sum in units of one scale a row, which a scale for each column rules out.
    chosen = kernel(schedule.scheduler, tile, epilogue, not b.tiled, bias is not None, fast and b.tiled)
    context.launch(chosen, ctas, operands + epilogue_arguments + work)


def multiply(
    context: Context,
    schedule: Schedule,
    a: Operand,
    b: Operand,
    out: Array,
    fast: bool,
    bias: Array | None = None,
    *,
    bias_weights: Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> None:
    """Set out = alpha * a b^T + bias_weights * bias + beta * out. `bias` is [N] or [E, N], and its weights [M]."""
    boxes = out.in_vectors() and out.shape[-1] * ITEM_BYTES[out.dtype] % 16 == 0
    writing = "OVERWRITE" if boxes and beta == 0 else "ADD" if boxes and beta == 1 and out.dtype == "f32" else "BLEND"
    steps = a.k_blocks // schedule.groups.number if schedule.groups and schedule.scheduler == "RaggedK" else a.k_blocks
    tile = tiles.choose(schedule.row_tiles()[0], b.lines, steps, context.device.sm_count, not b.tiled, writing == "ADD")
    arguments = _STORE.pack(
        _output(context, out, writing != "BLEND"), *small(None if bias is None else bias_weights),
        0 if schedule.groups is None else schedule.groups.guard, alpha, beta, len(out.shape) == 3,
    )  # fmt: skip
    _launch(context, schedule, a, b, bias, tile, store_epilogue(out.dtype, writing, tile), arguments, fast)


def _swiglu_arguments(
    context: Context,
    h: Array | None,
    activation: Operand,
    row_weights: Array | None,
    gradient: Operand | None = None,
    partials: Array | None = None,
) -> bytes:
    rows, half = activation.lines, activation.k_blocks * BLOCK
    padded = activation.data.view((rows, half), activation.data.strides[1:])
    outputs = [_output(context, out) for out in (h, padded, gradient and gradient.data)]
    scales = [0 if operand is None else operand.scales.pointer for operand in (activation, gradient)]
    return _SWIGLU.pack(*outputs, *small(row_weights), *scales, 0 if partials is None else partials.pointer, rows, half)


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
) -> None:
    """Compute h = x gate_up^T + bias, rounded to `dtype`, and quantise row_weights * SwiGLU(h) into `activation`.

    `gate_up` is [2E, I, H]. `h`, if wanted, is [rows, 2 * I rounded up to 128]. `activation` comes from `empty_rows`.
    """
    arguments = _swiglu_arguments(context, h, activation, row_weights)
    _launch(context, ragged_m(groups, False), x, gate_up, bias, tiles.WIDE, swiglu_epilogue(dtype), arguments, fast)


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
) -> None:
    """From dy down^T and h, make `activation` again, h's `gradient`, and the row weights' `partials` [blocks, rows]."""
    arguments = _swiglu_arguments(context, h, activation, row_weights, gradient, partials)
    epilogue = swiglu_gradient_epilogue(h.dtype)
    _launch(context, ragged_m(groups, False), dy, down, None, tiles.SQUARE, epilogue, arguments, fast)
