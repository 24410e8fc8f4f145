"""Where ragged groups of rows lie. Sizes may be traced.

They are bad if one is negative or they sum past the rows. Every access then stays in bounds, and results are NaN.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import BLOCK


def count_up(length: int) -> Array:
    return jnp.arange(length, dtype=jnp.int32)


def bad(sizes: Array, rows: int) -> Array:
    # Unsigned, a negative size is past any rows. A sum passes `rows` before it can wrap round.
    counted = jnp.minimum(sizes.astype(jnp.uint32), jnp.asarray(rows + 1).astype(jnp.uint32))
    return (jnp.cumsum(counted, dtype=jnp.uint32) > rows).any()


def spoil(values: Array, sizes: Array, rows: int) -> Array:
    """Return `values`, or NaN throughout if the sizes are bad."""
    return jnp.where(bad(sizes, rows), jnp.nan, values)


def derived(new: Array, sizes: Array, rows: int) -> Array:
    """Return `new` sizes, which were worked out from these, and so are bad if these are."""
    return jnp.where(bad(sizes, rows), -1, new)


def offsets(sizes: Array, rows: int) -> Array:
    """Return the E + 1 bounds of the groups. Negative sizes count as zero, and no bound passes `rows`."""
    sums = jnp.cumsum(jnp.clip(sizes, 0, rows).astype(jnp.uint32), dtype=jnp.uint32)
    # A sum passes `rows` before it can wrap round.
    return jnp.pad(lax.cummax(jnp.minimum(sums, rows).astype(jnp.int32)), (1, 0))


def owners(bounds: Array, length: int) -> Array:
    """Return which of the E ranges between `bounds` holds each of `length` places, and E past the last."""
    return jnp.cumsum(jnp.zeros(length, jnp.int32).at[bounds[1:]].add(1, mode="drop"), dtype=jnp.int32)


def row_groups(sizes: Array, rows: int) -> Array:
    return owners(offsets(sizes, rows), rows)


def take(values: Array, places: Array, fill: float = 0) -> Array:
    """Return `values[places]`, with `fill` past the end."""
    if values.shape[0] == 0:
        return jnp.full((*places.shape, *values.shape[1:]), fill, values.dtype)
    return values.at[places].get(mode="fill", fill_value=fill, wrap_negative_indices=False)


def live(values: Array, sizes: Array) -> Array:
    """Return `values` [T, C] with zeros in the rows past the last group."""
    rows = values.shape[0]
    return spoil(jnp.where(count_up(rows)[:, None] < offsets(sizes, rows)[-1], values, 0), sizes, rows)


def per_row(values: Array, sizes: Array, rows: int) -> Array:
    """Spread `values` [E, C] to [T, C], with zeros in the rows past the last group."""
    return take(values, row_groups(sizes, rows))


def maxima(group: Array, count: int, values: Array) -> Array:
    """Return `values` [N, ...], none negative or NaN, as the largest in each one's `group` [N], from 0 to `count`."""
    return take(jax.ops.segment_max(values, group, count + 1), group)


class Blocks(NamedTuple):
    """T rows laid out in T // 128 + E blocks of 128, with each group starting a new block."""

    rows: int
    start: Array  # [blocks]: each block's first row
    source: Array  # [blocks, 128]: the row in each place, and T for padding
    group: Array  # [blocks]: each block's group, and E for spare blocks
    used: Array  # how many blocks are not spare

    def gather(self, x: Array) -> Array:
        """[T, C] -> [blocks, 128, C], padded with zeros."""
        return take(x, self.source)

    def scatter(self, blocks: Array) -> Array:
        """[blocks, 128, C] -> [T, C], with zeros in the rows past the last group."""
        size = self.source.size
        places = jnp.full(self.rows, size, jnp.int32).at[self.source.ravel()].set(count_up(size), mode="drop")
        return take(blocks.reshape(size, blocks.shape[2]), places)


def blocks(sizes: Array, rows: int) -> Blocks:
    starts, count = offsets(sizes, rows), rows // BLOCK + len(sizes)
    first = jnp.pad(jnp.cumsum((jnp.diff(starts) + BLOCK - 1) // BLOCK, dtype=jnp.int32), (1, 0))
    group = owners(first, count)
    start = take(starts, group) + (count_up(count) - take(first, group)) * BLOCK
    source = start[:, None] + count_up(BLOCK)[None]
    return Blocks(rows, start, jnp.where(source < take(starts, group + 1)[:, None], source, rows), group, first[-1])


class Held(NamedTuple):
    """The groups that a kernel holds: their sizes, and their first row unless that is the top."""

    sizes: Array
    start: Array | None

    def first(self, x: Array) -> Array:
        """Return x with these groups' rows at the top."""
        return x if self.start is None else jnp.roll(x, -self.start, 0)

    def back(self, y: Array) -> Array:
        return y if self.start is None else jnp.roll(y, self.start, 0)


def held(sizes: Array, offset: Array | int | None, count: int, rows: int) -> Held:
    """Return the `count` groups from `offset` on, or without one all. Any beyond E are empty."""
    if offset is None:
        return Held(sizes, None)
    bounds = offsets(sizes, rows)[jnp.clip(offset + count_up(count + 1), 0, len(sizes))]
    return Held(derived(jnp.diff(bounds), sizes, rows), bounds[0])
