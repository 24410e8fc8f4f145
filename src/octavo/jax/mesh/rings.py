"""Collectives as rings of `ppermute`s, so that XLA can send one chunk while it multiplies another."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.jax.mesh.plan import Shard

Chunk = TypeVar("Chunk")


def visit(shard: Shard, chunk: Chunk) -> Iterator[tuple[Array | int, Chunk]]:
    """Yield each member's chunk, a pytree, with that member's place in the ring."""
    for step in range(shard.ring_size):
        yield place_of(shard, step), chunk
        if step + 1 < shard.ring_size:
            chunk = _passed(shard, chunk)


def all_gather(shard: Shard, chunk: Chunk, product: Callable[[Chunk], Array], axis: int) -> Array:
    """Return the products of all the members' chunks, joined along `axis`."""
    result = None
    for place, visitor in visit(shard, chunk):
        part = product(visitor)
        if result is None:
            result = jnp.zeros_like(part, shape=resized(part.shape, axis, part.shape[axis] * shard.ring_size))
        result = lax.dynamic_update_slice_in_dim(result, part, place * part.shape[axis], axis)
    assert result is not None
    return result


def reduce_scatter(shard: Shard, part: Callable[[Array | int], Array]) -> Array:
    """Return the sum over all members of `part(this member's place)`."""
    running = part(place_of(shard, 1))
    for step in range(2, shard.ring_size + 1):
        running = _passed(shard, running) + part(place_of(shard, step))
    return running


def total(shard: Shard, x: Array) -> Array:
    """Return the sum over the members, unless the caller's own `shard_map` sees to that."""
    return lax.psum(x, shard.ring) if shard.ring and not shard.manual else x


def chunk_of(shard: Shard, x: Array, axis: int, place: Array | int) -> Array:
    """Return one member's part of an axis that this member holds whole."""
    length = x.shape[axis] // shard.ring_size
    return lax.dynamic_slice_in_dim(x, place * length, length, axis)


def resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def place_of(shard: Shard, steps: int = 0) -> Array | int:
    """Return this member's place, or that of the one `steps` further on."""
    return (lax.axis_index(shard.ring) + steps) % shard.ring_size if shard.ring_size > 1 else 0


def _passed(shard: Shard, chunk: Chunk) -> Chunk:
    """Return the next member's chunk."""
    pairs = [((place + 1) % shard.ring_size, place) for place in range(shard.ring_size)]

    def send(x: Array) -> Array:
        if x.dtype.itemsize > 1:
            return lax.ppermute(x, shard.ring, pairs)
        # As bytes, since XLA widens FP8 for a collective on devices that lack it.
        return lax.bitcast_convert_type(
            lax.ppermute(lax.bitcast_convert_type(x, jnp.uint8), shard.ring, pairs), x.dtype
        )

    return jax.tree.map(send, chunk)
