"""The steps of a decoder block's parts on PyTorch's tensors. `octavo.plan.block_steps` documents each."""

import itertools
from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.plan.block_steps import Norm
from octavo.torch import backends, checks
from octavo.torch.bridge import DTYPES
from octavo.torch.ops.gemm.api import gemm
from octavo.torch.ops.norm import reference, triton
from octavo.torch.ops.norm.reference import Settings
from octavo.torch.ops.quantize import api as quantization
from octavo.torch.ops.quantize.stochastic import noise
from octavo.torch.quantized import Quantized, assemble, put_together, take_apart


def reshape(x: Tensor, *shape: int) -> Tensor:
    """Autograd would forbid in-place changes to an output that it knows for a view."""
    return x.reshape(shape).detach()


def beside(x: Any, other: Any) -> Any:
    return x


def add(x: Tensor, residual: Tensor) -> Tensor:
    return x + residual


def _backend(x: Tensor) -> Any:
    return triton if backends.fused(x.device, checks.any_empty(x)) == "triton" else reference


def normalize(x: Tensor, residual: Tensor | None, weight: Tensor, norm: Norm, dtype: str) -> tuple[Any, ...]:
    y, statistics, *total = _backend(x).forward(x, residual, weight, None, Settings(False, *norm, DTYPES[dtype], ""))
    return y, total[0] if total else None, statistics[0]


def renormalize(stream: Tensor, rstd: Tensor, weight: Tensor, norm: Norm, dtype: str) -> Tensor:
    return (stream.float() * rstd[:, None] * (weight.float() + norm[1])).to(DTYPES[dtype])


def norm_gradient(dy: Tensor, dstream: Any, stream: Tensor, rstd: Tensor, weight: Tensor, norm: Norm) -> Any:
    settings, grads = Settings(False, *norm, dy.dtype, ""), (stream.dtype, weight.dtype, None)
    return _backend(dy).backward(dy, dstream, stream, rstd[None], weight, settings, grads)


def to_levels(x: Tensor) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, BLOCK))
    steps = (blocks.abs().amax(2, keepdim=True) * (1 / 126.5)).clamp_min(2.0**-126).bfloat16().float()
    levels = (blocks / steps).nan_to_num(0).round() + 128
    return levels.to(torch.uint8).flatten(1), steps[..., 0].mT.contiguous()


def from_levels(levels: Tensor, steps: Tensor) -> Tensor:
    return ((levels.unflatten(1, (-1, BLOCK)).float() - 128) * steps.mT[..., None]).flatten(1)


def _turn(x: Tensor, cos: Tensor | None, sin: Any, rotary: int, back: bool) -> Tensor:
    """Return RoPE of x, or going `back` its transpose, in fp32."""
    x = x.contiguous().float()
    if cos is None:
        return x
    cos, sin = (table.float().tile(rotary // table.shape[-1])[:, :, None] for table in (cos, sin))
    first, second = (x[..., :rotary] * sin if back else x[..., :rotary]).chunk(2, -1)
    partners = torch.cat([second, -first], -1) if back else torch.cat([-second, first], -1) * sin
    return torch.cat([x[..., :rotary] * cos + partners, x[..., rotary:]], -1)


def turn_heads(q: Tensor, k: Tensor, q_weight: Any, k_weight: Any, cos: Any, sin: Any, norms: Any, rotary: int) -> Any:
    results = []
    for x, weight, norm in itertools.zip_longest((q, k), (q_weight, k_weight), norms):
        y = x if weight is None else normalize(x, None, weight, norm, "f32")[0]
        results.append(_turn(y, cos, sin, rotary, False).to(x.dtype))
    return results


def heads_gradient(
    dq: Tensor, dk: Tensor, q: Any, k: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any, norms: Any, rotary: int
) -> list[Any]:
    results = []
    for dy, x, weight, norm in itertools.zip_longest((dq, dk), (q, k), (q_weight, k_weight), norms):
        dy = _turn(dy, cos, sin, rotary, True).to(dy.dtype)
        if weight is None:
            results.append((dy, None))
        else:
            results.append(norm_gradient(dy, None, x, normalize(x, None, weight, norm, "f32")[2], weight, norm))
    return [result[index] for index in range(2) for result in results]


def _join(parts: list[Tensor], axis: int) -> Tensor:
    """Under autocast, a CPU's `cat` refuses the other 16-bit dtype, so each part is copied in."""
    sizes = [cdiv(part.shape[axis]) * BLOCK for part in parts]
    joined = parts[0].new_zeros((*parts[0].shape[:axis], sum(sizes), *parts[0].shape[axis + 1 :]))
    for room, part in zip(joined.split(sizes, axis), parts, strict=True):
        room.narrow(axis, 0, part.shape[axis]).copy_(part)
    return joined


def join_heads(*parts: Tensor) -> Tensor:
    return _join([part.flatten(2).flatten(0, 1) for part in parts], 1)


def join_weights(format: Format, axis: int, gated: bool, more: Any, *weights: Tensor | Quantized) -> Quantized:
    parts = [each if isinstance(each, Quantized) else quantization.quantize(each, format, axis) for each in weights]
    data = _join([part.data.view(torch.uint8) for part in parts], 0).view(parts[0].data.dtype)
    joined = assemble(data, torch.cat([part.scales for part in parts]), None, None, format, -1, parts[0].dtype)
    return joined if more is None else widen(joined, quantization.quantize(more, format, axis))


def widen(x: Quantized, more: Quantized) -> Quantized:
    data = _join([x.data.view(torch.uint8), more.data.view(torch.uint8)], 1).view(x.data.dtype)
    return assemble(data, torch.cat([x.scales, more.scales], 1), None, None, x.format, -1, x.dtype)


def place(rows: int, columns: int, *parts: Any) -> Tensor:
    whole: Tensor = parts[0].new_zeros((rows, columns), dtype=torch.float32)
    for part, row, column, factor in zip(*[iter(parts)] * 4, strict=True):
        whole[row : row + part.shape[0], column : column + part.shape[1]] = part.float() * factor
    return whole


def cut(x: Tensor, row: int, column: int, factor: float, dtype: str, rows: int, columns: int) -> Tensor:
    return (x[row : row + rows, column : column + columns] * factor).to(DTYPES[dtype]).contiguous()


def _kept(seed: Tensor, threshold: int, tokens: int, channels: int) -> Tensor:
    lines, positions = [torch.arange(size, device=seed.device) for size in (tokens, channels)]
    return noise(seed, lines[:, None], positions).long() % 2**32 >= threshold


def drop(x: Quantized, seeds: Tensor, index: int, threshold: int) -> Quantized:
    (_, *others), rest = take_apart(x)
    kept = x.data.view(torch.uint8) * _kept(seeds[index], threshold, *x.shape)
    return put_together((kept.view(x.data.dtype), *others), rest)  # type: ignore[no-any-return]


def multiply_kept(
    rows: Quantized, weight: Quantized, addend: Any, seeds: Tensor, index: int, threshold: int, dtype: str
) -> Tensor:
    product = gemm(rows, weight, out_dtype=DTYPES[dtype])
    kept = torch.where(_kept(seeds[index], threshold, *product.shape), product, 0)
    return kept if addend is None else addend + kept


def join_biases(gated: bool, *biases: Tensor) -> Tensor:
    return _join([bias.float() for bias in biases], 0)


def split(x: Tensor, axis: int, *widths: int) -> list[Tensor]:
    starts = itertools.accumulate([cdiv(width) * BLOCK for width in widths], initial=0)
    parts = [x.narrow(axis, start, width) for start, width in zip(starts, widths, strict=False)]
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]
