"""Experts as a composition of grouped linear layers: for recipe=None, and for what the fused path does not take."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.recipes import UNQUANTIZED, Recipe
from octavo.torch import checks
from octavo.torch.ops.gemm.custom import Quantizer
from octavo.torch.ops.linear import api, unquantized
from octavo.torch.ops.linear.options import NONE, Options
from octavo.torch.ops.moe.routing import Order
from octavo.torch.quantized import Quantized, restack

_INVARIANT = UNQUANTIZED.replace(batch_invariant=True)


class Layer(NamedTuple):
    """One of the two projections. It multiplies by `operand`, and the gradient is that of `trained`."""

    trained: Tensor | None
    operand: Tensor | Quantized
    bias: Tensor | None
    options: Options

    def half(self, index: int) -> "Layer":
        """Return the gate or up half of a layer whose operand is a `Quantized` [E, 2, I, H]."""
        assert isinstance(self.operand, Quantized)
        trained, bias = (None if t is None else t.tensor_split(2, 1)[index] for t in (self.trained, self.bias))
        state, generator, sink = self.options
        options = Options(state, generator, None if sink is None else sink._replace(half=index))
        return Layer(trained, restack(self.operand, lambda buffer: buffer[:, index]), bias, options)


def experts(
    x: Tensor,
    quantized_x: Quantized | None,
    order: Order,
    weights: Tensor | None,
    gate_up: Layer,
    down: Layer,
    activation: Callable[[Tensor], Tensor] | None,
    recipe: Recipe | Quantizer | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return y [T, H]. With no `activation`, it is SwiGLU."""
    invariant = isinstance(recipe, Recipe) and recipe.batch_invariant
    # The last bits of PyTorch's sums and sigmoids depend on the shape. In fp64 that is far below fp32's last bit.
    wide = torch.float64 if invariant else torch.float32
    sizes, rows = order.group_sizes, order.dispatch(x.to(wide)).to(x.dtype) if invariant else order.dispatch(x)
    if quantized_x is not None:
        quantized_x = restack(quantized_x, order.dispatch)

    def project(x: Tensor, quantized: Quantized | None, layer: Layer, bias: Tensor | None) -> Tensor:
        return api.layer(x, quantized, layer.trained, layer.operand, bias, sizes, recipe, layer.options)

    if gate_up.operand.ndim == 4:
        h = torch.cat([project(rows, quantized_x, half, half.bias) for half in (gate_up.half(0), gate_up.half(1))], 1)
    else:
        h = project(rows, quantized_x, gate_up, gate_up.bias)

    if activation is None:
        gate, up = h.to(wide).tensor_split(2, 1)
        a = F.silu(gate) * up
    else:
        a = activation(h)
        checks.tensor("activation's result", a)
        checks.like("activation's result", a, (h.shape[0], h.shape[1] // 2), h.device)
    if weights is None:
        return order.combine(project(a.to(dtype), None, down, down.bias)).to(dtype)
    s = order.sort(weights).float()
    rows = project((s.to(wide) * a).to(dtype), None, down, None)
    if down.bias is not None:
        # As a product over one column, s * bias gets a gradient that is summed in a fixed order.
        column = down.bias[..., None]
        if invariant:
            rows = rows + api.layer(s, None, column, column, None, sizes, _INVARIANT, NONE)
        else:
            rows = rows + unquantized.linear(s, column, None, sizes, torch.float32)
    return order.combine(rows).to(dtype)
