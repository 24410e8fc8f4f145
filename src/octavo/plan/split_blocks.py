"""The definitions of one rank's share of a decoder block's parts: those of `blocks`, with no norm and no residual.

What may come from other ranks is quantised: x, if a part starts with a column layer, and dy, if it ends with a row one.
That dy is the part's last input, which only backward reads. A row layer's bias gets no gradient here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.activations import Activation
from octavo.plan import block_steps, blocks, steps
from octavo.plan.blocks import BATCH, HIDDEN, LENGTH, ROTARY, SIZES, TOKENS, WIDTH, _Projection
from octavo.plan.graph import Buffer, Plan
from octavo.plan.layer import Layer, Signature
from octavo.recipes import Recipe

_ROWS = TOKENS, HIDDEN


class Part(NamedTuple):
    """Backward is two plans, so that x can be gathered again during the `layer`'s, and dx can travel during `late`.

    Attributes:
        late: takes x and one of the other's results, and gives the gradients that need x.
        gradients: for each of the first inputs, the result of either plan that is its gradient, or None.
    """

    layer: Layer
    late: Plan
    gradients: list[Buffer | None]


def attention_input(signature: Signature) -> Part:
    """From x, the weights of q, k and v, their biases and what `blocks.heads` takes: q, k and v."""
    matrices = [(size, HIDDEN) for size in blocks.HEAD_WIDTHS]
    x, *_ = inputs = signature.buffers(_ROWS, *matrices, *[each[:1] for each in matrices], *blocks.TURNING)
    projection = _projection(signature, inputs, range(1, 4), 3)
    outputs, dys, dy, of_norms = blocks.turned(projection.forward(x), [*inputs[7:], signature.norms, ROTARY])
    dx = projection.input_gradient(projection.by_rows(dy))
    columns = steps.quantize(dy, projection.rows, -2, None, None, None)
    of_weights, of_biases = projection.gradients(dy, steps.convert(x, "f32"), steps.kept(columns))
    return _part(signature, inputs, outputs, dys, [dx, *of_weights, *of_biases, *of_norms], columns, of_weights)


def attention_output(signature: Signature) -> Part:
    """From x, a weight and a bias: this rank's term of the result. Backward holds x, and no copy of it."""
    x, _, _, dy = inputs = signature.buffers((BATCH, LENGTH, WIDTH), (HIDDEN, WIDTH), (HIDDEN,), _ROWS)
    projection = _projection(signature, inputs, range(1, 2), 1)
    y = projection.forward(block_steps.reshape(x, TOKENS, WIDTH))
    dx = projection.input_gradient(dy, x.dtype)
    of_weights, _ = projection.gradients(steps.convert(dy, "f32"), block_steps.reshape(x, TOKENS, WIDTH))
    return _part(signature, inputs, [y], [], [dx, *of_weights], None, [])


def feed_forward(signature: Signature) -> Part:
    """From x, the weights of gate, up and down, and their biases: this rank's term of down's result."""
    matrices = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    x, *_, dy = inputs = signature.buffers(_ROWS, *matrices, *[each[:1] for each in matrices], _ROWS)
    form, recipe = Activation.from_key(signature.activation), Recipe.from_key(signature.recipe)
    up, down = _projection(signature, inputs, range(1, 3), 3, True), _projection(signature, inputs, range(3, 4), 3)

    def activation(h: Buffer) -> Buffer:
        return down.by_rows(steps.gate(h, None, form, False, recipe, WIDTH, None))

    made = up.forward(x)
    y = down.forward(activation(made))

    h = block_steps.from_levels(*map(steps.kept, block_steps.to_levels(made)))
    dh = up.by_rows(steps.gate_gradient(down.input_gradient(dy, "f32"), h, None, form, False, recipe, None)[0])
    a = block_steps.beside(activation(h), dh)
    of_down, _ = down.gradients(steps.convert(dy, "f32"), steps.convert(a, "f32"))
    dx = up.input_gradient(dh)
    of_up, of_biases = up.gradients(steps.convert(steps.kept(dh), "f32"), steps.convert(x, "f32"))
    return _part(signature, inputs, [y], [], [dx, *of_up, *of_down, *of_biases], dh, [*of_up, *of_biases])


def _projection(signature: Signature, inputs: Any, places: range, count: int, gated: bool = False) -> _Projection:
    return _Projection(signature, inputs, places, count, [None] * len(places), [()] * len(places), gated)


def _part(
    signature: Signature,
    inputs: Any,
    outputs: Sequence[Buffer],
    dys: Sequence[Buffer],
    gradients: Sequence[Buffer],
    carried: Buffer | None,
    late: Sequence[Buffer],
) -> Part:
    """The `late` gradients are made of x and what is `carried`."""
    wanted = [gradient if dtype else None for gradient, dtype in zip(gradients, signature.grads, strict=False)]
    second = Plan(SIZES, [inputs[0], carried], [each for each in late if each in wanted])
    first = [*[each for each in wanted if each not in late], carried if second.results else None]
    return Part(Layer(SIZES, inputs, None, outputs, dys, first, (), None, None, varying=3), second, wanted)
