"""Moves rows between token order and expert order."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from octavo.jax import codes, groups


class Order(NamedTuple):
    """The T * k slots, sorted stably by expert. Slots whose id is outside [0, E) come past the last group."""

    sizes: Array  # [E]
    slots: Array  # [T * k]: each row's slot
    rows: Array  # [T, k]: each slot's row

    def sort(self, values: Array) -> Array:
        """[T, k] -> fp32 [T * k, 1], with zeros past the last group."""
        return groups.live(groups.take(codes.widen(values).ravel(), self.slots)[:, None], self.sizes)

    def unsort(self, column: Array) -> Array:
        """Undo `sort`."""
        return groups.take(groups.live(column, self.sizes)[:, 0], self.rows)

    def dispatch(self, x: Array) -> Array:
        """[T, H] -> [T * k, H]."""
        return groups.take(x, self.slots // max(self.rows.shape[1], 1))

    def combine(self, rows: Array) -> Array:
        """[T * k, H] -> [T, H], the fp32 sum of each token's rows."""
        return codes.widen(groups.take(rows, self.rows)).sum(1)


def counts(expert_ids: Array, experts: int) -> Array:
    """Return the group sizes alone, without sorting."""
    return jnp.zeros(experts, jnp.int32).at[expert_ids.ravel()].add(1, mode="drop", wrap_negative_indices=False)


def order(expert_ids: Array, experts: int) -> Order:
    ids, places = expert_ids.ravel(), groups.count_up(expert_ids.size)
    ids = jnp.where((ids >= 0) & (ids < experts), ids, experts)
    slots = lax.sort_key_val(ids, places)[1]
    rows = jnp.zeros_like(places).at[slots].set(places)
    return Order(counts(expert_ids, experts), slots, rows.reshape(expert_ids.shape))
