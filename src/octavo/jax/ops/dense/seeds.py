"""The seed of a layer's stochastic rounding."""

from jax import Array

from octavo.jax.ops.quantize import stochastic
from octavo.recipes import Recipe


def draw(key: Array | None, recipe: Recipe) -> Array | None:
    if key is not None and not recipe.stochastic_rounding:
        raise ValueError("key needs a recipe with stochastic rounding, such as 'nvfp4'")
    return None if key is None else stochastic.draw(key)


def required(seed: Array | None, recipe: Recipe) -> Array | None:
    if seed is None and recipe.stochastic_rounding:
        raise ValueError("key must be a PRNG key for the gradient of a recipe with stochastic rounding, got None")
    return seed
