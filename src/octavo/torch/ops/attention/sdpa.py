"""Attention through `scaled_dot_product_attention`, which picks cuDNN's kernel on Hopper.

Its arguments are put in a form that a fused kernel takes, since it would otherwise build the scores without a word.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.torch.ops.attention.flash import max_head_size
from octavo.torch.ops.attention.problem import Problem, aligned, trimmed, widened


def takes(q: Tensor, k: Tensor, problem: Problem) -> bool:
    """Whether the call is plain, or has either a mask or square causality, which SDPA would align top-left."""
    if problem.ragged or problem.left >= 0 or problem.cap:
        return False
    if problem.bias is not None or problem.slopes is not None or problem.sinks is not None:
        return False
    return problem.right < 0 or (problem.right == 0 and problem.mask is None and q.shape[1] == k.shape[1])


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Tensor:
    size, sharing = v.shape[3], q.shape[2] // k.shape[2]
    q, k, v = widened(q, 8), widened(k, 8), widened(v, 8)
    seen = blind = None
    if problem.mask is not None:
        # Kernels differ on a row that sees nothing, so it is shown everything and zeroed afterwards.
        blind = problem.mask.all(3, keepdim=True)
        seen = (problem.mask == blind).expand(-1, -1, -1, k.shape[1]).contiguous()
    shared = False
    if sharing > 1 and seen is None and q.dtype != torch.float32 and v.shape[3] == q.shape[3] <= max_head_size(q, k, v):
        shared = True
    elif sharing > 1:
        # Only the memory-efficient kernel is sure to take these, and it knows no shared heads.
        k, v = (x[:, :, :, None].expand(-1, -1, -1, sharing, -1).flatten(2, 3).contiguous() for x in (k, v))
    y = by_heads(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), seen, problem, shared)
    return trimmed(y if blind is None else torch.where(blind.transpose(1, 2), 0, y), size)


def by_heads(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None, problem: Problem, shared: bool) -> Tensor:
    """Return [B, S, heads, D], for [B, heads, S, D] that a fused kernel takes as they are."""
    causal = problem.right == 0
    y = F.scaled_dot_product_attention(q, k, v, seen, problem.dropout, causal, scale=problem.scale, enable_gqa=shared)
    y = y.transpose(1, 2)
    if y.requires_grad and not torch.compiler.is_compiling():
        y.register_hook(lambda dy: dy if dy is None else aligned(dy))
    return y
