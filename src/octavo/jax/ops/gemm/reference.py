"""The definition of the GEMMs: products of the dequantised operands, summed in fp32 and rounded once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.formats import BLOCK
from octavo.jax import codes, groups, spelling
from octavo.jax.quantized import Quantized, by_line

Operand = Array | Quantized


@spelling.known
class Options(NamedTuple):
    dtype: np.dtype
    fast_accumulation: bool = False
    batch_invariant: bool = False
    # Whether b, an array, is given as [..., N, K]. XLA would copy a transpose before a kernel could read it.
    transposed: bool = False
    # Whether Octavo chose the scales, so that they follow their rule. A user's fp32 ones may be any numbers.
    own_scales: bool = False


def gemm(
    options: Options, a: Operand, b: Operand, sizes: Array | None, bias: Array | None, narrow: Any = None
) -> Array:
    """Return a @ b + bias. A `Quantized` has its `axis` along the sum.

    Without `sizes`: [M, K] by [K, N], or [G, M, K] by [G, K, N], with a bias [N].
    Ragged M: [T, K] by [E, K, N], into [T, N]. Ragged K: [M, T] by [T, N], into [E, M, N], where a `Quantized` has
    the blocked layout. Both take a bias [E, N], and give NaN for bad sizes, or others than an operand's own.

    `narrow` multiplies two operands that have no groups into fp32, and spares dequantising them.
    """
    product, ragged_k = narrow or _product, sizes is not None and b.ndim == 2
    left, right = (x.dequantize(jnp.float32) if isinstance(x, Quantized) and not narrow else x for x in (a, b))
    right = right.mT if options.transposed else right
    if sizes is None and options.batch_invariant and a.ndim == 2:
        # XLA's order of summation depends on the shape, which is fixed in the ragged loop.
        sizes, (right, bias) = jnp.full(1, a.shape[0], jnp.int32), jax.tree.map(lambda x: x[None], (right, bias))
    if sizes is None:
        if not narrow and bias is None and left.dtype == right.dtype == options.dtype:
            return _product(left, right, options.dtype)
        return (product(left, right) + (0 if bias is None else codes.widen(bias))).astype(options.dtype)
    if ragged_k:
        result = _ragged_k(left.mT, right, sizes, product)
        result = (result if bias is None else result + codes.widen(bias)[:, None]).astype(options.dtype)
    else:
        result = _ragged_m(left, right, sizes, bias, options.dtype, product)
    for q in (a, b):
        if isinstance(q, Quantized) and q.group_sizes is not None:
            result = jnp.where((q.group_sizes == sizes).all(), result, jnp.nan)
    return groups.spoil(result, sizes, a.shape[ragged_k])


def _product(a: Any, b: Any, dtype: Any = jnp.float32) -> Array:
    if a.dtype != b.dtype:
        a, b = codes.widen(a), codes.widen(b)
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.matmul(a, b, precision=precision, preferred_element_type=dtype)


def _windows(x: Operand, blocks: groups.Blocks) -> Callable[[Array], Operand]:
    """Return a function that gives one block of the rows of x [T, C]. Those of other groups are zeros."""
    if isinstance(x, Quantized) and x.rows is not None:
        return functools.partial(_member, x.replace(rows=None, group_sizes=None))
    x = by_line(x.replace(group_sizes=None)) if isinstance(x, Quantized) else x
    padded = jax.tree.map(lambda leaf: jnp.pad(leaf, ((0, BLOCK), (0, 0))), x)

    def window(index: Array, leaf: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(leaf, blocks.start[index], BLOCK)
        return jnp.where(blocks.source[index][:, None] < blocks.rows, rows, 0)

    return lambda index: jax.tree.map(functools.partial(window, index), padded)


def _member(stack: Operand, index: Array) -> Operand:
    return jax.tree.map(lambda leaf: leaf[index], stack)


def _ragged_m(a: Operand, b: Operand, sizes: Array, bias: Array | None, dtype: np.dtype, product: Any) -> Array:
    # A loop over blocks of rows takes memory in proportion to the operands alone.
    blocks = groups.blocks(sizes, a.shape[0])
    window = _windows(a, blocks)

    def step(index: Array, out: Array) -> Array:
        group = blocks.group[index]
        rows = product(window(index), _member(b, group))
        rows = rows if bias is None else rows + codes.widen(bias[group])
        # The next block writes over these zeros, unless they are past the last group.
        rows = jnp.where(blocks.source[index][:, None] < blocks.rows, rows, 0).astype(dtype)
        return lax.dynamic_update_slice_in_dim(out, rows, blocks.start[index], 0)

    out = jnp.zeros((blocks.rows + BLOCK, b.shape[2]), dtype)
    return (lax.fori_loop(0, blocks.used, step, out) if len(sizes) else out)[: blocks.rows]


def _ragged_k(a: Operand, b: Operand, sizes: Array, product: Any) -> Array:
    blocks = groups.blocks(sizes, a.shape[0])
    left, right = _windows(a, blocks), _windows(b, blocks)

    def step(index: Array, out: Array) -> Array:
        group = blocks.group[index]
        return lax.dynamic_update_index_in_dim(out, out[group] + product(left(index).mT, right(index)), group, 0)

    out = jnp.zeros((len(sizes), a.shape[1], b.shape[1]), jnp.float32)
    return lax.fori_loop(0, blocks.used, step, out) if len(sizes) else out
