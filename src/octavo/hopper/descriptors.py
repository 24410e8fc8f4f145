"""Packs the GEMM's operands and outputs as its kernel takes them, in its arguments or in a table on the device."""

import struct
from collections.abc import Sequence

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array, Context, round_up
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand

# Each mirrors a struct of the kernels. One that holds a tensor map is padded to a multiple of 64 bytes.
_OPERAND = struct.Struct("128s 5q 4i 2h i")
_OUTPUT = struct.Struct("128s 4q 3i 20x")
_SLAB_ROWS = 64

# By the bytes that they carry. Arguments may take 32 KiB, but a launch copies all that its kernel declares.
UPLOADS = {size: Kernel("upload", "upload.cuh", template("Upload", size // 16), 64) for size in (3072, 30720)}


def tensor_map(context: Context, array: Array, box_rows: int) -> bytes:
    matrices, rows, columns = (1, *array.shape)[-3:]
    matrix_stride, row_stride, _ = (0, *array.strides)[-3:]
    if not matrix_stride:
        matrices = 1
    # The stride of an axis of one may be anything, but the driver checks it.
    row_stride = row_stride if rows > 1 else round_up(columns, 16)
    strides = matrix_stride if matrices > 1 else rows * row_stride, row_stride
    return context.device.tensor_map(array.pointer, array.dtype, (matrices, rows, columns), strides, box_rows)


def operand(
    context: Context, operand: Operand, box_rows: int, matrices_per_group: int = 1, unpadded: bool = False
) -> bytes:
    """Return an `Operand` of loader.cuh. An `unpadded` one is a matrix that groups divide along K."""
    data, scales = operand.data, operand.scales
    stacked = matrices_per_group * (data.shape[0] > 1)
    x_per_k, z_per_k, z_per_matrix = BLOCK // ITEM_BYTES[data.dtype], 0, int(data.strides[0] != 0)
    if len(data.shape) == 4:
        matrices, k_blocks, lines, _ = data.shape
        data = data.view((matrices * k_blocks, lines, BLOCK), (lines * BLOCK, BLOCK, 1))
        x_per_k, z_per_k, z_per_matrix = 0, 1, k_blocks
    elif operand.across:
        data, box_rows = data.mT, BLOCK // 2
    if unpadded:
        # z picks a group's first row, from which y counts. Its rows before y = 0 are out of bounds, and read as zero.
        data = data.view((data.shape[1], *data.shape[1:]), (data.strides[1], *data.strides[1:]))
    matrix_stride, row_stride, k_stride = scales.strides
    return _OPERAND.pack(
        tensor_map(context, data, box_rows), scales.pointer,
        stacked * matrix_stride, row_stride, k_stride, matrix_stride,
        stacked * z_per_matrix, z_per_matrix, operand.lines, box_rows, x_per_k, z_per_k, 7 * operand.tiled,
    )  # fmt: skip


def output(context: Context, out: Array | None, boxes: bool = True, first_row: int = 0) -> bytes:
    """Return an `Output` of slabs.cuh. It has a tensor map if it is written in `boxes`."""
    if out is None:
        return b""
    described = tensor_map(context, out, _SLAB_ROWS) if boxes and out.shape[-2] else b""
    strides = (0, *out.strides)[-3:]
    return _OUTPUT.pack(described, out.pointer, *strides, out.shape[-1], ITEM_BYTES[out.dtype], first_row)


def upload(context: Context, table: bytes) -> Array:
    """Copy `table` to the device, in the stream's order. It starts on a multiple of 128 bytes."""
    table = table.ljust(round_up(len(table), 16), b"\0")
    memory = context.empty((len(table) + 128,), "u8")
    array = memory.view((len(table),), (1,), -memory.pointer % 128)
    size = min(UPLOADS) if len(table) <= min(UPLOADS) else max(UPLOADS)
    for start in range(0, len(table), size):
        part = table[start : start + size]
        arguments = struct.pack(f"Qq{size}s", array.pointer + start, len(part) // 16, part)
        context.launch(UPLOADS[size], cdiv(len(part) // 16, UPLOADS[size].threads), arguments)
    return array


def upload_sizes(context: Context, sizes: Sequence[int]) -> Array:
    table = upload(context, struct.pack(f"{len(sizes)}i", *sizes))
    return table._replace(shape=(len(sizes),), dtype="i32")
