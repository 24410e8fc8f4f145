"""What the custom VJPs share. They take symbolic zeros, so that a gradient nobody needs is not computed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

Grads = tuple[np.dtype | None, ...]
"""For each differentiable argument, the dtype of its gradient, or None if it is not needed."""


def needed(*arguments: Any) -> Grads:
    """Return the `Grads` of a forward rule's arguments. A `Quantized` gets none."""
    return tuple(a.value.dtype if isinstance(a, CustomVJPPrimal) and a.perturbed else None for a in arguments)


def values(*arguments: Any) -> Any:
    """Return a forward rule's arguments as the function itself has them."""
    return jax.tree.map(lambda primal: primal.value, arguments)


def given(cotangent: Array | SymbolicZero) -> Array:
    return jnp.zeros(cotangent.shape, cotangent.dtype) if isinstance(cotangent, SymbolicZero) else cotangent
