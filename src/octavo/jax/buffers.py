"""A `Quantized` as the kernels write and read it.

They want rows in whole vectors, and the scales of many lines side by side. XLA converts either way. It copies data
only if that has an awkward width, and scales only if they belong to lines and enter or leave the program.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper import operands
from octavo.hopper.arrays import Array, round_up
from octavo.hopper.coded import Coded
from octavo.hopper.operands import Operand
from octavo.jax import bridge, codes
from octavo.jax.quantized import Quantized, assemble, is_blocked

_VECTOR = 16


class Buffers(NamedTuple):
    """A stack of matrices, in JAX's arrays, their descriptions or raw arrays. In the blocked layout it is the runs."""

    data: Any  # [G, lines, bytes rounded up to 16]
    scales: Any  # [blocks along the lines, G, lines], or if tiled [G, blocks across the lines, blocks along them]
    tensor_scale: Any  # [G, 1 or lines, 1], or None

    def coded(self, format: Format, length: int) -> Coded:
        """View raw arrays, whose lines have `length` elements."""
        width = cdiv(length, 1 + format.packed)
        data = self.data._replace(shape=(*self.data.shape[:2], width), dtype="u8" if format.packed else format.element)
        scales = self.scales._replace(dtype="e4m3") if format.scale == "two_level" else self.scales
        if not format.tiled:
            scales = scales.view(*[(*each[1:], each[0]) for each in (scales.shape, scales.strides)])
        return Coded(data, scales, format, length)

    def operand(self, format: Format, length: int | None) -> Operand:
        """View raw arrays of a format that `is_native`. Without a `length`, they have the blocked layout."""
        data, scales, *_ = self.coded(format, length or BLOCK)
        made = Operand(data, scales, format.tiled) if length else operands.blocked(data, runs(scales), format.tiled)
        return operands.outer(made.data, made.scales) if format.block[1] is None else made


def runs(scales: Array) -> Array:
    """View scales [runs, lines, 1] as [runs, lines]."""
    return scales.view(scales.shape[:2], scales.strides[:2])


def empty(x: Any, format: Format, axis: int, sizes: Any = None) -> Buffers:
    """Describe the buffers that take x quantised. Only the shapes of x and `sizes` are read."""
    others = list(x.shape)
    length = others.pop(axis)
    matrices, lines, outer_lines = math.prod(others[:-1]), others[-1], 1
    if is_blocked(format, axis, sizes):
        matrices, lines, length = x.shape[0] // BLOCK + sizes.shape[0], x.shape[1], BLOCK
    elif sizes is not None:
        outer_lines = lines
    across, along = cdiv(lines, format.block[0]), cdiv(length, format.block[1])
    scale_dtype = jnp.float32 if format.scale in ("pow2", "fp32") else jnp.uint8
    return Buffers(
        bridge.empty((matrices, lines, round_up(cdiv(length, 1 + format.packed), _VECTOR)), jnp.uint8),
        bridge.empty((matrices, across, along) if format.tiled else (along, matrices, lines), scale_dtype),
        bridge.empty((matrices, outer_lines, 1), jnp.float32 if format.scale == "two_level" else None),
    )


def to_quantized(buffers: Buffers, x: Any, format: Format, axis: int, sizes: Any = None) -> Quantized:
    """Return what a kernel wrote to the buffers from `empty`, whose x may have had its lines joined otherwise."""
    data, scales, outer = buffers
    if not is_blocked(format, axis, sizes):
        *stack, lines = [size for place, size in enumerate(x.shape, -x.ndim) if place != axis]
        data = data.reshape(*stack, lines, -1)[..., : cdiv(x.shape[axis], 1 + format.packed)]
        # Reshaping between the two transposes of scales could keep XLA from cancelling them.
        scales = scales.reshape((*stack, *scales.shape[1:]) if format.tiled else (-1, *stack, lines))
        outer = None if outer is None else outer.reshape(*stack, *outer.shape[1:])
    return assemble((data, scales if format.tiled else jnp.moveaxis(scales, 0, -1), outer), x, format, axis, sizes)


def from_quantized(q: Quantized) -> Buffers:
    data, scales, outer = jax.tree.map(_stack, (q.payload, q.block_scales, q.outer_scales))
    if not q.format.tiled:
        scales = jnp.moveaxis(q.block_scales, -1, 0).reshape(-1, *data.shape[:2])
    return Buffers(codes.pad(data, -1, _VECTOR), scales, outer)


def _stack(leaf: jax.Array) -> jax.Array:
    return leaf.reshape(-1, *leaf.shape[-2:])
