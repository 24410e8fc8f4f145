"""Takes tokens to the devices that hold their experts, and the results back, where one mesh axis splits both.

Shapes are fixed, and no token is dropped. So each pair of devices exchanges a fixed number of rows in a round, and
rounds go on until all have gone. Routing that is anywhere near balanced needs one.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import cdiv
from octavo.jax import codes, groups
from octavo.jax.mesh.plan import Axes
from octavo.jax.ops.plans import routing

# The rows of a round, over those that balanced routing sends.
ROOM = Fraction(3, 2)


class Exchange:
    """A device's part, among those along `axes`. This one has nothing to exchange, and the others follow its methods.

    Args:
        ids: [T, k], of this device's tokens.
        experts: the axes that split the experts, of which each device holds `count`.
    """

    def __init__(self, axes: Axes, ids: Array, experts: Axes, count: int) -> None:
        self.axes, self.size = axes, math.prod(map(lax.axis_size, axes))
        self.first = lax.axis_index(experts) * count if experts else 0

    def tokens(self, x: Any, round: Any) -> Any:
        """Return the rows that this device gets, given its own tokens' x or dy."""
        return x

    def slots(self, values: Array, round: Any, fill: int = 0) -> Array:
        """Return those rows' ids or weights, given its own [T, k]."""
        return values

    def to_tokens(self, rows: Array, round: Any) -> Array:
        """The transpose of `tokens`, summed in fp32."""
        return codes.widen(rows)

    def to_slots(self, rows: Array, round: Any) -> Array:
        """The transpose of `slots`."""
        return rows

    def later(self, first: Any, step: Callable[[Any, Any], Any], others: Axes) -> Any:
        """Fold `step(round, total)` over the rounds after the first. Devices along `others` take as many."""
        return first

    def _swapped(self, rows: Array) -> Array:
        return lax.all_to_all(rows, self.axes, 0, 0, tiled=True)


class Broadcast(Exchange):
    """Among few devices, sending each token to all is less than sending it once for each of its experts."""

    def tokens(self, x: Any, round: Any) -> Any:
        return lax.all_gather(x, self.axes, tiled=True)

    def slots(self, values: Array, round: Any, fill: int = 0) -> Array:
        return self.tokens(values, round)

    def to_tokens(self, rows: Array, round: Any) -> Array:
        return codes.widen(self._swapped(rows)).reshape(self.size, rows.shape[0] // self.size, rows.shape[1]).sum(0)

    to_slots = to_tokens


class AllToAll(Exchange):
    """Sends a row for each slot, which the receiver takes as a token with one expert."""

    def __init__(self, axes: Axes, ids: Array, experts: Axes, count: int) -> None:
        super().__init__(axes, ids, experts, count)
        sizes = [lax.axis_size(axis) for axis in experts]
        holder = dict(zip(experts, jnp.unravel_index(ids // count, sizes), strict=True))
        # The tokens are the same along the experts' other axes, so those devices send their own.
        ours = (ids >= 0) & (ids < count * math.prod(sizes))
        for axis in (axis for axis in experts if axis not in axes):
            ours &= holder[axis] == lax.axis_index(axis)
        target = jnp.zeros_like(ids)
        for axis in axes:
            target = target * lax.axis_size(axis) + holder[axis]
        self.target = jnp.where(ours, target, self.size)
        self.room = cdiv(ROOM.numerator * ids.size, ROOM.denominator * self.size)
        self.counts, _, self.order = routing.sort(self.target, jnp.zeros(ids.shape, jnp.float32), self.size)
        self.starts = groups.offsets(self.counts, ids.size)

    def _sent(self, round: Any) -> Array:
        """Return the slot of each row that leaves, and one past the last for padding."""
        rows, slots = self.starts[:-1, None] + round * self.room + groups.count_up(self.room)[None], self.order.slots
        return jnp.where(rows < self.starts[1:, None], groups.take(slots, rows), slots.size).ravel()

    def tokens(self, x: Any, round: Any) -> Any:
        tokens = self._sent(round) // self.target.shape[1]
        return jax.tree.map(lambda leaf: self._swapped(groups.take(leaf, tokens)), x)

    def slots(self, values: Array, round: Any, fill: int = 0) -> Array:
        return self._swapped(groups.take(values.ravel(), self._sent(round), fill))[:, None]

    def _returned(self, rows: Array, round: Any) -> Array:
        place = self.order.rows - self.starts[self.target] - round * self.room
        here = (place >= 0) & (place < self.room)
        return codes.widen(
            groups.take(self._swapped(rows), jnp.where(here, self.target * self.room + place, rows.shape[0]))
        )

    def to_tokens(self, rows: Array, round: Any) -> Array:
        return self._returned(rows, round).sum(1)

    def to_slots(self, rows: Array, round: Any) -> Array:
        return self._returned(rows, round)[..., 0]

    def later(self, first: Any, step: Callable[[Any, Any], Any], others: Axes) -> Any:
        rounds = lax.pmax((self.counts.max() + self.room - 1) // self.room, (*self.axes, *others))
        return lax.fori_loop(jnp.int32(1), rounds, step, first)


def between(axes: Axes, ids: Array, experts: Axes, count: int) -> Exchange:
    """Return the exchange that sends least."""
    many = 0 < ROOM * ids.shape[1] < math.prod(map(lax.axis_size, axes))
    return (AllToAll if many else Broadcast if axes else Exchange)(axes, ids, experts, count)
