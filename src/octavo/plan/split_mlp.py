"""The definition of one rank's share of a gated MLP, for a recipe in blocks of 128: `blocks.feed_forward` with no norm.

Its tokens come quantised. Backward is two plans, so that the tokens can be gathered again during the first, and their
gradient can travel during the second.
"""

import functools

from octavo.activations import Activation
from octavo.plan import block_steps, steps
from octavo.plan.blocks import HIDDEN, SIZES, TOKENS, WIDTH, _Projection
from octavo.plan.graph import Buffer, Plan
from octavo.plan.layer import Layer, Signature
from octavo.recipes import Recipe


@functools.lru_cache(maxsize=256)
def plan(signature: Signature) -> tuple[Layer, Plan, Plan]:
    """From x, the weights of gate, up and down, and the first two's biases: down's result.

    The first plan takes dy, the weights and what is kept. It gives dh, and dx and down's gradient if they are wanted.
    The second takes x and dh, and gives the other gradients.
    """
    matrices = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    x, *_ = inputs = signature.buffers((TOKENS, HIDDEN), *matrices, (WIDTH,), (WIDTH,), (HIDDEN,))
    form, recipe = Activation.from_key(signature.activation), Recipe.from_key(signature.recipe)
    up = _Projection(signature, inputs, range(1, 3), 3, [None] * 2, [()] * 2, gated=True)
    down = _Projection(signature, inputs, range(3, 4), 3, [None], [()])

    def activation(h: Buffer) -> Buffer:
        return down.by_rows(steps.gate(h, None, form, False, recipe, WIDTH, None))

    made = up.forward(x)
    y = down.forward(activation(made))

    dy, levels = Buffer(y.shape, y.dtype), block_steps.to_levels(made)
    h = block_steps.from_levels(*map(steps.kept, levels))
    g = down.input_gradient(down.by_rows(dy), "f32")
    dh = up.by_rows(steps.gate_gradient(g, h, None, form, False, recipe, None)[0])
    (of_down,), _ = down.gradients(dy, steps.convert(block_steps.beside(activation(h), dh), "f32"))
    dx = up.input_gradient(dh, signature.grads[0])
    of_up, of_biases = up.gradients(steps.convert(steps.kept(dh), "f32"), steps.convert(x, "f32"))
    gradients = dx, *of_up, of_down, *of_biases, None
    wanted = [gradient if dtype else None for gradient, dtype in zip(gradients, signature.grads, strict=True)]
    first = Plan(SIZES, [dy, *inputs[1:4], *levels], filter(None, [dh, wanted[0], wanted[3]]))
    second = Plan(SIZES, [x, dh], filter(None, [*wanted[1:3], *wanted[4:]]))
    return Layer(SIZES, inputs, None, [y], [dy], [dh] * any(wanted), (), None, None, varying=3), first, second
