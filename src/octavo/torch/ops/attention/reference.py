"""The definition of attention, in fp32. It takes a few queries at a time, and backward computes their weights again."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.torch import autograd, groups
from octavo.torch.library import Grads, opaque
from octavo.torch.ops import arguments
from octavo.torch.ops.attention.problem import Problem, cleared, spans
from octavo.torch.ops.quantize.api import draw_seed
from octavo.torch.ops.quantize.stochastic import noise

# The most queries and scores of a chunk. A GPU needs large chunks to hide its launches.
ROWS, CPU_SCORES, GPU_SCORES = 256, 1 << 22, 1 << 26


class _Terms(NamedTuple):
    """All that the weights depend on but q and k."""

    bias: Tensor | None
    sinks: Tensor | None
    runs: Tensor
    mask: Tensor | None
    slopes: Tensor | None
    seed: Tensor | None
    scale: float
    dropout: float
    cap: float


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    q, k, v = cleared(q, problem, keys=False), cleared(k, problem, keys=True), cleared(v, problem, keys=True)
    seed = draw_seed(None, q.device) if problem.dropout else None
    fixed = torch.stack(spans(q, k, problem)), problem.mask, problem.slopes, seed
    # q, k and v may be one tensor, which a compiler does not let into an autograd function twice.
    trained = q, k.view_as(k), v.view_as(v), problem.bias, problem.sinks
    y = _Attention.apply(*trained, *fixed, problem.scale, problem.dropout, problem.cap)
    return cleared(y, problem, keys=False)


class _Attention(autograd.Function):
    saves_inputs = True

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        ctx.save_for_backward(*args[:-3])
        ctx.numbers = args[-3:]
        return _forward(args[0], args[1], args[2], _Terms(*args[3:]))

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        grads = tuple([saved[index].dtype if ctx.needs_input_grad[index] else None for index in range(5)])
        q, k, v, *others = saved
        return *arguments.spread(_backward(dy, grads, q, k, v, _Terms(*others, *ctx.numbers)), grads), *[None] * 7

    @staticmethod
    def formula(ctx: Any, dy: Tensor) -> autograd.Gradients:
        saved = ctx.saved_tensors
        return autograd.pullback(lambda *trained: _whole(*trained, *saved[5:], *ctx.numbers), saved[:5], dy.float())


def _whole(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, *fixed: Any) -> Tensor:
    """`_forward` in fp32, on all the scores at once. Autograd can follow it."""
    runs, mask, slopes, seed, scale, dropout, cap = fixed
    if not k.shape[2]:
        return q.new_zeros(*q.shape[:3], v.shape[3], dtype=torch.float32)
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    (start, stop, place), columns = runs[:, :, None, :, None], torch.arange(k.shape[2], device=q.device)
    scores, hidden = _by_head(q, k.mT) * scale, (columns < start) | (columns >= stop)
    if cap:
        scores = cap * torch.tanh(scores / cap)
    if bias is not None:
        scores = scores + bias
    if slopes is not None:
        scores = scores - slopes[:, None, None] * (place - columns).abs()
    scores = scores.masked_fill(hidden if mask is None else hidden | mask, -torch.inf)
    # A row that sees nothing gives all its weight to a sink.
    sink = torch.where((scores == -torch.inf).all(-1, keepdim=True), 0, -torch.inf)
    sink = sink if sinks is None else torch.where(sink == 0, 0, sinks.float()[:, None, None])
    weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    if seed is not None:
        weights = weights * _kept(seed, dropout, q, slice(0, q.shape[2]), columns)
    return _by_head(weights, v).transpose(1, 2)


class _Chunk(NamedTuple):
    rows: slice
    keys: slice
    weights: Tensor  # [B, heads, rows, keys]
    sunk: Tensor  # the sink's weight, [B, heads, rows, 1]
    kept: Tensor | None  # dropout's factor for each weight
    bends: Tensor | None  # the cap's derivative at each score


def _chunks(q: Tensor, k: Tensor, terms: _Terms) -> Iterator[_Chunk]:
    """Yield the softmax of each chunk of queries that sees a key. q and k are fp32 [B, heads, S, D]."""
    bias, sinks, runs, mask, slopes, seed, scale, dropout, cap = terms
    (batch, heads, queries, _), length, device = q.shape, k.shape[2], q.device
    if not batch * heads * length:
        return
    step = min(max((GPU_SCORES if q.is_cuda else CPU_SCORES) // (batch * heads * length), 1), ROWS)
    sink = q.new_full((), -torch.inf) if sinks is None else sinks.float()[:, None, None]
    for first in range(0, queries, step):
        rows, keys = slice(first, min(first + step, queries)), slice(0, length)
        start, stop, place = runs[:, :, None, rows, None]
        if groups.readable(runs):
            seeing = start < stop
            if not seeing.any():
                continue
            keys = slice(int(start[seeing].min()), int(stop[seeing].max()))
        columns = torch.arange(keys.start, keys.stop, device=device)
        scores = _by_head(q[:, :, rows], k[:, :, keys].mT).mul_(scale)
        bends = None
        if cap:
            bends = 1 - scores.div_(cap).tanh_().square()
            scores *= cap
        if bias is not None:
            scores += _part(bias, rows, keys)
        if slopes is not None:
            scores -= slopes[:, None, None] * (place - columns).abs()
        scores.masked_fill_((columns < start) | (columns >= stop), -torch.inf)
        if mask is not None:
            scores.masked_fill_(_part(mask, rows, keys), -torch.inf)
        top = scores.amax(-1, keepdim=True).maximum(sink)
        top.masked_fill_(top == -torch.inf, 0)
        weights, sunk = scores.sub_(top).exp_(), (sink - top).exp()
        # The largest term is 1, so this changes only a row that sees nothing.
        total = (weights.sum(-1, keepdim=True) + sunk).clamp(min=1)
        kept = None if seed is None else _kept(seed, dropout, q, rows, columns)
        yield _Chunk(rows, keys, weights.div_(total), sunk / total, kept, bends)


def _kept(seed: Tensor, dropout: float, q: Tensor, rows: slice, columns: Tensor) -> Tensor:
    batch, heads, queries, _ = q.shape
    lines = torch.arange(batch * heads, device=q.device).view(batch, heads, 1, 1) * queries
    bits = noise(seed, lines + torch.arange(rows.start, rows.stop, device=q.device)[:, None], columns)
    return (bits >= int(dropout * 2**32) - 2**31).float() / (1 - dropout)


def _part(x: Tensor, rows: slice, keys: slice) -> Tensor:
    return x[:, :, rows if x.shape[2] > 1 else slice(None), keys if x.shape[3] > 1 else slice(None)]


def _stacked(x: Tensor, kv_heads: int) -> Tensor:
    """[B, heads, rows, C] -> [B, kv_heads, the rows of all the heads that share one, C]."""
    return x.reshape(x.shape[0], kv_heads, x.shape[1] // kv_heads * x.shape[2], x.shape[3])


def _by_head(x: Tensor, shared: Tensor) -> Tensor:
    return (_stacked(x, shared.shape[1]) @ shared).view(*x.shape[:3], shared.shape[3])


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format) for x in tensors]


@opaque(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))
def _forward(q: Tensor, k: Tensor, v: Tensor, terms: _Terms) -> Tensor:
    y = q.new_zeros(*q.shape[:3], v.shape[3])
    q, k, v = _heads_first(q, k, v)
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, weights, _, kept, _ in _chunks(q, k, terms):
            y[:, rows] = _by_head(weights if kept is None else weights * kept, v[:, :, keys]).transpose(1, 2)
    return y


def _gradients_like(dy: Tensor, grads: Grads, q: Tensor, k: Tensor, v: Tensor, terms: _Terms) -> list[Tensor]:
    inputs: Any = q, k, v, terms.bias, terms.sinks
    return [x.new_empty(x.shape) for x, dtype in zip(inputs, grads, strict=True) if dtype is not None]


@opaque(_gradients_like)
def _backward(dy: Tensor, grads: Grads, q: Tensor, k: Tensor, v: Tensor, terms: _Terms) -> list[Tensor]:
    dq, dk, dv, dbias, dsinks = sums = [
        None if x is None or dtype is None else x.new_zeros(x.shape, dtype=torch.float32)
        for x, dtype in zip((q, k, v, terms.bias, terms.sinks), grads, strict=True)
    ]
    dy, q, k, v = _heads_first(dy, q, k, v)
    kv_heads = k.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, weights, sunk, kept, bends in _chunks(q, k, terms):
            if dv is not None:
                used = _stacked(weights if kept is None else weights * kept, kv_heads)
                dv[:, keys] += (used.mT @ _stacked(dy[:, :, rows], kv_heads)).transpose(1, 2)
            if dq is None and dk is None and dbias is None and dsinks is None:
                continue
            dweights = _by_head(dy[:, :, rows], v[:, :, keys].mT)
            if kept is not None:
                dweights *= kept
            mean = (dweights * weights).sum(-1, keepdim=True)
            dscores = dweights.sub_(mean).mul_(weights)
            if dbias is not None:
                part = _part(dbias, rows, keys)
                part += dscores.sum_to_size(part.shape)
            if bends is not None:
                dscores *= bends
            if dq is not None:
                dq[:, rows] = _by_head(dscores, k[:, :, keys]).transpose(1, 2) * terms.scale
            if dk is not None:
                product = _stacked(dscores, kv_heads).mT @ _stacked(q[:, :, rows], kv_heads)
                dk[:, keys].add_(product.transpose(1, 2), alpha=terms.scale)
            if dsinks is not None:
                dsinks -= (sunk * mean).sum((0, 2, 3))
    return [total.to(dtype) for total, dtype in zip(sums, grads, strict=True) if total is not None]
