"""The loss in plain tensor code, around Octavo's quantiser and GEMM on whichever backend serves those."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.formats import Format
from octavo.plan.loss import Loss, chunk_length
from octavo.recipes import Recipe
from octavo.torch import groups
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.gemm.api import gemm
from octavo.torch.ops.linear import hadamard
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized

Score = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor | None, Loss], tuple[Tensor, Tensor | None]]


class Settings(NamedTuple):
    """`dtype` is that of the first GEMM's operands, and `chunk` the most tokens whose logits exist at once."""

    loss: Loss
    recipe: Recipe
    dtype: torch.dtype
    chunk: int


def chunks(tokens: int, most: int) -> list[slice]:
    size = chunk_length(tokens, most)
    return [slice(start, start + size) for start in range(0, tokens, size)]


def check_labels(labels: Tensor, vocabulary: int, ignore_index: int) -> None:
    """Raise on a label out of range, where that is asked for or costs no wait."""
    if groups.checked(labels) and len(bad := labels[_is_bad(labels, vocabulary, ignore_index)]):
        raise ValueError(f"labels must be from 0 to {vocabulary - 1}, or ignore_index ({ignore_index}), got {bad[0]}")


def _is_bad(labels: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
    return ((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index)


def capped(products: Tensor, scale: float, cap: float) -> Tensor:
    """Return the logits."""
    if cap:
        return cap * torch.tanh(products * (scale / cap))
    return products if scale == 1 else products * scale


def token_losses(logits: Tensor, labels: Tensor, loss: Loss) -> Tensor:
    """The definition, for fp32 logits [T, V]. Autograd can follow it."""
    vocabulary, log_p = logits.shape[1], logits.log_softmax(1)
    losses = (loss.smoothing - 1) * log_p.gather(1, labels.clamp(0, vocabulary - 1)[:, None])[:, 0]
    if loss.smoothing:
        losses = losses - loss.smoothing * log_p.mean(1)
    if loss.z_loss:
        losses = losses + loss.z_loss * logits.logsumexp(1).square()
    losses = losses * torch.where(_is_bad(labels, vocabulary, loss.ignore_index), math.nan, 1.0).float()
    return losses.masked_fill(labels == loss.ignore_index, 0)


def score(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, loss: Loss
) -> tuple[Tensor, Tensor | None]:
    """Return a chunk's losses and, given their gradient, that of x @ weight.T in x's dtype."""
    logits = capped(gemm(x, weight.mT, bias=bias, out_dtype=torch.float32), loss.scale, loss.cap)
    losses, vocabulary = token_losses(logits, labels, loss), len(weight)
    if upstream is None:
        return losses, None
    gradient, places = logits.softmax(1), labels.clamp(0, vocabulary - 1)[:, None]
    if loss.z_loss:
        gradient *= 1 + 2 * loss.z_loss * logits.logsumexp(1, keepdim=True)
    gradient.scatter_(1, places, gradient.gather(1, places) - (1 - loss.smoothing))
    if loss.smoothing:
        gradient -= loss.smoothing / vocabulary
    if loss.cap:
        gradient *= logits.div_(loss.cap).square_().neg_().add_(1)
    del logits
    factors = (upstream * loss.scale).masked_fill(_is_bad(labels, vocabulary, loss.ignore_index), math.nan)
    return losses, gradient.mul_(factors.masked_fill(labels == loss.ignore_index, 0)[:, None]).to(x.dtype)


def allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, seed: Tensor | None,
    settings: Settings, grads: Grads,
) -> list[Tensor]:  # fmt: skip
    # The upstream gradient has yet to scale them, and of the 16-bit types only BF16 has the range for that.
    dtypes = torch.bfloat16 if grads[0] == torch.bfloat16 else torch.float32, torch.float32, torch.float32
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), dtypes, grads, strict=True)
    gradients = [x.new_empty(shape, dtype=dtype) for shape, dtype, needed in shapes if needed is not None]
    return [x.new_empty(labels.shape, dtype=torch.float32), *gradients]


@opaque(allocate)
def sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, seed: Tensor | None,
    settings: Settings, grads: Grads,
) -> list[Tensor]:  # fmt: skip
    """Return the losses [T], then those of the gradients of x, the weight and the bias that `grads` asks for.

    Args:
        x, weight, bias: [T, H], [V, H] and [V].
        labels: [T], in int64. The row of x that an ignored label has does not matter.
        upstream: [T], the fp32 gradient of the losses, if any gradient is asked for.
        seed: for a recipe that rounds stochastically.
    """
    # The order of cuBLAS's sums depends on the operands' strides and alignment.
    if not weight.is_contiguous() or weight.data_ptr() % 16:
        weight = weight.clone(memory_format=torch.contiguous_format)
    return sweep_with(score, x.contiguous(), weight, bias, labels, upstream, seed, settings, grads)


def sweep_with(
    score: Score, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None,
    seed: Tensor | None, settings: Settings, grads: Grads, vocabulary: int | None = None,
) -> list[Tensor]:  # fmt: skip
    """`sweep`, with any backend's `score`. The weight may have only a part of the `vocabulary`."""
    loss, recipe, dtype, chunk = settings
    check_labels(labels, vocabulary or len(weight), loss.ignore_index)
    results = allocate(x, weight, bias, labels, upstream, seed, settings, grads)
    remaining = iter(results[1:])
    dx, dweight, dbias = [None if needed is None else next(remaining) for needed in grads]
    for total in (dweight if not len(x) else None, dbias):
        if total is not None:
            total.zero_()
    dgrad, wgrad, fast = recipe.dgrad or (None, None), recipe.wgrad or (None, None), recipe.fast_accumulation
    weight = weight.to(dtype)
    right = weight if dx is None else _operand(weight, dgrad[1], -2)
    for index, rows in enumerate(chunks(len(x), chunk)):
        own = x[rows].to(dtype).masked_fill((labels[rows] == loss.ignore_index)[:, None], 0)
        results[0][rows], dz = score(
            own, weight, bias, labels[rows], None if upstream is None else upstream[rows], loss
        )
        if dz is None:
            continue
        if dbias is not None:
            dbias += dz.sum(0, dtype=torch.float32)
        if dx is not None:
            left = _operand(dz, dgrad[0], -1, seed, 2 * index)
            gemm(left, right, out=dx[rows], fast_accumulation=fast, batch_invariant=recipe.batch_invariant)
            del left
        if dweight is not None:
            if recipe.wgrad and recipe.hadamard:
                dz, own = hadamard.transform(dz, None), hadamard.transform(own, None)
            pair = _operand(dz, wgrad[0], -2, seed, 2 * index + 1).mT, _operand(own, wgrad[1], -2)
            gemm(*pair, out=dweight, beta=float(index > 0), fast_accumulation=fast)
            del pair
        del dz
    return results


def _operand(
    x: Tensor, format: Format | None, axis: int, seed: Tensor | None = None, draw: int = 0
) -> Tensor | Quantized:
    return x if format is None else quantize(x, format, axis, seed=None if seed is None else seed + draw)
