"""`lax.dot_general`, `jnp.einsum` and `lax.ragged_dot`, under a recipe."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import _private, backends, checks, partitioning
from octavo.jax.mesh import plan
from octavo.jax.ops.dense.api import grouped_dense, project, resolve
from octavo.jax.ops.dense.delayed import DelayedState
from octavo.jax.ops.gemm import operands
from octavo.jax.ops.gemm.operands import Axes
from octavo.jax.ops.quantize import stochastic
from octavo.limits import MAX_GROUPS
from octavo.recipes import Recipe


def dot_general(
    lhs: Array,
    rhs: Array,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    recipe: str | Recipe | None = "fp8_block",
    kernel: int | None = None,
    state: DelayedState | None = None,
    key: Array | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """`lax.dot_general` by `dense`. The recipe takes the place of `precision`.

    Args:
        kernel: which operand is the kernel, 0 or 1. Without it, rhs is if the product is laid out as a layer's. Else
            either may hold the tokens, so blocks of one line take the place of tiles.
        key: for stochastic rounding. Without one, the noise is seeded by the operands' bits.
        recipe, state, sum_dtype: as in `dense`.
    """
    recipe, (lhs, rhs, dtype) = resolve(recipe), _operands(lhs, rhs, preferred_element_type)
    left, right = operands.roles(lhs, rhs, dimension_numbers)
    if _checked(kernel) is None and not _kernel_is_rhs(left, right, from_einsum=preferred_element_type is not None):
        recipe = _by_lines(recipe)
    options = recipe, state, stochastic.key_for(recipe, key, lhs, rhs), sum_dtype
    if kernel == 0:
        first, count = len(left.batch), len(right.free)
        y = _product(_widened(rhs, dtype), lhs, right, left, *options)
        y = jnp.moveaxis(y, range(first, first + count), range(-count, 0))
    else:
        y = _product(_widened(lhs, dtype), rhs, left, right, *options)
    return _finished(y, dtype, out_sharding)


def einsum(
    subscripts: Any,
    /,
    *others: Any,
    out: None = None,
    optimize: Any = "auto",
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    kernel: int | None = None,
    **options: Any,
) -> Array:
    """`jnp.einsum`, with each product by `dot_general`, which takes the `options`.

    Args:
        kernel: which of two operands is the kernel, 0 or 1. Only a kernel is quantised in tiles, which are faster.
    """
    # With no string, each operand comes before a list of its labels.
    arrays = others if isinstance(subscripts, str) else (subscripts, *others)[:-1:2]
    if _checked(kernel) is not None and len(arrays) != 2:
        raise ValueError(f"kernel needs two operands, got {len(arrays)}")
    arrays, recipe = tuple(map(jnp.asarray, arrays)), resolve(options.get("recipe", "fp8_block"))
    # `einsum` orders its operands to suit its result, and drops dimensions of one, so only their sizes tell them apart.
    sizes = [] if kernel is None else [_sizes(arrays[1 - kernel]), _sizes(arrays[kernel])]

    def product(lhs: Array, rhs: Array, numbers: Any, _: Any, **keywords: Any) -> Array:
        found = [_sizes(lhs), _sizes(rhs)]
        place = None if found[0] == found[1] else 1 if found == sizes else 0 if found[::-1] == sizes else None
        own: dict[str, Any] = {"kernel": place, "recipe": _by_lines(recipe) if place is None else recipe}
        return dot_general(lhs, rhs, numbers, **keywords, **options | own)

    settings = {"optimize": optimize, "preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    return _private.einsum(
        product, subscripts, *(arrays if isinstance(subscripts, str) else others), out=out, **settings
    )


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: Any = None,
    preferred_element_type: Any = None,
    group_offset: Array | int | None = None,
    out_sharding: Any = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    key: Array | None = None,
    **options: Any,
) -> Array:
    """`lax.ragged_dot` by `grouped_dense`, which takes the `options`. `key` is as in `dot_general`."""
    recipe, (lhs, rhs, dtype) = resolve(recipe), _operands(lhs, rhs, preferred_element_type)
    options |= {"recipe": recipe, "group_offset": group_offset, "key": stochastic.key_for(recipe, key, lhs, rhs)}
    return _finished(grouped_dense(_widened(lhs, dtype), rhs, group_sizes, **options), dtype, out_sharding)


@backends.lenient()
def _operands(lhs: Any, rhs: Any, preferred: Any) -> tuple[Array, Array, Any]:
    """Return both in floating point, and the result's dtype, which integers and masks take."""
    kinds = (*checks.FLOATS, *checks.INTEGERS, "bool")
    lhs, rhs = checks.array("lhs", lhs, kinds), checks.array("rhs", rhs, kinds)
    if preferred is None:
        dtype = checks.dtype("the operands' common dtype", jnp.result_type(lhs, rhs))
    else:
        dtype = checks.dtype("preferred_element_type", preferred)
    lhs, rhs = (x if x.dtype.name in checks.FLOATS else x.astype(dtype) for x in (lhs, rhs))
    return lhs, rhs, dtype


