"""Flax NNX modules. Only this package needs Flax."""

from octavo.jax.nn.dot import dot_general
from octavo.jax.nn.linear import GroupedLinear, Linear
from octavo.jax.nn.mlp import LayerNormMLP
from octavo.jax.nn.moe import Experts, MoE, Routing
from octavo.jax.nn.state import TRAINED, update_scaling

__all__ = [
    "TRAINED",
    "Experts",
    "GroupedLinear",
    "LayerNormMLP",
    "Linear",
    "MoE",
    "Routing",
    "dot_general",
    "update_scaling",
]
