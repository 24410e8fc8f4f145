"""The definitions of a decoder block's parts, for a recipe in blocks of 128.

Activations come and go as [B, S, C]. No norm's result is kept for backward, which makes it again from the stream.
`Signature.norms` has those of the stream, of q and of k, as far as a part has them.
"""

import functools
from collections.abc import Sequence
from typing import Any

from octavo.activations import Activation
from octavo.formats import FP8_BLOCK
from octavo.plan import adapters, block_steps, steps
from octavo.plan.adapters import Adapter
from octavo.plan.graph import Buffer
from octavo.plan.layer import Layer, Signature
from octavo.recipes import Recipe
from octavo.symbols import Symbol

# The first three change from call to call. RoPE has TABLES of 1 or BATCH sequences, which are ROTARY or half as wide.
SIZES: list[Any] = [Symbol() for _ in range(10)]
BATCH, LENGTH, TABLES, HIDDEN, WIDTH, HEADS, KV_HEADS, HEAD, ROTARY, TABLE_WIDTH = SIZES
TOKENS, STREAM = BATCH * LENGTH, (BATCH, LENGTH, HIDDEN)
_Q, _KV = (BATCH, LENGTH, HEADS, HEAD), (BATCH, LENGTH, KV_HEADS, HEAD)
HEAD_WIDTHS = HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD
TURNING = (HEAD,), (HEAD,), (TABLES, LENGTH, TABLE_WIDTH), (TABLES, LENGTH, TABLE_WIDTH)


@functools.lru_cache(maxsize=1024)
def norm(signature: Signature) -> Layer:
    """From x, a residual and the weight: the norm, the stream if it is `passed`, and the norm's rows if `fused`."""
    inputs = signature.buffers(STREAM, STREAM, (HIDDEN,))
    normed, dy = _Norm(signature, *inputs), Buffer(STREAM, signature.dtype)
    copy = [steps.quantize(normed.y, FP8_BLOCK, -1, None, None, None)] if signature.fused else []
    streams, dstreams = ([normed.stream], [normed.dstream]) if signature.passed else ([], [])
    outputs = [block_steps.reshape(normed.y, *STREAM), *streams, *copy]
    dx, dweight = normed.backward(_rows(dy), *dstreams)
    return _layer(signature, inputs, outputs, [dy, *dstreams], dx, dx, dweight)


@functools.lru_cache(maxsize=1024)
def heads(signature: Signature) -> Layer:
    """From q, k, the weights of their norms, cos and sin: q and k."""
    inputs = signature.buffers(_Q, _KV, *TURNING)
    (q, k), turning = inputs[:2], [*inputs[2:], signature.norms, ROTARY]
    outputs = block_steps.turn_heads(q, k, *turning)
    dys, held = [Buffer(y.shape, y.dtype) for y in outputs], (q, k) if turning[0] else (None, None)
    gradients = block_steps.heads_gradient(*dys, *held, *turning)
    return _layer(signature, inputs, outputs, dys, *gradients)


@functools.lru_cache(maxsize=1024)
def attention_input(signature: Signature) -> Layer:
    """From x, its norm's weight, the projections and what `heads` takes: q, k, v, and x if it is `passed`."""
    rows = [sum(HEAD_WIDTHS)] if signature.halved else HEAD_WIDTHS
    matrices, count = [(size, HIDDEN) for size in rows], len(rows)
    signature, adapted = adapters.take(signature, matrices)
    inputs = signature.buffers(STREAM, (HIDDEN,), *matrices, *[(size,) for size in rows], *TURNING, *matrices)
    turning = [*inputs[2 + 2 * count : 6 + 2 * count], signature.norms[1:], ROTARY]
    projection = _Projection(signature, inputs, range(2, 2 + count), count, inputs[-count:], adapted)
    normed = _Norm(signature, inputs[0], None, inputs[1])
    outputs, dys, dy, dweights = turned(projection.forward(normed.y), turning)
    streams, dstreams = ([normed.stream], [normed.dstream]) if signature.passed else ([], [])
    of_norm = normed.backward(projection.input_gradient(projection.by_rows(dy)), *dstreams)
    of_weights, of_biases = projection.gradients(dy, normed.again())
    gradients = *of_norm, *of_weights, *of_biases, *dweights
    return _layer(signature, inputs, outputs + streams, dys + dstreams, *gradients, adapted=adapted)


@functools.lru_cache(maxsize=1024)
def attention_output(signature: Signature) -> Layer:
    """From x, a residual of the result's dtype, and a projection: their sum. Backward holds x, and no copy of it."""
    matrix = HIDDEN, WIDTH
    signature, adapted = adapters.take(signature, [matrix])
    x, residual, *_ = inputs = signature.buffers((BATCH, LENGTH, WIDTH), STREAM, matrix, (HIDDEN,), matrix)
    projection = _Projection(signature, inputs, range(2, 3), 1, inputs[-1:], adapted)
    y = block_steps.reshape(projection.forward(_rows(x), residual and _rows(residual)), *STREAM)

    dy = Buffer(STREAM, signature.dtype)
    rows = _rows(dy)
    dx = block_steps.reshape(projection.input_gradient(projection.by_rows(rows), x.dtype), *x.shape)
    of_weights, of_biases = projection.gradients(rows, _rows(x))
    return _layer(signature, inputs, [y], [dy], dx, dy, *of_weights, *of_biases, adapted=adapted)