@backends.lenient()
def _widened(x: Array, dtype: Any) -> Array:
    """A layer's result has the dtype of x."""
    return x.astype(jnp.promote_types(x.dtype, dtype))


def _finished(y: Array, dtype: Any, sharding: Any) -> Array:
    return y.astype(dtype) if sharding is None else jax.sharding.reshard(y.astype(dtype), sharding)


def _checked(kernel: object) -> object:
    if kernel is not None and (type(kernel) is not int or kernel not in (0, 1)):
        raise ValueError(f"kernel must be the place of an operand, 0 or 1, or None, got {kernel!r}")
    return kernel


def _sizes(x: Array) -> list[int]:
    return [size for size in x.shape if size != 1]


def _product(
    x: Array, kernel: Array, left: Axes, right: Axes, recipe: Recipe, state: Any, key: Any, sums: Any
) -> Array:
    """Return [batch, x's free dimensions, the kernel's]."""
    x = x.transpose(left.batch + left.free + left.contracted)
    kernel = kernel.transpose(right.batch + right.contracted + right.free)
    rank, depth = len(left.batch), len(left.contracted)
    batch, rows, columns = x.shape[:rank], x.shape[rank : x.ndim - depth], kernel.shape[rank + depth :]
    few = not jax.export.is_symbolic_dim(math.prod(batch)) and math.prod(batch) <= MAX_GROUPS
    if rank and state is None and few and not partitioning.needed(x, kernel):
        # One grouped product, where a map would launch a kernel for each member.
        count, tokens, inputs = map(math.prod, (batch, rows, x.shape[x.ndim - depth :]))
        stacks = x.reshape(count * tokens, inputs), kernel.reshape(count, inputs, math.prod(columns))
        sizes = jnp.full(count, tokens, jnp.int32)
        return grouped_dense(*stacks, sizes, recipe=recipe, key=key, sum_dtype=sums).reshape(batch + rows + columns)

    def layer(x: Array, kernel: Array) -> Array:
        x, kernel = (x, kernel) if depth else (x[..., None], kernel[None])
        y = project(x, kernel if columns else kernel[..., None], None, recipe, state, key, None, sums, max(depth, 1))
        return y if columns else y[..., 0]

    mapped = functools.reduce(lambda function, _: jax.vmap(function), batch, layer)
    return mapped(*_split_alike(x, kernel, rank))


def _split_alike(x: Array, kernel: Array, rank: int) -> list[Array]:
    """`vmap` needs the first `rank` dimensions of both on the same Explicit axes."""
    specs = plan.spec_of(x), plan.spec_of(kernel)
    if specs[0][:rank] == specs[1][:rank]:
        return [x, kernel]
    batch, mesh = specs[not any(specs[0][:rank])][:rank], partitioning.mesh_of(x, kernel)
    rests = [[tuple(axis for axis in axes if axis not in sum(batch, ())) for axes in spec[rank:]] for spec in specs]
    shardings = [jax.NamedSharding(mesh, plan.partition_spec([*batch, *rest])) for rest in rests]
    return jax.sharding.reshard([x, kernel], shardings)


def _kernel_is_rhs(left: Axes, right: Axes, from_einsum: bool) -> bool:
    """Whether the product is laid out as a layer's, [..., in] by [in, ...].

    `einsum` orders its operands to suit its result, so its matrix on the left may be a kernel [out, in].
    """
    ordered = all(list(axes) == sorted(axes) for axes in (left.free + left.contracted, right.contracted + right.free))
    return ordered and not left.batch and (len(left.free) > 1 or not from_einsum)


def _by_lines(recipe: Recipe) -> Recipe:
    """Return the recipe with no tiles, in which one large token would set the scale of its neighbours."""
    pairs: dict[str, Any] = {name: getattr(recipe, name) for name in ("fprop", "dgrad", "wgrad")}
    for name, pair in pairs.items():
        pairs[name] = pair and [f if f.per_tensor else dataclasses.replace(f, block=(1, f.block[1])) for f in pair]
    return recipe.replace(**pairs)
