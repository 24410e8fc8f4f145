"""Which of a rank's tokens go to which ranks, and how the ranks tell each other.

A token travels to a rank once, as one *row*. A rank's tokens are cut into chunks, and its rows lie in the order of
their chunk, their rank and their token.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch import checks, host
from octavo.torch.ops import arguments
from octavo.torch.ops.permute.api import unpermute
from octavo.torch.ops.permute.plan import Permutation, sort_tokens

MAX_CHUNKS = 8


class Needs(NamedTuple):
    """What decides a call's collectives, beside its sizes. Each dtype is an index, and each field fits two bits."""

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

    def code(self) -> int:
        return sum(value << 2 * index for index, value in enumerate(self))

    @classmethod
    @functools.lru_cache(maxsize=16)
    def joint(cls, codes: tuple[int, ...]) -> "Needs":
        """Return what all ranks do, given each one's code, or raise on all."""
        ranks = [cls._make(code >> 2 * index & 3 for index in range(len(cls._fields))) for code in codes]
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
        return unpermute(copies, Permutation(self.lines, *self))


def by_copy(places: Tensor, copies: int, values: Tensor, padding: int = 0) -> Tensor:
    """Lay out a value for each place as the copies are. Places with no copy write past the end."""
    return values.new_full((copies + 1,), padding).index_put_((places,), values)[:-1]


def numbered(wanted: Tensor) -> Tensor:
    """Count the true elements from zero, and give the others -1."""
    return (wanted.flatten().cumsum(0).view(wanted.shape) * wanted).sub_(1)


class Route(NamedTuple):
    """What the hosts have told each other.

    Attributes:
        sent, received: for each chunk, how many rows go to each rank, and come from each.
        slots: for each chunk, how many of the slots in the rows that come are this rank's, at most.
        top_k: the largest that any rank has.
    """

    group: dist.ProcessGroup
    sent: list[list[int]]
    received: list[list[int]]
    slots: list[int]
    top_k: int
    needs: Needs


class Sorted(NamedTuple):
    """A rank's rows, before the host knows how many they are.

    Attributes:
        ids: [T, k], with -1 for a slot that is not sent.
        lost: with a capacity, which tokens have a slot that did not fit.
        route: returns the `Route`. Without a capacity it waits for the device, but not for work queued since.
    """

    order: Order
    ids: Tensor
    lost: Tensor | None
    route: Callable[[], Route]


def sort(group: dist.ProcessGroup, ids: Tensor, share: int, chunks: int, needs: Needs) -> Sorted:
    """Sort the tokens for ranks that each have a `share` of the experts, and start to tell them the sizes."""
    ranks, (tokens, top_k) = group.size(), ids.shape
    ids, size = ids.clamp(-1, share * ranks), cdiv(tokens, chunks)
    slots = _slots(ids // share, ranks, chunks * size).view(chunks, size, ranks).mT
    visits = slots > 0
    places = numbered(visits).mT.reshape(chunks * size, ranks)[:tokens]
    # For each rank: three facts in one number, then each chunk's rows and slots.
    sizes = ids.new_full((2, ranks, 1 + 2 * MAX_CHUNKS), needs.code() << 32 | top_k << 8 | chunks, dtype=torch.int64)
    sizes[0, :, 1 : 1 + 2 * chunks] = torch.stack([visits.sum(2), slots.sum(2)], 1).flatten(0, 1).mT
    dist.all_to_all_single(sizes[1], sizes[0], group=group)
    copy, copied = sizes.to("cpu", non_blocking=sizes.is_cuda), torch.cuda.Event() if sizes.is_cuda else None
    if copied is not None:
        copied.record(torch.cuda.current_stream(sizes.device))

    def route() -> Route:
        if copied is not None:
            copied.synchronize()
        mine, told = copy.tolist()
        facts = [each[0] for each in told]

        def by_chunk(messages: list[list[int]], first: int) -> list[list[int]]:
            most = max(fact & 255 for fact in facts)
            return [[each[first + 2 * at] if at < each[0] & 255 else 0 for each in messages] for at in range(most)]

        widest, joint = max(fact >> 8 & 2**24 - 1 for fact in facts), Needs.joint(tuple(fact >> 32 for fact in facts))
        return Route(group, by_chunk(mine, 1), by_chunk(told, 1), [*map(sum, by_chunk(told, 2))], widest, joint)

    return Sorted(Order.of(places, tokens * min(top_k, ranks)), ids, None, route)


def sort_within(group: dist.ProcessGroup, ids: Tensor, share: int, capacity: int, needs: Needs) -> Sorted:
    """`sort`, in one chunk that has the same room for each rank, so that no size is read from the device."""
    ranks, (tokens, top_k) = group.size(), ids.shape
    room, owners = min(capacity, tokens), ids // share
    fits = sort_tokens(owners, ranks, capacity=capacity).destinations >= 0
    lost = ((owners >= 0) & (owners < ranks) & ~fits).any(1)
    # A GPU scans quickly only along the last axis.
    visits = (_slots(torch.where(fits, owners, -1), ranks, tokens) > 0).mT.contiguous()
    places = torch.where(visits, visits.cumsum(1) + (torch.arange(ranks, device=ids.device) * room - 1)[:, None], -1)
    told = host.exchange(group, [room, min(capacity, tokens * top_k), top_k, needs.code()])
    received, slots, widths, codes = zip(*told, strict=True)
    route = Route(group, [[room] * ranks], [list(received)], [sum(slots)], max(widths), Needs.joint(codes))
    return Sorted(Order.of(places.mT, ranks * room), torch.where(fits, ids, -1), lost, lambda: route)


def _slots(owners: Tensor, ranks: int, lines: int) -> Tensor:
    """Return [lines, ranks], how many of each token's `owners`, from -1 to `ranks`, are each rank."""
    counts = owners.new_zeros((lines, ranks + 2), dtype=torch.int32)
    return counts.scatter_add_(1, owners.long() + 1, counts.new_ones(owners.shape))[:, 1:-1]
