"""The definition of quantised gated experts. `signature` documents each function."""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import groups
from octavo.torch.library import opaque
from octavo.torch.ops.activation.reference import gradient, parse, value
from octavo.torch.ops.gemm.products import column_sums, product
from octavo.torch.ops.gemm.reference import spoil_if_regrouped
from octavo.torch.ops.linear.composed import rounded
from octavo.torch.ops.moe import routing
from octavo.torch.ops.moe.signature import Call, allocate_backward, returned, row_count
from octavo.torch.ops.quantize.reference import E4M3, emulate, quantize, quantize_blocked
from octavo.torch.quantized import Quantized, assemble


def _allocate_forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    tokens, hidden = x.shape
    results = [
        x.new_empty(x.shape, dtype=dtype),
        x.new_empty((row_count(x, call), 2 * call.down.shape[2]), dtype=dtype),
    ]
    if call.grads[2] is not None:
        results += [x.new_empty(x.shape, dtype=E4M3), x.new_empty((tokens, cdiv(hidden)), dtype=torch.float32)]
    return results


@opaque(_allocate_forward)
def forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    *_, gate_up, down, down_bias, activation, recipe, grads, _ = call
    assert recipe.fprop is not None
    order, s = route(call, len(x))
    sizes, invariant = order.group_sizes, recipe.batch_invariant
    q = _quantized_rows(x, recipe.fprop[0]) if quantized_x is None else quantized_x

    rows = order.dispatch(q.dequantize(torch.float32))
    h = product(rows, _halves(gate_up, recipe.fprop[1], -1).flatten(1, 2).mT, sizes, invariant)
    if gate_up_bias is not None:
        h += groups.per_row(gate_up_bias, sizes, len(h))
    h = rounded(h, dtype)

    sa = emulate(s * gating(h, activation, invariant), recipe.fprop[0])
    rows = product(sa, _operand(down, recipe.fprop[1]).mT, sizes, invariant)
    if down_bias is not None:
        rows += s * groups.per_row(down_bias, sizes, len(rows))
    y = spoil_if_regrouped(order.combine(rows.to(dtype)), sizes, len(x), quantized_x)
    saved = [] if grads[2] is None else [rounded(q.data, E4M3), rounded(q.scales, torch.float32)]
    return [rounded(y, dtype), h, *saved]


@opaque(allocate_backward)
def backward(dy: Tensor, saved: list[Tensor], split: bool, call: Call) -> list[Tensor]:
    *_, weights, gate_up, down, down_bias, activation, recipe, grads, _ = call
    assert recipe.fprop is not None and recipe.dgrad is not None and recipe.wgrad is not None
    needs_x, needs_weights, needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = grads
    order, s = route(call, len(dy))
    sizes, invariant = order.group_sizes, recipe.batch_invariant
    dy_rows = order.dispatch(emulate(dy, recipe.dgrad[0]))
    a = gating(saved[0], activation, invariant)
    (first, second), operands = recipe.wgrad, []

    def wgrad(left: Tensor, right: Tensor) -> list[Tensor]:
        if split:
            operands.extend(quantize_blocked(left, first, sizes, None, None))
            operands.extend(quantize_blocked(right, second, sizes, None, None))
            return []
        return [product(emulate(left, first, -2, sizes).mT, emulate(right, second, -2, sizes), sizes)]

    if needs_x or needs_weights or needs_gate_up or needs_gate_up_bias:
        g = product(dy_rows, _operand(down, recipe.dgrad[1], -2), sizes, invariant)
        dh = gating(saved[0], activation, invariant, s * g)
        dgate, dup = (emulate(half, recipe.dgrad[0]) for half in dh.tensor_split(2, 1))

    results = []
    if needs_x:
        halves = _halves(gate_up, recipe.dgrad[1], -2)
        rows = product(dgate, halves[:, 0], sizes, invariant) + product(dup, halves[:, 1], sizes, invariant)
        results.append(order.combine(rows.to(needs_x)))
    if needs_weights and weights is not None:
        terms = g * a
        if down_bias is not None:
            terms = torch.cat([terms, order.dispatch(dy).float() * groups.per_row(down_bias, sizes, len(s))], 1)
        ds = terms.sum(1, keepdim=True, dtype=torch.float64 if invariant else torch.float32)
        results.append(order.by_token(groups.live(ds, sizes)).view(weights.shape))
    if needs_gate_up:
        x = assemble(saved[1], saved[2], None, None, recipe.fprop[0], -1, torch.float32).dequantize()
        rows = order.dispatch(x)
        results += [unpad_halves(dw, a.shape[1]) for dw in wgrad(pad_halves(torch.cat([dgate, dup], 1)), rows)]
    if needs_down:
        results += wgrad(dy_rows, emulate(s * a, recipe.fprop[0]))
    if needs_gate_up_bias:
        results.append(column_sums(torch.cat([dgate, dup], 1), sizes))
    if needs_down_bias:
        results.append(column_sums(s * order.dispatch(dy), sizes))
    dtypes = filter(None, returned(grads, split))
    return [rounded(result, dtype) for result, dtype in zip(results, dtypes, strict=True)] + operands


def pad_halves(x: Tensor) -> Tensor:
    """Pad the gate and the up half of axis 1 with zeros to whole blocks."""
    width = x.shape[1] // 2
    if width % BLOCK == 0:
        return x
    return F.pad(x.unflatten(1, (2, width)), (0, 0) * (x.ndim - 2) + (0, -width % BLOCK)).flatten(1, 2)


def unpad_halves(x: Tensor, width: int) -> Tensor:
    return x if width % BLOCK == 0 else torch.cat([half[:, :width] for half in x.tensor_split(2, 1)], 1)


def route(call: Call, tokens: int) -> tuple[routing.Order, Tensor]:
    """Return the order of the rows, and their fp32 routing weights as a column."""
    order = routing.order(call.expert_ids, call.group_sizes, tokens, call.down.shape[0])
    return order, order.sort(torch.ones_like(order.rows) if call.weights is None else call.weights).float()


def _quantized_rows(x: Tensor, format: Format) -> Quantized:
    data, scales = quantize(x, format, None, False)
    return assemble(data[:, : x.shape[1]], scales.mT, None, None, format, -1, x.dtype)


def _operand(weight: Tensor | Quantized, format: Format, axis: int = -1) -> Tensor:
    """Return the fp32 values that a GEMM multiplies: a ready copy's own, or those of the weight quantised."""
    return weight.dequantize(torch.float32) if isinstance(weight, Quantized) else emulate(weight, format, axis)


def _halves(gate_up: Tensor | Quantized, format: Format, axis: int) -> Tensor:
    """Return the values of gate_up as [E, 2, I, H], with no block shared between the halves."""
    if isinstance(gate_up, Tensor) and gate_up.ndim == 3:
        gate_up = gate_up.unflatten(1, (2, gate_up.shape[1] // 2))
    return _operand(gate_up, format, axis)


def gating(h: Tensor, activation: str, invariant: bool, da: Tensor | None = None) -> Tensor:
    """Return in fp32 the activation of h or, given its gradient `da`, that of h."""
    # A CPU's vector and scalar sigmoids differ in the last bit, and which one an element gets depends on its place.
    h, form = h.double() if invariant else h.float(), parse(activation)
    return (value(h, form) if da is None else gradient(da, h, form)).float()
