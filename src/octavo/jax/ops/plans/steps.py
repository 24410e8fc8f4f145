"""A plan's steps on JAX's arrays, in ops that run on whichever backend they choose.

`octavo.plan.steps` and `block_steps` document each. The rows' weights and their dots are columns [rows, 1].
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK, Format
from octavo.jax import activations, codes, groups, norms
from octavo.jax.activations import AnyActivation
from octavo.jax.bridge import DTYPES
from octavo.jax.ops.gemm import local as gemms
from octavo.jax.ops.gemm.operands import ragged_rows
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.ops.plans import hadamard as mixing
from octavo.jax.ops.plans import routing
from octavo.jax.ops.plans.routing import Order
from octavo.jax.ops.quantize import local as quantizers
from octavo.jax.ops.quantize import reference as quantization
from octavo.jax.ops.quantize import scaling, stochastic
from octavo.jax.quantized import Quantized
from octavo.plan.block_steps import Norm
from octavo.recipes import Recipe

hadamard, pad_groups, sort = mixing.transform, mixing.padded_sizes, routing.sort


def keep(x: Operand, sizes: Array | None, rows: int) -> Operand:
    return x.replace(group_sizes=sizes) if isinstance(x, Quantized) else x


def lay_out(sizes: Array, *_: Any) -> tuple[Array, None]:
    return sizes, None


def dispatch(x: Operand, order: Order) -> Operand:
    return jax.tree.map(lambda leaf: groups.take(leaf, order.slots // max(order.rows.shape[1], 1)), x)


def combine(rows: Array, order: Order, tokens: int, dtype: str) -> Array:
    return codes.widen(groups.take(rows, order.rows)).sum(1).astype(DTYPES[dtype])


def unsort(dots: Array, more: Any, sizes: Array, order: Order, recipe: Recipe, dtype: str, *shape: int) -> Array:
    total = groups.live(dots if more is None else dots + more, sizes)
    return groups.take(total[:, 0], order.rows).astype(DTYPES[dtype])


def convert(x: Operand, dtype: str) -> Array:
    return x.dequantize(DTYPES[dtype]) if isinstance(x, Quantized) else x.astype(DTYPES[dtype])


def quantize(x: Array, format: Format, axis: int, sizes: Any, factor: Any, seed: Any) -> Quantized:
    factor = factor if factor is None or sizes is not None else factor.reshape(x.shape[:-2])
    return quantizers.quantize(quantization.Options(format, axis), x, sizes, factor, seed)


def quantize_weight(weight: Array, format: Format, axis: int, factor: Any, _: None) -> tuple[Quantized, None]:
    return quantize(weight, format, axis, None, factor, None), None


def delayed_scale(x: Array, sizes: Any, factors: Array, layer: int, tensor: int, limit: float) -> tuple[Array, Array]:
    given, amax = factors[layer, tensor], quantization.amax(x, sizes)
    return jnp.where((given == scaling.UNSET) & (amax != 0), scaling.delayed_factor(limit, amax), given), amax


def pick(factors: Array, layer: int, tensor: int) -> Array:
    return factors[layer, tensor]


def stack(layers: int, count: int, *rows: Array) -> Array:
    return jnp.stack(rows).reshape(layers, len(rows) // layers, count)


def reseed(seed: Array) -> Array | None:
    return stochastic.other(seed, 2**30)


def multiply(rows: Operand, weight: Operand, axis: int, sizes: Any, bias: Any, recipe: Recipe, dtype: str) -> Array:
    if isinstance(weight, Quantized) and axis == -1:
        weight, axis = weight.mT, -2
    options = Options(DTYPES[dtype], recipe.fast_accumulation, recipe.batch_invariant, axis == -1, own_scales=True)
    return gemms.gemm(options, rows if sizes is None else ragged_rows("x", rows), weight, sizes, bias)


def add_bias(rows: Array, bias: Array, row_weights: Array, sizes: Array, dtype: str) -> Array:
    return (codes.widen(rows) + row_weights * groups.per_row(bias, sizes, rows.shape[0])).astype(DTYPES[dtype])


def weight_gradient(dy: Operand, x: Operand, sizes: Any, recipe: Recipe, dtype: str, _: int) -> Array:
    return gemms.gemm(Options(DTYPES[dtype], recipe.fast_accumulation, own_scales=True), x.mT, dy, sizes, None)


def column_sums(x: Array, sizes: Array | None, row_weights: Array | None, dtype: str) -> Array:
    return gemms.column_sums(DTYPES[dtype], x if row_weights is None else row_weights * codes.widen(x), sizes)


def bias_dots(x: Array, sizes: Array, bias: Array) -> Array:
    return (codes.widen(x) * groups.per_row(bias, sizes, x.shape[0])).sum(1, keepdims=True)


def pad_halves(x: Array, axis: int = -1, *_: int) -> Array:
    return jnp.concatenate([codes.pad(half, axis, BLOCK) for half in jnp.split(x, 2, axis)], axis)


def unpad_halves(x: Array, axis: int, width: int, *_: int) -> Array:
    return jnp.concatenate([jax.lax.slice_in_dim(half, 0, width, axis=axis) for half in jnp.split(x, 2, axis)], axis)


def gate(h: Array, s: Any, form: AnyActivation, interleaved: bool, recipe: Recipe, width: int, dtype: Any) -> Array:
    a = activations.apply(_wide(h, width, dtype), form)
    return (a if s is None else s * a).astype(DTYPES[dtype or "f32"])


def gate_gradient(g: Array, h: Array, s: Any, form: AnyActivation, _: bool, recipe: Recipe, dtype: Any) -> Any:
    g = codes.widen(g)
    a, pull = jax.vjp(lambda h: activations.apply(h, form).astype(h.dtype), _wide(h, g.shape[1], dtype))
    (dh,) = pull(g if s is None else s * g)
    return dh.astype(DTYPES[dtype]) if dtype else pad_halves(dh), (g * a).sum(1, keepdims=True)


def _wide(h: Array, width: int, dtype: str | None) -> Array:
    """Return h in fp32, without the padding that its halves have if the gate has no dtype."""
    return codes.widen(h) if dtype else unpad_halves(codes.widen(h), -1, width)


def reshape(x: Array, *shape: int) -> Array:
    return x.reshape(shape)


def transpose(x: Array) -> Array:
    return x.T


def join_weights(format: Format, axis: int, gated: bool, more: None, gate_up: Array) -> Quantized:
    return quantize(gate_up, format, axis, None, None, None)


def normalize(x: Array, residual: None, gamma: Array, norm: Norm, dtype: str) -> tuple[Array, None, Array]:
    rstd = norms.reciprocal_rms(codes.widen(x), norm[0])[:, 0]
    return renormalize(x, rstd, gamma, norm, dtype), None, rstd


def renormalize(x: Array, rstd: Array, gamma: Array, norm: Norm, dtype: str) -> Array:
    return norms.normalize(x, gamma, None, False, norm[1], norm[0])


def norm_gradient(dy: Array, dstream: None, x: Array, rstd: Array, gamma: Array, norm: Norm) -> Any:
    return jax.vjp(lambda x, gamma: renormalize(x, rstd, gamma, norm, ""), x, gamma)[1](dy)


def to_levels(x: Array) -> tuple[Array, Array]:
    blocks = codes.widen(x).reshape(x.shape[0], -1, BLOCK)
    steps = jnp.maximum(jnp.abs(blocks).max(2, keepdims=True) * (1 / 126.5), 2.0**-126)
    # XLA may drop a cast to BF16 and back.
    steps = jax.lax.reduce_precision(steps, 8, 7)
    return (jnp.nan_to_num(blocks / steps).round() + 128).astype(jnp.uint8).reshape(x.shape), steps[..., 0].T


def from_levels(levels: Array, steps: Array) -> Array:
    return (levels.astype(jnp.float32) - 128) * steps.T.repeat(BLOCK, 1)


def beside(x: Any, other: Any) -> Any:
    return x
