"""The public linear layers."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from octavo.jax import checks, groups, partitioning
from octavo.jax.mesh import collective, plan
from octavo.jax.mesh.collective import CollectiveOpSet
from octavo.jax.ops.dense import delayed, sharded, sharded_groups
from octavo.jax.ops.dense.delayed import DelayedState
from octavo.jax.ops.plans import gradient
from octavo.jax.ops.plans.layers import Linear
from octavo.jax.ops.quantize import stochastic
from octavo.limits import MAX_GROUPS
from octavo.recipes import UNQUANTIZED, Recipe


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    state: DelayedState | None = None,
    key: Array | None = None,
    collective_op_set: CollectiveOpSet | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """Return x @ kernel + bias, in the dtype of x, with the three GEMMs of training quantised as `recipe` says.

    Args:
        x: [..., in].
        kernel: [in, out], of any float dtype. It is quantised directly, and its gradient has its dtype.
        bias: [out].
        recipe: a name, an `octavo.Recipe`, or None for no quantisation.
        state: for delayed scaling. Its gradient carries this step's amaxes to `DelayedState.update`.
        key: a PRNG key, which the gradient needs if the recipe has stochastic rounding.
        collective_op_set: gathers the tokens of x before the product, or sums and scatters those of y, as a ring.
        sum_dtype: float32 or bfloat16, in which the sums that span devices travel, those of gradients too.
    """
    kernel = checks.array("kernel", kernel)
    checks.dimensions("kernel", kernel.shape, "[in, out]", 2, 2)
    return project(x, kernel, bias, resolve(recipe), state, key, collective_op_set, sum_dtype)


def project(
    x: Array, kernel: Array, bias: Any, recipe: Recipe, state: object, key: Any, ops: object, sums: Any, depth: int = 1
) -> Array:
    """`dense`, for a kernel whose first `depth` dimensions are the last of x, and which has any others."""
    x, sums = checks.array("x", x), checks.sum_dtype(sums)
    checks.dimensions("x", x.shape, "[..., in]", 1)
    tokens, inputs, outputs = x.shape[:-depth], x.shape[-depth:], kernel.shape[depth:]
    checks.like("kernel", kernel, inputs + outputs)
    rows, matrix = (math.prod(tokens), math.prod(inputs)), (math.prod(inputs), math.prod(outputs))
    checks.dimensions("x as a matrix", rows, "[T, in]", 2)
    checks.dimensions("kernel as a matrix", matrix, "[in, out]", 2)
    bias = checks.optional("bias", bias, outputs)
    columns = collective.Split(kernel.shape[-1], plan.spec_of(kernel)[-1])
    ring = collective.ring(ops, x.shape, range(len(tokens)), [len(tokens)], columns)
    shared = delayed.factors(state, recipe, 1), seed_of(key, recipe)
    (x, kernel, bias), factors, seed = partitioning.vary_layer((x, kernel, bias), *shared, ring=ring.axis)
    if ring.axis or partitioning.needed(x, kernel):
        return sharded.dense((recipe, ring, sums, depth), x, kernel, bias, factors, seed)
    flat = Linear(x.reshape(rows), kernel.reshape(matrix), None if bias is None else bias.ravel(), factors, seed)
    return gradient.run(flat.call(recipe), flat).reshape(tokens + outputs)


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    bias: Array | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    group_offset: Array | int | None = None,
    state: DelayedState | None = None,
    key: Array | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """`dense`, with a kernel and a bias for each group of rows. Rows past the last are zero in y and in gradients.

    Args:
        x: [T, in].
        kernel: [E, in, out].
        group_sizes: [E], which may be traced.
        bias: [E, out].
        group_offset: the first of the groups that `kernel` holds. `group_sizes` then counts all groups, and the rows
            of the others are zero.
    """
    recipe, x, kernel = resolve(recipe), checks.array("x", x), checks.array("kernel", kernel)
    checks.dimensions("x", x.shape, "[T, in]", 2, 2)
    checks.dimensions("kernel", kernel.shape, "[E, in, out]", 3, 3)
    (experts, _, width), sums = kernel.shape, checks.sum_dtype(sum_dtype)
    checks.at_most("the number of groups", experts, MAX_GROUPS)
    checks.like("kernel", kernel, (experts, x.shape[1], width))
    bias, factors = checks.optional("bias", bias, (experts, width)), delayed.factors(state, recipe, experts)
    sizes = checks.sizes(group_sizes, x.shape[0], experts if group_offset is None else None)
    offset = None if group_offset is None else checks.offset("group_offset", group_offset)
    arrays, factors, seed = partitioning.vary_layer((x, kernel, bias, sizes, offset), factors, seed_of(key, recipe))
    x, kernel, bias, sizes, offset = arrays
    if partitioning.needed(x, kernel):
        return sharded_groups.grouped_dense((recipe, sums), x, kernel, bias, factors, seed, sizes, offset)
    held = groups.held(sizes, offset, experts, x.shape[0])
    own = Linear(held.first(x), kernel, bias, factors, seed, held.sizes)
    return held.back(gradient.run(own.call(recipe), own))


def resolve(recipe: str | Recipe | None) -> Recipe:
    resolved = UNQUANTIZED if recipe is None else Recipe.named(recipe)
    if resolved.attention:
        raise NotImplementedError("JAX has no 8-bit attention: pass recipe.replace(attention=False)")
    return resolved


def seed_of(key: Array | None, recipe: Recipe) -> Array | None:
    if key is not None and not recipe.stochastic_rounding:
        raise ValueError("key needs a recipe with stochastic rounding, such as 'nvfp4'")
    return None if key is None else stochastic.draw(key)
