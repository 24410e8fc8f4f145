"""Experts as a composition of grouped linear layers: for recipe=None, and for what the fused path does not take."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.recipes import Recipe
from octavo.torch import checks
from octavo.torch.ops.linear import unquantized
from octavo.torch.ops.linear.api import grouped_linear
from octavo.torch.ops.moe.routing import Order
from octavo.torch.quantized import Quantized, restack


def swiglu(h: Tensor) -> Tensor:
    gate, up = h.float().tensor_split(2, 1)
    return F.silu(gate) * up


def experts(
    x: Tensor,
    quantized_x: Quantized | None,
    order: Order,
    weights: Tensor | None,
    gate_up: tuple[Tensor | None, Quantized | None, Tensor | None],
    down: tuple[Tensor | None, Quantized | None, Tensor | None],
    activation: Callable[[Tensor], Tensor],
    recipe: Recipe | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return y [T, H]. `gate_up` and `down` are each (trained weight, quantised weight, bias)."""
    sizes, rows = order.group_sizes, order.dispatch(x)
    if quantized_x is not None:
        quantized_x = restack(quantized_x, order.dispatch)

    def layer(
        x: Tensor, qx: Quantized | None, weight: Tensor | None, q: Quantized | None, bias: Tensor | None
    ) -> Tensor:
        if weight is not None:
            return grouped_linear(x, weight, sizes, bias, recipe=recipe, quantized_x=qx, quantized_weight=q)
        assert q is not None
        return grouped_linear(x, q, sizes, bias, recipe=recipe, quantized_x=qx)

    weight, q, bias = gate_up
    if q is not None and q.ndim == 4:
        halves = zip(_halves(weight), _tiled_halves(q), _halves(bias), strict=True)
        h = torch.cat([layer(rows, quantized_x, *half) for half in halves], 1)
    else:
        h = layer(rows, quantized_x, weight, q, bias)

    a = activation(h)
    checks.tensor("activation's result", a)
    checks.like("activation's result", a, (h.shape[0], h.shape[1] // 2), h.device)
    weight, q, bias = down
    if weights is None:
        return order.combine(layer(a.to(dtype), None, weight, q, bias)).to(dtype)
    s = order.sort(weights).float()
    rows = layer((s * a).to(dtype), None, weight, q, None)
    if bias is not None:
        # As a product over one column, s * bias gets a gradient that is summed in a fixed order.
        rows = rows + unquantized.linear(s, bias[..., None], None, sizes, torch.float32)
    return order.combine(rows).to(dtype)


def _halves(x: Tensor | None) -> tuple[Tensor | None, ...]:
    return (None, None) if x is None else x.tensor_split(2, 1)


def _tiled_halves(q: Quantized) -> tuple[Quantized, Quantized]:
    return restack(q, lambda buffer: buffer[:, 0]), restack(q, lambda buffer: buffer[:, 1])
