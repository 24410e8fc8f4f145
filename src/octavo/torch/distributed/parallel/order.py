"""Where a rank's rows lie, worked out on the device from its tokens' experts. `routes` says what a row is."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.formats import cdiv
from octavo.hopper import exchange
from octavo.torch import backends, bridge
from octavo.torch.library import is_eager
from octavo.torch.ops.permute.api import BACKENDS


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
        width = copies.shape[1]
        vectors = copies.is_contiguous() and width * copies.itemsize % 16 == 0 and copies.shape[0] < 2**31
        if vectors and on_hopper(copies, self.places) and copies.data_ptr() % 16 == 0:
            out = copies.new_empty(self.places.shape[0], width)
            bridge.launch(exchange.add_up, out, copies, self.places)
            return out
        backend = backends.fused(copies.device, not (copies.numel() and self.places.numel()))
        return BACKENDS[backend].combine(copies, self.places, None)  # type: ignore[no-any-return]


def by_copy(places: Tensor, copies: int, values: Tensor, padding: int = 0) -> Tensor:
    """Lay out a value for each place as the copies are. Places with no copy write past the end."""
    return values.new_full((copies + 1,), padding).index_put_((places,), values)[:-1]


def numbered(wanted: Tensor, first: int = 0) -> Tensor:
    """Count the true elements from `first`, and give the others -1."""
    return wanted.flatten().cumsum(0).view(wanted.shape).add_(first - 1).masked_fill_(~wanted, -1)


def on_hopper(*tensors: Tensor) -> bool:
    """Whether the Hopper kernels can stand in for PyTorch's ops on these, and so spare the host many launches."""
    empty = not all(map(Tensor.numel, tensors))
    return backends.choose(tensors[0].device, empty, plain=True) == "hopper" and is_eager(*tensors)


def lay_out(ids: Tensor, share: int, ranks: int, chunks: int, room: int, most: int) -> tuple[Tensor, Order, Tensor]:
    """Lay out the rows, of which each rank's first go early, while they fit a `room` and have at `most` so many slots.

    Returns:
        The ids as int32, from -1 to `share * ranks`; the rows' order; and sizes [ranks, 1 + later chunks, 2], which are
        the rows and slots that go to each rank, early and then in each chunk.
    """
    (tokens, top_k), late = ids.shape, max(chunks - 1, 1)
    rows = ranks * room + tokens * min(top_k, ranks)
    if on_hopper(ids):
        clamped = ids.new_empty(ids.shape, dtype=torch.int32)
        sizes = ids.new_empty((ranks, 1 + late, 2), dtype=torch.int64)
        order = Order(sizes.new_empty((tokens, ranks)), sizes.new_empty(rows))
        bridge.launch(exchange.lay_out, ids, [clamped, *order, sizes], share, chunks, room, most)
        return clamped, order, sizes

    ids = ids.clamp(-1, share * ranks).int()
    slots = _slots(ids // share, ranks)
    nth, used = torch.stack([slots.sign(), slots]).cumsum(2)
    # What the first chunk leaves of its own tokens joins the second.
    chunk = (torch.arange(tokens, device=ids.device) // (cdiv(tokens, chunks) or 1)).clamp(min=1)
    chunk = chunk * ((nth > room) | (used > most))
    slots = slots * (chunk == torch.arange(1 + late, device=ids.device)[:, None, None])
    visits = slots > 0
    sizes = torch.stack([visits, slots]).sum(3).permute(2, 1, 0).contiguous()
    places = torch.where(visits[0], _in_rooms(nth, room), numbered(visits[1:], ranks * room).amax(0))
    return ids, Order.of(places.mT, rows), sizes


def within_rooms(owners: Tensor, ranks: int, room: int) -> Order:
    """Lay out rows that all fit their ranks' rooms. A slot's owner is from -1 to `ranks`."""
    visits = _slots(owners, ranks) > 0
    return Order.of(torch.where(visits, _in_rooms(visits.cumsum(1), room), -1).mT, ranks * room)


def _in_rooms(nth: Tensor, room: int) -> Tensor:
    """Return the place of each rank's `nth` row [ranks, T], counted from one, where each rank has the same room."""
    return nth + (torch.arange(len(nth), device=nth.device) * room - 1)[:, None]


def _slots(owners: Tensor, ranks: int) -> Tensor:
    """Return [ranks, T], how many of each token's `owners`, from -1 to `ranks`, are each rank.

    The tokens come last, since a GPU scans quickly only along that axis.
    """
    counts = owners.new_zeros((ranks + 2, len(owners)), dtype=torch.int32)
    return counts.scatter_add_(0, owners.mT.long() + 1, counts.new_ones(owners.mT.shape))[1:-1]
