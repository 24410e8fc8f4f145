"""Checks a GEMM's operands, and brings them into the forms that `reference.gemm` describes."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from octavo.jax import checks, groups, spelling
from octavo.jax.ops.gemm.reference import Operand
from octavo.jax.quantized import Quantized, along, by_line


@spelling.known
class Axes(NamedTuple):
    """The roles of one operand's axes, counted from the front."""

    batch: tuple[int, ...]
    free: tuple[int, ...]
    contracted: tuple[int, ...]

    def sizes(self, x: Operand) -> list[tuple[int, ...]]:
        return [tuple(x.shape[axis] for axis in role) for role in self]


def checked(name: str, x: object) -> Operand:
    return x if isinstance(x, Quantized) else checks.array(name, x)


def roles(lhs: Operand, rhs: Operand, dimension_numbers: Any) -> tuple[Axes, Axes]:
    """Read `lax.dot_general`'s dimension numbers, or just their contracting pair."""
    try:
        first, second = dimension_numbers
        whole = any(isinstance(side, Sequence) or np.ndim(side) for side in first)
        (lhs_contracted, rhs_contracted), (lhs_batch, rhs_batch) = (
            (first, second) if whole else ((first, second), ((), ()))
        )
        sides = [
            ([*map(operator.index, lhs_batch)], [*map(operator.index, lhs_contracted)]),
            ([*map(operator.index, rhs_batch)], [*map(operator.index, rhs_contracted)]),
        ]
    except (TypeError, ValueError):
        raise TypeError(
            f"dimension_numbers must be lax.dot_general's, or a pair such as ((1,), (0,)), got {dimension_numbers!r}"
        ) from None
    left, right = _axes("lhs", lhs.ndim, *sides[0]), _axes("rhs", rhs.ndim, *sides[1])
    if left.sizes(lhs)[::2] != right.sizes(rhs)[::2]:
        raise ValueError(
            f"lhs and rhs must agree in their batch and contracted dimensions, got shapes {list(lhs.shape)} and "
            f"{list(rhs.shape)} for {dimension_numbers}"
        )
    return left, right


def _axes(name: str, ndim: int, batch: list[int], contracted: list[int]) -> Axes:
    named = [axis % ndim for axis in batch + contracted if -ndim <= axis < ndim]
    if len(set(named)) != len(batch + contracted):
        raise ValueError(f"dimension_numbers must name distinct axes of {name}'s {ndim}, got {batch} and {contracted}")
    free = tuple(axis for axis in range(ndim) if axis not in named)
    return Axes(tuple(named[: len(batch)]), free, tuple(named[len(batch) :]))


def matrices(name: str, x: Operand, axes: Axes) -> Operand:
    """Return x as [lines, K], or as [G, lines, K] if it has batch axes."""
    batch, lines, length = map(math.prod, axes.sizes(x))
    shape = (batch, lines) if axes.batch else (lines,)
    checks.dimensions(f"{name} as a matrix", (*shape, length), "[..., M, K]", 2)
    if not isinstance(x, Quantized):
        return x.transpose(*axes.batch, *axes.free, *axes.contracted).reshape(*shape, length)
    if x.rows is not None:
        raise ValueError(f"{name} must have no blocks that restart at groups here; use grouped_gemm")
    reduced = [axis - x.ndim for axis in axes.contracted]
    if x.axis not in reduced:
        if not x.format.tiled:
            raise ValueError(f"{name}'s blocks must lie along a contracted axis, one of {reduced}, got axis {x.axis}")
        x = along(x, -3 - x.axis) if -3 - x.axis in reduced and x.ndim > 1 else x
    if reduced != [x.axis]:
        # No kernel sums over several axes of blocks.
        return matrices(name, x.dequantize(jnp.float32), axes)
    order = [axis - (axis > axes.contracted[0]) for axis in axes.batch + axes.free]
    q = x.replace(axis=-1, group_sizes=None)
    if len(axes.free) != 1 or order[-1] != x.ndim - 2:
        q = by_line(q)
        return q.map(lambda leaf: leaf.transpose(*order, x.ndim - 1).reshape(*shape, leaf.shape[-1]))
    return q.map(lambda leaf: leaf.transpose(*order, x.ndim - 1).reshape(*shape[:-1], *leaf.shape[-2:]))


def ragged_rows(name: str, x: Operand) -> Operand:
    """Return the left operand [T, K] of ragged M."""
    if not isinstance(x, Quantized):
        return x
    if x.group_sizes is None and not x.format.per_line:
        raise ValueError(f"{name}'s blocks must not cross groups; quantise it with group_sizes")
    if x.rows is not None and x.format.tiled and x.axis == -2:
        return by_line(x)
    if x.rows is not None or x.axis != -1:
        raise ValueError(f"{name} must have its groups along axis 0, and its blocks along the reduced axis, 1")
    return x


def ragged_sum(name: str, x: Operand, axis: int) -> Operand:
    """Return an operand of ragged K, whose groups lie along `axis`."""
    if isinstance(x, Quantized) and (x.rows is None or x.axis != axis):
        raise ValueError(f"{name} must have been quantised along the reduced axis, {axis}, and with group_sizes")
    return x


def held_rows(x: Operand, sizes: Array, held: groups.Held) -> Operand:
    """Return x [T, K], whose groups have `sizes`, with the `held` ones at the top."""
    if not isinstance(x, Quantized):
        return held.first(x)
    if x.group_sizes is not None and held.sizes is not sizes:
        # Sizes that differ from the operand's own must still show.
        x = x.replace(group_sizes=jnp.where((x.group_sizes == sizes).all(), held.sizes, -1))
    return x.map(held.first)
