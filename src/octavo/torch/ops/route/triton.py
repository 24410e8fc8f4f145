"""Routing on the Triton kernels."""

import torch
from torch import Tensor

from octavo.torch.library import opaque
from octavo.torch.ops.route.reference import Rule


def _results(logits: Tensor, bias: Tensor | None, rule: Rule) -> list[Tensor]:
    dtypes = torch.int64, torch.float32, logits.dtype
    return [logits.new_empty((logits.shape[0], rule.k), dtype=dtype) for dtype in dtypes]


def _gradient(dweights: Tensor, ids: Tensor, chosen: Tensor, logits: Tensor | None, experts: int, rule: Rule) -> Tensor:
    return chosen.new_empty(ids.shape[0], experts)


@opaque(_results)
def route(logits: Tensor, bias: Tensor | None, rule: Rule) -> list[Tensor]:
    """Return the reference's ids and weights, and then the chosen logits, each [T, k]."""
    from octavo.torch.ops.route import triton_launch

    results = _results(logits, bias, rule)
    triton_launch.route(logits, bias, rule, results)
    return results


@opaque(_gradient)
def backward(dweights: Tensor, ids: Tensor, chosen: Tensor, logits: Tensor | None, experts: int, rule: Rule) -> Tensor:
    """Return the logits' gradient. They are given only if the rule is `dense`."""
    from octavo.torch.ops.route import triton_launch

    dlogits = _gradient(dweights, ids, chosen, logits, experts, rule)
    triton_launch.backward(dweights, ids, chosen, logits, rule, dlogits)
    return dlogits
