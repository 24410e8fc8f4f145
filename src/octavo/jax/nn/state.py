"""What a recipe adds to a module: the state of delayed scaling, and a stream of keys."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array, lax

from octavo.jax import checks
from octavo.jax.ops.dense.api import resolve
from octavo.jax.ops.dense.delayed import DelayedState, factors_from
from octavo.jax.ops.quantize import stochastic
from octavo.recipes import Recipe

Path = tuple[Any, ...]


class Factors(nnx.Variable):
    """The factors of delayed scaling. Their `recipe` is metadata, which Linen's variables keep too."""


class History(nnx.Variable):
    """The latest amaxes."""


TRAINED = nnx.Any(nnx.Param, Factors, History)
"""The variables to differentiate, as in `nnx.grad(loss, argnums=nnx.DiffState(0, TRAINED))`."""


class Scaling(nnx.Module):
    """One kernel's `DelayedState`, as variables. `shape` is that of any stack of layers, and then the groups."""

    def __init__(self, recipe: Recipe, shape: tuple[int, ...]) -> None:
        state = jax.tree.map(lambda x: lax.broadcast(x, shape[:-1]), DelayedState.create(recipe, shape[-1]))
        self.factors, self.history, self.recipe = Factors(state.factors, recipe=recipe), History(state.history), recipe

    def _read(self, kernel: Array) -> DelayedState:
        """Return the state for a call with `kernel`."""
        factors, history = self.factors[...], self.history[...]
        # In a stack of three layers, an update cannot tell their axis from that of x, the kernel and dy. A call can.
        own = jnp.where(history[..., 0] > 0, factors_from(lax.stop_gradient(history), self.recipe), factors)
        return DelayedState(_watched(factors, kernel, lax.stop_gradient(own)), history, self.recipe)


class Layer(nnx.Module):
    """A module with a `recipe`. Assigning one makes any state that it needs, and drops any other.

    It has no public methods, since `nnx.tabulate` compiles each of those on its own.
    """

    recipe: Any
    rngs: Any = None
    sum_dtype: Any = jnp.float32

    def _states(self) -> dict[str, tuple[int, ...]]:
        """Return the attribute that holds each kernel's `Scaling`, and its shape."""
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "recipe":
            value = resolve(value)
            for attribute, shape in self._states().items():
                old = getattr(self, attribute, None)
                if old is None or old.recipe.formats_key != value.formats_key:
                    setattr(self, attribute, nnx.data(value.delayed and Scaling(value, shape)))
        super().__setattr__(name, value)

    def _follow(self, recipe: str | Recipe | None, sum_dtype: Any, rngs: nnx.Rngs) -> None:
        self.recipe, self.sum_dtype = recipe, checks.sum_dtype(sum_dtype)
        self.rngs = nnx.data(rngs["rounding"].fork() if self.recipe.stochastic_rounding else None)

    def _options(self, x: Array, *kernels: Array) -> dict[str, Any]:
        """Return the keywords of a call. Without a stream, as when the recipe came later, the operands give the key."""
        scalings = [getattr(self, name) for name in self._states()]
        states = tuple(each and each._read(kernel) for each, kernel in zip(scalings, kernels, strict=True))
        key = self.rngs() if self.rngs is not None and self.recipe.stochastic_rounding else None
        return {
            "recipe": self.recipe,
            "state": states if len(states) > 1 else states[0],
            "key": stochastic.key_for(self.recipe, key, x, *kernels),
            "sum_dtype": self.sum_dtype,
        }


def stack(shape: Sequence[int], own: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions that any `vmap` has added to a kernel's `own`. They need not be its first."""
    rest, added = list(own), list[int]()
    for size in reversed(shape):
        if rest[-1:] == [size]:
            rest.pop()
        else:
            added.insert(0, size)
    # A kernel of other sizes has taken the place of the layer's.
    return tuple(shape[: -len(own)] if rest else added)


def update_scaling(model: Any, grads: Any) -> None:
    """Move delayed scaling on by a step, in place. Other recipes are left alone.

    Args:
        model: an NNX module or its state, or the dict of variables of a Linen module.
        grads: the gradients of `TRAINED`, or in Linen of the collections "Factors" and "History".
    """
    if isinstance(model, linen.Module):
        raise TypeError("a Linen module holds no state: give update_scaling its dict of variables in place of it")
    if isinstance(model, Mapping) and Factors.__name__ in model:
        _update_linen(model, grads)
        return
    nodes: dict[Path, Any] = dict(nnx.iter_graph(model))
    found = {path: node for path, node in nodes.items() if isinstance(node, Factors)}
    steps: list[Any] = [
        (factors, nodes.get(_beside(path)), _amaxes(grads, path, _beside(path))) for path, factors in found.items()
    ]
    if any(history is None for _, history, _ in steps):
        raise ValueError("model must have the history of each of its factors, as the state of TRAINED has")
    for factors, history, amaxes in steps:
        factors[...], history[...] = _step(factors.recipe, factors[...], history[...], *amaxes)


def _update_linen(variables: Any, grads: Any) -> None:
    factors, history = (flatten_dict(variables[kind.__name__]) for kind in (Factors, History))
    for path, box in factors.items():
        if not isinstance(box, nnx.bridge.NNXMeta):
            raise ValueError(f"the variable Factors{list(path)} must keep its box from to_linen, which has the recipe")
        amaxes = _amaxes(grads, (Factors.__name__, *path), (History.__name__, *_beside(path)))
        new, history[_beside(path)] = _step(box.metadata["recipe"], box.value, history[_beside(path)], *amaxes)
        factors[path] = box.replace_boxed(new)
    variables[Factors.__name__], variables[History.__name__] = unflatten_dict(factors), unflatten_dict(history)


def _beside(path: Path) -> Path:
    """Return the path of the history, given that of its factors."""
    return *path[:-1], "history"


def _amaxes(grads: Any, factors: Path, history: Path) -> list[Array]:
    """Return the gradients at the two paths."""
    try:
        return [jax.tree.leaves(functools.reduce(operator.getitem, path, grads))[0] for path in (factors, history)]
    except KeyError as missing:
        raise ValueError(
            "grads must be the model's gradients of octavo.jax.nn.TRAINED, or in Linen of the collections 'Factors' "
            f"and 'History', but lack {missing}"
        ) from None


def _step(recipe: Recipe, factors: Array, history: Array, amaxes: Array, tally: Array) -> tuple[Array, Array]:
    state = DelayedState(factors, history, recipe).update(DelayedState(amaxes, tally, recipe))
    return state.factors, state.history


@jax.custom_jvp
def _watched(factors: Array, kernel: Array, values: Array) -> Array:
    """Return `values`, whose gradient goes to the factors."""
    return values


@functools.partial(_watched.defjvp, symbolic_zeros=True)
def _refuse_stale(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    # Training would go on with the first step's scales, and nothing would say so.
    if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero):
        raise ValueError(
            "delayed scaling needs the gradient of its factors: differentiate with "
            "argnums=nnx.DiffState(0, octavo.jax.nn.TRAINED), and give the result to update_scaling"
        )
    return primals[2], tangents[0]
