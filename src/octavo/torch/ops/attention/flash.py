"""Attention through PyTorch's variable-length flash kernels, which have windows and align bottom-right.

They are called directly, because `varlen_attn` has no dropout or unused keys, and sinks must amend what backward reads.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.torch import _private, autograd
from octavo.torch.ops.attention.problem import NO_SECOND_DERIVATIVE, Problem, aligned, trimmed, widened

MAX_SEQUENCES = 65535  # one axis of the kernels' grids
_ANY_DEVICE = 192  # the largest head whose backward fits the shared memory of all


def max_head_size(q: Tensor, *others: Tensor | None) -> int:
    """Return the largest head that the kernels take, in a call with these inputs."""
    return _ANY_DEVICE if _trains(q, *others) and not has_wide_backward(q.device) else 256


@torch.compiler.assume_constant_result
def has_wide_backward(device: torch.device) -> bool:
    """Whether the device has the shared memory that backward needs for heads over 192."""
    if device.type != "cuda":
        return True
    major, minor = torch.cuda.get_device_capability(device)
    return (major, minor) == (8, 0) or major in (9, 10)


def takes(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1) -> bool:
    """The tokens lie along `axis`."""
    if problem.mask is not None or problem.bias is not None or problem.slopes is not None or problem.cap:
        return False
    sequences = 3 * q.shape[0] if problem.packing is None else len(problem.packing.queries) - 1
    tokens = q.shape[0] * max(q.shape[axis], v.shape[axis])
    size = max(q.shape[3], v.shape[3])
    fits = size <= _ANY_DEVICE or size <= max_head_size(q, k, v)
    return fits and 0 < sequences <= MAX_SEQUENCES and tokens < 2**31


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    (batch, queries), keys, size = q.shape[:2], k.shape[1], v.shape[3]
    width = max(q.shape[3], size)
    q, k, v = (widened(x.flatten(0, 1), width) for x in (q, k, v))
    used = sound = None
    if problem.packing is not None:
        q_bounds, k_bounds, longest, sound, _ = problem.packing
        if longest is not None:
            queries, keys = min(queries, max(longest, 1)), min(keys, longest)
    elif not problem.ragged or (
        problem.lengths is None and not problem.dropout and not _trains(q, k, v, problem.sinks)
    ):
        # Only the forward kernel can leave a sequence's last keys unused. It is then at its best for decoding.
        steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        q_bounds, k_bounds, used = steps * queries, steps * keys, problem.kv_lengths
    else:
        q_bounds, k_bounds = _around_padding(batch, queries, keys, problem, q.device)
    if queries == 1 and (problem.packing is not None or len(q_bounds) != batch + 1):
        queries = 2  # With 1, the kernel takes it that every sequence has exactly one query.
    # The kernel counts a window as long as the longest run of keys as no limit, which holds only past the queries too.
    keys = max(queries, keys)
    left, right = (reach if reach < keys else -1 for reach in (problem.left, problem.right))
    settings = queries, keys, problem.dropout, problem.scale, left, -1 if queries == 1 else right
    if problem.packing is not None and not problem.packing.exact:
        # The grid does not cover a sequence that is longer than was promised.
        covered = (q_bounds.diff().max() <= queries) & (k_bounds.diff().max() <= keys)
        sound = covered if sound is None else sound & covered
    y = _Flash.apply(q, k, v, problem.sinks, q_bounds, k_bounds, used, sound, settings)
    return trimmed(y, size).unflatten(0, (batch, -1))


def _trains(*tensors: Tensor | None) -> bool:
    return autograd.grads(*tensors) is not None


def _around_padding(batch: int, queries: int, keys: int, problem: Problem, device: torch.device) -> list[Tensor]:
    """Return bounds that cut each sequence in three: its tokens, its padding queries, and its padding keys.

    The last two have no keys and no queries, so the kernels give them zeros, and nothing is copied.
    """
    index = torch.arange(batch + 1, dtype=torch.int32, device=device)
    bounds = []
    for size, lengths, third in ((queries, problem.lengths, 2), (keys, problem.kv_lengths, 1)):
        edges = index * size
        marks = edges[:-1], edges[1:] if lengths is None else edges[:-1] + lengths, edges[1:]
        bounds.append(torch.cat([torch.stack([marks[0], marks[1], marks[third]], 1).flatten(), edges[-1:]]))
    return bounds


def _written(bounds: Tensor, tokens: int, sound: Tensor) -> Tensor:
    return ((torch.arange(tokens, device=bounds.device) < bounds[-1]) & sound)[:, None, None]


class _Flash(autograd.Function):
    """On [T, heads, D]. With `sound` they are packed, and may lie past the last bound, where kernels write nothing."""

    saves_inputs = True
    refusal = NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        q_bounds: Tensor,
        k_bounds: Tensor,
        used: Tensor | None,
        sound: Tensor | None,
        settings: tuple[Any, ...],
    ) -> Tensor:
        queries, keys, dropout, scale, left, right = settings
        y, lse, *random, _ = _private.flash_forward(
            *(q, k, v, q_bounds, k_bounds, queries, keys, dropout, left < 0 and right == 0, False),
            scale=scale,
            left=left,
            right=right,
            used=used,
        )
        if sinks is not None:
            # A sink only adds to the softmax's denominator. With that amended, the kernel's backward is exact.
            lse = torch.where(lse == -torch.inf, torch.inf, lse)  # the kernels' two marks for a row that sees nothing
            y = (y * torch.sigmoid(lse - sinks[:, None]).mT[..., None]).to(y.dtype)
            lse = torch.logaddexp(lse, sinks[:, None].float()).contiguous()
        if sound is not None:
            y = torch.where(_written(q_bounds, len(q), sound), y, torch.where(sound, 0, torch.nan).to(y.dtype))
        ctx.save_for_backward(q, k, v, y, lse, q_bounds, k_bounds, *random, sinks, sound)
        ctx.settings = settings
        return y

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, lse, q_bounds, k_bounds, seed, offset, sinks, sound = ctx.saved_tensors
        queries, keys, dropout, scale, left, right = ctx.settings
        dq = dk = dv = dsinks = None
        if any(ctx.needs_input_grad[:3]):
            dq, dk, dv = _private.flash_backward(
                *(aligned(dy), q, k, v, y, lse, q_bounds, k_bounds, queries, keys, dropout),
                *(left < 0 and right == 0, seed, offset),
                scale=scale,
                left=left,
                right=right,
            )
            if sound is not None:
                rest, real_keys = torch.where(sound, 0, torch.nan).to(y.dtype), _written(k_bounds, len(k), sound)
                dq = torch.where(_written(q_bounds, len(q), sound), dq, rest)
                dk, dv = torch.where(real_keys, dk, rest), torch.where(real_keys, dv, rest)
        if ctx.needs_input_grad[3]:
            terms = (sinks[:, None] - lse).exp() * (dy.float() * y).sum(-1).mT
            counted = (lse != torch.inf) & (torch.arange(len(q), device=q.device) < q_bounds[-1])
            dsinks = -torch.where(counted, terms, 0).sum(1).to(sinks.dtype)
            dsinks = dsinks if sound is None else torch.where(sound, dsinks, torch.nan)
        return dq, dk, dv, dsinks, None, None, None, None, None
