"""The Hadamard transform along tokens. It is orthogonal, so on both operands of a weight gradient it cancels."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.jax import codes, groups
from octavo.plan.steps import HADAMARD_RUN as RUN
from octavo.plan.steps import HADAMARD_SIGNS


def transform(x: Array, sizes: Array | None) -> Array:
    """Pad each group of x [T, C] with zeros to whole runs, and multiply each run by H diag(signs) / 4.

    The butterflies are single fp32 additions in a fixed order, so every device gives the same bits. The result is
    rounded to BF16 if x is; FP16 could overflow, and stays in fp32.
    """
    padded = codes.pad(x, 0, RUN) if sizes is None else _padded(x, sizes)
    rows, columns = padded.shape
    signs = 1 - 2 * (HADAMARD_SIGNS >> np.arange(RUN) & 1)
    values = codes.widen(padded).reshape(rows // RUN, RUN, columns) * (signs / 4).astype(np.float32)[:, None]
    for span in (1, 2, 4, 8):
        first, second = jnp.split(values.reshape(rows // (2 * span), 2, span, columns), 2, 1)
        values = first + second * np.array([1, -1], np.float32)[:, None, None]
    values = values.reshape(rows, columns)
    return values.astype(x.dtype) if x.dtype == jnp.bfloat16 else values


def padded_sizes(sizes: Array, rows: int) -> Array:
    return groups.derived((jnp.diff(groups.offsets(sizes, rows)) + RUN - 1) // RUN * RUN, sizes, rows)


def _padded(x: Array, sizes: Array) -> Array:
    starts, total = groups.offsets(sizes, x.shape[0]), RUN * (x.shape[0] // RUN + len(sizes))
    padded_starts = groups.offsets(padded_sizes(sizes, x.shape[0]), total)
    group = groups.owners(padded_starts, total)
    source = groups.count_up(total) + groups.take(starts - padded_starts, group)
    return groups.take(x, jnp.where(source < groups.take(starts, group + 1), source, x.shape[0]))
