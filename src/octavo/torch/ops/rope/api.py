"""The public rotary embeddings, and their gradient."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.torch import autograd, backends, checks, groups
from octavo.torch.library import opaque
from octavo.torch.ops.rope import reference, triton
from octavo.torch.ops.rope.reference import Turning

_BACKENDS = {"triton": triton, "reference": reference}


def rope(
    x: Tensor,
    angles: Tensor,
    *,
    interleaved: bool = False,
    start: int | Tensor = 0,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Turn pairs of channels by their token's angles. The result is contiguous, in x's dtype.

    Args:
        x: [B, S, heads, D], or packed tokens [T, heads, D].
        angles: fp32 [P, d/2] in radians, a row a position. They turn the first d channels, and get no gradient.
            A position that is read on the device and is outside [0, P) makes its token's turned channels NaN.
        interleaved: pairs channels 2i and 2i + 1, in place of i and i + d/2.
        start: the position of each sequence's first token: one int, or integers [sequences] on x's device.
        positions: each token's position, [B, S], [1, S] or [S]; for packed tokens, [T].
        cu_seqlens: [sequences + 1], where packed sequences begin and the last ends. Tokens outside them become zeros.
    """
    checks.ranked("x", x, "[B, S, heads, D] or [T, heads, D]", 3, 4)
    return _apply(x, [x.shape[-2]], angles, interleaved, start, positions, cu_seqlens)[0]


