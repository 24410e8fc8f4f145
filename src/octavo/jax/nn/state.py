"""What a recipe adds to a module: the state of delayed scaling, and a stream of keys."""

import functools
import operator
from typing import Any

import jax
from flax import nnx
from jax import Array

from octavo.jax.ops.dense.delayed import DelayedState
from octavo.recipes import Recipe


class Factors(nnx.Variable):
    """The factors of delayed scaling. Their gradient is a step's amaxes."""


class History(nnx.Variable):
    """The latest amaxes."""


TRAINED = nnx.Any(nnx.Param, Factors)
"""The variables to differentiate, as in `nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))`."""


class Scaling(nnx.Module):
    """One kernel's `DelayedState`, as variables."""

    def __init__(self, recipe: Recipe, num_groups: int) -> None:
        state = DelayedState.create(recipe, num_groups)
        self.factors, self.history, self.recipe = Factors(state.factors), History(state.history), recipe

    def state(self) -> DelayedState:
        return DelayedState(self.factors[...], self.history[...], self.recipe)


def scaling(recipe: Recipe, num_groups: int = 1) -> Any:
    return nnx.data(None if recipe.delayed is None else Scaling(recipe, num_groups))


def stream(recipe: Recipe, rngs: nnx.Rngs) -> Any:
    return nnx.data(rngs["rounding"].fork() if recipe.stochastic_rounding else None)


def key(stream: nnx.RngStream | None) -> Array | None:
    return None if stream is None else stream()


def read(scaling: Scaling | None, kernel: Array) -> DelayedState | None:
    """Return the state for a call with `kernel`."""
    if scaling is None:
        return None
    return DelayedState(_watched(scaling.factors[...], kernel), scaling.history[...], scaling.recipe)


def update_scaling(model: nnx.Module, grads: Any) -> None:
    """Move delayed scaling on by a step, given the gradients of `TRAINED`. Other recipes are left alone."""
    found = [(path, module) for path, module in nnx.iter_graph(model) if isinstance(module, Scaling)]
    try:
        amaxes = [functools.reduce(operator.getitem, (*path, "factors"), grads)[...] for path, _ in found]
    except KeyError as missing:
        raise ValueError(f"grads must be the model's gradients of octavo.jax.nn.TRAINED, but lack {missing}") from None
    for (_, module), amax in zip(found, amaxes, strict=True):
        state = module.state()
        state = state.update(DelayedState(amax, state.history, state.recipe))
        module.factors[...], module.history[...] = state.factors, state.history


@jax.custom_jvp
def _watched(factors: Array, kernel: Array) -> Array:
    return factors


@functools.partial(_watched.defjvp, symbolic_zeros=True)
def _refuse_stale(primals: tuple[Array, Array], tangents: tuple[Any, Any]) -> tuple[Array, Array]:
    # Training would go on with the first step's scales, and nothing would say so.
    if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        raise ValueError(
            "delayed scaling needs the gradient of its factors: differentiate with "
            "argnums=nnx.DiffState(0, octavo.jax.nn.TRAINED), and give the result to update_scaling"
        )
    return primals[0], tangents[0]
