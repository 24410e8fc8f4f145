"""Where groups of rows lie, worked out on the device from their sizes or from each token's experts."""

from typing import Any, NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import Array, round_up, small
from octavo.hopper.kernel import Kernel
from octavo.hopper.program import Context

_THREADS = 1024
# Every CTA of the sort adds up the counts of all chunks, so their number must not grow with the tokens.
_MAX_CHUNKS = 128

PLAN = Kernel("plan_groups", "groups.cuh", "PlanGroups", _THREADS)
COUNT = Kernel("count_slots", "sort.cuh", "CountSlots", _THREADS)
PLACE = Kernel("place_slots", "sort.cuh", "PlaceSlots", _THREADS)


class Groups(NamedTuple):
    """`number` groups in `rows` rows. groups.cuh describes the table."""

    table: Array
    number: int
    rows: int

    @property
    def blocks(self) -> int:
        """A bound on the row blocks of all groups."""
        return self.rows // BLOCK + self.number

    @property
    def guard(self) -> int:
        return self.table.pointer + 4


class Order(NamedTuple):
    """Rows in the order of their experts. A slot is one of a token's `top_k` choices."""

    top_k: int
    row_of_slot: Array
    slot_of_row: Array
    token_of_row: Array


class Routing(NamedTuple):
    groups: Groups
    row_weights: Array | None
    order: Order | None = None
    """None if the tokens are the rows."""


def fields(groups: Groups | None) -> dict[str, Any] | None:
    """Return the kernels' `Groups`."""
    return groups and {"table": groups.table, "count": groups.number, "rows": groups.rows}


def _allocate(context: Context, count: int, rows: int) -> Groups:
    header, spans, blocks = 4, 4 * (count + 1), 4 * (rows // BLOCK + count + 1)
    return Groups(context.empty((header + spans + blocks + count,), "i32"), count, rows)


def plan(context: Context, sizes: Array, rows: int, *expected: Array | None) -> Groups:
    """Lay out groups of `sizes`. Bad ones give NaN, and so do GEMMs and sums if one of up to two `expected` differs."""
    groups = _allocate(context, sizes.shape[0], rows)
    context.launch(
        PLAN, 1, dict(groups=fields(groups), sizes=small(sizes), expected=[*map(small, filter(None, expected))])
    )
    return groups


def sort(context: Context, expert_ids: Array, expert_weights: Array, experts: int, used: int | None = None) -> Routing:
    """Sort the slots [T, k] by expert, stably. If at most `used` are experts', there are only so many rows."""
    tokens, top_k = expert_ids.shape
    slots = tokens * top_k
    groups = _allocate(context, experts, slots)
    chunk_slots = round_up(cdiv(slots, _MAX_CHUNKS), _THREADS)
    chunks = cdiv(slots, chunk_slots)
    counts, maps = context.empty((chunks, experts + 1), "i32"), context.empty((3, slots), "i32")
    order = Order(top_k, *[maps.view((slots,), (1,), i * slots) for i in range(3)])
    weights = context.empty((slots,), "f32")
    arguments = dict(
        groups=fields(groups), ids=small(expert_ids), weights=small(expert_weights), counts=counts,
        weight_of_row=weights, chunk_slots=chunk_slots, chunks=chunks, **order._asdict(),
    )  # fmt: skip
    context.launch(COUNT, chunks, arguments)
    context.launch(PLACE, chunks + 1, arguments)
    if used is not None:
        # The sizes are the second field of each span.
        groups = plan(context, groups.table.view((experts,), (4,), 5), used)
    return Routing(groups, weights, order)
