"""Attention on Octavo's own Hopper kernels. `reference` defines it."""

import math
import operator
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import BLOCK, FP8_BLOCK, Format
from octavo.hopper import attention as kernels
from octavo.hopper import attention8
from octavo.hopper.arrays import Array
from octavo.hopper.program import Context
from octavo.torch import autograd, backends, bridge, checks
from octavo.torch.library import PLAIN, opaque
from octavo.torch.ops.attention import reference8
from octavo.torch.ops.attention.problem import NO_SECOND_DERIVATIVE, Problem, is_aligned, trimmed, widened
from octavo.torch.ops.quantize import emitted
from octavo.torch.quantized import Quantized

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


def chosen(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1, cudnn: bool = True) -> bool:
    """Whether these kernels serve a call whose tokens lie along `axis`. Else a plain one gets `cudnn` or flash."""
    rule = _rule(q.device)
    if rule == "never" or not _takes(q, k, v, problem, axis):
        return False
    if rule == "always" or problem.cap:
        return True
    (batch, _, _, size), heads, queries, keys = q.shape, q.shape[3 - axis], q.shape[axis], k.shape[axis]
    if queries < BLOCK and queries < keys:
        return False  # Flash divides the keys of a few queries among the SMs.
    if problem.quantized or problem.ragged or problem.left >= 0 or problem.sinks is not None:
        return True
    cudnn = cudnn and (problem.right < 0 or (problem.right == 0 and queries == keys))
    # A subclass, such as a DTensor, has rules for SDPA and none for these.
    return type(q) in PLAIN and kernels.pays(batch * heads * queries * keys, size, v.shape[3], cudnn)


@torch.compiler.assume_constant_result
def _rule(device: torch.device) -> str:
    """To `sdpa_kernel`, these count as flash kernels."""
    asked = os.environ.get("OCTAVO_ATTENTION", "").strip().lower()
    if asked not in ("", "hopper", "torch"):
        raise ValueError(f"OCTAVO_ATTENTION must be 'hopper', 'torch' or unset, got {asked!r}")
    if asked == "torch" or not (asked or device.type == "cuda") or not torch.backends.cuda.flash_sdp_enabled():
        return "never"
    return "never" if backends.choose(device, False, plain=True) != "hopper" else "always" if asked else "if faster"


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
    return trimmed(_apply(q, k, v, problem, axis, from_first, False), v.shape[3])


def copies(v: Tensor, format: Format) -> bool:
    """Whether forward can write its result in `format` too."""
    return format.key == FP8_BLOCK.key and v.shape[3] % BLOCK == 0


def attention_and_copy(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Quantized]:
    """Return `attention`, and that as [B, S, heads * D] in the format that `copies` accepts."""
    y, *buffers = _apply(q, k, v, problem, 1, False, True)
    return y, emitted.finish(y.flatten(2), buffers, FP8_BLOCK)


def _apply(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int, from_first: bool, copy: bool) -> Any:
    size, packing = v.shape[3], problem.packing
    bounds = (None, None) if packing is None else (packing.queries, packing.keys)
    marks = [None if x is None else x.contiguous() for x in (*bounds, problem.lengths, problem.kv_lengths)]
    sound = None if packing is None or packing.sound is None else packing.sound.to(torch.uint8)
    if size % 8 or q.shape[3] % 8:
        q, k, v = widened(q, 0), widened(k, 0), widened(v, 0)
    # q, k and v may be one tensor, which a compiler does not let into an autograd function twice.
    k, v = k.view_as(k) if k is q else k, v.view_as(v) if v is q or v is k else v
    numbers = problem.left, problem.right, problem.scale, problem.cap, from_first
    node = _Attention8 if problem.quantized else _Attention
    return node.apply(q, k, v, problem.sinks, axis == 2, copy, *marks, sound, *numbers)


def _returned(ctx: Any, y: Tensor, buffers: list[Tensor]) -> Any:
    if not buffers:
        return y
    ctx.mark_non_differentiable(*buffers)
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)
    return y, *buffers


class _Attention(autograd.Function):
    saves_inputs = True
    refusal = NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, copy: bool, *scores: Any
    ) -> Any:
        y, lse, *buffers = _forward(q, k, v, sinks, by_heads, copy, _Scores(*scores))
        ctx.save_for_backward(q, k, v, y, lse, sinks, *scores[:5])
        ctx.by_heads, ctx.numbers = by_heads, scores[5:]
        return _returned(ctx, y, buffers)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        q, k, v, y, lse, sinks, *marks = ctx.saved_tensors
        dy = torch.zeros_like(y) if dy is None else dy
        *gradients, means = _backward(q, k, v, y, dy, lse, ctx.by_heads, _Scores(*marks, *ctx.numbers))
        dsinks = None
        if ctx.needs_input_grad[3]:
            dsinks = -((sinks.float()[:, None] * math.log2(math.e) - lse).exp2() * means).sum(1).to(sinks.dtype)
        return *gradients, dsinks, *[None] * (2 + len(_Scores._fields))


