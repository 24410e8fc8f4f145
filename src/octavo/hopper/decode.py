"""Quantised matrices to BF16, for the BF16 GEMM. decode.cuh describes the kernel."""

import functools

from octavo.formats import Format
from octavo.hopper.arrays import Array, round_up
from octavo.hopper.coded import Coded
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.program import Context


@functools.cache
def kernel(element: str, along_rows: bool) -> Kernel:
    return Kernel("decode", "decode.cuh", template("Decode", element, along_rows), 256, 4)


def leaves_scales(format: Format) -> bool:
    """Whether `decode` leaves the scales out: they are arbitrary, and the same all along the quantised axis."""
    return format.scale == "fp32" and format.block[1] is None


def is_exact(format: Format) -> bool:
    """Whether `decode` rounds nothing. Scales kept in fp32 may be any number, whichever rule the format names."""
    return format.scale not in ("pow2", "fp32") or leaves_scales(format)


def decode(context: Context, source: Coded, out: Array | None = None) -> Array:
    """Return [G, lines, length] in BF16, contiguous along the axis that the data is, with rows in whole vectors.

    Elements are multiplied by their blocks' scales, unless the format `leaves_scales`, and never by a tensor scale.
    That is exact within BF16's range, except for the rule "fp32", whose products are rounded. Any `out` must have
    the result's layout.
    """
    (matrices, lines, width), strides = source.data.shape, source.data.strides
    along_rows = strides[1] != 1 or (strides[2] == 1 and width > 1) or lines == 1
    rows, columns = (lines, source.length) if along_rows else (source.length, lines)
    pitch = round_up(columns, 8)
    result = out or context.empty((matrices, rows, pitch), "bf16")
    ctas, described = source.describe(along_rows, not leaves_scales(source.format))
    context.launch(kernel(source.format.element, along_rows), ctas, {"from": described, "to": result, "pitch": pitch})
    result = result.view((matrices, rows, columns), result.strides)
    return result if along_rows else result.mT
