"""The loss on the Hopper kernels. The tokens that count are moved to the front, and the kernels stop after them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK, FP8_BLOCK, FP8_TILE, Format, cdiv
from octavo.hopper import cross_entropy as kernels
from octavo.hopper import operands
from octavo.hopper.cross_entropy import SPAN
from octavo.hopper.program import Context
from octavo.jax import bridge, codes, spelling
from octavo.jax.ops.cross_entropy.reference import Head, Settings, chunk_size
from octavo.plan.loss import Loss


def refusal(settings: Settings, head: Head) -> str | None:
    if head.x.dtype == jnp.float32 or (any(settings.wanted[1:]) and not kernels.is_fused(settings.recipe)):
        return "the kernels of the loss take 16-bit values, and give gradients in fp8_block"
    return None


def sweep(settings: Settings, head: Head) -> list[Array | None]:
    """`reference.sweep`."""
    (tokens, hidden), vocabulary, wanted = head.x.shape, head.kernel.shape[1], settings.wanted
    size, counted = chunk_size(settings, tokens), head.labels != settings.loss.ignore_index
    ranks, rows = counted.cumsum(dtype=jnp.int32), jnp.arange(tokens, dtype=jnp.int32)
    places = jnp.where(counted, ranks - 1, ranks[-1] + rows - ranks)
    order = jnp.zeros_like(rows).at[places].set(rows, unique_indices=True)
    counts = [jnp.clip(ranks[-1] - rows[::step], 0, step) for step in (size, SPAN * size)]
    x, weight, labels = codes.pad(head.x[order], 1, 8), codes.pad(head.kernel.T, 1, 8), head.labels[order]
    upstream = head.upstream[order] if any(wanted[1:]) else None
    shapes = labels.shape, x.shape, weight.shape, (cdiv(tokens, size), vocabulary)
    types = zip(shapes, head.results((True, *wanted[1:])), strict=True)
    losses, dx, dweight, dbias = bridge.launch(
        functools.partial(_launch, settings.loss, size),
        # The kernels read labels of 64 bits, which JAX may not have.
        [x, weight, head.bias, jnp.stack([labels, labels >> 31], 1), upstream, rows, *counts],
        [None if each is None else jax.ShapeDtypeStruct(shape, each.dtype) for shape, each in types],
    )
    return [
        losses[places] if wanted[0] else None,
        dx[places, :hidden] if wanted[1] else None,
        dweight[:, :hidden].T if wanted[2] else None,
        dbias.sum(0) if wanted[3] else None,
    ]


@spelling.known
def _launch(loss: Loss, size: int, context: Context, inputs: list[Any], results: list[Any]) -> None:
    (x, weight, bias, labels, upstream, order, counts, span_counts), (losses, dx, dweight, dbias) = inputs, results
    (tokens, hidden), vocabulary, span = x.shape, weight.shape[0], SPAN * size

    def room(format: Format, rows: int, columns: int) -> list[Any]:
        return [context.empty(*each) for each in operands.layout(format, -2, rows, columns, 1)]

    transposed = dx and room(FP8_TILE, vocabulary, hidden)
    if transposed:
        kernels.transpose(context, weight, transposed)
    columns = dweight and room(FP8_BLOCK, min(span, tokens), BLOCK * cdiv(vocabulary))
    for index, start in enumerate(range(0, tokens, size)):
        own = [_part(each, start, size) for each in (x, labels, losses, upstream, dx)]
        blocks = columns and [_part(each, start % span // BLOCK, span) for each in columns]
        outputs = own[4], blocks, dbias and dbias.at(index)
        kernels.quantized(context, weight, bias, own[:4], [*loss], _part(counts, index, 1), transposed, *outputs)
        if columns and ((index + 1) % SPAN == 0 or start + size >= tokens):
            done, count = _part(order, start - start % span, span), _part(span_counts, start // span, 1)
            kernels.weight_gradient(context, x, done, count, columns, dweight, float(start >= span))


def _part(x: Any, start: int, most: int) -> Any:
    return x and x.view((min(most, x.shape[0] - start), *x.shape[1:]), x.strides, start * x.strides[0])
