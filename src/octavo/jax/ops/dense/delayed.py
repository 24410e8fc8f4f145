"""The state of delayed scaling."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import checks, serialization
from octavo.jax.ops.dense import tally
from octavo.jax.ops.quantize.scaling import UNSET, delayed_factor
from octavo.limits import MAX_GROUPS
from octavo.recipes import Recipe


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DelayedState:
    """What delayed scaling remembers about one kernel's layer. Along axis 0, its arrays are for x, the kernel and dy.

    Only backward sees dy, so a step's amaxes leave as the state's gradient. Differentiate with respect to the state
    too, and give that gradient to `update`, never to an optimiser.

    Attributes:
        factors: fp32 [3, groups], by which a call multiplies each array before it rounds. Where it is 1, as at first,
            or if the state is not differentiated, the call goes by the array's own amax.
        history: fp32 [3, groups, length], the latest amaxes, newest first.
    """

    factors: Array
    history: Array
    recipe: Recipe = dataclasses.field(metadata={"static": True})

    def __post_init__(self) -> None:
        serialization.register(DelayedState, ("factors", "history"), dataclasses.replace)

    @staticmethod
    def create(recipe: str | Recipe = "fp8_delayed", num_groups: int = 1) -> "DelayedState":
        """Return the state before any step, for a dense kernel or for `num_groups` experts."""
        recipe = Recipe.named(recipe)
        if recipe.delayed is None:
            raise ValueError(f"recipe must have delayed scaling, as 'fp8_delayed' has, got {recipe}")
        if not isinstance(num_groups, int):
            raise TypeError(f"num_groups must be an int, got {type(num_groups).__name__}")
        if not 0 <= num_groups <= MAX_GROUPS:
            raise ValueError(f"num_groups must be from 0 to {MAX_GROUPS}, got {num_groups}")
        history = jnp.zeros((3, num_groups, recipe.delayed.history), jnp.float32)
        return DelayedState(jnp.full((3, num_groups), UNSET, jnp.float32), history, recipe)

    def update(self, gradient: "DelayedState") -> "DelayedState":
        """Return the state for the next step. Of calls that shared this one, the largest amaxes count."""
        if not isinstance(gradient, DelayedState):
            raise TypeError(f"gradient must be the state's own, a DelayedState, got {type(gradient).__name__}")
        checks.like("gradient.factors", gradient.factors, self.factors.shape)
        if self.factors.shape[-2] != 3:
            raise ValueError(
                f"the states of a stack of layers must be stacked along axis 0, as [layers, 3, groups], "
                f"got factors of shape {list(self.factors.shape)}"
            )
        amax = tally.largest(gradient.factors, gradient.history, self.history)
        # An idle group or an overflow says nothing of the scale, and an infinity would freeze it for a whole history.
        seen = jnp.isfinite(amax) & (amax > 0)
        pushed = jnp.concatenate([amax[..., None], self.history[..., :-1]], -1)
        history = jnp.where(seen[..., None], pushed, self.history)
        return DelayedState(jnp.where(seen, factors_from(history, self.recipe), self.factors), history, self.recipe)


def factors_from(history: Array, recipe: Recipe) -> Array:
    """Return the factors [..., 3, groups] that a history calls for, wherever it has an amax."""
    assert recipe.delayed is not None
    largest = history.max(-1) if recipe.delayed.amax == "max" else history[..., 0]
    return jnp.stack([delayed_factor(limit, largest[..., i, :]) for i, limit in enumerate(recipe.limits)], -2)


jax.export.register_pytree_node_serialization(
    DelayedState,
    serialized_name="octavo.DelayedState",
    serialize_auxdata=lambda static: static[0].key.encode(),
    deserialize_auxdata=lambda key: (Recipe.from_key(key.decode()),),
)


def factors(state: object, recipe: Recipe, groups: int) -> Array | None:
    """Return the factors [1, 3, groups] of the state that a layer was given."""
    if recipe.delayed is None:
        if state is not None:
            raise ValueError("state needs a recipe with delayed scaling, such as 'fp8_delayed'")
        return None
    if not isinstance(state, DelayedState):
        raise TypeError(f"state must be a DelayedState when scaling is delayed, got {type(state).__name__}")
    if state.recipe.formats_key != recipe.formats_key:
        raise ValueError(f"state must have been created for this recipe, {recipe}, got one for {state.recipe}")
    result = checks.array("state.factors", state.factors, ["float32"])
    checks.like("state.factors", result, (3, groups))
    return _if_kept(tally.tallied(result, checks.array("state.history", state.history, ["float32"])))[None]


@jax.custom_jvp
def _if_kept(factors: Array) -> Array:
    """Unset the factors unless they are differentiated, since no amax would ever correct them."""
    return jnp.full_like(factors, UNSET)


@functools.partial(_if_kept.defjvp, symbolic_zeros=True)
def _kept(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    kept = not isinstance(tangents[0], jax.custom_derivatives.SymbolicZero)
    return primals[0] if kept else _if_kept(*primals), tangents[0]


def pair(state: object) -> Sequence[DelayedState | None]:
    """Return the states of two kernels."""
    return (None, None) if state is None else checks.pair("state", state, " of DelayedState")