@functools.lru_cache(maxsize=1024)
def feed_forward(signature: Signature) -> Layer:
    """From x, a residual, the norm's weight and the projections: down's result plus the stream, if that is `fused`.

    Otherwise down's result, and the stream if it is `passed`. As in experts, the activation exists only in FP8.
    If it is `halved`, the weights may lie along either `axis`.
    Gate and up are most of what a block keeps for backward, so they are kept in 8 bits.
    """
    matrices = [*([(2 * WIDTH, HIDDEN)] if signature.halved else [(WIDTH, HIDDEN)] * 2), (HIDDEN, WIDTH)]
    signature, adapted = adapters.take(signature, matrices)
    stored = [each[:: 1 if signature.axis == -1 else -1] for each in matrices]
    inputs = signature.buffers(STREAM, STREAM, (HIDDEN,), *stored, *[each[:1] for each in matrices], *stored)
    count, form, recipe = len(matrices), Activation.from_key(signature.activation), Recipe.from_key(signature.recipe)
    up = _Projection(signature, inputs, range(3, 2 + count), count, inputs[-count:-1], adapted[:-1], gated=True)
    down = _Projection(signature, inputs, range(2 + count, 3 + count), count, inputs[-1:], adapted[-1:])

    def activation(h: Buffer) -> Buffer:
        return down.by_rows(steps.gate(h, None, form, False, recipe, WIDTH, None))

    normed = _Norm(signature, *inputs[:3])
    h = up.forward(normed.y)
    y = block_steps.reshape(down.forward(activation(h), _rows(normed.stream) if signature.fused else None), *STREAM)

    dy, h = Buffer(STREAM, signature.dtype), block_steps.from_levels(*map(steps.kept, block_steps.to_levels(h)))
    streams, dstreams = ([normed.stream], [normed.dstream]) if signature.passed else ([], [])
    rows = _rows(dy)
    g = down.input_gradient(down.by_rows(rows), "f32")
    dh = up.by_rows(steps.gate_gradient(g, h, None, form, False, recipe, None)[0])
    a = block_steps.beside(activation(h), dh)
    of_down, of_down_bias = down.gradients(rows, steps.convert(a, "f32"))
    dx, of_norm = normed.backward(up.input_gradient(dh), *([dy] if signature.fused else dstreams))
    of_up, of_up_biases = up.gradients(steps.convert(dh, "f32"), normed.again())
    gradients = dx, dx, of_norm, *of_up, *of_down, *of_up_biases, *of_down_bias
    return _layer(signature, inputs, [y, *streams], [dy, *dstreams], *gradients, adapted=adapted)


PARTS = norm, heads, attention_input, attention_output, feed_forward


def _rows(x: Buffer) -> Buffer:
    return block_steps.reshape(x, TOKENS, x.shape[-1])


def turned(joined: Buffer, turning: Any) -> tuple[list[Buffer], list[Buffer], Buffer, list[Buffer]]:
    """Return q, k and v of a GEMM's result; their gradients; and from those, the result's and the norms' weights'."""
    parts = block_steps.split(joined, 1, *HEAD_WIDTHS)
    q, k, v = [block_steps.reshape(part, *shape) for part, shape in zip(parts, (_Q, _KV, _KV), strict=True)]
    outputs = [*(block_steps.turn_heads(q, k, *turning) if any(turning[:4]) else (q, k)), v]

    dq, dk, dv = dys = [Buffer(y.shape, y.dtype) for y in outputs]
    held = (steps.kept(q), steps.kept(k)) if turning[0] else (None, None)
    dq, dk, *dweights = block_steps.heads_gradient(dq, dk, *held, *turning)
    return outputs, dys, block_steps.join_heads(dq, dk, dv), dweights


def _layer(
    signature: Signature,
    inputs: Any,
    outputs: Sequence[Buffer],
    dys: Sequence[Buffer],
    *gradients: Any,
    adapted: Sequence[Sequence[Adapter]] = (),
) -> Layer:
    grads, found = signature.grads, [adapter for own in adapted for adapter in own]
    inputs = [*inputs, *[each.mask[0] for each in found[:1] if each.mask[0]]]
    for each in reversed(found):
        inputs, gradients, grads = [each.down, each.up, *inputs], each.gradients + gradients, each.grads + grads
    wanted = [gradient if dtype else None for gradient, dtype in zip(gradients, grads, strict=True)]
    return Layer(SIZES, inputs, None, outputs, dys, wanted, (), None, None, varying=3)


