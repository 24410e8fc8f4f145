"""The definition of quantisation, in plain array code."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import Format
from octavo.jax import codes, groups, spelling
from octavo.jax.groups import count_up
from octavo.jax.ops.quantize import stochastic
from octavo.jax.ops.quantize.scaling import Scaled, magnitudes, scale
from octavo.jax.quantized import Quantized, assemble, is_blocked


@spelling.known
class Options(NamedTuple):
    format: Format
    axis: int  # counted from the end


def quantize(options: Options, x: Array, sizes: Any, factor: Any, seed: Any, share: Any = None) -> Quantized:
    """Quantise x [..., R, C]. With `sizes` [E] it is a matrix, whose rows past the last group count as zeros.

    `factor` is [...] or [E], and comes only with a per-tensor FP8 format with fp32 scales. With `seed`, rounding is
    stochastic: an element's line is counted through the whole stack, and its position along the quantised axis.
    If x is a shard, `share` turns its maxima into those of the whole.
    """
    format, axis = options
    if sizes is None:
        scaled = scale(jnp.moveaxis(x, axis, -1), format, share, factor, runs=True)
        *lines, length = scaled.values.shape
        places = count_up(math.prod(lines)).reshape(*lines, 1), count_up(length)
    elif is_blocked(format, axis, sizes):
        blocks = groups.blocks(sizes, x.shape[0])
        factor = None if factor is None else groups.take(factor, blocks.group, 1)
        share = functools.partial(groups.maxima, blocks.group, len(sizes))
        scaled = scale(groups.spoil(blocks.gather(x), sizes, x.shape[0]).mT, format, share, factor, runs=True)
        places = count_up(x.shape[1])[:, None], blocks.source[:, None]
    else:
        # Each row is a matrix, and only a tensor scale is shared.
        share = functools.partial(groups.maxima, groups.row_groups(sizes, x.shape[0]), len(sizes))
        rows = scale(groups.live(x, sizes)[:, None], format, share)
        scaled = Scaled(*jax.tree.map(lambda part: part[:, 0], tuple(rows)))
        places = count_up(x.shape[0])[:, None], count_up(x.shape[1])
    values = scaled.values
    if seed is not None:
        values = stochastic.rounded(values, format.element, stochastic.noise(seed, *places))
    return assemble((codes.pack(codes.encode(values, format.element), format), *scaled[1:]), x, format, axis, sizes)


def amax(x: Array, sizes: Array | None) -> Array:
    """Return the largest magnitude, or any NaN, of each matrix of x [..., R, C] or each group of its rows, as [G]."""
    rows = magnitudes(x).max(-1, initial=0)
    if sizes is None:
        return codes.floats(rows.max(-1, initial=0)).ravel()
    largest = jnp.zeros(len(sizes), jnp.int32).at[groups.row_groups(sizes, x.shape[0])].max(rows, mode="drop")
    return groups.spoil(codes.floats(largest), sizes, x.shape[0])
