"""The public quantiser."""

import math

import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import Format
from octavo.jax import checks, partitioning
from octavo.jax.ops.quantize import local, sharded, stochastic
from octavo.jax.ops.quantize.reference import Options
from octavo.jax.quantized import Quantized
from octavo.limits import MAX_DIMENSION


def quantize(
    x: Array,
    format: str | Format = "fp8_block",
    axis: int = -1,
    group_sizes: Array | None = None,
    *,
    factor: Array | None = None,
    key: Array | None = None,
) -> Quantized:
    """Quantise `x` in blocks along `axis`, which should be the one that a GEMM will reduce. No gradient flows.

    Args:
        x: BF16, FP16 or FP32, of any shape. Each trailing matrix is quantised on its own.
        format: "fp8_block", "fp8_tile", "fp8_tensor", "fp8_row", "mxfp8", "mxfp4", "nvfp4" or a `Format`.
        axis: for tiles, one of the last two; it picks the layout in memory, and either can be reduced.
        group_sizes: [E], for x [T, C]. Blocks restart at each group of rows, and rows past the last become zeros.
        factor: for a per-tensor FP8 format with fp32 scales, the fp32 multiplier to use in place of the scale rule's:
            one, or one for each matrix or group. Values saturate, and those that are not finite become NaN.
        key: a PRNG key, by which each element is rounded up or down at random, without bias.
    """
    format, x = Format.named(format), lax.stop_gradient(checks.array("x", x))
    checks.dimensions("x", x.shape, "[..., C]", 1)
    axis = checks.axis(axis, x.ndim, format)
    lines = math.prod(size for place, size in enumerate(x.shape, -x.ndim) if place != axis)
    checks.at_most("the product of x's other dimensions than axis", lines, MAX_DIMENSION)
    if group_sizes is not None:
        checks.dimensions("x", x.shape, "[T, C] with group_sizes", 2, 2)
        group_sizes = checks.sizes(group_sizes, x.shape[0])
    if factor is not None:
        factor = _factors(factor, format, x.shape[:-2] if group_sizes is None else group_sizes.shape)
    seed = None if key is None else stochastic.draw(key)
    matrices = x[None] if x.ndim == 1 else x
    axes = partitioning.varying_axes(x, group_sizes, factor)
    quantizer = sharded.quantize if partitioning.needed(x) else local.quantize
    q: Quantized = quantizer(Options(format, axis), matrices, group_sizes, factor, partitioning.vary_seed(seed, axes))
    return q.map(lambda leaf: leaf[0]) if x.ndim == 1 else q


def _factors(factor: Array, format: Format, shape: tuple[int, ...]) -> Array:
    """Return one factor for each matrix or group."""
    if not format.per_tensor or format.scale != "fp32" or format.packed:
        raise ValueError(f"factor needs an FP8 format with one fp32 scale for the tensor, got {format}")
    factor = lax.stop_gradient(checks.array("factor", factor, ["float32"]))
    factor = jnp.broadcast_to(factor.reshape(()), shape) if factor.size == 1 else factor
    checks.like("factor", factor, shape)
    return factor
