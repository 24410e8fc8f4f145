"""Experts on one device: one launch sequence where there is one. `signature` documents both functions."""

from types import ModuleType
from typing import Any

from jax import Array

from octavo.jax import backends
from octavo.jax.ops.moe import fused, hopper, hopper_outer, unfused
from octavo.jax.ops.moe.signature import Backward, Forward, Options
from octavo.recipes import DEFAULT


@backends.local
def forward(options: Options, x: Array, ids: Array, weights: Array, gate_up: Array, *others: Any) -> Forward:
    return _run("forward", options, gate_up, x, ids, weights, gate_up, *others)


@backends.local
def backward(
    options: Options, dy: Array, saved: Any, ids: Array, weights: Array, gate_up: Array, *others: Any
) -> Backward:
    return _run("backward", options, gate_up, dy, saved, ids, weights, gate_up, *others)


def _run(name: str, options: Options, gate_up: Array, *arguments: Any) -> Any:
    recipe, gated = options.recipe, not callable(options.activation) and options.activation.sigmoid_gate
    definition = getattr(fused if gated and recipe.fused else unfused, name)
    sequence: ModuleType
    if gated and recipe.formats_key == DEFAULT.formats_key:
        sequence = hopper
    elif gated and hopper_outer.takes(recipe, arguments[0].dtype, gate_up.shape):
        sequence = hopper_outer
    else:
        return definition(options, *arguments)
    return backends.either(definition, getattr(sequence, name), options, *arguments, plain=recipe.fprop is None)
