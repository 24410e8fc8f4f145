"""How tokens reach the ranks that have their experts, and how results come back.

A row travels with its token's ids and weights. Its rank adds up the results of the slots that are its own, and sends
that back. Chunks travel while the experts work on others, so in each pass one node starts a journey, and another waits:

    _Depart -> for each chunk (_Arrive -> the experts -> _Leave) -> _Return

The nodes pass empty tickets, and find what travels in their `_Traffic`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import Format, cdiv
from octavo.torch import autograd
from octavo.torch.distributed import chunks
from octavo.torch.distributed.parallel import travel
from octavo.torch.distributed.parallel.routes import Order, Route, Sorted, by_copy, numbered
from octavo.torch.ops.moe.layer import Sparse
from octavo.torch.ops.permute.reference import take
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized, assemble, is_odd, restack

# The experts of a chunk: from its copies, their ids and weights, and the copies' quantised form if they came in one.
Experts = Callable[[Tensor, Tensor, Tensor, Quantized | None], Tensor]


class Cargo(NamedTuple):
    """Rows as they travel: their `data`, and as int32 words in `notes`, any scales and then anything else."""

    data: Tensor
    notes: Tensor | None
    dtype: torch.dtype
    # The rows' format, the dtypes of their data and scales, and how many scales each has.
    layout: tuple[Format, torch.dtype, torch.dtype, int] | None

    @classmethod
    def of(cls, x: Tensor, format: Format | None, order: Order, *notes: Tensor) -> "Cargo":
        data, layout = x, None
        if format is not None:
            q = quantize(x, format)
            data, layout = chunks.raw(q.data), (format, q.data.dtype, q.scales.dtype, q.scales.shape[1])
            notes = _words(q.scales), *notes
        joined = torch.cat(notes, 1).index_select(0, order.lines) if notes else None
        return cls(data.index_select(0, order.lines), joined, x.dtype, layout)

    def rows(self, width: int) -> Any:
        if self.layout is None or self.notes is None:
            return self.data
        format, of_data, of_scales, count = self.layout
        scales, odd = self.notes.view(of_scales)[:, :count], is_odd(format, width)
        return assemble(self.data.view(of_data), scales, None, None, format, -1, self.dtype, odd=odd)


def load(x: Tensor, weights: Tensor, rows: Sorted, format: Format | None, top_k: int) -> Cargo:
    """Return the rows of x, with `top_k` ids and fp32 weights."""
    ids, bits = rows.ids.int(), weights.detach().view(torch.int32)
    if more := top_k - ids.shape[1]:
        ids, bits = F.pad(ids, (0, more), value=-1), F.pad(bits, (0, more))
    cargo = Cargo.of(x.detach(), format, rows.order, ids, bits)
    if rows.lost is not None and cargo.notes is not None:
        # Under a capacity, padding travels too.
        padding = by_copy(rows.order.places, len(cargo.data), ids.new_zeros(()), 1).bool()
        cargo.notes[:, cargo.notes.shape[1] - 2 * top_k :][:, :top_k].masked_fill_(padding[:, None], -1)
    return cargo


def _words(scales: Tensor) -> Tensor:
    if scales.itemsize == 4:
        return scales.view(torch.int32)
    words = scales.new_zeros((len(scales), cdiv(scales.shape[1], 4)), dtype=torch.int32)
    words.view(scales.dtype)[:, : scales.shape[1]] = scales
    return words


class _Traffic:
    """What is on its way, in one pass of one call."""

    def __init__(self, route: Route) -> None:
        self.route, self.spans = route, chunks.spans([*map(sum, route.sent)])
        self._coming: dict[int, tuple[Cargo, list[Any]]] = {}
        self._back: dict[str, Tensor] = {}
        self._works: list[Any] = []

    def send(self, cargo: Cargo, chunk: int) -> None:
        group, sent, received = self.route.group, self.route.sent[chunk], self.route.received[chunk]
        parts = [part for part in cargo[:2] if isinstance(part, Tensor)]
        outs = [part.new_empty(sum(received), part.shape[1]) for part in parts]
        works = [
            dist.all_to_all_single(out, part[self.spans[chunk]], received, sent, group, async_op=True)
            for out, part in zip(outs, parts, strict=True)
        ]
        self._coming[chunk] = cargo._replace(data=outs[0], notes=outs[1] if outs[1:] else None), works

    def receive(self, chunk: int) -> Cargo:
        cargo, works = self._coming.pop(chunk)
        for work in works:
            work.wait()
        return cargo

    def send_back(self, name: str, rows: Tensor, chunk: int) -> None:
        if name not in self._back:
            self._back[name] = rows.new_empty(self.spans[-1].stop, rows.shape[1])
        out, sizes = self._back[name][self.spans[chunk]], (self.route.sent[chunk], self.route.received[chunk])
        self._works.append(dist.all_to_all_single(out, rows.contiguous(), *sizes, self.route.group, async_op=True))

    def collect(self, order: Order) -> dict[str, Tensor]:
        """Wait for all that was sent back, and return each token's sum of it."""
        while self._works:
            self._works.pop().wait()
        back, self._back = self._back, {}
        return {name: order.sum(rows) for name, rows in back.items()}


