"""Quantiser sets, each of which stands for a recipe and its state."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax import Array

import octavo
from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.common.recipe import DelayedScaling, Recipe
from octavo.compat.transformer_engine.jax.sharding import MeshResource, global_mesh_resource, global_shard_guard
from octavo.jax.ops.dense import records
from octavo.recipes import UNQUANTIZED

__all__ = ["QuantizerFactory", "QuantizerSet", "autocast", "noop_quantizer_set"]

_RECIPE = jax.make_user_context()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizerSet:
    """What one layer quantises by. Under delayed scaling, its gradient is the set for the next step."""

    recipe: octavo.Recipe = dataclasses.field(metadata={"static": True})
    record: Array | None = None


noop_quantizer_set = QuantizerSet(UNQUANTIZED)


class QuantizerFactory:
    @staticmethod
    def create_set(n_quantizer_sets: int = 1, *, fp8_recipe: Recipe | None = None) -> Any:
        """Return a set, or a tuple of several, for a recipe or for that of `autocast`."""
        recipe = counterpart(fp8_recipe)
        sets = tuple(
            QuantizerSet(recipe, records.empty(recipe) if recipe.delayed else None) for _ in range(n_quantizer_sets)
        )
        return sets[0] if n_quantizer_sets == 1 else sets


def counterpart(recipe: Recipe | None) -> octavo.Recipe:
    """Return Octavo's recipe for this one, or for that of `autocast`."""
    if recipe is None:
        return _RECIPE.value or UNQUANTIZED
    if not isinstance(recipe, Recipe) or (ours := recipe.to_octavo()) is None:
        raise TypeError(f"the recipe must be a built-in one of common.recipe, got {type(recipe).__name__}")
    if ours.attention:
        refuse("fp8_dpa in JAX", "leave it False, since only PyTorch has 8-bit attention")
    return ours


@contextlib.contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Set the recipe of the quantiser sets that are made inside."""
    ours = counterpart(recipe or DelayedScaling()) if enabled else None
    with _RECIPE(ours), global_shard_guard(mesh_resource or global_mesh_resource()):
        yield
