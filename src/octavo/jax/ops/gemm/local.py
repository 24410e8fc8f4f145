"""The GEMMs on one device."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.jax import backends, codes
from octavo.jax.gradients import Grads
from octavo.jax.ops.gemm import hopper, reference, xla
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.quantized import Quantized


@backends.local
def gemm(options: Options, a: Operand, b: Operand, sizes: Array | None, bias: Array | None) -> Array:
    """`reference.gemm`, on the best backend."""
    quantized = isinstance(a, Quantized), isinstance(b, Quantized)
    if sizes is None and not any(quantized) and not options.batch_invariant:
        # XLA sends this to cuBLAS.
        return reference.gemm(options, a, b, sizes, bias)
    refusal, mixed = hopper.refusal(a, b), not all(quantized)
    return backends.either(
        reference.gemm, hopper.gemm, options, a, b, sizes, bias, refusal=refusal, plain=mixed, xla=xla.gemm
    )


@backends.local
def column_sums(dtype: np.dtype, dy: Array, sizes: Array | None) -> Array:
    """Return the sum of the rows of dy [T, N], or [E, N] of each group's, in fp32 and in a fixed order."""
    if sizes is None:
        return codes.widen(dy).sum(0).astype(dtype)
    return gemm(Options(dtype), jnp.ones((1, dy.shape[0]), dy.dtype), dy, sizes, None)[:, 0]


def gradients(grads: Grads, dy: Array, a: Any, b: Any, sizes: Array | None) -> list[Array | None]:
    """Return those of `gemm`'s a, b and bias that have a dtype. They are not quantised."""
    (of_a, of_b, of_bias), (a, b) = grads[:3], (plain(x, dy) for x in (a, b))
    if sizes is not None and dy.ndim == 3:
        return [
            None if of_a is None else gemm(Options(of_a), b, dy.mT, sizes, None).T,
            None if of_b is None else gemm(Options(of_b), a.T, dy, sizes, None),
            None if of_bias is None else dy.sum(1, jnp.float32).astype(of_bias),
        ]
    return [
        None if of_a is None else gemm(Options(of_a, transposed=True), dy, b, sizes, None),
        None if of_b is None else gemm(Options(of_b), a.mT, dy, sizes, None),
        None if of_bias is None else column_sums(of_bias, lax.collapse(dy, 0, -1), sizes),
    ]


def plain(x: Any, like: Array) -> Any:
    return x.dequantize(like.dtype) if isinstance(x, Quantized) else x
