"""Softmax over rows of the whole width, in matrices that are square where the sizes allow."""

import math
from functools import partial

import torch
from torch import Tensor

from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Op
from octavo.torch.ops.softmax.api import softmax

_SCALE = 0.5


def _case(tokens: int, width: int, *, masked: bool = False, causal: bool = False) -> Op:
    queries = math.gcd(tokens, width)
    x = normal(tokens // queries, queries, width).requires_grad_()
    mask = None
    if masked:
        mask = torch.rand(queries, width, device=x.device) < 0.25
        mask[:, 0] = False

    # No row is wholly hidden, which spares the reference a reduction.
    def reference(x: Tensor) -> Tensor:
        scores = x.float() * _SCALE
        if mask is not None:
            scores = scores.masked_fill(mask, -math.inf)
        if causal:
            keys = torch.arange(width, device=x.device)
            scores = scores.masked_fill(keys > keys[-queries:, None], -math.inf)
        return scores.softmax(-1).to(x.dtype)

    # What causality hides need not be read.
    read = x.nbytes - causal * tokens * (queries - 1)
    forward = read + x.nbytes + (0 if mask is None else mask.nbytes)
    return Op((x,), partial(softmax, scale=_SCALE, mask=mask, causal=causal), reference, forward, 2 * read + x.nbytes)


CASES = {"softmax": _case, "softmax-masked": partial(_case, masked=True), "softmax-causal": partial(_case, causal=True)}
