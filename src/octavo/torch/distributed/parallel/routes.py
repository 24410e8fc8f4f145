"""Which of a rank's tokens go to which ranks, and how the ranks tell each other.

A token travels to a rank once, as one *row*. A rank's tokens are cut into chunks, and its rows lie in the order of
their chunk, their rank and their token.

A collective needs its sizes on the host. So the first of several chunks has a fixed size, and padding where rows are
lacking. The device works on it while the host waits for the sizes of the others. Those that are empty on every rank
are dropped. Once the sizes are known, the first chunk's padding need not travel again.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch import checks, host
from octavo.torch.distributed import collectives
from octavo.torch.distributed.parallel.order import Order, lay_out, within_rooms
from octavo.torch.ops import arguments
from octavo.torch.ops.permute.plan import sort_tokens

# The kernels of routes.cuh have the same limit.
MAX_CHUNKS = 8
# In place of a number of chunks: a first that should hold all rows, and a second for any that it does not.
ROOMY = 0
# So many slots cost next to nothing, and cover the chance variation of few tokens.
_SPARE_SLOTS = 256
# A smaller share of padding costs less to send than to leave out.
_LITTLE_PADDING = 1 / 16


class Needs(NamedTuple):
    """What decides a call's collectives, beside its sizes. Each dtype is an index."""

    tokens: bool
    dtype: int
    autocast: int
    grad_mode: bool
    x: bool
    weights: bool
    experts: bool
    decoding: bool

    @classmethod
    def of(cls, x: Tensor, weights: Tensor, trained: bool, decoding: bool) -> "Needs":
        dtype, enabled = checks.FLOATS.index(x.dtype), torch.is_grad_enabled()
        autocast = 1 + checks.FLOATS.index(arguments.output_dtype(x)) if torch.is_autocast_enabled(x.device.type) else 0
        of_x, of_weights, of_experts = (enabled and each for each in (x.requires_grad, weights.requires_grad, trained))
        return cls(len(x) > 0, dtype, autocast, enabled, of_x, of_weights, of_experts, decoding)

    @classmethod
    @functools.lru_cache(maxsize=16)
    def joint(cls, ranks: tuple["Needs", ...]) -> "Needs":
        """Return what all ranks do, given each one's needs, or raise on all."""
        x, weights, experts = (any(getattr(rank, name) for rank in ranks) for name in ("x", "weights", "experts"))
        first = next((rank for rank in ranks if rank.tokens), ranks[0])
        host.same([f"x in {checks.FLOATS[(rank if rank.tokens else first).dtype]}" for rank in ranks])
        host.same([f"autocast to {(None, *checks.FLOATS)[rank.autocast]}" for rank in ranks])
        if x or weights or experts:
            host.same([f"gradients {'on' if rank.grad_mode else 'off'}" for rank in ranks])
            host.same([f"{'trained' if rank.experts else 'frozen'} experts" for rank in ranks])
        return first._replace(x=x, weights=weights, decoding=all(rank.decoding for rank in ranks))


class Terms(NamedTuple):
    """What the hosts tell each other before a call, for which no device is waited for.

    Attributes:
        shapes: each rank's T and k.
        capacities: each rank's, or None for all.
        chunks, top_k: the largest that any rank has.
    """

    group: dist.ProcessGroup
    shapes: tuple[list[int], ...]
    capacities: tuple[Any, ...]
    chunks: int
    top_k: int
    needs: Needs

    @classmethod
    def of(cls, group: dist.ProcessGroup, ids: Tensor, capacity: int | None, chunks: int, needs: Needs) -> "Terms":
        told = host.exchange(group, [ids.shape, capacity, chunks, needs])
        shapes, capacities, counts, wishes = zip(*told, strict=True)
        host.same(["no capacity" if each is None else "a capacity" for each in capacities])
        joint = Needs.joint(tuple(map(Needs._make, wishes)))
        return cls(group, shapes, capacities, max(counts), max(top_k for _, top_k in shapes), joint)


class Chunk(NamedTuple):
    """How many rows go to each rank and come from each, and at most how many of the latter's slots are this rank's.

    Attributes:
        real: how many of the rows sent and received are no padding, if only those are to travel.
    """

    sent: list[int]
    received: list[int]
    slots: int
    real: tuple[list[int], list[int]] | None = None


class Route(NamedTuple):
    """A rank's rows.

    Attributes:
        ids: int32 [T, k], with -1 for a slot that is not sent.
        lost: with a capacity, which tokens have a slot that did not fit.
        first: the chunk of fixed size, if there is one.
        chunks: returns all the chunks. It waits for the device, but not for work queued since.
    """

    order: Order
    ids: Tensor
    lost: Tensor | None
    first: Chunk | None
    chunks: Callable[[], list[Chunk]]


