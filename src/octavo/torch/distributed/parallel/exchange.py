"""How tokens reach the ranks that have their experts, and how results come back.

A row travels with its token's ids and weights. Its rank adds up the results of the slots that are its own, and sends
that back. Chunks travel while the experts work on others, so in each pass one node starts a journey, and another waits:

    _Depart -> for each chunk (_Arrive -> the experts -> _Leave) -> _Return

The nodes pass empty tickets, and find what travels in their `_Traffic`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import Format
from octavo.torch import autograd
from octavo.torch.distributed import chunks, collectives
from octavo.torch.distributed.lane import Lane, Wait, no_wait
from octavo.torch.distributed.parallel import travel
from octavo.torch.distributed.parallel.cargo import Cargo, Load
from octavo.torch.distributed.parallel.order import Order, by_copy, numbered
from octavo.torch.distributed.parallel.routes import ROOMY, Chunk, Route, Terms
from octavo.torch.ops.moe.layer import Sparse
from octavo.torch.ops.permute.reference import take
from octavo.torch.quantized import Quantized, restack

# The experts of a chunk: from its copies, their ids and weights, and the copies' quantised form if they came in one.
Experts = Callable[[Tensor, Tensor, Tensor, Quantized | None], Tensor]


# A stream has a pool of memory to itself, so there is one lane for each device.
_lane = functools.cache(Lane)
_NO_LANE = Lane(torch.device("cpu"))


class _Traffic:
    """What is on its way, in one pass of one call."""

    def __init__(self, terms: Terms) -> None:
        self.group, self.needs = terms.group, terms.needs
        # Nothing works beside a roomy chunk's collectives, and on the caller's own stream they cost the host less.
        self.overlaps = terms.chunks != ROOMY
        self.chunks: list[Chunk] = []
        self._coming: dict[int, tuple[Cargo, Wait]] = {}
        self._back: dict[str, Tensor] = {}
        self._waits: list[Wait] = []

    def span(self, chunk: int) -> slice:
        return chunks.spans([sum(each.sent) for each in self.chunks])[chunk]

    def send(self, cargo: Cargo, chunk: int) -> Tensor:
        """Start to exchange a chunk's rows, and return where the others' will lie."""
        (sent, received, _, real), words = self.chunks[chunk], cargo.words
        out = (words.new_empty if real is None else words.new_zeros)(sum(received), words.shape[1])
        self._coming[chunk] = Cargo(out, *cargo[1:]), self._start(out, words, received, sent, real and real[::-1])
        return out

    def receive(self, chunk: int) -> Cargo:
        cargo, wait = self._coming.pop(chunk)
        wait()
        return cargo

    def send_back(self, name: str, rows: Tensor, chunk: int) -> None:
        if name not in self._back:
            self._back[name] = rows.new_empty(self.span(-1).stop, rows.shape[1])
        out, (sent, received, _, real) = self._back[name][self.span(chunk)], self.chunks[chunk]
        self._waits.append(self._start(out, rows.contiguous(), sent, received, real))

    def _start(self, out: Tensor, rows: Tensor, coming: list[int], going: list[int], real: Any) -> Wait:
        """`real` is None, or how many of the rows that come and that go are no padding."""
        if real is None:
            work = dist.all_to_all_single(out, rows, coming, going, self.group, async_op=self.overlaps)
        else:
            parts = _heads(out, coming, real[0]), _heads(rows, going, real[1])
            work = collectives.all_to_all(*parts, self.group, self.overlaps)
        return no_wait if work is None else work.wait

    def collect(self, order: Order) -> dict[str, Tensor]:
        """Wait for all that was sent back, and return each token's sum of it."""
        while self._waits:
            self._waits.pop()()
        back, self._back = self._back, {}
        return {name: order.sum(rows) for name, rows in back.items()}


def _heads(rows: Tensor, rooms: list[int], counts: list[int]) -> list[Tensor]:
    """Return the first rows of each room."""
    sizes = [size for room, count in zip(rooms, counts, strict=True) for size in (count, room - count)]
    return [*rows.detach().split_with_sizes(sizes)[::2]]


