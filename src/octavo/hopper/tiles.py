"""The choice of tile, and how shared memory is divided for it. All are pure functions, and nothing is ever timed."""

import functools
from typing import NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import round_up

SHARED_BYTES = 227 * 1024
BAND = 16
"""Row tiles walked together. A wave of 16 by 8 wide tiles is square, and so reads the least."""

_SLAB_BYTES = 64 * 128
_MAX_STAGES = 8


class Tile(NamedTuple):
    """128 rows by `passes` times `pass_columns`."""

    passes: int
    pass_columns: int

    @property
    def columns(self) -> int:
        return self.passes * self.pass_columns


WIDE, SQUARE, NARROW = Tile(2, 128), Tile(1, 128), Tile(1, 64)
# The time for one step along K. Smaller tiles move more bytes for each product.
_COST = {WIDE: 1.0, SQUARE: 0.57, NARROW: 0.38}


@functools.lru_cache(maxsize=4096)
def choose(row_tiles: int, columns: int, sm_count: int, column_scales: bool) -> Tile:
    """Return the tile whose waves end first. Every tile gives the same bits, so the choice is only one of speed."""
    # A scale for each column takes registers that the second pass would need.
    candidates = (SQUARE, NARROW) if column_scales else (WIDE, SQUARE, NARROW)
    return min(candidates, key=lambda tile: cdiv(row_tiles * cdiv(columns, tile.columns), sm_count) * _COST[tile])


def shared_bytes(tile: Tile, stages: int, slabs: int, column_scales: bool, bias: bool) -> int:
    """Return what gemm.cuh lays out."""
    scales = BLOCK + round_up(tile.columns if column_scales else tile.passes, 4)
    stage = (BLOCK + tile.columns) * BLOCK + 4 * scales + 16
    queue, barriers = 96, 32
    return stages * stage + 2 * slabs * _SLAB_BYTES + queue + bias * 4 * tile.columns + barriers


def stages(tile: Tile, slabs: int, column_scales: bool, bias: bool) -> int:
    """Return the most stages that fit beside the epilogue's slabs."""
    counts = range(_MAX_STAGES, 0, -1)
    return next(n for n in counts if shared_bytes(tile, n, slabs, column_scales, bias) <= SHARED_BYTES)


class Caching(NamedTuple):
    """How an operand passes through L2, as in `Operand` of loader.cuh."""

    streamed: bool
    turns: int


def caching(row_tiles: int, column_tiles: int, sm_count: int) -> tuple[Caching, Caching]:
    """Return how A and B should pass through L2, given the tiles of one group or matrix."""
    if row_tiles == 1:
        return Caching(False, 0), Caching(True, 0)
    share_b = min(row_tiles, BAND)
    share_a = max(min(column_tiles, sm_count // share_b), 1)
    return Caching(False, 1 << share_a.bit_length() - 1), Caching(False, 1 << share_b.bit_length() - 1)
