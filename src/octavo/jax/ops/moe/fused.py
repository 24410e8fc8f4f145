"""The definition of experts with a sigmoid gate in fp8_block and fp8_tile. `signature` documents both functions.

Each half of gate_up and of h is padded with zeros to whole blocks, so that one GEMM serves both and none is shared.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.formats import BLOCK
from octavo.jax import activations, codes, groups
from octavo.jax.ops.dense.composed import multiply, operand
from octavo.jax.ops.gemm import local as gemms
from octavo.jax.ops.gemm import reference as products
from octavo.jax.ops.moe import routing
from octavo.jax.ops.moe.signature import Backward, Forward, Options, Saved

_F32 = np.dtype(np.float32)


def forward(
    options: Options,
    x: Array,
    ids: Array,
    weights: Array,
    gate_up: Array,
    down: Array,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    factors: None,
) -> Forward:
    recipe, (experts, width, _) = options.recipe, down.shape
    assert recipe.fprop is not None
    (by_rows, of_kernels), order = recipe.fprop, routing.order(ids, experts)
    sizes, s, q = order.sizes, order.sort(weights), operand(x, by_rows, -1)
    bias = None if gate_up_bias is None else _pad_halves(gate_up_bias)
    h = multiply(q.map(order.dispatch), operand(_pad_halves(gate_up), of_kernels, -2), sizes, recipe, x.dtype, bias)
    sa = operand(s * activations.apply(_unpad_halves(codes.widen(h), width), options.activation), by_rows, -1)
    rows = multiply(sa, operand(down, of_kernels, -2), sizes, recipe, x.dtype if down_bias is None else _F32)
    if down_bias is not None:
        rows = (rows + s * groups.per_row(down_bias, sizes, len(rows))).astype(x.dtype)
    saved = None if options.grads is None else Saved(h, None if options.grads[2] is None else q, None)
    return Forward(order.combine(rows).astype(x.dtype), saved, None)


def backward(
    options: Options,
    dy: Array,
    saved: Any,
    ids: Array,
    weights: Array,
    gate_up: Array,
    down: Array,
    down_bias: Array | None,
    factors: None,
    seed: None,
) -> Backward:
    recipe, (experts, width, _) = options.recipe, down.shape
    assert recipe.fprop and recipe.dgrad and recipe.wgrad and options.grads
    (by_rows, of_kernels), (of_dy, of_x), order = recipe.dgrad, recipe.wgrad, routing.order(ids, experts)
    sizes, s, by_tokens = order.sizes, order.sort(weights), recipe.fprop[0]
    dy_rows = operand(dy, by_rows, -1).map(order.dispatch)
    a, pull = jax.vjp(lambda h: activations.apply(h, options.activation), _unpad_halves(codes.widen(saved.h), width))
    g = multiply(dy_rows, operand(down, of_kernels, -1), sizes, recipe, _F32, transposed=True)
    dh = operand(_pad_halves(pull(s * g)[0]), by_rows, -1)

    def weight_gradient(x: Any, dy: Any, dtype: np.dtype) -> Array:
        left, right = operand(x.dequantize(_F32), of_x, -2, sizes), operand(dy.dequantize(_F32), of_dy, -2, sizes)
        return gemms.gemm(products.Options(dtype, recipe.fast_accumulation), left.mT, right, sizes, None)

    def dx(dtype: np.dtype) -> Array:
        kernels = operand(_pad_halves(gate_up), of_kernels, -1)
        return order.combine(multiply(dh, kernels, sizes, recipe, dtype, transposed=True)).astype(dtype)

    def dweights(dtype: np.dtype) -> Array:
        ds = (g * a).sum(1, keepdims=True)
        return order.unsort(ds + bias_dots(order, dy, down_bias)).astype(dtype)

    rules = (
        dx,
        dweights,
        lambda dtype: _unpad_halves(weight_gradient(saved.x.map(order.dispatch), dh, dtype), width),
        lambda dtype: weight_gradient(operand(s * a, by_tokens, -1), dy_rows, dtype),
        lambda dtype: _unpad_halves(gemms.column_sums(dtype, dh.dequantize(_F32), sizes), width),
        lambda dtype: gemms.column_sums(dtype, s * codes.widen(order.dispatch(dy)), sizes),
    )
    return Backward(*[None if dtype is None else rule(dtype) for rule, dtype in zip(rules, options.grads, strict=True)])


def bias_dots(order: routing.Order, dy: Array, down_bias: Array | None) -> Array | float:
    """Return the part of each row's weight's gradient that comes through down's bias, as a column."""
    if down_bias is None:
        return 0.0
    rows = codes.widen(order.dispatch(dy))
    return (rows * groups.per_row(down_bias, order.sizes, len(rows))).sum(1, keepdims=True)


def _pad_halves(x: Array) -> Array:
    return jnp.concatenate([codes.pad(half, -1, BLOCK) for half in jnp.split(x, 2, -1)], -1)


def _unpad_halves(x: Array, width: int) -> Array:
    return jnp.concatenate([half[..., :width] for half in jnp.split(x, 2, -1)], -1)
