"""What a framework asks for, a `Signature`, and what it gets: a `Layer`, the plans of forward and backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.formats import Format
from octavo.plan import steps
from octavo.plan.graph import Buffer, Plan, needed


class Signature(NamedTuple):
    """All that decides a layer's steps, in strings and flags. No size but a rank is part of it.

    Attributes:
        recipe, activation: their keys. In JAX the activation may be a user's function.
        dtype: that of the result.
        inputs: for each, its dtype; or if it is quantised, a tuple that starts with its format's key; or None.
        grads: for each of the first inputs, the dtype of its gradient, or None if that is not needed.
        apart: for each weight, whether to return the two operands of its gradient in place of their product.
        axis: the one along which a weight's inputs lie: -1 in PyTorch, and -2 in JAX.
        keeps_maxima: whether backward takes a weight's maxima from forward, which only the Hopper kernels can give.
        fused: for experts, whether the activation is quantised as it leaves the first GEMM. For a block's part,
            whether it does its last, optional step.
        halved: whether gate_up is [E, 2, I, H], or if it is quantised, [2E, I, H]. For a block's part, whether one
            weight has the rows of q, k and v, or of gate and up.
        interleaved: whether gate and up alternate in gate_up, if it is not `halved`.
        norms: for a block's part, the eps of each RMSNorm, and whether it is zero-centered.
        passed: for a block's part, whether the residual stream is an output too. For experts that are `fused`, whether
            only forward takes the ready weights.
        adapters: for a block's part, the index of each adapter's weight, its rank, its scale and its dropout, by
            rising index. Their A and B come before all other inputs, and with any dropout, their seeds after all.
            For experts, the index of each adapter whose B has the experts as its last axis.
        partial: for a linear layer, whether y is a part of a sum over devices, and so is in fp32. For experts,
            whether a size says how many slots are used.
        nested: for experts that are not `fused`, whether each projection is one step, with plans of its own.
        learns: whether a backward follows that finds every amax of delayed scaling, even where no gradient passes.
    """

    recipe: str
    dtype: str
    inputs: tuple[Any, ...]
    grads: tuple[Any, ...]
    apart: tuple[bool, ...] = (False, False)
    axis: int = -1
    keeps_maxima: bool = False
    activation: Any = ""
    fused: bool = False
    halved: bool = False
    interleaved: bool = False
    norms: tuple[tuple[float, bool], ...] = ()
    passed: bool = False
    adapters: tuple[Any, ...] = ()
    partial: bool = False
    nested: bool = False
    learns: bool = False

    def buffers(self, *shapes: tuple[Any, ...]) -> list[Any]:
        """Return the inputs, given their shapes."""
        return [
            kind and (Buffer(shape, kind) if isinstance(kind, str) else Buffer(shape, None, Format.from_key(kind[0])))
            for kind, shape in zip(self.inputs, shapes, strict=True)
        ]


class Layer:
    """A layer's two plans.

    Forward's results are the `outputs`, then what else is `kept`. Backward's inputs are `dys`, those of forward that
    are `held`, and what is kept. Its results are the `gradients` that are not None, the `operands` that it makes, and
    any `amaxes`. Neither returns an input, or a buffer twice.

    Attributes:
        dys: the gradients of the first outputs. The others have none.
        varying: how many of the first sizes change from call to call.
        routing: the input that says which rows each matrix has: group sizes, experts' ids, or None.
        gradients: for each of the first inputs, its gradient or None.
        operands: for each weight, None, or dy and x as the operands of its gradient.
        scales: under delayed scaling, the last that is kept, [weights, 5, G]: the factors that forward used for x and
            the weight, that which it was given for dy, and the amaxes of x and the weight.
        amaxes: under delayed scaling, those of dy, [weights, 1, G].
    """

    def __init__(
        self,
        sizes: Sequence[Any],
        inputs: Sequence[Buffer | None],
        routing: Buffer | None,
        outputs: Sequence[Buffer],
        dys: Sequence[Buffer],
        gradients: Sequence[Buffer | None],
        operands: Sequence[tuple[Buffer, Buffer] | None],
        scales: Buffer | None,
        amaxes: Buffer | None,
        varying: int = 1,
    ) -> None:
        self.outputs, self.dys, self.varying = outputs, dys, varying
        self.routing, self.gradients, self.amaxes = routing, gradients, amaxes
        self.operands = [pair and (_original(pair[0]), _original(pair[1])) for pair in operands]
        sides = [side for pair in operands if pair for side in pair]
        wanted = [buffer for buffer in (*gradients, *sides, amaxes) if buffer]
        reached = [b for each in needed(wanted, steps.is_kept) for b in each.inputs] + sides
        kept = dict.fromkeys([_original(buffer) for buffer in reached if steps.is_kept(buffer)])
        self.scales = scales if wanted else None
        self.kept = [b for b in kept if b not in inputs and b is not scales] + [*filter(None, [self.scales])]
        self.forward = Plan(sizes, inputs, dict.fromkeys([b for b in (*outputs, *self.kept) if b not in inputs]))
        results = [buffer for buffer in dict.fromkeys(wanted) if buffer not in dys and not steps.is_kept(buffer)]
        read = {b for each in needed(results, kept.__contains__) for b in each.inputs} | {routing, *kept}
        self.held = [buffer for buffer in inputs if buffer and buffer in read]
        self.backward = Plan(sizes, [*dys, *self.held, *self.kept], results)


def _original(buffer: Buffer) -> Buffer:
    return buffer.step.arguments[0] if buffer.step and steps.is_kept(buffer) else buffer
