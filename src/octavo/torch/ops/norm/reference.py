"""The definition of LayerNorm and RMSNorm, in plain tensor code."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.torch.library import Grads, opaque
from octavo.torch.ops.quantize import emitted


class Settings(NamedTuple):
    subtract_mean: bool
    eps: float
    zero_centered: bool
    dtype: torch.dtype  # of y
    emit: str  # as `emitted.fused_key`


def allocate_forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, settings: Settings
) -> list[Tensor]:
    y = x.new_empty(x.shape, dtype=settings.dtype)
    statistics = x.new_empty((1 + settings.subtract_mean, *x.shape[:-1]), dtype=torch.float32)
    total = [] if residual is None else [x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))]
    return [y, statistics, *total, *emitted.allocate(y, settings.emit)]


def allocate_backward(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, statistics: Tensor, weight: Tensor, settings: Settings, grads: Grads
) -> list[Tensor]:
    shapes = x.shape, weight.shape, weight.shape
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, grads, strict=True) if dtype is not None]


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings) -> list[Tensor]:
    """Return in fp32 y, then each row's reciprocal deviation and, if it is subtracted, its mean."""
    x = x.contiguous().float()
    means = [x.mean(-1, keepdim=True)] if settings.subtract_mean else []
    x = x - means[0] if means else x
    rstd = (x.square().mean(-1, keepdim=True) + settings.eps).rsqrt()
    # An infinity would otherwise turn the rest of its row into zeros.
    rstd = rstd.masked_fill(rstd == 0, torch.nan)
    y = x * rstd * _gamma(weight, settings)
    return [y if bias is None else y + bias.float(), rstd, *means]


@opaque(allocate_forward)
def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, settings: Settings
) -> list[Tensor]:
    """Normalise x [..., C], or its rounded sum with `residual`. Every tensor may have any strides.

    Return contiguous buffers: y; the statistics of `normalize`, [1 or 2, ...]; any sum; any `emitted` copy of y.
    """
    y, statistics, *total = allocate_forward(x, residual, weight, bias, settings._replace(emit=""))
    if residual is not None:
        x = torch.add(x, residual, out=total[0])
    values, *moments = normalize(x, weight, bias, settings)
    return [y.copy_(values), statistics.copy_(torch.stack(moments)[..., 0]), *total, *emitted.compute(y, settings.emit)]


@opaque(allocate_backward)
def backward(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, statistics: Tensor, weight: Tensor, settings: Settings, grads: Grads
) -> list[Tensor]:
    """Return those of (dx, dweight, dbias) that have a dtype in `grads`, contiguous.

    x is what was normalised, and `dtotal` is its gradient from elsewhere, which dx includes.
    """
    results = allocate_backward(dy, dtotal, x, statistics, weight, settings, grads)
    dy, x, rstd = dy.contiguous().float(), x.contiguous().float(), statistics[0, ..., None]
    normal = (x - statistics[1, ..., None] if settings.subtract_mean else x) * rstd
    gradients = []
    if grads[0] is not None:
        scaled = dy * _gamma(weight, settings)
        dx = scaled - normal * (scaled * normal).mean(-1, keepdim=True)
        dx = (dx - scaled.mean(-1, keepdim=True) if settings.subtract_mean else dx) * rstd
        gradients.append(dx if dtotal is None else dx + dtotal)
    if grads[1] is not None:
        gradients.append((dy * normal).sum_to_size(weight.shape))
    if grads[2] is not None:
        gradients.append(dy.sum_to_size(weight.shape))
    return [result.copy_(gradient) for result, gradient in zip(results, gradients, strict=True)]


def _gamma(weight: Tensor, settings: Settings) -> Tensor:
    return weight.float() + 1 if settings.zero_centered else weight.float()
