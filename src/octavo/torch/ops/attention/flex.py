"""Attention through FlexAttention, for what changes single scores: a mask, a bias, a soft cap or ALiBi."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from octavo.torch import _private, autograd
from octavo.torch.ops.attention.problem import NO_SECOND_DERIVATIVE, Problem, cleared, spans, trimmed, widened

BLOCK = 128
MAX_HEAD_SIZE = 128
# Each mix of options compiles apart, and a process may well use more of them than PyTorch allows one function.
_VARIANTS = 128
# A tile of mask and one of bias need shared memory that the default pipeline would fill with keys and values.
_ROOMY: Any = {"num_stages": 2, "fwd_BLOCK_N": 64}


def takes(q: Tensor, v: Tensor, problem: Problem) -> bool:
    if problem.bias is not None and problem.bias.requires_grad and torch.are_deterministic_algorithms_enabled():
        return False  # It adds the bias's gradient atomically.
    return not problem.dropout and max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    size = v.shape[3]
    start, stop, place = (part.int().expand(q.shape[:2]).contiguous() for part in spans(q, k, problem))
    q, k, v = cleared(q, problem, keys=False), cleared(k, problem, keys=True), cleared(v, problem, keys=True)
    bias = problem.bias
    if not torch.compiler.is_compiling() and autograd.grads(q, k, v, bias) is not None:
        q, k, v, bias = _Entry.apply(q, k, v, bias)
    q, k, v = (widened(x, 16).transpose(1, 2) for x in (q, k, v))
    blocks = _blocks(start, stop, k.shape[2])
    tables = _table(problem.mask, k.shape[2]), _table(bias, k.shape[2])
    args = q, k, v, blocks, start, stop, place, *tables, problem.slopes, problem.scale, _cap(problem.cap, q.device)
    if torch.compiler.is_compiling():
        y, lse = _attend(*args)
    else:
        with _private.recompile_limit(_VARIANTS):
            y, lse = _compiled()(*args)
    if problem.sinks is not None:
        lse = torch.where(lse == -torch.inf, 0, lse)
        y = (y * torch.sigmoid(lse - problem.sinks[:, None])[..., None]).to(y.dtype)
    return cleared(trimmed(y.transpose(1, 2), size), problem, keys=False)


class _Entry(autograd.Function):
    """Returns its inputs. A compiled backward can lose its graph, and a second derivative would then be zero."""

    refusal = NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        aliases = tuple([None if x is None else x.view_as(x) for x in inputs])
        needs = zip(aliases, ctx.needs_input_grad, strict=True)
        ctx.mark_non_differentiable(*[x for x, need in needs if x is not None and not need])
        ctx.set_materialize_grads(False)
        return aliases

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, *gradients: Tensor | None) -> autograd.Gradients:
        return gradients


def _blocks(start: Tensor, stop: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Return how many blocks of keys each block of queries must visit, [B, 1, Q], and which, [B, 1, Q, K]."""
    count, seeing, extra = -(-keys // BLOCK), start < stop, -start.shape[1] % BLOCK
    first = F.pad(torch.where(seeing, start, keys), (0, extra), value=keys).unflatten(1, (-1, BLOCK)).amin(2) // BLOCK
    last = (F.pad(torch.where(seeing, stop, 0), (0, extra)).unflatten(1, (-1, BLOCK)).amax(2) + BLOCK - 1) // BLOCK
    which = (first[..., None] + torch.arange(count, dtype=torch.int32, device=start.device)) % count
    return (last - first).clamp(min=0)[:, None], which[:, None]


class _Table(NamedTuple):
    """A mask or a bias without the axes that it is broadcast along. Expanded, it would have a gradient that large."""

    values: Tensor
    kept: tuple[bool, ...]

    def at(self, *index: Tensor) -> Tensor:
        return self.values[tuple([each for each, kept in zip(index, self.kept, strict=True) if kept])]


def _table(x: Tensor | None, keys: int) -> _Table | None:
    if x is None:
        return None
    axes = [axis for axis in range(3) if x.shape[axis] != 1]
    values = x.expand(-1, -1, -1, keys).reshape(*[x.shape[axis] for axis in axes], keys)
    return _Table(values, (0 in axes, 1 in axes, 2 in axes, True))


def _cap(cap: float, device: torch.device) -> Tensor | None:
    """As a number, each new value would compile anew."""
    return torch.full((), cap, dtype=torch.float32, device=device) if cap else None


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: tuple[Tensor, Tensor],
    start: Tensor,
    stop: Tensor,
    place: Tensor,
    mask: _Table | None,
    bias: _Table | None,
    slopes: Tensor | None,
    scale: float,
    cap: Tensor | None,
) -> tuple[Tensor, Tensor]:
    def sees(b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
        inside = (start[b, row] <= key) & (key < stop[b, row])
        return inside if mask is None else inside & ~mask.at(b, h, row, key)

    def amend(score: Tensor, b: Tensor, h: Tensor, row: Tensor, key: Tensor) -> Tensor:
        if cap is not None:
            score = cap * torch.tanh(score / cap)
        if bias is not None:
            score = score + bias.at(b, h, row, key)
        return score if slopes is None else score - slopes[h] * (place[b, row] - key).abs()

    visits = BlockMask.from_kv_blocks(*blocks, BLOCK_SIZE=BLOCK, mask_mod=sees, seq_lengths=(q.shape[2], k.shape[2]))
    y, extras = flex_attention(
        q,
        k,
        v,
        amend,
        visits,
        scale,
        enable_gqa=True,
        kernel_options=None if mask is None and bias is None else _ROOMY,
        return_aux=AuxRequest(lse=True),
    )
    assert extras.lse is not None
    return y, extras.lse


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    # Uncompiled, FlexAttention builds all the scores.
    return torch.compile(_attend, fullgraph=True)
