"""Dropout, whose contenders draw different masks."""

from functools import partial

import torch
import torch.nn.functional as F

from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Function, Op, errors
from octavo.cli.bench.sweep import WrongResult
from octavo.torch.ops.dropout.api import dropout

_P = 0.1


def _case(tokens: int, width: int) -> Op:
    x = normal(tokens, width)
    # So that a zero in the result was dropped.
    x = x.masked_fill(x == 0, 1).requires_grad_()

    def check(function: Function) -> dict[str, float]:
        y, dy = function(x), normal(tokens, width)
        kept = y != 0
        dropped = 1 - int(kept.sum()) / x.numel()
        if abs(dropped - _P) > 6 * (_P * (1 - _P) / x.numel()) ** 0.5:
            raise WrongResult(f"{dropped:.5f} of the elements were dropped, not {_P}")
        got = y, *torch.autograd.grad(y, x, dy)
        return errors(got, [values.float() * kept / (1 - _P) for values in (x, dy)], 0.01)

    moved = 2 * x.nbytes + x.numel() // 8
    return Op((x,), partial(dropout, p=_P), lambda x: F.dropout(x, _P), moved, moved, check=check)


CASES = {"dropout": _case}
