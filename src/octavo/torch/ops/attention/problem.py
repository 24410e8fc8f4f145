"""A checked attention call, as every backend takes it: q, k and v are [B, S, heads, D], and packed ones have B = 1."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

NO_SECOND_DERIVATIVE = "run attention's forward under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"


class Packing(NamedTuple):
    """Where packed sequences lie: N + 1 rising int32 bounds for the queries and for the keys."""

    queries: Tensor
    keys: Tensor
    longest: int | None  # the user's promise about both
    sound: Tensor | None  # bool []: whether the bounds are those that were given, or None if the host has checked
    exact: bool = False  # whether the host knows that they cover every token, and that `longest` holds


class Problem(NamedTuple):
    """A query sees from `left` keys before its own place to `right` after it, where -1 is no limit."""

    scale: float
    left: int
    right: int
    dropout: float
    lengths: Tensor | None  # int32 [B]
    kv_lengths: Tensor | None
    packing: Packing | None
    mask: Tensor | None  # four axes, as has the bias
    bias: Tensor | None
    slopes: Tensor | None  # fp32 [heads]
    sinks: Tensor | None
    cap: float = 0.0  # unless it is zero, a scaled product s becomes cap * tanh(s / cap)
    quantized: bool = False  # whether a backend that has 8-bit attention is to use it

    @property
    def ragged(self) -> bool:
        return self.lengths is not None or self.kv_lengths is not None or self.packing is not None


class Spans(NamedTuple):
    """For each query, int64 [B or 1, Sq]: it sees the keys from `start` up to `stop`, and stands at key `place`."""

    start: Tensor
    stop: Tensor
    place: Tensor


def spans(q: Tensor, k: Tensor, problem: Problem) -> Spans:
    """Reduce causality, the window, padding and packing to one run of keys a query."""
    rows = torch.arange(q.shape[1], device=q.device)[None]
    if problem.packing is not None:
        queries, keys = problem.packing.queries.long(), problem.packing.keys.long()
        after = torch.searchsorted(queries, rows, right=True).clamp(max=len(queries) - 1)
        start, stop, end = keys[(after - 1).clamp(min=0)], keys[after], queries[after]
    else:
        start = torch.zeros_like(rows)
        stop = start + (k.shape[1] if problem.kv_lengths is None else problem.kv_lengths[:, None])
        end = start + (q.shape[1] if problem.lengths is None else problem.lengths[:, None])
    place = rows + stop - end
    if problem.left >= 0:
        start = start.maximum(place - problem.left)
    if problem.right >= 0:
        stop = stop.minimum(place + problem.right + 1)
    stop = torch.where(rows < end, stop, 0)
    return Spans(*(part.contiguous() for part in torch.broadcast_tensors(start, stop, place)))


def cleared(x: Tensor, problem: Problem, *, keys: bool) -> Tensor:
    """Zero the padding of x, and of its gradient: a weight of zero would not keep a NaN there out of a product."""
    if problem.packing is not None:
        lengths: Tensor | None = (problem.packing.keys if keys else problem.packing.queries)[-1:]
    else:
        lengths = problem.kv_lengths if keys else problem.lengths
    if lengths is None:
        return x
    return torch.where((torch.arange(x.shape[1], device=x.device) < lengths[:, None])[..., None, None], x, 0)


def is_aligned(x: Tensor) -> bool:
    """Whether a kernel can read x in runs of 16 bytes."""
    *outer, inner = x.stride()
    for stride in outer:
        if stride <= 0 or stride % 8:
            return False
    # A compiler sees to the address itself.
    return inner == 1 and (torch.compiler.is_compiling() or x.storage_offset() % 8 == 0)


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def widened(x: Tensor, size: int) -> Tensor:
    """Return x aligned, with zeros added to each head up to at least `size` and a multiple of 8."""
    extra = -(-max(size, x.shape[-1]) // 8) * 8 - x.shape[-1]
    return aligned(F.pad(x, (0, extra)) if extra else x)


def trimmed(y: Tensor, size: int) -> Tensor:
    # The gradient of a slice is a copy, even if it takes everything.
    return y if y.shape[-1] == size else y[..., :size]
