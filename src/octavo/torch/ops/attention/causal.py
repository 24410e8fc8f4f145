"""Causal attention over a batch whose layout the host knows, on kernels that prepare nothing for a new length."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.torch import _private
from octavo.torch.ops.attention import api, flash, reference, sdpa
from octavo.torch.ops.attention.problem import Packing, Problem, aligned
from octavo.torch.ops.plans.gradient import constant

# cuDNN is half as fast again as flash, but takes 100 ms to plan for each shape. So it gets only multiples of this.
CUDNN_STEP = 1024
# A compiled layer is compiled again for each count of sequences, so the count is rounded up.
_SEQUENCES_STEP = 16


class Bounds(NamedTuple):
    """The sequences of a batch whose rows lie end to end.

    Padding after a row's tokens sees them as a real token there would. That needs a sequence's first query at its first
    key, which `packing` then assumes. Most kernels put the last query at the last key, so they take such a batch with
    each row last token first, by the bounds `mirrored`.
    """

    packing: Packing
    mirrored: Packing | None = None


def packed(starts: list[int], tokens: int, device: torch.device) -> Bounds:
    """Return the bounds of sequences that begin at `starts`, which rise from 0."""
    bounds = [*starts, *[tokens] * (1 + -len(starts) % _SEQUENCES_STEP)]
    longest = max(stop - start for start, stop in itertools.pairwise(bounds))
    return Bounds(_packing(bounds, bounds, 1 << (longest - 1).bit_length(), device))


def padded(runs: list[tuple[int, int]], length: int, device: torch.device) -> Bounds:
    """Return the bounds of rows whose real tokens are each one run, (start, stop). Only those are seen."""

    def cut(ends: Callable[[int, int], list[tuple[int, int]]]) -> Packing:
        """`ends` gives the queries and keys at which a row's sequences end. Some have only one kind."""
        pairs = [(row * length + q, row * length + k) for row, run in enumerate(runs) for q, k in ends(*run)]
        return _packing([0, *[q for q, _ in pairs]], [0, *[k for _, k in pairs]], length, device)

    whole = length, length
    if all(stop == length for _, stop in runs):
        return Bounds(cut(lambda start, _: [(0, start), whole]))
    return Bounds(
        cut(lambda start, stop: [(start, 0), (start, start), (length, stop), whole]),
        cut(
            lambda start, stop: [(0, length - stop), (length - start, length - start), (length, length - start), whole]
        ),
    )


def _packing(queries: list[int], keys: list[int], longest: int, device: torch.device) -> Packing:
    both = torch.tensor([queries, keys], dtype=torch.int32, device="cpu").to(device, non_blocking=True)
    return Packing(both[0], both[1], longest, None, exact=True)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Bounds | None,
    left: int,
    scale: float,
    dropout: float,
    sinks: Tensor | None,
    quantized: bool = False,
) -> Tensor | None:
    """Return [B, S, heads, D] for checked [B, heads, S, D], or None if there is no kernel that is worth the change.

    A query sees `left` keys before itself, or all of them with -1.
    """
    packing, mirror = (None, None) if bounds is None else bounds
    problem = Problem(scale, left, 0, dropout, None, None, packing, None, None, None, sinks)
    mirrored, plain = mirror is not None, bounds is None and left < 0 and sinks is None
    if quantized:
        problem = api.in_8_bits(q, k, v, problem)
    if (own := api.by_tiles(q, k, v, problem, 2, q.shape[2] % CUDNN_STEP == 0)) is not None:
        y: Tensor = own.attention(q, k, v, problem, 2, mirrored)
        return y
    if mirrored:
        problem = problem._replace(left=0, right=left, packing=mirror)
    if api.has_kernels(q.device):
        if q.dtype == torch.float32 or not _allows_flash() or not flash.takes(q, k, v, problem, 2):
            return None
        if plain:
            return _plain(q, k, v, problem)
        implementation = flash.attention
    elif q.device.type == "cpu" and not plain:
        implementation = reference.attention
    else:
        return None
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if bounds is None or (q.shape[0] == 1 and not mirrored):
        return implementation(q, k, v, problem)
    rows = [(x.flip(1) if mirrored else x).flatten(0, 1)[None] for x in (q, k, v)]
    y = implementation(rows[0], rows[1], rows[2], problem).squeeze(0).unflatten(0, q.shape[:2])
    return y.flip(1) if mirrored else y


def _plain(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    """The choice depends on the shape alone, so that a result never depends on what ran before."""
    length, size = q.shape[2], q.shape[3]
    spare = -length % CUDNN_STEP
    # No real token sees what is added after it. It pays while the copies and the added scores cost less than flash.
    pads = spare > 0 and 8 * spare <= length - CUDNN_STEP and size <= 128 and _uses_cudnn(q.device)
    if not pads and size % 8 == 0 and size == v.shape[3]:
        q, k, v = aligned(q), aligned(k), aligned(v)
        if not spare:
            return sdpa.by_heads(q, k, v, None, problem, constant(q.shape[1] > k.shape[1]))
        # Short batches wait for the host, and this entry has its backward in C++.
        return _private.flash_causal(q, k, v, problem.dropout, problem.scale).transpose(1, 2)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if not pads:
        return flash.attention(q, k, v, problem) if spare else sdpa.attention(q, k, v, problem)
    q, k, v = [F.pad(x, (0, 0, 0, 0, 0, spare)) for x in (q, k, v)]
    return sdpa.attention(q, k, v, problem)[:, :length]


@torch.compiler.assume_constant_result
def _allows_flash() -> bool:
    return torch.backends.cuda.flash_sdp_enabled()


@torch.compiler.assume_constant_result
def _uses_cudnn(device: torch.device) -> bool:
    return torch.backends.cuda.cudnn_sdp_enabled() and torch.cuda.get_device_capability(device) >= (9, 0)
