"""Softmax top-k routing."""

import contextlib
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Routing(NamedTuple):
    """A router's decision for T tokens. The logits and weights carry gradients, for auxiliary losses."""

    logits: Tensor  # [T, E], fp32
    expert_ids: Tensor  # [T, k], best first
    expert_weights: Tensor  # [T, k], fp32, summing to 1


def route(x: Tensor, weight: Tensor, top_k: int, invariant: bool) -> Routing:
    """Route x [T, H] by the router's weight [E, H]."""
    # A library's order of summation depends on T. In fp64 the difference is far below fp32's last bit.
    dtype = torch.float64 if invariant else torch.float32
    with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
        logits = F.linear(x.to(dtype), weight.to(dtype)).float()
    # The softmax of the k best logits equals the k best probabilities, normalised.
    best, expert_ids = logits.topk(top_k)
    return Routing(logits, expert_ids, best.to(dtype).softmax(-1).float())
