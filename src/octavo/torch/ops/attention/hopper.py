"""Attention on Octavo's own Hopper kernels. `reference` defines it."""

import math
import operator
import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import BLOCK
from octavo.hopper import attention as kernels
from octavo.hopper.arrays import Array
from octavo.hopper.program import Context
from octavo.torch import autograd, backends, bridge, checks
from octavo.torch.library import opaque
from octavo.torch.ops.attention.problem import NO_SECOND_DERIVATIVE, Problem, is_aligned, trimmed, widened

_SWAPPED = operator.itemgetter(0, 2, 1, 3)


class _Scores(NamedTuple):
    """`kernels.Scores`, in tensors."""

    q_bounds: Tensor | None
    k_bounds: Tensor | None
    q_lengths: Tensor | None
    k_lengths: Tensor | None
    sound: Tensor | None
    left: int
    right: int
    scale: float
    cap: float
    from_first: bool


def chosen(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1) -> bool:
    """Whether these kernels serve a call whose tokens lie along `axis`. This is the one place that decides."""
    return _asked_for(q.device) and _takes(q, k, v, problem, axis)


@torch.compiler.assume_constant_result
def _asked_for(device: torch.device) -> bool:
    """The kernels have not been timed, so there is no rule yet for where they win."""
    asked = os.environ.get("OCTAVO_ATTENTION", "").strip().lower()
    if asked not in ("", "hopper"):
        raise ValueError(f"OCTAVO_ATTENTION must be 'hopper' or unset, got {asked!r}")
    cuda = torch.backends.cuda
    if not asked or not (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()):
        return False
    return backends.choose(device, False, plain=True) == "hopper"


def _takes(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int) -> bool:
    if problem.mask is not None or problem.bias is not None or problem.slopes is not None or problem.dropout:
        return False
    if q.dtype not in (torch.bfloat16, torch.float16) or not kernels.takes_cap(problem.cap):
        return False
    shape = q.shape
    sequences = 2 * shape[0] if problem.packing is None else problem.packing.queries.shape[0]
    rows = shape[0] * max(shape[axis], k.shape[axis]) + BLOCK * sequences
    fits = not checks.any_empty(q, k, v) and max(rows, rows // BLOCK * shape[3 - axis]) < kernels.MAX_TOKENS
    return fits and kernels.widths(shape[3], v.shape[3]) is not None


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1, from_first: bool = False) -> Tensor:
    """Return [B, S, heads, D], for inputs whose tokens lie along `axis`. Packed bounds that are not sound give NaN.

    Packed bounds may span a batch, whose rows then count end to end. A view outside would be one more autograd node.
    """
    size, packing = v.shape[3], problem.packing
    bounds = (None, None) if packing is None else (packing.queries, packing.keys)
    marks = [None if x is None else x.contiguous() for x in (*bounds, problem.lengths, problem.kv_lengths)]
    sound = None if packing is None or packing.sound is None else packing.sound.to(torch.uint8)
    if size % 8 or q.shape[3] % 8:
        q, k, v = widened(q, 0), widened(k, 0), widened(v, 0)
    # q, k and v may be one tensor, which a compiler does not let into an autograd function twice.
    k, v = k.view_as(k) if k is q else k, v.view_as(v) if v is q or v is k else v
    numbers = problem.left, problem.right, problem.scale, problem.cap, from_first
    return trimmed(_Attention.apply(q, k, v, problem.sinks, axis == 2, *marks, sound, *numbers), size)


class _Attention(autograd.Function):
    saves_inputs = True
    refusal = NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, *scores: Any) -> Any:
        y, lse = _forward(q, k, v, sinks, by_heads, _Scores(*scores))
        ctx.save_for_backward(q, k, v, y, lse, sinks, *scores[:5])
        ctx.by_heads, ctx.numbers = by_heads, scores[5:]
        return y

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, lse, sinks, *marks = ctx.saved_tensors
        *gradients, means = _backward(q, k, v, y, dy, lse, ctx.by_heads, _Scores(*marks, *ctx.numbers))
        dsinks = None
        if ctx.needs_input_grad[3]:
            dsinks = -((sinks.float()[:, None] * math.log2(math.e) - lse).exp2() * means).sum(1).to(sinks.dtype)
        return *gradients, dsinks, *[None] * (1 + len(_Scores._fields))


