"""Transposes a contiguous matrix of floats."""

from octavo.formats import cdiv
from octavo.hopper.arrays import ITEM_BYTES, Array
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.program import Context

_SIDE = 64
KERNELS = {size: Kernel("transpose", "transpose.cuh", template("Transpose", f"u{8 * size}"), 256) for size in (2, 4)}


def transpose(context: Context, x: Array, rows: int, columns: int, out: Array) -> None:
    arguments = {"from": x, "to": out, "rows": rows, "columns": columns}
    context.launch(KERNELS[ITEM_BYTES[x.dtype]], cdiv(rows, _SIDE) * cdiv(columns, _SIDE), arguments)
