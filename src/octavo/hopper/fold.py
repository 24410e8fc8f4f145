"""Folds MX blocks into the blocks of the FP8 GEMM. fold.cuh describes the kernel."""

import struct

from octavo.hopper.arrays import Context
from octavo.hopper.coded import Coded
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand

KERNELS = {element: Kernel("fold", "fold.cuh", template("Fold", element), 256, 4) for element in ("e4m3", "e2m1")}
_ARGUMENTS = struct.Struct("2Q 3q Ii")


def fold(context: Context, source: Coded, target: Operand) -> None:
    """Write `source`, which has E8M0 scales, to `target`, whose data is contiguous with rows in whole vectors."""
    ctas, arguments = source.describe()
    data, scales = target.data, target.scales
    arguments += _ARGUMENTS.pack(data.pointer, scales.pointer, *scales.strides, data.shape[2], target.tiled)
    context.launch(KERNELS[source.format.element], ctas, arguments)
