"""The loss on the Hopper kernels. `reference` documents `sweep`.

Under the default recipe, and where no gradient is needed, the tokens that count are moved to the front, and the kernels
stop after them.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, FP8_BLOCK, FP8_TILE, Format
from octavo.hopper import cross_entropy as kernels
from octavo.hopper import operands
from octavo.hopper.arrays import round_up
from octavo.hopper.cross_entropy import SPAN, is_fused
from octavo.plan.loss import Loss
from octavo.torch import bridge
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.cross_entropy import reference
from octavo.torch.ops.cross_entropy.reference import Settings
from octavo.torch.ops.gemm import layouts

# What `weight_gradient` takes: each row's token, how many count, and the FP8 gradient of the logits with its scales.
OPERAND_PARTS = 4


def postpones(tokens: int, hidden: int, settings: Settings) -> bool:
    """Whether to leave the weight's gradient as its FP8 operand, for `weight_gradient` to multiply in backward.

    That takes no fp32 sum, and so it is chosen where the operand is no larger than the sum and a span together.
    """
    return is_fused(settings.recipe) and bool(tokens <= 4 * hidden + SPAN * settings.chunk)


def _score(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Any, loss: Loss
) -> tuple[Tensor, Tensor]:
    losses, out = x.new_empty(len(x), dtype=torch.float32), x.new_empty(len(x), round_up(len(weight), BLOCK))
    tokens = [layouts.along(x, -1), labels.contiguous(), losses, upstream.contiguous()]
    bridge.launch(kernels.plain, weight, bias, tokens, list(loss), out)
    return losses, out[:, : len(weight)]


@opaque(reference.allocate)
def sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, seed: Tensor | None,
    settings: Settings, grads: Grads,
) -> list[Tensor]:  # fmt: skip
    if upstream is None or is_fused(settings.recipe):
        return _sweep(x, weight, bias, labels, upstream, settings, grads, False)
    return reference.sweep_with(_score, x, _readable(weight, settings), bias, labels, upstream, seed, settings, grads)


def _allocate_postponed(
    x: Tensor, weight: Tensor, bias: Any, labels: Tensor, upstream: Any, seed: Any, settings: Settings, grads: Grads
) -> list[Tensor]:
    others = reference.allocate(x, weight, bias, labels, upstream, seed, settings, (grads[0], None, grads[2]))
    order, count = labels.new_empty(labels.shape, dtype=torch.int32), labels.new_empty(1)
    return [*others, order, count, *_buffers(x, FP8_BLOCK, x.shape[0], round_up(weight.shape[0], BLOCK))]


@opaque(_allocate_postponed)
def sweep_postponed(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, seed: Tensor | None,
    settings: Settings, grads: Grads,
) -> list[Tensor]:  # fmt: skip
    """`sweep` without the weight's gradient, but with what `weight_gradient` takes for it at the end."""
    return _sweep(x, weight, bias, labels, upstream, settings, grads, True)


@opaque(lambda x, factors, operand, vocabulary, dtype: x.new_empty((vocabulary, x.shape[1]), dtype=dtype))
def weight_gradient(x: Tensor, factors: Tensor, operand: list[Tensor], vocabulary: int, dtype: torch.dtype) -> Tensor:
    """Finish the weight's gradient. Each token's further factor, of `factors` [T, 1] or [1, 1], goes on its x."""
    order, count, *columns = [each.contiguous() for each in operand]
    scaled = torch.mul(x, factors, out=x.new_empty(x.shape, dtype=torch.bfloat16))
    out = x.new_empty((vocabulary, x.shape[1]), dtype=dtype)
    bridge.launch(kernels.weight_gradient, scaled, order, count, columns, out, 0.0)
    return out


def _sweep(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, upstream: Tensor | None, settings: Settings,
    grads: Grads, postponed: bool,
) -> list[Tensor]:  # fmt: skip
    (tokens, hidden), vocabulary = x.shape, len(weight)
    reference.check_labels(labels, vocabulary, settings.loss.ignore_index)
    summed = grads[0], None if postponed else grads[1], grads[2]
    losses, *others = reference.allocate(x, weight, bias, labels, upstream, None, settings, summed)
    dx, dweight, dbias = [None if needed is None else others.pop(0) for needed in summed]
    order, places, count = _counted_first(labels != settings.loss.ignore_index)
    x, weight, transposed, columns = x.to(settings.dtype), _readable(weight, settings), None, None
    if dx is not None:
        transposed = _buffers(x, FP8_TILE, vocabulary, hidden)
        bridge.launch(kernels.transpose, weight, transposed)
    chunks = reference.chunks(tokens, settings.chunk)
    size = chunks[0].stop
    span = tokens if postponed else min(SPAN * size, tokens)
    if grads[1] is not None:
        columns = _buffers(x, FP8_BLOCK, span, round_up(vocabulary, BLOCK))
    left = count - torch.arange(0, tokens, size, device=x.device)
    labels, upstream = labels.index_select(0, order), None if upstream is None else upstream.index_select(0, order)
    partials = None if dbias is None else dbias.new_empty(len(chunks), vocabulary)
    for index, rows in enumerate(chunks):
        own, first = layouts.along(x.index_select(0, order[rows]), -1), rows.start % span
        bridge.launch(
            kernels.quantized, weight, bias, [own, labels[rows], losses[rows], _part(upstream, rows)],
            list(settings.loss), left[index, None].clamp(0, own.shape[0]), transposed, _part(dx, rows),
            columns and [each[first // BLOCK :] for each in columns], _part(partials, index),
        )  # fmt: skip
        if dweight is not None and (rows.stop % span == 0 or rows.stop >= tokens):
            done = order[rows.start - first : rows.stop]
            counted = left[index - first // size, None].clamp(0, len(done))
            bridge.launch(kernels.weight_gradient, x, done, counted, columns, dweight, float(rows.start >= span))
    del transposed
    gradients = (
        None if dx is None else dx.index_select(0, places),
        dweight,
        None if partials is None else partials.sum(0),
    )
    results = [losses.index_select(0, places), *[each for each in gradients if each is not None]]
    return [*results, order, count, *columns] if postponed and columns else results


def _counted_first(counted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's token, each token's row, and [1], how many tokens count."""
    ranks, tokens = counted.cumsum(0), torch.arange(len(counted), dtype=torch.int32, device=counted.device)
    count = ranks[-1:].clone()
    places = torch.where(counted, ranks - 1, count + tokens - ranks)
    return torch.empty_like(tokens).scatter_(0, places, tokens), places, count


def _part(x: Tensor | None, index: slice | int) -> Tensor | None:
    return None if x is None else x[index]


def _readable(weight: Tensor, settings: Settings) -> Any:
    return layouts.along(weight.to(settings.dtype), -1)


def _buffers(like: Tensor, format: Format, rows: int, columns: int) -> list[Tensor]:
    """Return the data and scales that take [rows, columns] for a sum along the rows."""
    layout = operands.layout(format, -2, rows, columns, 1)
    return [like.new_empty(shape, dtype=bridge.DTYPES[dtype]) for shape, dtype in layout]
