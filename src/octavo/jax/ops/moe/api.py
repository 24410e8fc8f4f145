"""The public mixture of experts."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import activations, checks, partitioning
from octavo.jax.activations import AnyActivation
from octavo.jax.mesh import stash
from octavo.jax.ops.dense import api as dense
from octavo.jax.ops.dense import delayed
from octavo.jax.ops.dense.delayed import DelayedState
from octavo.jax.ops.moe import sharded
from octavo.jax.ops.plans import gradient
from octavo.jax.ops.plans.layers import Experts
from octavo.limits import MAX_DIMENSION, MAX_GROUPS, MAX_TOP_K
from octavo.recipes import Recipe


def moe(
    x: Array,
    expert_ids: Array,
    expert_weights: Array,
    gate_up: Array,
    down: Array,
    *,
    activation: str | AnyActivation = "swiglu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    recipe: str | Recipe | None = "fp8_block",
    group_offset: Array | int | None = None,
    state: tuple[DelayedState, DelayedState] | None = None,
    key: Array | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """Send each token through its k experts, and return the weighted sum of their outputs, in the shape of x.

    Args:
        x: [T, H]. The tokens may have several dimensions in place of T, as may the ids and the weights.
        expert_ids: integers [T, k]. An id outside [0, E) adds nothing.
        expert_weights: [T, k].
        gate_up: [E, H, 2I], gate half first, or [E, H, 2, I], which can be sharded along I; [E, H, I] if the
            activation is not gated.
        down: [E, I, H].
        activation: a name, an `octavo.Activation`, or a function of fp32 rows that closes over nothing trained.
            Only those with a sigmoid gate are fused.
        gate_up_bias: in the shape of gate_up without H.
        down_bias: [E, H].
        group_offset: the id of the first expert that the kernels hold. The others add nothing.
        state: for delayed scaling, a pair: that of gate_up and that of down.
        recipe, key, sum_dtype: as in `dense`.
    """
    recipe, activation, sums = dense.resolve(recipe), activations.resolve(activation), checks.sum_dtype(sum_dtype)
    x, ids = checks.array("x", x), checks.narrowed(checks.array("expert_ids", expert_ids, checks.INTEGERS))
    weights = checks.array("expert_weights", expert_weights)
    gate_up, down = checks.array("gate_up", gate_up), checks.array("down", down)
    checks.dimensions("x", x.shape, "[T, H]", 2)
    checks.dimensions("expert_ids", ids.shape, "[T, k]", 2)
    checks.like("expert_ids", ids, (*x.shape[:-1], ids.shape[-1]))
    checks.like("expert_weights", weights, ids.shape)
    checks.at_most("top-k, the width of expert_ids,", ids.shape[-1], MAX_TOP_K)
    checks.at_most("the number of elements of expert_ids", ids.size, MAX_DIMENSION)
    checks.at_most("the number of tokens", math.prod(x.shape[:-1]), MAX_DIMENSION)
    checks.dimensions("down", down.shape, "[E, I, H]", 3, 3)
    checks.dimensions(
        "gate_up", gate_up.shape, "[E, H, 2I]", 3, 3 if callable(activation) or not activation.gated else 4
    )
    (experts, width, _), hidden = down.shape, x.shape[-1]
    columns = gate_up.shape[2] if callable(activation) else activation.inputs * width
    checks.at_most("the number of experts", experts, MAX_GROUPS)
    checks.at_most("gate_up's width 2I", columns, MAX_DIMENSION)
    checks.like("down", down, (experts, width, hidden))
    checks.like("gate_up", gate_up, (experts, hidden, 2, width) if gate_up.ndim == 4 else (experts, hidden, columns))
    if callable(activation):
        result = jax.eval_shape(activation, jax.ShapeDtypeStruct((ids.size, columns), jnp.float32))
        checks.like("activation's result", result, (ids.size, width))
    gate_up_bias = checks.optional("gate_up_bias", gate_up_bias, (experts, *gate_up.shape[2:]))
    down_bias = checks.optional("down_bias", down_bias, (experts, hidden))
    first, second = (delayed.factors(each, recipe, experts) for each in delayed.pair(state))
    factors = None if first is None or second is None else jnp.concatenate([first, second])
    if group_offset is not None:
        ids = ids - checks.offset("group_offset", group_offset)
    floats = x, weights, gate_up, down, gate_up_bias, down_bias
    (floats, ids), factors, seed = partitioning.vary_layer((floats, ids), factors, dense.seed_of(key, recipe))
    arguments = Experts._make([*floats, factors, seed, ids])
    if partitioning.needed(floats):
        return sharded.moe((recipe, activation, sums, stash.serves(floats)), arguments)
    flat = arguments.flat()
    return gradient.run(flat.call(recipe, activation), flat).reshape(x.shape)
