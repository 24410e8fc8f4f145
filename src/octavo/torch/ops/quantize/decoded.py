"""A `Quantized` in any format, for the launch sequences of the Hopper kernels."""

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import Array, Context
from octavo.hopper.coded import Coded
from octavo.hopper.decode import decode
from octavo.torch import bridge
from octavo.torch.quantized import Quantized


def coded(q: Quantized) -> Coded:
    """View q, a matrix or a stack of them, with its quantised axis last. The blocked layout is a stack of runs."""
    if q.rows is not None:
        (blocks, channels, _), (across, along), scales = q.data.shape, q.format.block, bridge.array(q.scales)
        shape, (run, step) = (blocks, cdiv(channels, across), cdiv(BLOCK, along)), scales.strides
        return Coded(bridge.array(q.data), scales.view(shape, (run, shape[2] * step, step)), q.format, BLOCK)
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
