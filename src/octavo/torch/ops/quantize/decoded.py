"""A `Quantized` in any format, for the launch sequences of the Hopper kernels."""

from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import Array, Context
from octavo.hopper.coded import Coded
from octavo.hopper.decode import decode
from octavo.torch import bridge
from octavo.torch.quantized import Quantized


def blocked_scales(scales: Tensor, format: Format) -> Array:
    """View the scales of the blocked layout as [runs, blocks across C, blocks along a run]."""
    return bridge.array(scales.unflatten(1, (-1, cdiv(BLOCK, format.block[1]))))


def coded(q: Quantized) -> Coded:
    """View q, a matrix or a stack of them, with its quantised axis last. The blocked layout is a stack of runs."""
    if q.rows is not None:
        return Coded(bridge.array(q.data), blocked_scales(q.scales, q.format), q.format, BLOCK)
    data, scales = bridge.stack(q.data), bridge.stack(q.scales)
    return Coded(*((data, scales) if q.axis == -1 else (data.mT, scales.mT)), q.format, q.shape[q.axis])


def decoded(context: Context, q: Quantized) -> Array:
    """Return q [R, C] or [G, R, C] in BF16, in its own shape; or the blocked layout as [blocks, C, 128].

    `hopper.decode.decode` says which scales are multiplied in, and how the result lies in memory.
    """
    values = decode(context, coded(q))
    if q.rows is not None:
        return values
    values = values if q.axis == -1 else values.mT
    return values if q.ndim == 3 else values.view(values.shape[1:], values.strides[1:])
