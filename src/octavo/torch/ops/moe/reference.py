"""The definition of quantised SwiGLU experts."""

import torch
from torch import Tensor

from octavo.formats import Format, cdiv
from octavo.recipes import Recipe
from octavo.torch import groups
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.gemm.products import column_sums, product
from octavo.torch.ops.gemm.reference import spoil_if_regrouped
from octavo.torch.ops.linear.reference import operand, rounded
from octavo.torch.ops.moe import routing
from octavo.torch.ops.quantize.reference import E4M3, emulate, quantize
from octavo.torch.quantized import Quantized, assemble


def _allocate_forward(
    x: Tensor,
    quantized_x: Quantized | None,
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
) -> list[Tensor]:
    tokens, hidden = x.shape
    rows = tokens if expert_ids is None else expert_ids.numel()
    results = [x.new_empty(x.shape, dtype=dtype), x.new_empty((rows, 2 * down.shape[2]), dtype=dtype)]
    if grads[2] is not None:
        results += [x.new_empty(x.shape, dtype=E4M3), x.new_empty((tokens, cdiv(hidden)), dtype=torch.float32)]
    return results


def allocate_backward(
    dy: Tensor,
    saved: list[Tensor],
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    recipe: Recipe,
    grads: Grads,
) -> list[Tensor]:
    """Return empty results of `backward`."""
    experts, hidden, width = down.shape
    slots = () if weights is None else weights.shape
    shapes = (dy.shape, slots, (experts, 2 * width, hidden), down.shape, (experts, 2 * width), (experts, hidden))
    return [dy.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, grads, strict=True) if dtype is not None]


@opaque(_allocate_forward)
def forward(
    x: Tensor,
    quantized_x: Quantized | None,
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
) -> list[Tensor]:
    """Return [y, *saved]: y [T, H] in `dtype`, contiguous and no view, then what this backend's `backward` wants.

    Routing is `expert_ids` with `weights`, both [T, k], or else `group_sizes` [E] with optional `weights` [T].
    `gate_up` is a tensor [E, 2I, H] or tiles [E, 2, I, H], and `down` is [E, H, I]. `quantized_x`, in 1x128 blocks,
    stands in for x [T, H] in forward and backward. `grads` is for (x, weights, gate_up, down, gate_up_bias,
    down_bias). Every tensor may have any strides, and any size may be zero.
    """
    order, s = _route(expert_ids, group_sizes, weights, len(x), down.shape[0])
    sizes, invariant = order.group_sizes, recipe.batch_invariant
    q = _quantized_rows(x, recipe.fprop[0]) if quantized_x is None else quantized_x

    rows = order.dispatch(q.dequantize(torch.float32))
    h = product(rows, _halves(gate_up, recipe.fprop[1], -1).flatten(1, 2).mT, sizes, invariant)
    if gate_up_bias is not None:
        h += groups.per_row(gate_up_bias, sizes, len(h))
    h = rounded(h, dtype)

    gate, up, sigmoid = _gating(h, invariant)
    sa = emulate(s * (gate * sigmoid * up), recipe.fprop[0])
    rows = product(sa, operand(down, recipe.fprop[1]).mT, sizes, invariant)
    if down_bias is not None:
        rows += s * groups.per_row(down_bias, sizes, len(rows))
    y = spoil_if_regrouped(order.combine(rows.to(dtype)), sizes, len(x), quantized_x)
    saved = [] if grads[2] is None else [rounded(q.data, E4M3), rounded(q.scales, torch.float32)]
    return [rounded(y, dtype), h, *saved]


@opaque(allocate_backward)
def backward(
    dy: Tensor,
    saved: list[Tensor],
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    recipe: Recipe,
    grads: Grads,
) -> list[Tensor]:
    """Return those gradients that have a dtype in `grads`, contiguous and in that dtype. gate_up's is [E, 2I, H]."""
    needs_x, needs_weights, needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = grads
    order, s = _route(expert_ids, group_sizes, weights, len(dy), down.shape[0])
    sizes, invariant = order.group_sizes, recipe.batch_invariant
    dy_rows = order.dispatch(emulate(dy, recipe.dgrad[0]))
    gate, up, sigmoid = _gating(saved[0], invariant)
    silu = gate * sigmoid
    a = silu * up

    def wgrad(left: Tensor, right: Tensor) -> Tensor:
        return product(emulate(left, recipe.wgrad[0], -2, sizes).mT, emulate(right, recipe.wgrad[1], -2, sizes), sizes)

    if needs_x or needs_weights or needs_gate_up or needs_gate_up_bias:
        g = product(dy_rows, operand(down, recipe.dgrad[1], -2), sizes, invariant)
        sg = s * g
        dgate = emulate(sg * up * (sigmoid + silu * (1 - sigmoid)), recipe.dgrad[0])
        dup = emulate(sg * silu, recipe.dgrad[0])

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
        if recipe.wgrad[0].tiled:
            results.append(torch.cat([wgrad(dgate, rows), wgrad(dup, rows)], 1))
        else:
            results.append(wgrad(torch.cat([dgate, dup], 1), rows))
    if needs_down:
        results.append(wgrad(dy_rows, emulate(s * a, recipe.fprop[0])))
    if needs_gate_up_bias:
        results.append(column_sums(torch.cat([dgate, dup], 1), sizes))
    if needs_down_bias:
        results.append(column_sums(s * order.dispatch(dy), sizes))
    return [rounded(result, dtype) for result, dtype in zip(results, filter(None, grads), strict=True)]


def _route(
    expert_ids: Tensor | None, group_sizes: Tensor | None, weights: Tensor | None, tokens: int, experts: int
) -> tuple[routing.Order, Tensor]:
    """Return the order of the rows, and their fp32 routing weights as a column."""
    order = routing.order(expert_ids, group_sizes, tokens, experts)
    return order, order.sort(torch.ones_like(order.rows) if weights is None else weights).float()


def _quantized_rows(x: Tensor, format: Format) -> Quantized:
    data, scales = quantize(x, format, None, False)
    return assemble(data[:, : x.shape[1]], scales.mT, None, None, format, -1, x.dtype)


def _halves(gate_up: Tensor | Quantized, format: Format, axis: int) -> Tensor:
    """Return the values of gate_up as [E, 2, I, H], with no block shared between the halves."""
    if isinstance(gate_up, Tensor):
        gate_up = gate_up.unflatten(1, (2, gate_up.shape[1] // 2))
    return operand(gate_up, format, axis)


def _gating(h: Tensor, invariant: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return gate, up and sigmoid(gate) in fp32."""
    gate, up = h.float().tensor_split(2, 1)
    # A CPU's vector and scalar sigmoids differ in the last bit, and which one an element gets depends on its place.
    return gate, up, gate.double().sigmoid().float() if invariant else gate.sigmoid()
