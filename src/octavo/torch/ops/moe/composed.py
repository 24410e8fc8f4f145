"""Gated experts in `quantize` and the GEMMs, for a backend with no fused sequence. `reference` has the definition.

Each half of gate_up and of h is padded with zeros to whole blocks, so that one GEMM serves both and none is shared.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import groups
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.bias_gradient.api import bias_gradient
from octavo.torch.ops.linear import wgrad
from octavo.torch.ops.linear.composed import multiply, rounded
from octavo.torch.ops.moe.reference import gating, pad_halves, route, unpad_halves
from octavo.torch.ops.moe.signature import Call, allocate_backward, row_count
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized, assemble, restack


def _allocate_forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    assert call.recipe.fprop is not None
    h = x.new_empty(row_count(x, call), 2 * cdiv(call.down.shape[2]) * BLOCK, dtype=dtype)
    q = quantize(x, call.recipe.fprop[0]) if quantized_x is None else quantized_x
    return [x.new_empty(x.shape, dtype=dtype), h, *_saved(q, quantized_x, call.grads)]


@opaque(_allocate_forward)
def forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    *_, gate_up, down, down_bias, activation, recipe, grads, _ = call
    assert recipe.fprop is not None
    (by_rows, of_weights), width = recipe.fprop, down.shape[2]
    order, s = route(call, x.shape[0])
    sizes = order.group_sizes
    q = quantize(x, by_rows) if quantized_x is None else quantized_x
    bias = None if gate_up_bias is None else pad_halves(gate_up_bias)
    h = multiply(restack(q, order.dispatch), _gate_up(gate_up, of_weights, -1).mT, sizes, recipe, dtype, bias)

    sa = quantize((s * gating(h, activation, recipe.batch_invariant))[:, :width], by_rows)
    rows = multiply(sa, _weight(down, of_weights, -1).mT, sizes, recipe, dtype if down_bias is None else torch.float32)
    if down_bias is not None:
        rows += s * groups.per_row(down_bias, sizes, rows.shape[0])
    return [rounded(order.combine(rows.to(dtype)), dtype), h, *_saved(q, quantized_x, grads)]


def _saved(q: Quantized, ready: Quantized | None, grads: Grads) -> list[Tensor]:
    if grads[2] is None:
        return []
    return [q.data, q.scales] if ready is None else [q.data.clone(), q.scales.clone()]


@opaque(allocate_backward)
def backward(dy: Tensor, saved: list[Tensor], split: bool, call: Call) -> list[Tensor]:
    *_, weights, gate_up, down, down_bias, activation, recipe, grads, _ = call
    assert recipe.fprop is not None and recipe.dgrad is not None and recipe.wgrad is not None
    needs_x, needs_weights, needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = grads
    experts, _, width = down.shape
    order, s = route(call, dy.shape[0])
    sizes, invariant, formats = order.group_sizes, recipe.batch_invariant, recipe.wgrad
    dy_tokens = quantize(dy, recipe.dgrad[0])
    a = gating(saved[0], activation, invariant)[:, :width]
    results, operands = [], []

    def weight_gradient(left: Tensor, right: Tensor, dtype: torch.dtype) -> list[Tensor]:
        pair = [quantize(values, format, -2, sizes) for values, format in zip((left, right), formats, strict=True)]
        if split:
            operands.extend([buffer for q in pair for buffer in wgrad.buffers(q)])
            return []
        out = dy.new_empty(experts, left.shape[1], right.shape[1], dtype=dtype)
        return [wgrad.multiply(pair[0], pair[1], sizes, out, 0.0, recipe.fast_accumulation)]

    if needs_x or needs_weights or needs_gate_up or needs_gate_up_bias:
        rows = restack(dy_tokens, order.dispatch)
        g = multiply(rows, _weight(down, recipe.dgrad[1], -2), sizes, recipe, torch.float32)
        sg = F.pad(s * g, (0, saved[0].shape[1] // 2 - width))
        dh = quantize(gating(saved[0], activation, invariant, sg), recipe.dgrad[0])
        del rows, sg

    if needs_x:
        addends = multiply(dh, _gate_up(gate_up, recipe.dgrad[1], -2), sizes, recipe, needs_x)
        results.append(rounded(order.combine(addends), needs_x))
        del addends
    if needs_weights and weights is not None:
        terms = g * a
        if down_bias is not None:
            terms = torch.cat([terms, order.dispatch(dy).float() * groups.per_row(down_bias, sizes, s.shape[0])], 1)
        ds = terms.sum(1, keepdim=True, dtype=torch.float64 if invariant else torch.float32)
        results.append(rounded(order.by_token(groups.live(ds, sizes)).view(weights.shape), needs_weights))
        del terms
    if needs_gate_up:
        x = assemble(saved[1], saved[2], None, None, recipe.fprop[0], -1, torch.float32).dequantize()
        padded = weight_gradient(dh.dequantize(), order.dispatch(x), needs_gate_up)
        results += [unpad_halves(gradient, width) for gradient in padded]
    if needs_down:
        rows_of_dy = order.dispatch(dy_tokens.dequantize(torch.float32))
        results += weight_gradient(rows_of_dy, quantize(s * a, recipe.fprop[0]).dequantize(), needs_down)
    if needs_gate_up_bias:
        results.append(unpad_halves(bias_gradient(dh, sizes, out_dtype=needs_gate_up_bias), width))
    if needs_down_bias:
        results.append(bias_gradient(s * order.dispatch(dy), sizes, out_dtype=needs_down_bias))
    return results + operands


def _weight(weight: Tensor | Quantized, format: Format, axis: int) -> Quantized:
    return weight if isinstance(weight, Quantized) else quantize(weight, format, axis)


def _gate_up(gate_up: Tensor | Quantized, format: Format, axis: int) -> Quantized:
    """Return gate_up as one matrix for each expert, with padded halves."""
    if isinstance(gate_up, Tensor):
        return quantize(pad_halves(gate_up.flatten(1, -2)), format, axis)
    data = pad_halves(gate_up.data.view(torch.uint8).flatten(1, 2)).view(gate_up.data.dtype)
    return assemble(data, gate_up.scales.flatten(1, 2), None, None, gate_up.format, gate_up.axis, gate_up.dtype)
