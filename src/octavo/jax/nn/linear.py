"""Linear modules."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, sharding

from octavo.jax import checks
from octavo.jax.mesh.collective import CollectiveOpSet
from octavo.jax.nn import parameters
from octavo.jax.nn.parameters import Metadata
from octavo.jax.nn.state import Layer, stack
from octavo.jax.ops.dense.api import dense, grouped_dense
from octavo.limits import MAX_GROUPS
from octavo.recipes import Recipe


class Linear(Layer, nnx.Linear):
    """An `nnx.Linear` that runs `dense`. Only x is cast to `dtype`: the kernel is quantised directly."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: str | Recipe | None = "fp8_block",
        sum_dtype: Any = jnp.float32,
        collective_op_set: CollectiveOpSet | None = None,
        rngs: nnx.Rngs,
        **options: Any,
    ) -> None:
        """`options` is those of `nnx.Linear` that make its parameters, and `dtype`."""
        if unused := sorted({"precision", "dot_general", "promote_dtype", "preferred_element_type"} & set(options)):
            raise TypeError(f"the recipe decides how Linear multiplies, so it does not take {unused}")
        super().__init__(in_features, out_features, rngs=rngs, **options)
        self.collective_op_set = collective_op_set
        self._follow(recipe, sum_dtype, rngs)

    def _states(self) -> dict[str, tuple[int, ...]]:
        return {"scaling": (*stack(self.kernel.shape, (self.in_features, self.out_features)), 1)}

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        x, kernel, bias = parameters.cast(inputs, self.dtype), self.kernel[...], parameters.value(self.bias)
        y = dense(x, kernel, bias, collective_op_set=self.collective_op_set, **self._options(x, kernel))
        return y if out_sharding is None else sharding.reshard(y, out_sharding)


class GroupedLinear(Layer):
    """A `kernel` [E, in, out], and optionally a `bias` [E, out], for E groups of rows."""

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = False,
        recipe: str | Recipe | None = "fp8_block",
        sum_dtype: Any = jnp.float32,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Any = None,
        kernel_metadata: Metadata = None,
        bias_metadata: Metadata = None,
        rngs: nnx.Rngs,
    ) -> None:
        parameters.check_sizes(num_groups=num_groups, in_features=in_features, out_features=out_features)
        checks.at_most("num_groups", num_groups, MAX_GROUPS)
        self.dtype, self.shape = dtype, (num_groups, in_features, out_features)
        self.kernel = parameters.kernel(rngs, kernel_init, (num_groups,), self.shape[1:], param_dtype, kernel_metadata)
        self.bias = parameters.bias(use_bias, (num_groups, out_features), param_dtype, bias_metadata)
        self._follow(recipe, sum_dtype, rngs)

    def _states(self) -> dict[str, tuple[int, ...]]:
        return {"scaling": (*stack(self.kernel.shape, self.shape), self.shape[0])}

    def __call__(self, x: Array, group_sizes: Array, group_offset: Array | int | None = None) -> Array:
        x, kernel, bias = parameters.cast(x, self.dtype), self.kernel[...], parameters.value(self.bias)
        return grouped_dense(x, kernel, group_sizes, bias, group_offset=group_offset, **self._options(x, kernel))
