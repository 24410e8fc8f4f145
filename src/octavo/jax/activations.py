"""The activations, in plain array code, which XLA fuses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from octavo.activations import Activation

AnyActivation = Activation | Callable[[Array], Array]


def resolve(activation: str | AnyActivation) -> AnyActivation:
    return activation if callable(activation) else Activation.named(activation)


def apply(h: Array, activation: AnyActivation) -> Array:
    """Return the activation of h, in h's precision. A gated one has the gate in the first half of the last axis."""
    if callable(activation):
        return activation(h)
    if not activation.gated:
        return _function(h, activation)
    gate, up = jnp.split(h, 2, -1)
    return gated(gate, up, activation)


def gated(gate: Array, up: Array, activation: Activation) -> Array:
    if activation.clamped:
        # Unlike clip, this gives a value at the limit its whole gradient.
        limit = activation.limit
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(jnp.abs(up) > limit, jnp.sign(up) * limit, up) + activation.offset
    return _function(gate, activation) * up


def _function(x: Array, activation: Activation) -> Array:
    if activation.function == "silu":
        return x * jax.nn.sigmoid(activation.alpha * x)
    if activation.function == "srelu":
        return jnp.square(jax.nn.relu(x))
    functions: dict[str, Callable[[Array], Array]] = {
        "gelu": jax.nn.gelu,
        "relu": jax.nn.relu,
        "sigmoid": jax.nn.sigmoid,
    }
    return functions[activation.function](x)