def rope_qkv(
    qkv: Tensor,
    angles: Tensor,
    num_heads: int,
    num_kv_heads: int | None = None,
    *,
    interleaved: bool = False,
    start: int | Tensor = 0,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split a projection into contiguous q, k and v, [..., heads, D], and turn q and k as `rope` does, in one pass.

    `qkv` is [B, S, C] or [T, C], where C = (num_heads + 2 * num_kv_heads) * D holds all of q, then k, then v.
    Backward writes the whole gradient of `qkv` in one pass too.
    """
    checks.ranked("qkv", qkv, "[B, S, C] or [T, C]", 2, 3)
    num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
    heads = checks.count("num_heads", num_heads, 1) + 2 * checks.count("num_kv_heads", num_kv_heads, 1)
    if qkv.shape[-1] % heads:
        raise ValueError(f"qkv's last axis must divide into {heads} heads, got shape {list(qkv.shape)}")
    x = qkv.unflatten(-1, (heads, qkv.shape[-1] // heads))
    q, k, v = _apply(x, [num_heads, num_kv_heads, num_kv_heads], angles, interleaved, start, positions, cu_seqlens)
    return q, k, v


def tables(
    tokens: Sequence[int], angles: Tensor, start: int | Tensor, positions: Tensor | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the cosines and sines by which `rope` would turn tokens [B, S] or [T]. They are (1, 0), turned."""
    pairs, device = angles.shape[1], angles.device
    unit = (torch.arange(2 * pairs, device=device) < pairs).float().expand(*tokens, 1, 2 * pairs)
    backend = "reference" if backends.lacks_triton(device) else None
    cos, sin = _apply(unit, [1], angles, False, start, positions, cu_seqlens, backend)[0].squeeze(-2).chunk(2, -1)
    return cos, sin


def _apply(
    x: Tensor,
    heads: list[int],
    angles: Tensor,
    interleaved: bool,
    start: int | Tensor,
    positions: Tensor | None,
    cu_seqlens: Tensor | None,
    backend: str | None = None,
) -> list[Tensor]:
    checks.tensor("angles", angles)
    if angles.dtype != torch.float32:
        raise TypeError(f"angles must be made and kept in fp32, as 16 bits lose a late position's, got {angles.dtype}")
    checks.dimensions("angles", angles.shape, "[P, d/2]", 2, 2)
    checks.like("angles", angles, angles.shape, x.device)
    if 2 * angles.shape[1] > x.shape[-1]:
        raise ValueError(f"angles must have at most D/2 = {x.shape[-1] // 2} columns, got shape {list(angles.shape)}")
    if torch.is_grad_enabled() and autograd.tracked(angles):
        raise ValueError("angles get no gradient, but these require one: pass angles.detach()")
    if not isinstance(start, Tensor):
        angles = _from_start(angles, start, x.shape[-3] if positions is None and cu_seqlens is None else 0)
    if positions is not None:
        if cu_seqlens is not None or isinstance(start, Tensor) or start != 0:
            raise ValueError("positions say everything, so they cannot be given with start or cu_seqlens")
        positions = _each_token(positions, x)
    sequences = x.shape[0] if x.ndim == 4 else 1
    if cu_seqlens is not None:
        cu_seqlens = _bounds(cu_seqlens, x)
        sequences = cu_seqlens.shape[0] - 1
    starts = start if isinstance(start, Tensor) else None
    if starts is not None:
        checks.tensor("start", starts, checks.INTEGERS)
        starts = starts.expand(sequences) if starts.ndim == 0 else starts
        checks.like("start", starts, (sequences,), x.device)

    backend = backend or backends.fused(x.device, checks.any_empty(x))
    turning = Turning(angles, starts, positions, cu_seqlens, bool(interleaved))
    arguments = x if x.ndim == 4 else x[None], heads
    if torch.is_grad_enabled() and autograd.tracked(x):
        parts = _Rope.apply(backend, *arguments, *turning)
    else:
        parts = _BACKENDS[backend].forward(*arguments, turning)
    # Indexing would give backward a buffer of zeros to fill.
    return list(parts) if x.ndim == 4 else [part.squeeze(0) for part in parts]


def _from_start(angles: Tensor, start: int, length: int) -> Tensor:
    checks.instance("start", start, int | torch.SymInt, "an int or a tensor of integers")
    if start < 0:
        raise ValueError(f"start must not be negative, got {start}")
    if start + length > angles.shape[0]:
        raise ValueError(f"angles must have a row for each of {start + length} positions, got {angles.shape[0]}")
    return angles[start:] if start else angles


def _each_token(positions: Tensor, x: Tensor) -> Tensor:
    """Return positions as [B, S]."""
    checks.tensor("positions", positions, checks.INTEGERS)
    batch, length = x.shape[0] if x.ndim == 4 else 1, x.shape[-3]
    if positions.shape == (length,) or positions.shape == (1, length):
        positions = positions.expand(batch, length)
    checks.like("positions", positions, (batch, length), x.device)
    return positions


def _bounds(cu_seqlens: Tensor, x: Tensor) -> Tensor:
    checks.tensor("cu_seqlens", cu_seqlens, checks.INTEGERS)
    if x.ndim != 3:
        raise ValueError("cu_seqlens needs packed tokens, with no batch axis, got one")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must have shape [sequences + 1], at least [2], got {list(cu_seqlens.shape)}")
    checks.like("cu_seqlens", cu_seqlens, cu_seqlens.shape, x.device)
    tokens = x.shape[0]
    if groups.checked(cu_seqlens):
        return _rising(cu_seqlens, tokens)
    # Bad bounds give way to one sequence that began so long ago that no token has angles.
    lost = F.pad(torch.full_like(cu_seqlens[1:], -(2**31)), (0, 1), value=tokens)
    return torch.where((cu_seqlens.clamp(0, tokens).cummax(0).values == cu_seqlens).all(), cu_seqlens, lost)


@opaque(lambda bounds, _: bounds.new_empty(bounds.shape))
def _rising(bounds: Tensor, tokens: int) -> Tensor:
    """Raise on bad values. The caller goes on with the copy, which keeps this check in a compiled graph."""
    values = [0, *bounds.tolist(), tokens]
    if values != sorted(values):
        raise ValueError(f"cu_seqlens must rise, and lie from 0 to the {tokens} tokens, got {bounds}")
    return bounds.clone(memory_format=torch.contiguous_format)


class _Rope(autograd.Function):
    saves_inputs = True

    @staticmethod
    def forward(ctx: Any, backend: str, x: Tensor, heads: list[int], *turning: Any) -> tuple[Tensor, ...]:
        ctx.backend, ctx.interleaved = backend, turning[-1]
        ctx.save_for_backward(*turning[:-1])
        return tuple(_BACKENDS[backend].forward(x, heads, Turning(*turning)))

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, _BACKENDS[ctx.backend].backward(list(gradients), _turning(ctx)), *[None] * 6

    @staticmethod
    def formula(ctx: Any, *gradients: Tensor) -> autograd.Gradients:
        return None, reference.backward(list(gradients), _turning(ctx))


def _turning(ctx: Any) -> Turning:
    angles, starts, positions, cu_seqlens = ctx.saved_tensors
    return Turning(angles, starts, positions, cu_seqlens, ctx.interleaved)
