"""The definition of softmax."""

import math

import torch
from torch import Tensor

from octavo.torch.library import opaque


def allocate(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


# If an autograd function's last step is traced and returns its own input, PyTorch 2.11 gives a gradient of zeros.
@opaque(allocate)
def forward(x: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    scores = x.float() * scale
    if mask is not None:
        scores = scores.masked_fill(mask, -math.inf)
    if causal:
        queries, keys = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        scores = scores.masked_fill(keys > queries[:, None] + (x.shape[-1] - x.shape[-2]), -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.softmax(-1).masked_fill(blind, 0).to(x.dtype).contiguous()


def backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    """Where y is zero, dy does not count: that of a logarithm is not finite there. `causal` only saves reading."""
    grads, probabilities = dy.float().masked_fill(y == 0, 0), y.float()
    dot = (grads * probabilities).sum(-1, keepdim=True)
    return ((grads - dot) * probabilities * scale).to(y.dtype).contiguous()
