"""Carries the largest of several calls' amaxes through a gradient, which JAX can only add up.

Calls that share a state, such as the turns of a `scan`, each add their gradient to it. The gradient of its history has
no other use, so each call writes its amax there in a form that survives the sum. The range of amaxes is cut into bins
of two entries. An amax adds a weight to its bin, and that weight times itself. Weights grow so steeply within a bin
that the weighted mean of the highest bin in use is the largest amax. That is exact for one amax, and within 0.1% for
a history of 1,024. Being a ratio, it also survives a mean over devices or microbatches, and a loss scale.

A short history has no room for bins. There each call adds a high power of its amax over the last step's. The root of
that sum is at most 1.25 times the largest of 32 amaxes.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from octavo.jax import backends, codes, gradients
from octavo.jax.groups import count_up

# Exponents of two: the range of the amaxes, and of the weights in a bin, which leaves fp32 room for a loss scale.
_LOWEST, _OCTAVES = -44, 64
_LIGHTEST, _STEPS = -100, 140
# With fewer bins the mean could fall well short.
_LEAST_BINS = 8
# The power, and the one for a first step, which must reach any amax from the middle of their range.
_POWER, _FIRST_POWER = 16, 3


def tallied(factors: Array, history: Array) -> Array:
    """Return the factors. The amaxes that are their gradient are also tallied, as that of the history."""
    return gradients.differentiable(lambda factors, _: factors, _forward, _backward)(factors, history)


@backends.lenient()
def largest(total: Array, tally: Array, history: Array) -> Array:
    """Return the largest amaxes [...], given the gradients of the factors [...] and of the history [..., length]."""
    bins = tally.shape[-1] // 2
    if bins < _LEAST_BINS:
        last, power = _last(history)
        root = last * tally[..., 0] ** (1 / power)
        # The total is exact for one call, and stands in where a power left fp32's range.
        usable = jnp.isfinite(root) & (root > 0) & jnp.isfinite(total)
        return jnp.where(usable & (jnp.abs(root / total - 1) > 1e-4), root, total)
    weights, products = tally[..., :bins], tally[..., bins : 2 * bins]
    top = jnp.where(weights > 0, count_up(bins), 0).max(-1)
    weight, product = (jnp.where(count_up(bins) == top[..., None], each, 0).sum(-1) for each in (weights, products))
    amax = product / weight * _power(_base(top, bins))
    return jnp.where(jnp.isfinite(total) & jnp.isfinite(amax) & (amax > 0), amax, total)


@backends.lenient()
def _entries(amax: Array, history: Array) -> Array:
    length = history.shape[-1]
    if (bins := length // 2) < _LEAST_BINS:
        last, power = _last(history)
        return jnp.where(count_up(length) == 0, ((amax / last) ** power)[..., None], 0)
    place = jnp.clip((jnp.log2(amax) - _LOWEST) / _OCTAVES, 0, 1 - 2**-20) * bins
    own = place.astype(jnp.int32)
    weight = _power(((place - own) * _STEPS).astype(jnp.int32) + _LIGHTEST)
    product = weight * (amax * _power(-_base(own, bins)))
    seen = jnp.isfinite(amax) & (amax > 0)
    first, second = (seen[..., None] & (count_up(length) == start + own[..., None]) for start in (0, bins))
    return jnp.where(first, weight[..., None], jnp.where(second, product[..., None], 0))


def _last(history: Array) -> tuple[Array, Array]:
    known = history[..., 0] > 0
    last = jnp.where(known, history[..., 0], 2.0 ** (_LOWEST + _OCTAVES // 2))
    return last, jnp.where(known, _POWER, _FIRST_POWER).astype(jnp.float32)


def _base(bin: Array, bins: int) -> Array:
    """Return the exponent that a bin's amaxes are divided by, so that their products stay in range."""
    return _LOWEST + bin * _OCTAVES // bins


def _power(exponent: Array) -> Array:
    return codes.floats((exponent + 127) << 23)


def _forward(factors: Any, history: Any) -> tuple[Array, Any]:
    return factors.value, (gradients.Static(gradients.needed(history)), history.value)


def _backward(residuals: Any, cotangent: Any) -> tuple[Array, Array | None]:
    (grads, history), amax = residuals, gradients.given(cotangent)
    return amax, None if grads.value[0] is None else jnp.zeros_like(history) + _entries(amax, history)
