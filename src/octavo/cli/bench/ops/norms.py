"""The norms over the whole width, and over each head of the queries in packed QKV."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Op
from octavo.formats import BLOCK, ELEMENTS, cdiv
from octavo.torch import Quantized
from octavo.torch.ops.norm.api import layer_norm, rms_norm


def with_copy(y: Tensor) -> tuple[Tensor, Quantized]:
    """Return y and its copy in fp8_block, in plain PyTorch that a compiler may fuse with what made y."""
    width = y.shape[-1]
    blocks = F.pad(y.detach().float(), (0, -width % BLOCK)).unflatten(-1, (cdiv(width), BLOCK))
    scales = (blocks.abs().amax(-1).clamp(min=1e-30) / ELEMENTS["e4m3"].largest).log2().ceil().exp2()
    data = (blocks / scales[..., None]).to(torch.float8_e4m3fn).flatten(-2)[..., :width]
    return y, Quantized(data, scales, "fp8_block")


def _rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float(), 1e-5).to(x.dtype)


def _standard(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float()).to(x.dtype)


def _leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [normal(*shape).requires_grad_() for shape in shapes]


def _layer_norm(tokens: int, width: int) -> Op:
    x, *_ = inputs = _leaves((tokens, width), (width,), (width,))
    return Op(inputs, layer_norm, _standard, 2 * x.nbytes, 3 * x.nbytes)


def _rms_norm(tokens: int, width: int) -> Op:
    x, _ = inputs = _leaves((tokens, width), (width,))
    return Op(inputs, rms_norm, _rms, 2 * x.nbytes, 3 * x.nbytes)


def _residual(tokens: int, width: int) -> Op:
    def octavo(x: Tensor, residual: Tensor, weight: Tensor) -> Any:
        return rms_norm(x, weight, residual=residual)

    def reference(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _rms(total, weight), total

    x, *_ = inputs = _leaves((tokens, width), (tokens, width), (width,))
    return Op(inputs, octavo, reference, 4 * x.nbytes, 4 * x.nbytes)


def _heads(tokens: int, width: int) -> Op:
    size = math.gcd(width, 128)
    heads = width // size
    x = normal(tokens, heads + heads // 2, size)[:, :heads].requires_grad_()
    return Op((x, *_leaves((size,))), rms_norm, _rms, 2 * x.nbytes, 3 * x.nbytes)


def _quantized(tokens: int, width: int) -> Op:
    x, _ = inputs = _leaves((tokens, width), (width,))
    moved = 2 * x.nbytes + x.numel() + 4 * tokens * cdiv(width)
    # Where the last bit of y differs, an element may round to the next FP8 value.
    return Op(inputs, partial(rms_norm, quantize="fp8_block"), lambda *a: with_copy(_rms(*a)), moved, limit=0.03)


CASES = {
    "layer-norm": _layer_norm,
    "rms-norm": _rms_norm,
    "rms-norm-residual": _residual,
    "rms-norm-heads": _heads,
    "rms-norm-fp8": _quantized,
}
