"""The GEMMs on one device."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.jax import backends, codes
from octavo.jax.ops.gemm import hopper, reference
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.quantized import Quantized


@backends.local
def gemm(options: Options, a: Operand, b: Operand, sizes: Array | None, bias: Array | None) -> Array:
    """`reference.gemm`, on the best backend."""
    quantized = isinstance(a, Quantized), isinstance(b, Quantized)
    if sizes is None and not any(quantized) and not options.batch_invariant:
        # XLA sends this to cuBLAS.
        return reference.gemm(options, a, b, sizes, bias)
    refusal, plain = hopper.refusal(a, b), not all(quantized)
    return backends.either(reference.gemm, hopper.gemm, options, a, b, sizes, bias, refusal=refusal, plain=plain)


@backends.local
def column_sums(dtype: np.dtype, dy: Array, sizes: Array | None) -> Array:
    """Return the sum of the rows of dy [T, N], or [E, N] of each group's, in fp32 and in a fixed order."""
    if sizes is None:
        return codes.widen(dy).sum(0).astype(dtype)
    return gemm(Options(dtype), jnp.ones((1, len(dy)), dy.dtype), dy, sizes, None)[:, 0]
