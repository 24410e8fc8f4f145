"""Finds groups of rows on the device. Sizes are clamped as in `octavo.torch.groups`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import BLOCK
from octavo.torch.triton.launcher import address
from octavo.torch.triton.memory import pointer

RUN = tl.constexpr(BLOCK)
_CHUNK = tl.constexpr(128)


class Sizes(NamedTuple):
    """The sizes of some groups in a buffer of `rows`. The address is zero if there are none."""

    address: int = 0
    stride: int = 0
    wide: int = 0
    groups: int = 0
    rows: int = 0


def describe(group_sizes: Tensor | None, rows: int) -> Sizes:
    if group_sizes is None:
        return Sizes()
    return Sizes(address(group_sizes), group_sizes.stride(0), group_sizes.element_size() == 8, len(group_sizes), rows)


def most_runs(sizes: Sizes) -> int:
    """Return a bound on the runs of 128 rows, if each group starts a new one, as do the rows past the last group."""
    return sizes.rows // BLOCK + sizes.groups + 1


@triton.jit
def find_group(sizes: Sizes, group: tl.tensor) -> tuple:
    """Return a group's first row, its size and its first run."""
    _, start, size, first = _skip(sizes, group, tl.full((), 2**30, tl.int32))
    return start, size, first


@triton.jit
def find_run(sizes: Sizes, run: tl.tensor) -> tuple:
    """Return a run's group, its first row and its size. Rows past the last group are in the group `sizes.groups`."""
    group, start, size, first = _skip(sizes, tl.cast(sizes.groups, tl.int32), run)
    skipped = tl.minimum((run - first).to(tl.int64) * RUN, size)
    return group, start + skipped, tl.minimum(size - skipped, RUN)


@triton.jit
def differ(sizes: Sizes, other: Sizes) -> tl.tensor:
    """Return 1 if `other` is given and cuts the rows elsewhere than `sizes`, and else 0."""
    result, ours, theirs = 0, tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    for base in range(0, other.groups, _CHUNK):
        index = base + tl.arange(0, _CHUNK)
        left, right = _ends(sizes, _read(sizes, index), ours), _ends(other, _read(other, index), theirs)
        result |= tl.max((left != right).to(tl.int32))
        ours, theirs = tl.max(left), tl.max(right)
    return result


@triton.jit
def _skip(sizes: Sizes, most: tl.tensor, run: tl.tensor) -> tuple:
    """Pass up to `most` groups that end before `run`. Return the next one, its first row, size and first run."""
    zero = tl.zeros((), tl.int32)
    group, base, first, start = zero, zero, zero, zero.to(tl.int64)
    while (group == base) & (base < most):
        index = base + tl.arange(0, _CHUNK)
        given = _read(sizes, index)
        ends = start + tl.cumsum(given)
        lengths = (tl.minimum(ends, sizes.rows) - tl.minimum(ends - given, sizes.rows)).to(tl.int32)
        runs = (lengths + (RUN - 1)) // RUN
        passed = (index < most) & (first + tl.cumsum(runs) <= run)
        group += tl.sum(passed.to(tl.int32))
        start += tl.sum(tl.where(passed, lengths, 0))
        first += tl.sum(tl.where(passed, runs, 0))
        base += _CHUNK
    left = sizes.rows - start
    return group, start, tl.where(group < sizes.groups, tl.minimum(_read(sizes, group), left), left), first


@triton.jit
def _ends(sizes: Sizes, given: tl.tensor, start: tl.tensor) -> tl.tensor:
    return tl.minimum(start + tl.cumsum(given), sizes.rows)


@triton.jit
def _read(sizes: Sizes, index: tl.tensor) -> tl.tensor:
    if sizes.wide != 0:
        given = tl.load(pointer(sizes.address, tl.int64) + index * sizes.stride, index < sizes.groups, 0)
    else:
        given = tl.load(pointer(sizes.address, tl.int32) + index * sizes.stride, index < sizes.groups, 0).to(tl.int64)
    return tl.minimum(tl.maximum(given, 0), sizes.rows)
