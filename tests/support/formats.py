"""What any format must give, worked out in NumPy from tables of values, with no arithmetic shared with Octavo."""

import itertools
import random

import numpy as np
import torch
from torch.utils import _pytree

from octavo import Format
from tests.support import views
from tests.support.oracle import slices

F32 = np.float32
FMAX = np.finfo(F32).max
# The value of each non-negative finite code.
TABLES = {
    "e4m3": np.array([(c % 8 / 8 + (c >= 8)) * 2.0 ** (max(c // 8, 1) - 7) for c in range(127)]),
    "e5m2": np.array([(c % 4 / 4 + (c >= 4)) * 2.0 ** (max(c // 4, 1) - 15) for c in range(124)]),
    "e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}
_POWERS = 2.0 ** np.arange(-127, 128)
RULES = ["pow2", "fp32", "e8m0", "e8m0_floor", "two_level"]
BLOCKS = [block for length in (16, 32, 64, 128, None) for block in ((1, length), (length, length))]


def sample(target, count):
    """Return every format; or, where each is slow, `count` of them, which take each element, block and rule in turn."""
    if target.backend == "triton":
        # It compiles a kernel for each format.
        count //= 2
    elif target != ("hopper", "cpu"):
        return list(itertools.starmap(Format, itertools.product(TABLES, BLOCKS, RULES)))
    blocks, elements = random.Random(0).sample(BLOCKS, len(BLOCKS)), list(TABLES)
    return [Format(elements[i % 3], blocks[i % 10], RULES[(i + i // 10) % 5]) for i in range(count)]


def layouts(q):
    """Return q with its buffers transposed in memory, spaced out, and at odd addresses."""

    parts, structure = _pytree.tree_flatten(q)
    moved = [[view.view(part.dtype) for view in views(stored(part))] for part in parts]
    return [_pytree.tree_unflatten(buffers, structure) for buffers in zip(*moved, strict=True)]


def stored(buffer):
    """Return FP8 as its bytes."""
    return buffer.view(torch.uint8) if buffer.element_size() == 1 else buffer


def assert_same_buffers(actual, expected):
    """Two `Quantized` values hold the same bits, but for those of an fp32 NaN."""
    assert _pytree.tree_structure(actual) == _pytree.tree_structure(expected)
    buffers = [[stored(part).cpu() for part in _pytree.tree_leaves(q)] for q in (actual, expected)]
    torch.testing.assert_close(*buffers, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{actual}: {text}")


def _nearest(sizes, table):
    middles = (table[1:] + table[:-1]) / 2
    below, above = np.searchsorted(middles, sizes), np.searchsorted(middles, sizes, "right")
    return np.where(below % 2 == 0, below, above)


def _scales(amax, rule, top):
    """Return each block's stored scale, as fp32 or a byte; the factor that quantises; and the one that dequantises."""
    if rule == "fp32":
        factor = np.where(amax == 0, F32(1), np.minimum(F32(top) / amax, FMAX))
        return F32(1) / factor, factor, F32(1) / factor
    if rule == "two_level":
        outer = np.minimum(F32(448 * top) / amax.max(), FMAX) if amax.any() else F32(1)
        byte = _nearest(amax * (outer * F32(1 / top)), TABLES["e4m3"])
        scale = TABLES["e4m3"][byte].astype(F32) * (F32(1) / outer)
        return byte.astype(np.uint8), np.minimum(F32(1) / scale, FMAX), scale
    if rule == "pow2":
        byte = np.where(amax == 0, 127, np.searchsorted(top * _POWERS, amax).clip(1))
    elif rule == "e8m0":
        byte = np.searchsorted(_POWERS, amax * F32(1 / top))
    else:
        byte = (np.searchsorted(_POWERS, amax, "right") - 1 - int(np.log2(top))).clip(0)
    scale = _POWERS[byte].astype(F32)
    return scale if rule == "pow2" else byte.astype(np.uint8), F32(1) / scale, scale


@np.errstate(divide="ignore", over="ignore")
def quantize(x, format):
    """Return the data's bytes, the scales and the fp64 values of a finite matrix, with blocks along its last axis."""
    x, table = x.detach().cpu().float().numpy(), TABLES[format.element]
    steps = [step or size for step, size in zip(format.block, x.shape, strict=True)]
    amax = np.abs(x)
    for axis, step in enumerate(steps):
        amax = np.maximum.reduceat(amax, np.arange(0, x.shape[axis], step), axis)
    stored, factor, scale = _scales(amax, format.scale, float(table[-1]))
    block = np.ix_(*(np.arange(size) // step for size, step in zip(x.shape, steps, strict=True)))
    codes = _nearest(np.abs(x) * factor[block], table)
    values = np.copysign(table[codes], x) * scale[block]
    if format.element == "e2m1":
        codes = np.pad(codes + 8 * np.signbit(x), ((0, 0), (0, x.shape[1] % 2)))
        codes = codes[:, ::2] + 16 * codes[:, 1::2]
    else:
        codes = codes + 128 * np.signbit(x)
    return tuple(map(torch.from_numpy, (codes.astype(np.uint8), stored, values)))


def values(x, format, axis=-1, sizes=None):
    """Return what a matrix or a stack of them dequantises to."""
    result = torch.zeros(x.shape, dtype=torch.float64)
    if x.ndim > 2 or sizes is not None:
        for part in range(len(x)) if sizes is None else slices(sizes):
            result[part] = values(x[part], format, axis)
    elif x.numel():
        result[:] = quantize(x.movedim(axis, -1), format)[2].movedim(-1, axis)
    return result