class Journey(NamedTuple):
    """One call's way to the experts and back.

    Attributes:
        first, share: this rank's block of the experts.
        unread: whether the experts read only the quantised rows, if those come.
        sparse: whether they then take no memory for unused slots. If not, each used slot gets a copy of its row.
        formats: those in which the tokens and the results' gradient travel.
    """

    terms: Terms
    route: Route
    first: int
    share: int
    unread: bool
    sparse: bool
    formats: tuple[Format | None, Format | None]

    def make(self, x: Tensor, weights: Tensor, anchor: Tensor, prepare: Callable[[], Experts]) -> Tensor:
        """Return each token's result. What `prepare` queues needs no sizes, so it keeps the device busy too."""
        traffic, route, lines = _Traffic(self.terms), self.route, self.route.order.lines
        load, lane = self._load(x, weights), _lane(x.device) if traffic.overlaps else _NO_LANE
        if route.first is not None:
            traffic.chunks.append(route.first)
            traffic.send(load.take(lines[: sum(route.first.sent)], route.order.places), 0)
        if route.lost is None:
            lane.fork()
        experts, ticket = prepare(), _Depart.apply(x, weights, anchor, traffic, route.order)
        nothing = x.new_full((), math.nan)

        def work(chunk: int) -> tuple[Tensor, Order | None]:
            rows, ids, its_weights, slots = self._unload(
                traffic.receive(chunk), x.shape[1], traffic.chunks[chunk].slots
            )
            q = rows if isinstance(rows, Quantized) else None
            if q is not None:
                rows = nothing.expand(q.shape) if self.unread else travel.values(q, q.dtype)
            rows, its_weights = _Arrive.apply(ticket, [rows, its_weights], traffic, chunk, slots)
            return experts(rows, ids, its_weights, q), slots

        done = [work(0)] if traffic.chunks else []
        traffic.chunks = route.chunks()
        # A collective waits for all that its stream has been given, so these leave from another.
        for chunk in range(len(done), len(traffic.chunks)):
            with lane.current():
                coming = traffic.send(load.take(lines[traffic.span(chunk)]), chunk)
            lane.share(*load.tensors, lines, coming)
            del coming
        del load
        tickets = [
            _Leave.apply(*done.pop() if done else work(chunk), traffic, chunk) for chunk in range(len(traffic.chunks))
        ]
        y: Tensor = _Return.apply(traffic, route.order, self.formats[1], *tickets)
        return y

    def _load(self, x: Tensor, weights: Tensor) -> Load:
        """Return the tokens, with as many ids and fp32 weights as any rank has."""
        ids, weights = self.route.ids, weights.detach()
        if more := self.terms.top_k - ids.shape[1]:
            ids, weights = F.pad(ids, (0, more), value=-1), F.pad(weights, (0, more))
        return Load.of(x.detach(), self.formats[0], ids, weights, once=self.terms.chunks in (ROOMY, 1))

    def _unload(self, cargo: Cargo, width: int, count: int) -> tuple[Any, Tensor, Tensor, Order | None]:
        """Return the copies, their ids by this rank's own numbers, their weights, and any order of the copies."""
        rows, ids, weights = cargo.rows(width), cargo.part(-2) - self.first, cargo.part(-1)
        if self.sparse and isinstance(rows, Quantized):
            return Sparse.of(rows, count), ids, weights, None
        if count == ids.numel():
            return rows, ids, weights, None
        slots = Order.of(numbered((ids >= 0) & (ids < self.share)), count)
        copies = restack(rows, lambda part: chunks.raw(part).index_select(0, slots.lines).view(part.dtype))
        ids, weights = by_copy(slots.places, count, ids, -1), by_copy(slots.places, count, weights)
        return copies, ids[:, None], weights[:, None], slots


def _saved(ctx: Any) -> Any:
    # A hook may hand them back with other strides, which the kernels do not read.
    return Order(*map(Tensor.contiguous, parts)) if (parts := ctx.saved_tensors) else None


class _Move(autograd.Function):
    """It only moves rows, so its backward needs none of its inputs."""

    saves_inputs = True


class _Depart(_Move):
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


class _Arrive(_Move):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, came: list[Tensor], traffic: _Traffic, chunk: int, slots: Any) -> Any:
        ctx.traffic, ctx.chunk, needs = traffic, chunk, traffic.needs
        ctx.save_for_backward(*slots or ())
        rows, weights = [each.detach() for each in came]
        ctx.mark_non_differentiable(*[each for each, need in ((rows, needs.x), (weights, needs.weights)) if not need])
        return rows, weights

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dcopies: Tensor, dweights: Tensor) -> tuple[Tensor | None, ...]:
        traffic, slots = ctx.traffic, _saved(ctx)
        if traffic.needs.x:
            traffic.send_back("dx", dcopies if slots is None else slots.sum(dcopies), ctx.chunk)
        if traffic.needs.weights:
            traffic.send_back("ds", dweights if slots is None else take(dweights[:, 0], slots.places), ctx.chunk)
        return dcopies.new_empty(0), *[None] * 4


class _Leave(_Move):
    @staticmethod
    def forward(ctx: Any, copies: Tensor, slots: Order | None, traffic: _Traffic, chunk: int) -> Tensor:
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


class _Return(_Move):
    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, order: Order, format: Format | None, *tickets: Tensor) -> Tensor:
        ctx.traffic, ctx.format = traffic, format
        ctx.save_for_backward(*order)
        return traffic.collect(order)["y"]

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        traffic, lines = ctx.traffic, _saved(ctx).lines
        count = len(traffic.chunks)
        load = Load.of(dy, ctx.format, once=count == 1)
        # Autograd takes the last chunk first.
        for chunk in reversed(range(count)):
            traffic.send(load.take(lines[traffic.span(chunk)]), chunk)
        return None, None, None, *[dy.new_empty(0)] * count
