"""The GEMMs on the Hopper kernels. `reference` documents the function.

Two operands whose formats are native go to the FP8 tensor cores. Other quantised ones are decoded to BF16, which holds
them exactly.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.hopper import decode, few_rows, operands
from octavo.hopper import gemm as kernels
from octavo.hopper.groups import plan
from octavo.hopper.program import Context
from octavo.hopper.scaled import as_operand
from octavo.jax import bridge, buffers, codes, groups, spelling
from octavo.jax.buffers import Buffers
from octavo.jax.ops.gemm.reference import Operand, Options
from octavo.jax.quantized import Quantized


def _native(*pair: Operand) -> bool:
    return all(isinstance(x, Quantized) and operands.is_native(x.format) for x in pair)


def _sixteen_bit_type(x: Operand) -> str | None:
    if isinstance(x, Quantized):
        return "bfloat16" if decode.is_exact(x.format) else None
    return None if x.dtype == jnp.float32 else x.dtype.name


def refusal(a: Operand, b: Operand) -> str | None:
    if _native(a, b) or _sixteen_bit_type(a) == _sixteen_bit_type(b) is not None:
        return None
    return "the Hopper GEMM needs two FP8 operands in blocks of 128 or more, or two that one 16-bit type holds"


def gemm(options: Options, a: Operand, b: Operand, sizes: Array | None, bias: Array | None) -> Array:
    ragged_k, carriers = sizes is not None and b.ndim == 2, [x for x in (a, b) if isinstance(x, Quantized)]
    columns = b.shape[-2 if options.transposed else -1]
    shape = (*(sizes.shape if sizes is not None and ragged_k else ()), *a.shape[:-1], columns)
    blocks = groups.blocks(sizes, a.shape[1]) if sizes is not None and ragged_k and carriers else None
    # Under ragged K, an array [M, T] is the transpose of rows of tokens, and XLA cancels the two.
    left, of_left = _lent(a.mT if ragged_k else a, ragged_k, blocks)
    right, of_right = _lent(b, not options.transposed, blocks)
    # The kernel for few rows sums in another order.
    few = not options.batch_invariant and not ragged_k and _few_rows(a, b)
    expected = [] if sizes is None else [q.group_sizes for q in carriers if q.group_sizes is not None]
    sequence = functools.partial(
        _multiply, views=(of_left, of_right), shape=a.shape, ragged_k=ragged_k, few=few, native=_native(a, b),
        fast=options.fast_accumulation,
    )  # fmt: skip
    return bridge.launch(sequence, (left, right, sizes, expected, bias), jax.ShapeDtypeStruct(shape, options.dtype))


@spelling.known
def _multiply(
    context: Context, inputs: Any, out: Any, views: Any, shape: Any, ragged_k: bool, few: bool, native: bool, fast: bool
) -> None:
    *pair, sizes, expected, bias = inputs
    if sizes is None:
        schedule = kernels.dense(shape[-2], (1, *out.shape)[-3])
    else:
        layout = plan(context, sizes, shape[ragged_k], *expected)
        schedule = kernels.ragged_k(layout, shape[-2]) if ragged_k else kernels.ragged_m(layout)
    left, right = as_operand(context, _viewed(pair[0], *views[0]), native), _viewed(pair[1], *views[1])
    if few:
        weights = few_rows.Weights(right.data, right.scales, right.format, right.tensor_scale)
        few_rows.multiply(context, left, weights, out, schedule.groups, bias)
    else:
        kernels.multiply(context, schedule, left, as_operand(context, right, native), out, fast, bias)


def _few_rows(a: Operand, b: Operand) -> bool:
    if a.ndim != 2 or not isinstance(b, Quantized) or not few_rows.decodes(b.format):
        return False
    shared = b.global_scales is None or b.global_scales.shape[-2] == 1
    known = not jax.export.is_symbolic_dim(a.shape[0])
    return shared and known and a.shape[0] <= few_rows.MAX_ROWS * (b.shape[0] if b.ndim == 3 else 1)


def _lent(x: Operand, across: bool, blocks: groups.Blocks | None) -> tuple[Any, tuple[Any, ...]]:
    """Return the buffers of [..., lines, K], or if it lies `across`, of [..., K, lines]; and what `_viewed` needs."""
    if isinstance(x, Quantized):
        return buffers.from_quantized(x), ()
    return (codes.pad(x, -1, 8), (x.shape, across)) if blocks is None else (blocks.gather(x).mT, ())


def _viewed(raw: Any, shape: tuple[int, ...] | None = None, across: bool = False) -> Any:
    if isinstance(raw, Buffers):
        return raw.scaled()
    if shape is None:
        return raw.stacked(4)
    return raw._replace(shape=shape).mT if across else raw._replace(shape=shape)
