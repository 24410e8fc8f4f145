"""A linear layer on one device: one launch sequence where the recipe has one. `composed` documents both functions."""

from typing import Any

from octavo.jax import backends
from octavo.jax.ops.dense import composed, hopper
from octavo.jax.ops.dense.composed import Backward, Forward, Options


@backends.local
def forward(options: Options, *arguments: Any) -> Forward:
    if hopper.takes(options.recipe):
        return backends.either(composed.forward, hopper.forward, options, *arguments)
    return composed.forward(options, *arguments)


@backends.local
def backward(options: Options, *arguments: Any) -> Backward:
    if hopper.takes(options.recipe):
        return backends.either(composed.backward, hopper.backward, options, *arguments)
    return composed.backward(options, *arguments)
