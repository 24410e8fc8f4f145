"""Carries a shard's arrays from forward to backward on Auto axes, where their shapes are not known in advance.

Forward returns a few rooms of different sizes, and puts the arrays in the smallest that serves. XLA drops the
others. Backward may get another plan, under which the arrays mean nothing, so a mark of forward's plan comes along.
"""

import functools
import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from octavo.formats import cdiv
from octavo.jax.mesh.plan import Dim, Result, Shard


def serves(arguments: Any) -> bool:
    """Whether a call is being staged. One that runs at once would keep every room, so its backward does without."""
    return any(isinstance(x, jax.core.Tracer) and x.to_concrete_value() is None for x in jax.tree.leaves(arguments))


def counts(mesh: AbstractMesh, length: int) -> list[int]:
    """Return each number of shards, above one, that the mesh can split a length into."""
    products = functools.reduce(lambda found, axis: found | {n * axis for n in found}, mesh.axis_sizes, {1})
    return sorted(n for n in products if n > 1 and length % n == 0)


def room(sizes: Sequence[tuple[int, Any]], lengths: Mapping[str, int], devices: int) -> list[Result]:
    """Describe an array for each (size, dtype), with a few more elements if need be, which every split divides."""
    shape = [math.gcd(length, devices) for length in lengths.values()]
    dims = *(Dim(label, loose=True) for label in lengths), Dim()
    return [Result((*shape, cdiv(size, math.prod(shape))), dtype, dims) for size, dtype in sizes]


class Stash(NamedTuple):
    """Rooms for arrays that differ between the shards of any label that a room has."""

    rooms: Sequence[Sequence[Result]]

    @property
    def results(self) -> list[Result]:
        return [*itertools.chain(*self.rooms), Result((), jnp.uint32, ())]

    def stow(self, shard: Shard, arrays: Sequence[Array]) -> list[Array]:
        """Return this shard's part of each of the `results`."""
        parts = [jnp.zeros(_shape(shard, each), each.dtype) for each in self.results[:-1]]
        for i, x in zip(self._fitting(shard, arrays), arrays, strict=False):
            parts[i] = jnp.pad(x.ravel(), (0, parts[i].size - x.size)).reshape(parts[i].shape)
        return [*parts, _mark(shard)]

    def fetch(self, shard: Shard, stowed: Sequence[Array], again: Callable[[], list[Array]]) -> list[Array]:
        """Return the arrays, from `again` if they were not stowed under this plan."""
        likes = jax.eval_shape(again)

        def found() -> list[Array]:
            return [stowed[i].ravel()[: x.size].reshape(x.shape) for i, x in zip(places, likes, strict=True)]

        places = self._fitting(shard, likes)
        return lax.cond(stowed[-1] == _mark(shard), found, again) if places else again()

    def _fitting(self, shard: Shard, arrays: Sequence[Any]) -> range:
        """Return where the smallest room that serves, if there is one, lies among the `results`."""
        differing = {axis for each in self.results for axis in shard.axes(*each.dims)}
        fitting = [
            (sizes, i * len(room))
            for i, room in enumerate(self.rooms)
            for sizes in [[math.prod(_shape(shard, each)) for each in room]]
            if differing <= set(sum(shard.spec(room[0].dims), ()))
            and all(x.size <= size for x, size in zip(arrays, sizes, strict=True))
        ]
        sizes, first = min(fitting, default=([], 0))
        return range(first, first + len(sizes))


def _shape(shard: Shard, room: Result) -> list[int]:
    pairs = zip(room.shape, shard.spec(room.dims), strict=True)
    return [size // math.prod(map(lax.axis_size, axes)) for size, axes in pairs]


def _mark(shard: Shard) -> Array:
    return jnp.uint32(zlib.crc32(repr((shard.splits, shard.rooms)).encode()))
