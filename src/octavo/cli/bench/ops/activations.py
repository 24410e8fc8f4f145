"""The activations. The width is that of the output."""

from functools import partial
from typing import Any

from torch import Tensor

from octavo.activations import Activation
from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Op
from octavo.cli.bench.ops.norms import with_copy
from octavo.formats import cdiv
from octavo.torch.ops.activation.api import activation
from octavo.torch.ops.activation.reference import value


def _op(
    name: str, tokens: int, width: int, *, biased: bool = False, interleaved: bool = False, format: str | None = None
) -> Op:
    function = Activation.named(name)

    def octavo(x: Tensor, bias: Tensor | None) -> Any:
        return activation(x, name, bias=bias, interleaved=interleaved, quantize=format)

    def reference(x: Tensor, bias: Tensor | None) -> Any:
        y = value(x.float() if bias is None else x.float() + bias, function, interleaved).to(x.dtype)
        return y if format is None else with_copy(y)

    x = normal(tokens, function.inputs * width).requires_grad_()
    inputs = x, normal(x.shape[1]).requires_grad_() if biased else None
    moved = x.nbytes + x.nbytes // function.inputs
    if format is None:
        return Op(inputs, octavo, reference, moved, moved + x.nbytes)
    return Op(inputs, octavo, reference, moved + tokens * (width + 4 * cdiv(width)), limit=0.03)


CASES = {
    "gelu": partial(_op, "gelu"),
    "gelu-bias": partial(_op, "gelu", biased=True),
    "swiglu": partial(_op, "swiglu"),
    "swiglu-bias": partial(_op, "swiglu", biased=True),
    "swiglu-fp8": partial(_op, "swiglu", format="fp8_block"),
    "clamped-swiglu-interleaved": partial(_op, "clamped_swiglu", interleaved=True),
}
