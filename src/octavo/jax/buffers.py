"""A `Quantized` as the kernels write and read it.

They want rows in whole vectors, and the scales of many lines side by side. XLA converts either way. It copies data
only if that has an awkward width, and scales only if they belong to lines and enter or leave the program.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper.arrays import round_up
from octavo.hopper.scaled import Scaled
from octavo.jax import codes, spelling
from octavo.jax.quantized import Quantized, is_blocked

VECTOR = 16


@spelling.known
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Buffers:
    """A stack of matrices, in JAX's arrays, their descriptions or raw arrays. In the blocked layout it is the runs."""

    data: Any  # [G, lines, bytes rounded up to 16]
    scales: Any  # [blocks along the lines, G, lines], or if tiled [G, blocks across the lines, blocks along them]
    tensor_scale: Any  # [G, 1 or lines, 1], or None
    format: Format = dataclasses.field(metadata={"static": True})
    length: int | None = dataclasses.field(metadata={"static": True})  # of a line; None in the blocked layout

    def scaled(self) -> Scaled:
        """View raw arrays."""
        format, length = self.format, self.length or BLOCK
        width = cdiv(length, 1 + format.packed)
        data = self.data._replace(shape=(*self.data.shape[:2], width), dtype="u8" if format.packed else format.element)
        scales = self.scales._replace(dtype="e4m3") if format.scale == "two_level" else self.scales
        if not format.tiled:
            scales = scales.view(*[(*each[1:], each[0]) for each in (scales.shape, scales.strides)])
        odd = format.packed and length % 2 == 1
        return Scaled(data, scales, None, None, self.tensor_scale, format, -1, self.length is None, odd)

    def leaves(self, lines: Sequence[int] | None = None) -> tuple[Any, Any, Any]:
        """Return what a kernel wrote as the leaves of a `Quantized`: runs, one matrix, or one with these `lines`."""
        data, scales, global_scale, format = self.data, self.scales, self.tensor_scale, self.format
        if self.length is not None:
            *stack, last = lines or data.shape[1:2]
            data = data.reshape(*stack, last, -1)[..., : cdiv(self.length, 1 + format.packed)]
            # Reshaping between the two transposes of scales could keep XLA from cancelling them.
            scales = scales.reshape((*stack, *scales.shape[1:]) if format.tiled else (-1, *stack, last))
            global_scale = None if global_scale is None else global_scale.reshape(*stack, *global_scale.shape[1:])
        return data, scales if format.tiled else jnp.moveaxis(scales, 0, -1), global_scale


def empty(shape: Sequence[int], format: Format, axis: int, groups: int | None, pitch: int = VECTOR) -> Buffers:
    """Describe the buffers that take values quantised. Each line's bytes are a multiple of `pitch`."""
    others = list(shape)
    length, blocked = others.pop(axis), is_blocked(format, axis, groups)
    matrices, lines, global_lines = math.prod(others[:-1]), others[-1], 1
    if groups is not None and blocked:
        matrices, lines, length = shape[0] // BLOCK + groups, shape[1], BLOCK
    elif groups is not None:
        global_lines = lines
    across, along = cdiv(lines, format.block[0]), cdiv(length, format.block[1])
    scale_dtype = jnp.float32 if format.scale in ("pow2", "fp32") else jnp.uint8
    return Buffers(
        jax.ShapeDtypeStruct((matrices, lines, round_up(cdiv(length, 1 + format.packed), pitch)), jnp.uint8),
        jax.ShapeDtypeStruct((matrices, across, along) if format.tiled else (along, matrices, lines), scale_dtype),
        jax.ShapeDtypeStruct((matrices, global_lines, 1), jnp.float32) if format.scale == "two_level" else None,
        format,
        None if blocked else length,
    )


def from_quantized(q: Quantized) -> Buffers:
    data, scales, global_scale = jax.tree.map(
        lambda x: lax.collapse(x, 0, -2), (q.payload, q.block_scales, q.global_scales)
    )
    if not q.format.tiled:
        scales = jnp.moveaxis(q.block_scales, -1, 0).reshape(-1, *data.shape[:2])
    return Buffers(codes.pad(data, -1, VECTOR), scales, global_scale, q.format, q.length if q.rows is None else None)