class _Attention8(autograd.Function):
    refusal = reference8.NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, _: None, by_heads: bool, copy: bool, *scores: Any) -> Any:
        y, lse, codes, scales, *buffers = _forward8(q, k, v, by_heads, copy, _Scores(*scores))
        ctx.save_for_backward(y, lse, codes, scales, *scores[:5])
        ctx.by_heads, ctx.numbers, ctx.shapes = by_heads, scores[5:], [*q.shape, *k.shape, *v.shape]
        return _returned(ctx, y, buffers)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        y, lse, codes, scales, *marks = ctx.saved_tensors
        dy = torch.zeros_like(y) if dy is None else dy
        gradients = _backward8(y, dy, [lse, codes, scales], ctx.shapes, ctx.by_heads, _Scores(*marks, *ctx.numbers))
        return *gradients, *[None] * (3 + len(_Scores._fields))


def _like(x: Tensor, by_heads: bool, shape: Sequence[int] | None = None) -> Tensor:
    """Return a tensor of this shape, or x's, whose memory is [B, S, heads, D]."""
    _, first, second, size = shape = x.shape if shape is None else shape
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


def _slots(x: Tensor, by_heads: bool, bounds: Tensor | None, lengths: Tensor | None) -> tuple[int, int]:
    """Return x's heads, and the slots of each."""
    batch, tokens, heads, _ = _SWAPPED(x.shape) if by_heads else x.shape
    rows, length = (batch, tokens) if bounds is None else (1, batch * tokens)
    return heads, rows * kernels.slots(length, bounds, lengths)


def _results(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, copy: bool, scores: _Scores
) -> list[Tensor]:
    heads, slots = _slots(q, by_heads, scores.q_bounds, scores.q_lengths)
    y = q.new_empty((q.shape[0], q.shape[1 + by_heads], heads, v.shape[3]))
    buffers = emitted.allocate(y.flatten(2), FP8_BLOCK.key) if copy else []
    return [y, q.new_empty((heads, slots * BLOCK), dtype=torch.float32), *buffers]


@opaque(_results)
def _forward(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, by_heads: bool, copy: bool, scores: _Scores
) -> list[Tensor]:
    y, *others = _results(q, k, v, sinks, by_heads, copy, scores)
    inputs = [_readable(x, by_heads, scores) for x in (q, k, v)]
    bridge.launch(_launch_forward, y, others, inputs, sinks, by_heads, *scores)
    return [y, *others]


def _launch_forward(
    context: Context, y: Array, others: list[Array], inputs: list[Array], sinks: Any, by_heads: bool, *fields: Any
) -> None:
    scores = kernels.Scores(*fields)
    (q, k, v), (lse, *copy) = _heads(inputs, by_heads, scores), others
    kernels.forward(context, q, k, v, sinks, scores, _heads([y], False, scores)[0], lse, copy)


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


def _results8(q: Tensor, k: Tensor, v: Tensor, by_heads: bool, copy: bool, scores: _Scores) -> list[Tensor]:
    y, lse, *buffers = _results(q, k, v, None, by_heads, copy, scores)
    heads, slots = _slots(k, by_heads, scores.k_bounds, scores.k_lengths)
    count = lse.numel() // BLOCK + 2 * heads * slots
    return [y, lse, q.new_empty((count, attention8.TILE_BYTES), dtype=torch.uint8), lse.new_empty((count, 2)), *buffers]


@opaque(_results8)
def _forward8(q: Tensor, k: Tensor, v: Tensor, by_heads: bool, copy: bool, scores: _Scores) -> list[Tensor]:
    y, *others = _results8(q, k, v, by_heads, copy, scores)
    bridge.launch(_launch_forward8, y, others, [_readable(x, by_heads, scores) for x in (q, k, v)], by_heads, *scores)
    return [y, *others]


def _launch_forward8(
    context: Context, y: Array, others: list[Array], inputs: list[Array], by_heads: bool, *fields: Any
) -> None:
    scores = kernels.Scores(*fields)
    (y,), tiles = _heads([y], False, scores), attention8.Tiles(*others[1:3])
    attention8.forward(context, _heads(inputs, by_heads, scores), scores, y, others[0], tiles, others[3:])


def _gradients8(
    y: Tensor, dy: Tensor, kept: list[Tensor], shapes: list[int], by_heads: bool, scores: _Scores
) -> list[Tensor]:
    return [_like(y, by_heads, shapes[first : first + 4]) for first in (0, 4, 8)]


@opaque(_gradients8)
def _backward8(
    y: Tensor, dy: Tensor, kept: list[Tensor], shapes: list[int], by_heads: bool, scores: _Scores
) -> list[Tensor]:
    results, kept = _gradients8(y, dy, kept, shapes, by_heads, scores), [x.contiguous() for x in kept]
    y, dy = _readable(y, False, scores), _readable(dy, False, scores)
    bridge.launch(_launch_backward8, y, dy, kept, results, by_heads, *scores)
    return results


def _launch_backward8(
    context: Context, y: Array, dy: Array, kept: list[Array], results: list[Array], by_heads: bool, *fields: Any
) -> None:
    scores = kernels.Scores(*fields)
    (y, dy), tiles = _heads([y, dy], False, scores), attention8.Tiles(*kept[1:])
    attention8.backward(context, tiles, y, dy, kept[0], scores, _heads(results, by_heads, scores))