class Journey(NamedTuple):
    """One call's way to the experts and back.

    Attributes:
        first, share: this rank's block of the experts.
        unread: whether the experts read only the quantised rows, if those come.
        sparse: whether they then take no memory for unused slots. If not, each used slot gets a copy of its row.
        for_dy: the format in which the results' gradient travels.
    """

    route: Route
    order: Order
    first: int
    share: int
    unread: bool
    sparse: bool
    for_dy: Format | None

    def make(self, x: Tensor, weights: Tensor, anchor: Tensor, cargo: list[Cargo], experts: Experts) -> Tensor:
        """Return each token's result. The one `cargo` is taken out of its list, to be freed once it has gone."""
        traffic, tickets = _Traffic(self.route), []
        order = self.order._replace(lines=self.order.lines[: traffic.spans[-1].stop])
        for chunk in range(len(traffic.spans)):
            traffic.send(cargo[0], chunk)
        cargo.clear()
        ticket = _Depart.apply(x, weights, anchor, traffic, order)
        for chunk in range(len(traffic.spans)):
            rows, ids, row_weights, slots = self._unload(traffic.receive(chunk), x.shape[1], self.route.slots[chunk])
            q = rows if isinstance(rows, Quantized) else None
            if q is not None:
                rows = x.new_full((), math.nan).expand(q.shape) if self.unread else travel.values(q, q.dtype)
            rows, row_weights = _Arrive.apply(ticket, [rows, row_weights], traffic, chunk, slots)
            tickets.append(_Leave.apply(experts(rows, ids, row_weights, q), traffic, chunk, slots))
        y: Tensor = _Return.apply(traffic, order, self.for_dy, *tickets)
        return y

    def _unload(self, cargo: Cargo, width: int, count: int) -> tuple[Any, Tensor, Tensor, Order | None]:
        """Return the copies, their ids by this rank's own numbers, their weights, and any order of the copies."""
        rows, top_k, notes = cargo.rows(width), self.route.top_k, cargo.notes
        assert notes is not None
        ids, bits = notes[:, notes.shape[1] - 2 * top_k :].tensor_split(2, 1)
        ids, weights = ids - self.first, bits.view(torch.float32)
        if self.sparse and isinstance(rows, Quantized):
            return Sparse.of(rows, count), ids, weights, None
        if count == ids.numel():
            return rows, ids, weights, None
        slots = Order.of(numbered((ids >= 0) & (ids < self.share)), count)
        copies = restack(rows, lambda part: chunks.raw(part).index_select(0, slots.lines).view(part.dtype))
        ids, weights = by_copy(slots.places, count, ids, -1), by_copy(slots.places, count, weights)
        return copies, ids[:, None], weights[:, None], slots


def _saved(ctx: Any) -> Any:
    return Order(*parts) if (parts := ctx.saved_tensors) else None


class _Depart(autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, anchor: Tensor, traffic: _Traffic, order: Order) -> Tensor:
        ctx.traffic, ctx.top_k = traffic, weights.shape[1]
        ctx.save_for_backward(*order)
        return x.new_empty(0)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # A slot's gradient comes from one rank, and the others add zeros.
        sums = ctx.traffic.collect(_saved(ctx))
        return sums.get("dx"), sums["ds"][:, : ctx.top_k] if "ds" in sums else None, None, None, None


class _Arrive(autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, came: list[Tensor], traffic: _Traffic, chunk: int, slots: Any) -> Any:
        ctx.traffic, ctx.chunk, needs = traffic, chunk, traffic.route.needs
        ctx.save_for_backward(*slots or ())
        rows, weights = [each.detach() for each in came]
        ctx.mark_non_differentiable(*[each for each, need in ((rows, needs.x), (weights, needs.weights)) if not need])
        return rows, weights

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dcopies: Tensor, dweights: Tensor) -> tuple[Tensor | None, ...]:
        traffic, slots = ctx.traffic, _saved(ctx)
        if traffic.route.needs.x:
            traffic.send_back("dx", dcopies if slots is None else slots.sum(dcopies), ctx.chunk)
        if traffic.route.needs.weights:
            traffic.send_back("ds", dweights if slots is None else take(dweights[:, 0], slots.places), ctx.chunk)
        return dcopies.new_empty(0), *[None] * 4


class _Leave(autograd.Function):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, traffic: _Traffic, chunk: int, slots: Order | None) -> Tensor:
        ctx.traffic, ctx.chunk, ctx.width = traffic, chunk, copies.shape[1]
        ctx.save_for_backward(*slots or ())
        traffic.send_back("y", copies if slots is None else slots.sum(copies), chunk)
        return copies.new_empty(0)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        slots, rows = _saved(ctx), ctx.traffic.receive(ctx.chunk).rows(ctx.width)
        dy = rows if isinstance(rows, Tensor) else travel.values(rows, rows.dtype)
        return dy if slots is None else dy.index_select(0, slots.lines), None, None, None


class _Return(autograd.Function):
    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, order: Order, format: Format | None, *tickets: Tensor) -> Tensor:
        ctx.traffic, ctx.format = traffic, format
        ctx.save_for_backward(*order)
        return traffic.collect(order)["y"]

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cargo, count = Cargo.of(dy, ctx.format, _saved(ctx)), len(ctx.traffic.spans)
        # Autograd takes the last chunk first.
        for chunk in reversed(range(count)):
            ctx.traffic.send(cargo, chunk)
        return None, None, None, *[dy.new_empty(0)] * count
