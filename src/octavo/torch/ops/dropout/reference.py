"""The definition of dropout. Bit i of a mask's byte j says that element 8j + i, in row-major order, is kept."""

import torch
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.stochastic import mix

# 2^32 over the golden ratio, whose multiples lie far apart.
STEP = 0x61C88647


def threshold(p: float) -> int:
    """Return the largest int32 that drops its element."""
    return max(round(p * 2**32), 1) - 1 - 2**31


def gain(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def allocate(x: Tensor, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape), x.new_empty(cdiv(x.numel(), 8), dtype=torch.uint8)]


# A compiler need not let the hash's products wrap.
@opaque(allocate)
def forward(x: Tensor, p: float, seed: Tensor) -> list[Tensor]:
    """Return the result and the mask. Each byte's index is hashed with the seed, and starts a stream of eight words."""
    index = torch.arange(cdiv(x.numel(), 8), device=x.device)
    first = mix(seed.int() ^ STEP) ^ (seed >> 32).int()
    keys = mix((mix(index.int() + first) ^ mix(first ^ seed.int())) + (index >> 32).int())
    bits = torch.arange(8, dtype=torch.int32, device=x.device)
    kept = mix(keys[:, None] + bits * STEP) > threshold(p)
    mask = (kept.byte() << bits.byte()).sum(1, dtype=torch.uint8)
    return [backward(x, p, mask), mask]


def backward(dy: Tensor, p: float, mask: Tensor) -> Tensor:
    bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=mask.device) & 1
    kept = bits.flatten()[: dy.numel()].view(dy.shape).bool()
    return torch.where(kept, dy.float() * gain(p), 0).to(dy.dtype).contiguous()
