"""A transformer's feed-forward block."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from octavo.activations import Activation
from octavo.jax.mesh.collective import CollectiveOpSet
from octavo.jax.nn import parameters
from octavo.jax.nn.parameters import Metadata
from octavo.jax.nn.state import Layer, stack
from octavo.jax.ops.layernorm.api import NORMS, layernorm_mlp
from octavo.recipes import Recipe


class LayerNormMLP(Layer):
    """A norm's `gamma` and `beta`, then `up` [H, F], or [H, 2, F] if the activation is gated, and `down` [F, H].

    RMSNorm has no `beta`. With `use_bias`, each kernel has a `*_bias`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Activation = "gelu",
        norm_type: str = "layernorm",
        zero_centered_gamma: bool = False,
        epsilon: float = 1e-6,
        use_bias: bool = False,
        recipe: str | Recipe | None = "fp8_block",
        sum_dtype: Any = jnp.float32,
        collective_op_set: CollectiveOpSet | None = None,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Any = None,
        up_metadata: Metadata = None,
        down_metadata: Metadata = None,
        rngs: nnx.Rngs,
    ) -> None:
        parameters.check_sizes(hidden_size=hidden_size, intermediate_size=intermediate_size)
        if norm_type not in NORMS:
            raise ValueError(f"norm_type must be one of {list(NORMS)}, got {norm_type!r}")
        self.activation, self.dtype = Activation.named(activation), dtype
        self.norm, self.collective_op_set = (norm_type, zero_centered_gamma, epsilon), collective_op_set
        self.gamma = nnx.Param(jnp.full(hidden_size, not zero_centered_gamma, param_dtype))
        self.beta = parameters.bias(norm_type == "layernorm", (hidden_size,), param_dtype)
        columns = (2, intermediate_size) if self.activation.gated else (intermediate_size,)
        self.up = parameters.kernel(rngs, kernel_init, (), (hidden_size, *columns), param_dtype, up_metadata)
        self.down = parameters.kernel(
            rngs, kernel_init, (), (intermediate_size, hidden_size), param_dtype, down_metadata
        )
        self.up_bias = parameters.bias(use_bias, columns, param_dtype)
        self.down_bias = parameters.bias(use_bias, (hidden_size,), param_dtype)
        self.in_features, self.out_features = hidden_size, columns
        self._follow(recipe, sum_dtype, rngs)

    def _states(self) -> dict[str, tuple[int, ...]]:
        layers = stack(self.down.shape, (self.out_features[-1], self.in_features))
        return dict.fromkeys(("up_scaling", "down_scaling"), (*layers, 1))

    def __call__(self, x: Array) -> Array:
        x, up, down = parameters.cast(x, self.dtype), self.up[...], self.down[...]
        return layernorm_mlp(
            x,
            self.gamma[...],
            parameters.value(self.beta),
            (up, down),
            (parameters.value(self.up_bias), parameters.value(self.down_bias)),
            *self.norm,
            activation=self.activation,
            collective_op_set=self.collective_op_set,
            **self._options(x, up, down),
        )
