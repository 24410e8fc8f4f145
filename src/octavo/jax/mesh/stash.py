"""Carries one array of each shard from forward to backward on Auto axes, where its shape is not known in advance.

Forward returns a few rooms of different sizes, and puts the array in the first that its shard fits. XLA drops the
others. Backward may get another plan, under which the array means nothing, so a mark of forward's plan comes along.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.jax.mesh.plan import Result, Shard


class Stash(NamedTuple):
    """How a layer avoids recomputing its products.

    Attributes:
        rooms: arrays of its dtype. Shards that hold the same part of a room must have the same array.
        pick: (shard, what backward needs) -> the array, or None to recompute.
        resume: (shard, grads, the array, *arguments) -> what backward needs.
    """

    rooms: Sequence[Result]
    pick: Callable[[Shard, Any], Array | None]
    resume: Callable[..., Any]

    @property
    def results(self) -> list[Result]:
        return [*self.rooms, Result((), jnp.uint32, ())]

    def stow(self, shard: Shard, saved: Any) -> list[Array]:
        """Return this shard's part of each of the `results`."""
        array, shapes = self.pick(shard, saved), self._shapes(shard)
        rooms = [jnp.zeros(shape, room.dtype) for shape, room in zip(shapes, self.rooms, strict=True)]
        if array is not None and (i := self._fitting(shard, array)) is not None:
            rooms[i] = jnp.pad(array.ravel(), (0, rooms[i].size - array.size)).reshape(shapes[i])
        return [*rooms, _mark(shard)]

    def fetch(self, shard: Shard, stowed: Sequence[Array], recompute: Callable[[], Any], grads: Any, given: Any) -> Any:
        """Return what backward needs."""

        def again() -> Any:
            return self.pick(shard, recompute())

        like = jax.eval_shape(again)
        if like is None or (i := self._fitting(shard, like)) is None:
            return recompute()
        array = lax.cond(stowed[-1] == _mark(shard), lambda: stowed[i].ravel()[: like.size].reshape(like.shape), again)
        return self.resume(shard, grads, array, *given)

    def _shapes(self, shard: Shard) -> list[list[int]]:
        return [
            [size // math.prod(map(lax.axis_size, shard.axes(dim))) for size, dim in zip(shape, dims, strict=True)]
            for shape, _, dims, _ in self.rooms
        ]

    def _fitting(self, shard: Shard, array: Any) -> int | None:
        return next((i for i, shape in enumerate(self._shapes(shard)) if array.size <= math.prod(shape)), None)


def _mark(shard: Shard) -> Array:
    return jnp.uint32(zlib.crc32(repr(shard.splits).encode()))