def _like(x: Tensor, by_heads: bool) -> Tensor:
    """Return a tensor of x's shape, whose memory is [B, S, heads, D]."""
    _, first, second, size = shape = x.shape
    inner = (size, first * size) if by_heads else (second * size, size)
    return x.new_empty_strided(shape, (first * second * size, *inner, 1))


def _readable(x: Tensor, by_heads: bool, scores: _Scores) -> Tensor:
    """Return x, or a copy if the kernels could not read it as it lies."""
    axis = 1 + by_heads
    joins = scores.q_bounds is None or x.shape[0] == 1 or x.stride(0) == x.shape[axis] * x.stride(axis)
    return x if joins and is_aligned(x) else _like(x, by_heads).copy_(x)


def _heads(arrays: list[Array], by_heads: bool, scores: kernels.Scores) -> list[Array]:
    """Return each as the kernels take it: [B, S, heads, D], and one row if it is packed."""
    if by_heads:
        arrays = [x.view(_SWAPPED(x.shape), _SWAPPED(x.strides)) for x in arrays]
    if scores.q_bounds is None:
        return arrays
    return [x.view((1, x.shape[0] * x.shape[1], *x.shape[2:]), x.strides) for x in arrays]


def _results(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, scores: _Scores) -> list[Tensor]:
    batch, tokens, heads, _ = _SWAPPED(q.shape) if by_heads else q.shape
    rows, length = (batch, tokens) if scores.q_bounds is None else (1, batch * tokens)
    kept = rows * kernels.slots(length, scores.q_bounds, scores.q_lengths) * BLOCK
    return [q.new_empty((batch, tokens, heads, v.shape[3])), q.new_empty((heads, kept), dtype=torch.float32)]


@opaque(_results)
def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, scores: _Scores) -> list[Tensor]:
    y, lse = _results(q, k, v, sinks, by_heads, scores)
    bridge.launch(
        _launch_forward, y, lse, [_readable(x, by_heads, scores) for x in (q, k, v)], sinks, by_heads, *scores
    )
    return [y, lse]


def _launch_forward(
    context: Context, y: Array, lse: Array, inputs: list[Array], sinks: Array | None, by_heads: bool, *fields: Any
) -> None:
    scores = kernels.Scores(*fields)
    q, k, v = _heads(inputs, by_heads, scores)
    kernels.forward(context, q, k, v, sinks, scores, _heads([y], False, scores)[0], lse)


def _gradients(
    q: Tensor, k: Tensor, v: Tensor, y: Tensor, dy: Tensor, lse: Tensor, by_heads: bool, scores: _Scores
) -> list[Tensor]:
    return [_like(q, by_heads), _like(k, by_heads), _like(v, by_heads), lse.new_empty(lse.shape)]


@opaque(_gradients)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, y: Tensor, dy: Tensor, lse: Tensor, by_heads: bool, scores: _Scores
) -> list[Tensor]:
    results, ordered = _gradients(q, k, v, y, dy, lse, by_heads, scores), torch.are_deterministic_algorithms_enabled()
    inputs = [_readable(x, by_heads, scores) for x in (q, k, v)]
    outputs = [_readable(y, False, scores), _readable(dy, False, scores)]
    bridge.launch(_launch_backward, lse.contiguous(), inputs, outputs, results, ordered, by_heads, *scores)
    return results


def _launch_backward(
    context: Context,
    lse: Array,
    inputs: list[Array],
    outputs: list[Array],
    results: list[Array],
    ordered: bool,
    by_heads: bool,
    *fields: Any,
) -> None:
    scores = kernels.Scores(*fields)
    (y, dy), gradients = _heads(outputs, False, scores), _heads(results[:3], by_heads, scores)
    kernels.backward(context, _heads(inputs, by_heads, scores), y, dy, lse, scores, ordered, gradients, results[3])
