"""Mixture-of-experts modules."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from octavo.activations import Activation
from octavo.jax import backends, checks
from octavo.jax.mesh import plan
from octavo.jax.nn import parameters
from octavo.jax.nn.parameters import Metadata
from octavo.jax.nn.state import Layer, stack
from octavo.jax.ops.moe.api import moe
from octavo.limits import MAX_GROUPS, MAX_TOP_K
from octavo.recipes import Recipe


class Routing(NamedTuple):
    """A router's decision for T tokens. The logits and weights carry gradients, for auxiliary losses."""

    logits: Array  # [T, E], fp32
    expert_ids: Array  # [T, k], best first
    expert_weights: Array  # [T, k], fp32, summing to 1


class Experts(Layer):
    """`gate_up` [E, H, 2, I], or [E, H, I] if the activation is not gated, and `down` [E, I, H].

    With `use_bias`, each has a `*_bias`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        *,
        activation: str | Activation = "swiglu",
        use_bias: bool = False,
        recipe: str | Recipe | None = "fp8_block",
        sum_dtype: Any = jnp.float32,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        kernel_init: Any = None,
        gate_up_metadata: Metadata = None,
        down_metadata: Metadata = None,
        rngs: nnx.Rngs,
    ) -> None:
        parameters.check_sizes(num_experts=num_experts, hidden_size=hidden_size, intermediate_size=intermediate_size)
        checks.at_most("num_experts", num_experts, MAX_GROUPS)
        self.activation, self.dtype = Activation.named(activation), dtype
        self.shape = num_experts, intermediate_size, hidden_size
        count, columns = (num_experts,), (2, intermediate_size) if self.activation.gated else (intermediate_size,)
        first, second = (hidden_size, *columns), (intermediate_size, hidden_size)
        self.gate_up = parameters.kernel(rngs, kernel_init, count, first, param_dtype, gate_up_metadata)
        self.down = parameters.kernel(rngs, kernel_init, count, second, param_dtype, down_metadata)
        self.gate_up_bias = parameters.bias(use_bias, (num_experts, *columns), param_dtype)
        self.down_bias = parameters.bias(use_bias, (num_experts, hidden_size), param_dtype)
        self._follow(recipe, sum_dtype, rngs)

    def _states(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("gate_up_scaling", "down_scaling"), (*stack(self.down.shape, self.shape), self.shape[0]))

    def __call__(
        self, x: Array, expert_ids: Array, expert_weights: Array, group_offset: Array | int | None = None
    ) -> Array:
        """x [..., H], with ids and weights [..., k] -> [..., H]."""
        x, gate_up, down = parameters.cast(x, self.dtype), self.gate_up[...], self.down[...]
        return moe(
            x,
            expert_ids,
            expert_weights,
            gate_up,
            down,
            activation=self.activation,
            gate_up_bias=parameters.value(self.gate_up_bias),
            down_bias=parameters.value(self.down_bias),
            group_offset=group_offset,
            **self._options(x, gate_up, down),
        )


class MoE(nnx.Module):
    """A `router` and its `experts`. Routing is never quantised: fp32 logits, softmax, top-k, weights that sum to 1."""

    def __init__(
        self, num_experts: int, hidden_size: int, intermediate_size: int, top_k: int, *, rngs: nnx.Rngs, **options: Any
    ) -> None:
        """`options` is those of `Experts`."""
        parameters.check_sizes(num_experts=num_experts, top_k=top_k)
        checks.at_most("top_k", top_k, min(num_experts, MAX_TOP_K))
        self.top_k, self.experts = top_k, Experts(num_experts, hidden_size, intermediate_size, rngs=rngs, **options)
        self.router = nnx.Linear(
            hidden_size,
            num_experts,
            use_bias=False,
            param_dtype=self.experts.down.dtype,
            precision=None if self.experts.down.dtype == jnp.bfloat16 else lax.Precision.HIGHEST,
            preferred_element_type=jnp.float32,
            rngs=rngs,
        )

    @property
    def recipe(self) -> Any:
        """That of the experts."""
        return self.experts.recipe

    @recipe.setter
    def recipe(self, recipe: str | Recipe | None) -> None:
        self.experts.recipe = recipe

    def __call__(self, x: Array, return_routing: bool = False) -> Array | tuple[Array, Routing]:
        """[..., H] -> [..., H], and if asked, the `Routing` of the flattened tokens."""
        x = checks.array("x", x)
        checks.like("x", x, (*x.shape[:-1], self.router.in_features))
        tokens = x[None] if x.ndim == 1 else x
        *split, _ = spec = plan.spec_of(tokens)
        # Products of BF16 values are exact on the tensor cores, which are several times faster.
        exact = {each.dtype.name for each in jax.tree.leaves((tokens, self.router))} == {"bfloat16"}
        with jax.default_matmul_precision("default" if exact else "highest"), backends.lenient():
            given = tokens if exact else tokens.astype(jnp.float32)
            logits = self.router(given, out_sharding=_sharding(x, [*split, ()]) if any(spec) else None)
        # The softmax of the k best logits equals the k best probabilities, normalised.
        best, expert_ids = lax.top_k(logits, self.top_k)
        # A NaN whose sign is set sorts last, and its expert would just never be chosen.
        spoilt = jnp.where(jnp.isnan(logits).any(-1, keepdims=True), jnp.nan, 0)
        routing = Routing(logits, expert_ids, jax.nn.softmax(best + spoilt))
        y = self.experts(tokens, *routing[1:]).reshape(x.shape)
        if not return_routing:
            return y
        flat = _sharding(x, [sum(split, ()), ()]) if any(split) else None
        shapes = [(math.prod(x.shape[:-1]), each.shape[-1]) for each in routing]
        return y, Routing(*[lax.reshape(*pair, out_sharding=flat) for pair in zip(routing, shapes, strict=True)])


def _sharding(x: Array, spec: list[plan.Axes]) -> jax.NamedSharding:
    return jax.NamedSharding(jax.typeof(x).sharding.mesh, plan.partition_spec(spec))