def even_rows(tokens: int, top_k: int, ranks: int) -> float:
    """Return how many rows go to each rank under even routing."""
    return tokens * (1 - (1 - 1 / ranks) ** top_k)


def roomy_rows(tokens: int, top_k: int, ranks: int, experts: int) -> int:
    """Return how many rows go to a heavily loaded rank, with three standard deviations for chance."""
    chance = 1 - (1 - heavy_share(ranks, experts)) ** top_k
    return min(math.ceil(tokens * chance + 3 * math.sqrt(tokens * chance * (1 - chance))), tokens)


def heavy_share(ranks: int, experts: int) -> float:
    """Return the share of the slots that a rank has if its load is two standard deviations above the mean.

    An expert's load is taken to have a deviation as large as its mean.
    """
    return min((1 + 2 * math.sqrt((ranks - 1) / max(experts, 1))) / ranks, 1)


def sort(terms: Terms, ids: Tensor, share: int) -> Route:
    """Sort the tokens for ranks that each have a `share` of the experts, and start to tell them the sizes."""
    group, chunks, ranks = terms.group, terms.chunks, terms.group.size()
    first, room = None, (0, 0)
    if chunks != 1:
        rooms = [_room(shape, ranks, share, chunks) for shape in terms.shapes]
        first, room = _fixed(group, rooms), rooms[group.rank()]
    ids, order, own = lay_out(ids, share, ranks, 2 if chunks == ROOMY else chunks, *room)
    sizes = own.new_empty(ranks * ranks, *own.shape[1:])
    collectives.all_gather(sizes, own, group)
    copy, copied = sizes.to("cpu", non_blocking=sizes.is_cuda), torch.cuda.Event() if sizes.is_cuda else None
    if copied is not None:
        copied.record(torch.cuda.current_stream(sizes.device))

    def read() -> list[Chunk]:
        if copied is not None:
            copied.synchronize()
        # By chunk, rows or slots, sender and receiver.
        tables, rank = copy.numpy().reshape(ranks, ranks, -1, 2).transpose(2, 3, 0, 1), group.rank()
        late = [
            Chunk(rows[rank].tolist(), rows[:, rank].tolist(), int(slots[:, rank].sum()))
            for rows, slots in tables[1:]
            if first is None or rows.any()
        ]
        if first is None:
            return late
        early = tables[0, 0]
        padded = early.sum() < (1 - _LITTLE_PADDING) * ranks * sum(first.received)
        return [first._replace(real=(early[rank].tolist(), early[:, rank].tolist())) if padded else first, *late]

    return Route(order, ids, None, first, read)


def sort_within(terms: Terms, ids: Tensor, share: int) -> Route:
    """`sort`, with the chunk of fixed size alone, so that no size is read from the device."""
    group, ranks, owners = terms.group, terms.group.size(), ids // share
    fits = sort_tokens(owners, ranks, capacity=terms.capacities[group.rank()]).destinations >= 0
    lost = ((owners >= 0) & (owners < ranks) & ~fits).any(1)
    limits = zip(terms.capacities, terms.shapes, strict=True)
    first = _fixed(group, [(min(most, tokens), min(most, tokens * top_k)) for most, (tokens, top_k) in limits])
    order = within_rooms(torch.where(fits, owners, -1), ranks, first.sent[0])
    return Route(order, torch.where(fits, ids, -1).int(), lost, first, lambda: [first])


def _room(shape: list[int], ranks: int, share: int, chunks: int) -> tuple[int, int]:
    """Return how many rows and slots the first chunk has for each rank.

    Spare slots cost memory, but with none, the rows would often run out of slots and leave padding to travel.
    """
    tokens, top_k = shape
    if chunks == ROOMY:
        rows = roomy_rows(tokens, top_k, ranks, ranks * share)
        return rows, min(int(tokens * top_k * heavy_share(ranks, ranks * share)) + _SPARE_SLOTS, rows * top_k)
    rows = int(even_rows(tokens, top_k, ranks) / chunks)
    return rows, min(cdiv(17 * tokens * top_k, 16 * ranks * chunks), rows * top_k)


def _fixed(group: dist.ProcessGroup, rooms: list[tuple[int, int]]) -> Chunk:
    """Return the chunk in which each rank sends its own number of rows and slots to every rank."""
    received, slots = zip(*rooms, strict=True)
    return Chunk([received[group.rank()]] * len(rooms), list(received), sum(slots))
