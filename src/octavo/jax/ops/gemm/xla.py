"""The GEMMs on other GPUs, as products that XLA gives to their tensor cores. `reference` documents the function.

Scales that hold along the whole sum are applied after an FP8 product. Those of blocks go to `lax.scaled_dot`, which
decodes to BF16 where the GPU has no such instruction. Neither rounds an operand.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import BLOCK
from octavo.hopper import decode
from octavo.jax import codes
from octavo.jax.ops.gemm import reference
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.quantized import Quantized, by_line

# The longest block that tensor cores scale.
_MX_BLOCK = 32


def gemm(options: Options, a: Operand, b: Operand, sizes: Array | None, bias: Array | None) -> Array:
    def exact(x: Operand) -> bool:
        if not isinstance(x, Quantized):
            return x.dtype == jnp.bfloat16
        return decode.is_exact(x.format) or (x.format.scale == "pow2" and (options.own_scales or not x.format.block[1]))

    def product(a: Operand, b: Operand) -> Array:
        return _product(a, b.mT, options.fast_accumulation)

    # JAX cannot lower a scaled product of symbolic shapes.
    sized = all(not jax.export.is_symbolic_dim(size) and size for size in (*a.shape, *b.shape))
    taken = sized and exact(a) and exact(b) and Quantized in (type(a), type(b))
    return reference.gemm(options, a, b, sizes, bias, product if taken else None)


def _product(a: Operand, b: Operand, fast: bool) -> Array:
    """[..., M, K] by [..., N, K], in fp32."""
    (left, of_left, rows), (right, of_right, columns) = _parts(a), _parts(b)
    batch, last = tuple(range(a.ndim - 2)), (a.ndim - 1,)
    options: Any = dict(dimension_numbers=((last, last), (batch, batch)), preferred_element_type=jnp.float32)
    if of_left is not None or of_right is not None:
        result = lax.scaled_dot(left, right, lhs_scale=of_left, rhs_scale=of_right, **options)
    elif isinstance(a, Quantized) and isinstance(b, Quantized) and not (a.format.packed or b.format.packed):
        # Otherwise cuBLAS leaves the whole sum in the tensor cores.
        result = lax.dot_general(left, right, precision=None if fast else lax.Precision.HIGHEST, **options)
    else:
        result = lax.dot_general(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), **options)
    result = result if rows is None else result * rows
    return result if columns is None else result * columns.mT


def _parts(x: Operand) -> tuple[Array, Array | None, Array | None]:
    """Return the elements, with K in whole blocks; any scales of blocks; and any fp32 multipliers of lines."""
    if not isinstance(x, Quantized):
        return codes.pad(x, -1, BLOCK), None, None
    x = by_line(x)
    format, length, scales = x.format, x.format.block[1], x.block_scales
    data = codes.pad(x.payload, -1, BLOCK // (1 + format.packed))
    data = lax.bitcast_convert_type(data, jnp.float4_e2m1fn if format.packed else codes.DATA_DTYPES[format.element])
    data = lax.collapse(data, -2) if format.packed else data
    if length is None:
        return data, None, codes.multipliers(scales, format, x.global_scales)
    scales = (codes.bits(scales) >> 23).astype(jnp.uint8) if format.scale == "pow2" else scales
    scales = codes.pad(scales, -1, BLOCK // length).repeat(max(length // _MX_BLOCK, 1), -1)
    dtype = jnp.float8_e4m3fn if format.scale == "two_level" else jnp.float8_e8m0fnu
    return data, lax.bitcast_convert_type(scales, dtype), x.global_scales