class _Norm:
    """The sum that makes the `stream`, and its norm `y` as rows. `dstream` stands for its gradient from elsewhere."""

    def __init__(self, signature: Signature, x: Buffer, residual: Buffer | None, weight: Buffer) -> None:
        self._own, self._dtype = (weight, signature.norms[0]), signature.dtype
        self.y, total, rstd = block_steps.normalize(_rows(x), residual and _rows(residual), *self._own, signature.dtype)
        self.stream = block_steps.reshape(total, *STREAM) if residual else x
        self.dstream = Buffer(STREAM, self.stream.dtype)
        self._kept = _rows(steps.kept(self.stream) if residual else x), steps.kept(rstd)

    def again(self) -> Buffer:
        return block_steps.renormalize(*self._kept, *self._own, self._dtype)

    def backward(self, dy: Buffer, dstream: Buffer | None = None) -> tuple[Buffer, Buffer]:
        dx, dweight = block_steps.norm_gradient(dy, dstream and _rows(dstream), *self._kept, *self._own)
        return block_steps.reshape(dx, *STREAM), dweight


class _Projection:
    """The three GEMMs of some weights that share their input, with any adapters of each.

    The weights lie at `places` of the inputs, and their biases, all or none, `count` places on.
    """

    def __init__(
        self,
        signature: Signature,
        inputs: Any,
        places: range,
        count: int,
        ready: Any,
        adapted: Sequence[Sequence[Adapter]],
        gated: bool = False,
    ) -> None:
        self.recipe, self.dtype, self.gated = Recipe.from_key(signature.recipe), signature.dtype, gated
        self.weights = [copy or inputs[place] for copy, place in zip(ready, places, strict=True)]
        self.axis = signature.axis
        self.weights = self.weights if self.axis == -1 else [*map(block_steps.transpose, self.weights)]
        self.biases = [inputs[place + count] for place in places]
        self.of_weights, self.of_biases = [[signature.grads[place + on] for place in places] for on in (0, count)]
        assert self.recipe.wgrad
        self.rows, self.tiles = self.recipe.wgrad
        self.adapters = adapters.join(self.recipe, self.weights, adapted)

    def by_rows(self, x: Buffer) -> Buffer:
        return steps.quantize(x, self.rows, -1, None, None, None)

    def forward(self, x: Buffer, residual: Buffer | None = None) -> Buffer:
        left, bias = x if x.format else self.by_rows(x), self.biases[0]
        if bias and len(self.biases) > 1:
            bias = block_steps.join_biases(self.gated, *self.biases)
        left = self.adapters.forward(left) if self.adapters else left
        y = steps.multiply(left, self._weight(-1), -1, None, bias, self.recipe, self.dtype)
        return block_steps.add(y, residual) if residual else y

    def input_gradient(self, dy: Buffer, dtype: str | None = None) -> Buffer:
        dy, term = self.adapters.backward(dy, self.dtype) if self.adapters else (dy, None)
        dx = steps.multiply(dy, self._weight(-2), -2, None, None, self.recipe, dtype or self.dtype)
        return block_steps.add(dx, term) if term else dx

    def gradients(self, dy: Buffer, x: Buffer, left: Buffer | None = None) -> tuple[Sequence[Buffer], Sequence[Buffer]]:
        """Return those of the weights and of the biases, and give the adapters theirs. `input_gradient` comes first.

        `left` is dy by columns, if that has been made.
        """
        left = left or steps.quantize(dy, self.rows, -2, None, None, None)
        right = steps.quantize(x, self.tiles, -2, None, None, None)
        if self.adapters:
            self.adapters.gradients(left, right)
        sums = self._split(steps.column_sums(dy, None, None, _common(self.of_biases)))
        joined = steps.weight_gradient(left, right, None, self.recipe, _common(self.of_weights), self.axis)
        return self._split(joined), sums

    def _weight(self, axis: int) -> Buffer:
        first, gated = self.weights[0], self.gated and axis == -1
        if self.adapters and self.adapters.down and axis == -2:
            return block_steps.join_weights(self.tiles, axis, gated, None, *self.weights, self.adapters.down)
        more = self.adapters.up if self.adapters and axis == -1 else None
        if len(self.weights) > 1 or gated or more:
            return block_steps.join_weights(self.tiles, axis, gated, more, *self.weights)
        return first if first.format else steps.quantize_weight(first, self.tiles, axis, None, None)[0]

    def _split(self, x: Buffer) -> Sequence[Buffer]:
        return block_steps.split(x, 0, *[weight.shape[0] for weight in self.weights]) if len(self.weights) > 1 else [x]


def _common(dtypes: Sequence[str | None]) -> str:
    """Return the dtype in which one GEMM gives several gradients."""
    wanted = set(filter(None, dtypes))
    return wanted.pop() if len(wanted) == 1 else "f32"
