"""What the custom VJPs share. They take symbolic zeros, so that a gradient nobody needs is not computed."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

Grads = tuple[np.dtype | None, ...]
"""For each differentiable argument, the dtype of its gradient, or None if it is not needed."""
# The most arrays that any layer keeps.
ROOM = 16
_NOTHING = np.zeros(0, bool)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """`Grads` as a residual."""

    value: Grads


def differentiable(
    function: Callable[..., Array], forward: Callable[..., Any], backward: Callable[..., Any], room: int = 0
) -> Callable[..., Array]:
    """Return `function` with a custom VJP that takes symbolic zeros, for one call.

    `forward` returns y and `(kept, held)`, which `backward` gets before dy. What is `held` must not depend on which
    gradients are needed. What is `kept` may, and has at most `room` arrays.

    A call that JAX has traced once can be differentiated in several ways, as when a trained and a frozen layer share a
    `jit`. JAX then gives every backward the tree of the last forward's residuals. So that tree is always the same
    here, and the length of one residual says which tree was meant.
    """
    trees: list[Any] = []

    def packed(*primals: Any) -> tuple[Array, Any]:
        y, (kept, held) = forward(*primals)
        (leaves, tree), given = jax.tree.flatten(kept), [*map(id, jax.tree.leaves(values(*primals)))]
        assert len(leaves) <= room
        trees.append(tree)
        # JAX also notes which residuals are arguments. A compiled program makes no such copy.
        leaves = [jnp.copy(x) if isinstance(x, jax.core.Tracer) and id(x) in given else x for x in leaves]
        return y, (np.zeros((len(trees), 0), bool), [*leaves, *[_NOTHING] * (room - len(leaves))], held)

    def unpacked(residuals: Any, dy: Any) -> Any:
        place, leaves, held = residuals
        tree = trees[len(place) - 1]
        return backward((tree.unflatten(leaves[: tree.num_leaves]), held), dy)

    result = jax.custom_vjp(function)
    result.defvjp(packed, unpacked, symbolic_zeros=True)
    return result


def needed(*arguments: Any) -> Grads:
    """Return the `Grads` of a forward rule's arguments. A `Quantized` gets none."""
    return tuple(a.value.dtype if isinstance(a, CustomVJPPrimal) and a.perturbed else None for a in arguments)


def values(*arguments: Any) -> Any:
    """Return a forward rule's arguments as the function itself has them."""
    return jax.tree.map(lambda primal: primal.value, arguments)


def given(cotangent: Array | SymbolicZero) -> Array:
    return jnp.zeros(cotangent.shape, cotangent.dtype) if isinstance(cotangent, SymbolicZero) else cotangent


def refuse(*_: Any, **__: Any) -> NoReturn:
    """The derivative of what a custom VJP's own rules run."""
    raise NotImplementedError("Octavo's ops have no second derivative")


@jax.custom_jvp
def last(x: Array) -> Array:
    """Return x for quantising in plain JAX, whose derivative would silently be zero."""
    return x


last.defjvp(refuse)


@jax.custom_batching.custom_vmap
def of_factors(amaxes: Array, factors: Array) -> Array:
    """Return the amaxes as the gradient of delayed scaling's factors. JAX would sum those of a `vmap`'s members."""
    return amaxes


@of_factors.def_vmap
def _of_members(_: int, mapped: list[bool], amaxes: Array, factors: Array) -> tuple[Array, bool]:
    if mapped[1]:
        return of_factors(amaxes, factors), mapped[0]
    return of_factors(amaxes.max(0, initial=0), factors), False
