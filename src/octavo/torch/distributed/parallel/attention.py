"""Context parallelism: attention over sequences whose tokens are split among the ranks.

The ranks trade their tokens of every head for every token of some heads, attend, and trade back. So each does the same
work under any mask, and no partial softmax is ever merged.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch import checks, groups, host
from octavo.torch.distributed.parallel import shards, streams
from octavo.torch.ops.attention import sequences
from octavo.torch.ops.attention.api import alibi_slopes, attention, checked_operands


def context_attention(
    q: Tensor, k: Tensor, v: Tensor, group: dist.ProcessGroup | None = None, *, zigzag: bool = False, **options: Any
) -> Tensor:
    """Return `attention` for this rank's queries, over the keys of all the ranks of `group`.

    Args:
        q, k, v: this rank's tokens. Every rank has as many, and by default rank r has the r-th block of the token axis.
        zigzag: each sequence is cut into 2P equal chunks, of which rank r has the r-th from each end.
        options: those of `attention`, but for `cache`. They describe the whole sequences, and all heads.
    """
    bounds = options.get("cu_seqlens")
    kv_bounds = bounds if options.get("kv_cu_seqlens") is None else options["kv_cu_seqlens"]
    y: Tensor = by_heads(attention, q, k, v, group, (bounds, kv_bounds) if zigzag else None, options)
    return y


@shards.eager
def by_heads(
    attend: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: dist.ProcessGroup | None,
    zigzag: tuple[Tensor | None, Tensor | None] | None,
    options: dict[str, Any],
) -> Tensor:
    """`context_attention` around a function like `attention`. `zigzag` has any bounds of packed queries and keys."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup, or None after init_process_group, got {type(group).__name__}")
    ranks, layout = group.size(), options.get("layout", "bshd")
    with host.agreement(group) as words:
        sequences.check_layout(layout)
        if options.get("cache") is not None:
            raise ValueError("context parallelism takes no cache")
        q, k, v = (x.transpose(0, 1) for x in checked_operands(q, k, v, layout))
        tracked = [torch.is_grad_enabled() and x.requires_grad for x in (q, k, v)]
        words += [f"[S, B, heads, D] of {[list(x.shape) for x in (q, k, v)]}", f"{q.dtype}", f"gradients {tracked}"]
        heads, orders, sound = q.shape[2], [None, None], None
        share = cdiv(heads, ranks)
        options = options | _own_heads(options, heads, group.rank() * share, share, q.device)
        if zigzag is not None:
            found = [_zigzag(each, len(x), ranks, x.device) for each, x in zip(zigzag, (q, k), strict=True)]
            orders, sound = [order for order, _ in found], sequences.both(found[0][1], found[1][1])

    # Each rank needs the keys of its own queries. Where the ranks do not divide the heads, some attend to zeros.
    kv_heads = max(k.shape[2], 1)
    copies = heads // kv_heads if heads % ranks else ranks // math.gcd(kv_heads, ranks)
    k, v = (x if copies == 1 else x.repeat_interleave(copies, 2) for x in (k, v))
    whole = []
    for x, order in zip((q, k, v), (*orders, orders[1]), strict=True):
        x = F.pad(x, (0, 0, 0, -heads % ranks)) if heads % ranks else x
        x = _Trade.apply(x.unflatten(2, (ranks, x.shape[2] // ranks)).movedim(2, 0), group).flatten(0, 1)
        whole.append(_laid_out(x if order is None else x.index_select(0, order), layout))
    with streams.apart(q.device, group.rank()) if options.get("dropout") else contextlib.nullcontext():
        y = attend(*whole, **options)
    y = y[:, None] if layout == "thd" else _laid_out(y, layout)
    if orders[0] is not None:
        y = torch.empty_like(y).index_copy(0, orders[0], y)
    y = _Trade.apply(y.unflatten(0, (ranks, len(q))), group).movedim(0, 2)
    # One copy joins the heads and makes the result contiguous in its layout.
    y = y.transpose(0, 1) if layout == "bshd" else y.squeeze(1) if layout == "thd" else y
    return sequences.spoilt(y.contiguous().flatten(-3, -2)[..., :heads, :].contiguous(), sound)


def _laid_out(x: Tensor, layout: str) -> Tensor:
    """View [S, B, heads, D] in `layout`."""
    return x.transpose(0, 1) if layout == "bshd" else x.squeeze(1) if layout == "thd" else x


def _own_heads(options: dict[str, Any], heads: int, first: int, count: int, device: torch.device) -> dict[str, Tensor]:
    """Return the options that differ from head to head, for `count` heads from `first` on."""
    checks.optional("sinks", options.get("sinks"), (heads,), device)
    found = {"alibi": (alibi_slopes(options.get("alibi", False), heads, device), 0), "sinks": (options.get("sinks"), 0)}
    for name in ("mask", "bias"):
        if isinstance(x := options.get(name), Tensor) and x.ndim > 2 and x.shape[-3] != 1:
            if x.shape[-3] != heads:
                raise ValueError(f"{name} must have one head or all {heads}, got shape {list(x.shape)}")
            found[name] = x, -3
    # A head of padding borrows the last one's, and its result is dropped.
    index = torch.arange(first, first + count, device=device).clamp(max=heads - 1)
    return {name: x.index_select(axis, index) for name, (x, axis) in found.items() if x is not None}


def _zigzag(bounds: Tensor | None, tokens: int, ranks: int, device: torch.device) -> tuple[Any, Tensor | None]:
    """Return where each token lies among the ranks' joined `tokens`, and whether that is sound, unless the host knows.

    Tokens after the last of the `bounds` are in blocks.
    """
    places, sound = torch.arange(tokens * ranks, device=device), None
    problem = f"in zigzag order over {ranks} ranks, each sequence's length must be a multiple of {2 * ranks}"
    if bounds is None:
        if tokens % 2:
            raise ValueError(f"{problem}, got {tokens * ranks}")
        bounds = torch.arange(2, device=device) * len(places)
    else:
        bounds = sequences.bounds_of("cu_seqlens", bounds, len(places), None, device).values.long()
        sound = (bounds % (2 * ranks) == 0).all()
        if groups.checked_now(bounds) and not sound:
            raise ValueError(f"{problem}, got cu_seqlens {bounds}")
    sequence = torch.searchsorted(bounds[1:], places, right=True)
    starts, after = bounds[sequence], sequence == len(bounds) - 1
    lengths = F.pad(bounds, (0, 1), value=len(places))[sequence + 1] - starts
    size = (lengths // torch.where(after, ranks, 2 * ranks)).clamp(min=1)
    chunk, offset = (places - starts) // size, (places - starts) % size
    rank = torch.minimum(chunk, 2 * ranks - 1 - chunk)
    order = rank * tokens + starts // ranks + (chunk >= ranks) * size + offset
    return order if sound is None else torch.where(sound, order, places), sound


class _Trade(torch.autograd.Function):
    """Sends x[r] to rank r, and returns what each rank sent. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        out = x.new_empty(x.shape)
        dist.all_to_all_single(out, x.contiguous(), group=group)
        return out

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return _Trade.apply(dy, ctx.group), None
