"""Quantisation on the Hopper kernels. `reference` documents the function.

The default recipe's two formats have a kernel of their own, and every other goes to `octavo.hopper.encode`.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from octavo.formats import FP8_BLOCK, FP8_TILE
from octavo.hopper import groups
from octavo.hopper import quantize as passes
from octavo.hopper.encode import Encoded, encode
from octavo.hopper.program import Context
from octavo.jax import bridge, buffers, spelling
from octavo.jax.buffers import Buffers
from octavo.jax.ops.quantize.reference import Options
from octavo.jax.quantized import Quantized, assemble


def quantize(options: Options, x: Array, sizes: Array | None, factor: Array | None, seed: Array | None) -> Quantized:
    (format, axis), source = options, x
    if axis < -2:
        source, axis = jnp.moveaxis(x, axis, -1), -1
    # Rows may be independent, and short matrices would leave most of each tile empty.
    joined = axis == -1 and format.per_line
    matrices = source.reshape(-1, *source.shape[-1 if joined or sizes is not None else -2 :])
    inputs = matrices, sizes, None if factor is None else factor.ravel(), seed
    empty = buffers.empty(matrices.shape, format, axis, None if sizes is None else len(sizes))
    filled = bridge.launch(functools.partial(_quantize, axis), inputs, empty)
    lines = [size for place, size in enumerate(source.shape, -source.ndim) if place != axis]
    return assemble(filled.leaves(lines), x, format, options.axis, sizes)


@spelling.known
def _quantize(axis: int, context: Context, inputs: Any, out: Buffers) -> None:
    (x, sizes, factor, seed), target = inputs, out.scaled()
    plan = sizes and groups.plan(context, sizes, x.shape[0])
    source = x.mT if axis == -2 and not target.blocked else x
    if seed is None and out.format in (FP8_BLOCK, FP8_TILE):
        operand = target.operand(context)
        rows, columns = (None, operand) if target.blocked else (operand, None)
        passes.quantize(context, source, rows, columns, groups=plan, fill_tail=True)
    else:
        encoded = Encoded(out.data, target.scales, out.tensor_scale)
        encode(context, source, out.format, encoded, plan, target.blocked, factor, seed)
