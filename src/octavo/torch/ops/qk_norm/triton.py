"""The fused step on the Triton kernels.

`weights` is fp32 [2, D]. `turns` is fp32 [..., D], cosines and then sines, and its rows repeat along the tokens.
"""

import math

from torch import Tensor

from octavo.torch.library import opaque

# The tokens of a backward program, which sums their share of the weights' gradients.
TOKENS = 2


def _parts(qkv: Tensor, weights: Tensor, turns: Tensor, heads: int, kv_heads: int, eps: float) -> list[Tensor]:
    return [qkv.new_empty(*qkv.shape[:-2], count, qkv.shape[-1]) for count in (heads, kv_heads, kv_heads)]


def _gradients(parts: list[Tensor], qkv: Tensor, weights: Tensor, *_: object) -> list[Tensor]:
    programs = (math.prod(qkv.shape[:-2]) + TOKENS - 1) // TOKENS
    return [qkv.new_empty(qkv.shape), weights.new_empty(programs, *weights.shape)]


@opaque(_parts)
def forward(qkv: Tensor, weights: Tensor, turns: Tensor, heads: int, kv_heads: int, eps: float) -> list[Tensor]:
    from octavo.torch.ops.qk_norm import triton_kernel

    parts = _parts(qkv, weights, turns, heads, kv_heads, eps)
    triton_kernel.forward(qkv, parts, weights, turns, eps)
    return parts


@opaque(_gradients)
def backward(parts: list[Tensor], qkv: Tensor, weights: Tensor, turns: Tensor, eps: float) -> list[Tensor]:
    """From the gradients of q, k and v, return that of qkv, and partial sums [programs, 2, D] of the weights'."""
    from octavo.torch.ops.qk_norm import triton_kernel

    dqkv, sums = _gradients(parts, qkv, weights)
    triton_kernel.backward(qkv, parts, weights, turns, eps, dqkv, sums, TOKENS)
    return [dqkv, sums]
