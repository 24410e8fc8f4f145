"""How the modules make and read their parameters."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.nn import initializers

Metadata = Mapping[str, Any] | None


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if type(size) is not int:
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 1:
            raise ValueError(f"{name} must be at least 1, got {size}")


def kernel(
    rngs: nnx.Rngs, init: Any, stack: Sequence[int], shape: Sequence[int], dtype: Any, metadata: Metadata
) -> nnx.Param:
    """Return a `stack` of kernels [in, ...], each of which `init` makes as one matrix, so that it sees the fan-in."""
    init, key = init or initializers.lecun_normal(), rngs.params()
    matrix = shape[0], math.prod(shape[1:])
    values = jax.vmap(lambda key: init(key, matrix, dtype))(jax.random.split(key, math.prod(stack)))
    return nnx.Param(values.reshape(*stack, *shape), **(metadata or {}))


def bias(wanted: bool, shape: Sequence[int], dtype: Any, metadata: Metadata = None) -> Any:
    return nnx.Param(jnp.zeros(shape, dtype), **(metadata or {})) if wanted else nnx.data(None)


def value(parameter: nnx.Param | None) -> Array | None:
    return None if parameter is None else parameter[...]


def cast(x: Array, dtype: Any) -> Array:
    return x if dtype is None else x.astype(dtype)
