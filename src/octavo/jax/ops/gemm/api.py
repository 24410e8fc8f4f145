"""The public GEMMs, and their gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import backends, checks, gradients, groups, partitioning, remat
from octavo.jax.mesh import collective
from octavo.jax.mesh.collective import CollectiveOpSet
from octavo.jax.ops.gemm import local, operands, sharded, sharded_groups
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.quantized import Quantized
from octavo.limits import MAX_GROUPS


def gemm(
    lhs: Operand,
    rhs: Operand,
    dimension_numbers: Any,
    bias: Array | None = None,
    fuse_bias: bool = False,
    *,
    collective_op_set: CollectiveOpSet | None = None,
    out_dtype: Any = None,
    fast_accumulation: bool = False,
) -> Array:
    """Return `lax.dot_general(lhs, rhs, dimension_numbers) + bias`, summed in fp32.

    Args:
        lhs, rhs: arrays, which get unquantised gradients, or `Quantized` values, which get none. One of those is
            copied if its lines are no multiple of 16 bytes. If it is an argument of the `jit`, XLA also transposes its
            scales, unless its blocks are tiles.
        dimension_numbers: those of `lax.dot_general`, or just the contracting pair, as in `((1,), (0,))`.
        bias: has the shape of rhs's free dimensions.
        fuse_bias: adds the bias before the result is rounded, and not after.
        collective_op_set: gathers lhs's tokens before the product, or sums and scatters the result's, as a ring.
        out_dtype: by default the one that `lhs` has, or came from.
        fast_accumulation: lets a backend promote FP8 partial sums to fp32 less often.
    """
    lhs, rhs = operands.checked("lhs", lhs), operands.checked("rhs", rhs)
    left, right = operands.roles(lhs, rhs, dimension_numbers)
    (batch, rows, _), columns = left.sizes(lhs), right.sizes(rhs)[1]
    bias, options = checks.optional("bias", bias, columns), _options(lhs, out_dtype, fast_accumulation)
    ring = collective.ring(collective_op_set, lhs.shape, left.free, left.contracted, sharded.columns(rhs, right))
    arguments = lhs, rhs, bias if fuse_bias else None
    lhs, rhs, fused = partitioning.vary(arguments, partitioning.varying_axes(arguments, ring=ring.axis))
    if ring.axis or partitioning.needed(lhs, rhs):
        result: Array = sharded.gemm((options, left, right, ring), lhs, rhs, fused)
    else:
        a, b = operands.matrices("lhs", lhs, left), operands.matrices("rhs", rhs, right).mT
        result = _product(options, a, b, None if fused is None else fused.ravel(), None).reshape(batch + rows + columns)
    if fuse_bias or bias is None:
        return result
    # XLA would otherwise be free to skip the first rounding.
    with backends.lenient():
        return (jax.lax.optimization_barrier(result).astype(jnp.float32) + bias).astype(result.dtype)


def grouped_gemm(
    lhs: Operand,
    rhs: Operand,
    group_sizes: Array,
    *,
    bias: Array | None = None,
    group_offset: Array | int | None = None,
    out_dtype: Any = None,
    fast_accumulation: bool = False,
) -> Array:
    """Multiply [T, K] by [E, K, N] into [T, N], or [M, T] by [T, N] into [E, M, N], where groups divide T.

    Rows past the last group are never read, and are zero in a result [T, N].

    Args:
        group_sizes: [E], which may be traced.
        bias: [E, N] or [N], added before the result is rounded.
        group_offset: for rhs [E, K, N], the first of the groups that it holds. `group_sizes` then counts all groups,
            and the rows of the others are zero.
        out_dtype, fast_accumulation: as in `gemm`.
    """
    lhs, rhs = operands.checked("lhs", lhs), operands.checked("rhs", rhs)
    checks.dimensions("lhs", lhs.shape, "[T, K] or [M, T]", 2, 2)
    checks.dimensions("rhs", rhs.shape, "[E, K, N] or [T, N]", 2, 3)
    checks.like("rhs", rhs, (*rhs.shape[:-2], lhs.shape[1], rhs.shape[-1]))
    options, ragged_k = _options(lhs, out_dtype, fast_accumulation), rhs.ndim == 2
    if ragged_k:
        if group_offset is not None:
            raise ValueError(f"group_offset needs rhs [E, K, N], got {list(rhs.shape)}")
        sizes = checks.sizes(group_sizes, rhs.shape[0])
        lhs, rhs = operands.ragged_sum("lhs", lhs, -1), operands.ragged_sum("rhs", rhs, -2)
    else:
        checks.at_most("the number of groups", rhs.shape[0], MAX_GROUPS)
        sizes = checks.sizes(group_sizes, lhs.shape[0], rhs.shape[0] if group_offset is None else None)
    for name, q in (("lhs", lhs), ("rhs", rhs)):
        if isinstance(q, Quantized) and q.group_sizes is not None:
            checks.like(f"the group_sizes of {name}", q.group_sizes, sizes.shape)
    each = len(sizes) if ragged_k else rhs.shape[0], rhs.shape[-1]
    bias = checks.optional("bias", bias, each, each[1:])
    offset = None if group_offset is None else checks.offset("group_offset", group_offset)
    arguments = lhs, rhs, None if bias is None else jnp.broadcast_to(bias, each), sizes, offset
    lhs, rhs, bias, sizes, offset = partitioning.vary(arguments, partitioning.varying_axes(arguments))
    if ragged_k:
        return (sharded_groups.ragged_k if partitioning.needed(lhs, rhs) else _product)(options, lhs, rhs, bias, sizes)
    if partitioning.needed(lhs, rhs):
        return sharded_groups.ragged_m(options, lhs, rhs, bias, sizes, offset)
    a, b = operands.ragged_rows("lhs", lhs), operands.matrices("rhs", rhs, operands.Axes((0,), (2,), (1,))).mT
    held = groups.held(sizes, offset, rhs.shape[0], lhs.shape[0])
    return held.back(_product(options, operands.held_rows(a, sizes, held), b, bias, held.sizes))


def _options(lhs: Operand, out_dtype: Any, fast_accumulation: bool) -> Options:
    return Options(checks.dtype("out_dtype", lhs.dtype if out_dtype is None else out_dtype), bool(fast_accumulation))


def _product(options: Options, *arguments: Any) -> Array:
    """Return the product of a and b, given a bias and group sizes."""

    def product(a: Operand, b: Operand, bias: Array | None, sizes: Array | None) -> Array:
        return local.gemm(options, a, b, sizes, bias)

    def forward(*primals: Any) -> tuple[Array, Any]:
        (a, b, bias, sizes), grads = gradients.values(*primals), gradients.needed(*primals[:3])
        return remat.product(product(a, b, bias, sizes), a.shape[-1]), (gradients.Static(grads), (a, b, sizes))

    def backward(residuals: Any, dy: Any) -> tuple[Array | None, ...]:
        grads, held = residuals
        return *local.gradients(grads.value, gradients.given(dy), *held), None

    return gradients.differentiable(product, forward, backward)(*arguments)
