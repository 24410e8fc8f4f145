"""Carries one array of each shard from forward to backward on Auto axes, where its shape is not known in advance.

Forward returns a few rooms of different sizes, and puts the array in the smallest that serves. XLA drops the
others. Backward may get another plan, under which the array means nothing, so a mark of forward's plan comes along.
"""

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import cdiv
from octavo.jax.mesh.plan import Dim, Result, Shard


def room(size: int, dtype: Any, lengths: Mapping[str, int], devices: int) -> Result:
    """Describe an array of `size` elements or a few more, which every split of these labels divides."""
    shape = [math.gcd(length, devices) for length in lengths.values()]
    return Result(
        (*shape, cdiv(size, math.prod(shape))), dtype, (*(Dim(label, loose=True) for label in lengths), Dim())
    )


class Stash(NamedTuple):
    """Rooms for an array that differs between the shards of any label that a room has."""

    rooms: Sequence[Result]

    @property
    def results(self) -> list[Result]:
        return [*self.rooms, Result((), jnp.uint32, ())]

    def stow(self, shard: Shard, array: Array) -> list[Array]:
        """Return this shard's part of each of the `results`."""
        rooms = [jnp.zeros(_shape(shard, room), room.dtype) for room in self.rooms]
        if (i := self._fitting(shard, array)) is not None:
            rooms[i] = jnp.pad(array.ravel(), (0, rooms[i].size - array.size)).reshape(rooms[i].shape)
        return [*rooms, _mark(shard)]

    def fetch(self, shard: Shard, stowed: Sequence[Array], again: Callable[[], Array]) -> Array:
        """Return the array, from `again` if it was not stowed under this plan."""
        like = jax.eval_shape(again)
        if (i := self._fitting(shard, like)) is None:
            return again()
        return lax.cond(stowed[-1] == _mark(shard), lambda: stowed[i].ravel()[: like.size].reshape(like.shape), again)

    def _fitting(self, shard: Shard, array: Any) -> int | None:
        differing = {axis for room in self.rooms for axis in shard.axes(*room.dims)}
        sizes = {
            i: math.prod(_shape(shard, room))
            for i, room in enumerate(self.rooms)
            if differing <= set(sum(shard.spec(room.dims), ()))
        }
        return min((i for i in sizes if array.size <= sizes[i]), key=sizes.__getitem__, default=None)


def _shape(shard: Shard, room: Result) -> list[int]:
    pairs = zip(room.shape, shard.spec(room.dims), strict=True)
    return [size // math.prod(map(lax.axis_size, axes)) for size, axes in pairs]


def _mark(shard: Shard) -> Array:
    return jnp.uint32(zlib.crc32(repr((shard.splits, shard.rooms)).encode()))
