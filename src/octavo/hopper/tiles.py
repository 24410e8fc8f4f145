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
_SHORT_SUM = 16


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
def choose(
    row_tiles: int, columns: int, steps: int, sm_count: int, column_scales: bool, adding: bool, mn_major: bool = False
) -> Tile:
    """Return the tile whose waves end first, given the likely `steps` along K. Every tile gives the same bits."""
    # A scale for each column takes the registers of the second pass. And a short sum added into fp32 is bound by its
    # output, which a wide tile cannot stage all at once.
    candidates = (SQUARE, NARROW) if column_scales or (adding and steps <= _SHORT_SUM) else (WIDE, SQUARE, NARROW)
    # Each half of a B that is MN-major is at least one box of 64 columns.
    return min(
        candidates[:-1] if mn_major else candidates,
        key=lambda tile: cdiv(row_tiles * cdiv(columns, tile.columns), sm_count) * _COST[tile],
    )


def ahead(steps: int, columns: int) -> int:
    """Return how many tiles a cluster of a dense GEMM takes early. Fewer share out better, but a claim takes time."""
    return 1 if steps * columns >= _SHORT_SUM * WIDE.columns else 2


def shared_bytes(tile: Tile, stages: int, slabs: int, scales: str, bias: bool) -> int:
    """Return what gemm.cuh lays out. `scales` is one of the loader's `Scales`."""
    staged = (
        0 if scales == "WHOLE_AXIS" else BLOCK + round_up(tile.columns if scales == "BY_COLUMN" else tile.passes, 4)
    )
    stage = (BLOCK + tile.columns) * BLOCK + 4 * staged + 16
    vectors = bias * tile.columns + (scales == "WHOLE_AXIS") * (tile.columns + BLOCK + 4)
    queue, barriers = 96, 32
    return stages * stage + 2 * slabs * _SLAB_BYTES + queue + 4 * vectors + barriers


def stages(tile: Tile, slabs: int, scales: str, bias: bool) -> int:
    """Return the most stages that fit beside the epilogue's slabs."""
    counts = range(_MAX_STAGES, 0, -1)
    return next(n for n in counts if shared_bytes(tile, n, slabs, scales, bias) <= SHARED_BYTES)
