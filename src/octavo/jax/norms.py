"""The definition of LayerNorm and RMSNorm, in plain array code, which XLA fuses."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax


# Backward works the fp32 values out again, so that only x is kept.
@functools.partial(jax.checkpoint, static_argnums=(3, 4, 5))
def normalize(
    x: Array, gamma: Array, beta: Array | None, subtract_mean: bool, zero_centered: bool, epsilon: float
) -> Array:
    """Normalise the last axis of x in fp32, and return the result in x's dtype."""
    values = x.astype(jnp.float32)
    if subtract_mean:
        values = values - values.mean(-1, keepdims=True)
    y = values * reciprocal_rms(values, epsilon) * (_spread(gamma, x) + int(zero_centered))
    return (y if beta is None else y + _spread(beta, x)).astype(x.dtype)


def reciprocal_rms(values: Array, epsilon: float) -> Array:
    rstd = lax.rsqrt(jnp.square(values).mean(-1, keepdims=True) + epsilon)
    # An infinity would otherwise turn the rest of its row into zeros.
    return jnp.where(rstd == 0, jnp.nan, rstd)


def _spread(vector: Array, x: Array) -> Array:
    return lax.expand_dims(vector.astype(jnp.float32), range(x.ndim - 1))
