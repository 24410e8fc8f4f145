"""Which of a rank's tokens go to which ranks, and how the ranks tell each other.

A token travels to a rank once, as one *row*. A rank's tokens are cut into chunks, and its rows lie in the order of
their chunk, their rank and their token.

A collective needs its sizes on the host. So the first of several chunks has a fixed size, and padding where rows are
lacking. The device works on it while the host waits for the sizes of the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch import backends, checks, host
from octavo.torch.ops import arguments
from octavo.torch.ops.permute.api import BACKENDS
from octavo.torch.ops.permute.plan import sort_tokens

MAX_CHUNKS = 8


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


class Order(NamedTuple):
    """Copies of some lines, each of which has n places where it may want one.

    Attributes:
        places: [lines, n], each place's copy, or -1.
        lines: each copy's line. Padding repeats the first, which spares a pass to clear it. No expert reads it.
    """

    places: Tensor
    lines: Tensor

    @classmethod
    def of(cls, places: Tensor, copies: int) -> "Order":
        return cls(
            places.contiguous(), by_copy(places, copies, torch.arange(len(places), device=places.device)[:, None])
        )

    def sum(self, copies: Tensor) -> Tensor:
        backend = backends.fused(copies.device, not (copies.numel() and self.places.numel()))
        return BACKENDS[backend].combine(copies, self.places, None)  # type: ignore[no-any-return]


def by_copy(places: Tensor, copies: int, values: Tensor, padding: int = 0) -> Tensor:
    """Lay out a value for each place as the copies are. Places with no copy write past the end."""
    return values.new_full((copies + 1,), padding).index_put_((places,), values)[:-1]


def numbered(wanted: Tensor, first: int = 0) -> Tensor:
    """Count the true elements from `first`, and give the others -1."""
    return wanted.flatten().cumsum(0).view(wanted.shape).add_(first - 1).masked_fill_(~wanted, -1)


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
    """How many rows go to each rank and come from each, and at most how many of the latter's slots are this rank's."""

    sent: list[int]
    received: list[int]
    slots: int


class Route(NamedTuple):
    """A rank's rows.

    Attributes:
        ids: [T, k], with -1 for a slot that is not sent.
        lost: with a capacity, which tokens have a slot that did not fit.
        first: the chunk of fixed size, if there is one.
        others: returns the other chunks. It waits for the device, but not for work queued since.
    """

    order: Order
    ids: Tensor
    lost: Tensor | None
    first: Chunk | None
    others: Callable[[], list[Chunk]]


def even_rows(tokens: int, top_k: int, ranks: int) -> float:
    """Return how many rows go to each rank under even routing."""
    return tokens * (1 - (1 - 1 / ranks) ** top_k)


def sort(terms: Terms, ids: Tensor, share: int) -> Route:
    """Sort the tokens for ranks that each have a `share` of the experts, and start to tell them the sizes."""
    group, chunks, ranks, (tokens, top_k) = terms.group, terms.chunks, terms.group.size(), ids.shape
    ids, first, room = ids.clamp(-1, share * ranks), None, 0
    slots = _slots(ids // share, ranks)
    if chunks > 1:
        rooms = [_room(shape, ranks, chunks) for shape in terms.shapes]
        first, (room, most) = _fixed(group, rooms), rooms[group.rank()]
        nth, used = torch.stack([slots.sign(), slots]).cumsum(2)
        early = (slots > 0) & (nth <= room) & (used <= most)
        slots = slots.masked_fill(early, 0)
    slots = slots[None]
    if chunks > 2:
        # What the first chunk leaves of its own tokens joins the second.
        chunk = (torch.arange(tokens, device=ids.device) // (cdiv(tokens, chunks) or 1)).clamp(min=1)
        slots = slots * (chunk == torch.arange(1, chunks, device=ids.device)[:, None, None])
    visits = slots > 0

    mine = torch.stack([visits, slots]).sum(3).permute(2, 1, 0)
    sizes = mine.expand(2, *mine.shape).contiguous()
    dist.all_to_all_single(sizes[1], sizes[0], group=group)
    copy, copied = sizes.to("cpu", non_blocking=sizes.is_cuda), torch.cuda.Event() if sizes.is_cuda else None
    if copied is not None:
        copied.record(torch.cuda.current_stream(sizes.device))

    def others() -> list[Chunk]:
        if copied is not None:
            copied.synchronize()
        by_chunk = copy.permute(2, 0, 3, 1).tolist()
        return [Chunk(sent, received, sum(theirs)) for (sent, _), (received, theirs) in by_chunk]

    places = numbered(visits, ranks * room).amax(0)
    if first is not None:
        places = torch.where(early, _in_rooms(nth, room), places)
    return Route(Order.of(places.mT, ranks * room + tokens * min(top_k, ranks)), ids, None, first, others)


def sort_within(terms: Terms, ids: Tensor, share: int) -> Route:
    """`sort`, with the chunk of fixed size alone, so that no size is read from the device."""
    group, ranks, owners = terms.group, terms.group.size(), ids // share
    fits = sort_tokens(owners, ranks, capacity=terms.capacities[group.rank()]).destinations >= 0
    lost = ((owners >= 0) & (owners < ranks) & ~fits).any(1)
    limits = zip(terms.capacities, terms.shapes, strict=True)
    first = _fixed(group, [(min(most, tokens), min(most, tokens * top_k)) for most, (tokens, top_k) in limits])
    visits = _slots(torch.where(fits, owners, -1), ranks) > 0
    places = torch.where(visits, _in_rooms(visits.cumsum(1), first.sent[0]), -1)
    return Route(Order.of(places.mT, sum(first.sent)), torch.where(fits, ids, -1), lost, first, list)


def _room(shape: list[int], ranks: int, chunks: int) -> tuple[int, int]:
    """Return how many rows and slots the first chunk has for each rank.

    Spare slots cost memory, but with none, the rows would often run out of slots and leave padding to travel.
    """
    tokens, top_k = shape
    rows = int(even_rows(tokens, top_k, ranks) / chunks)
    return rows, min(cdiv(17 * tokens * top_k, 16 * ranks * chunks), rows * top_k)


def _fixed(group: dist.ProcessGroup, rooms: list[tuple[int, int]]) -> Chunk:
    """Return the chunk in which each rank sends its own number of rows and slots to every rank."""
    received, slots = zip(*rooms, strict=True)
    return Chunk([received[group.rank()]] * len(rooms), list(received), sum(slots))


def _in_rooms(nth: Tensor, room: int) -> Tensor:
    """Return the place of each rank's `nth` row [ranks, T], counted from one, where each rank has the same room."""
    return nth + (torch.arange(len(nth), device=nth.device) * room - 1)[:, None]


def _slots(owners: Tensor, ranks: int) -> Tensor:
    """Return [ranks, T], how many of each token's `owners`, from -1 to `ranks`, are each rank.

    The tokens come last, since a GPU scans quickly only along that axis.
    """
    counts = owners.new_zeros((ranks + 2, len(owners)), dtype=torch.int32)
    return counts.scatter_add_(0, owners.mT.long() + 1, counts.new_ones(owners.mT.shape))[1:-1]
