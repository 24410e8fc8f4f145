"""Experts for checked arguments: the choice of a plan of `octavo.plan.experts`, and of what runs it."""

from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, FP8_TILE
from octavo.hopper import lowering
from octavo.plan.experts import reaches
from octavo.recipes import UNQUANTIZED, Recipe
from octavo.torch import autograd, backends, checks
from octavo.torch.bridge import NAMES
from octavo.torch.ops import arguments
from octavo.torch.ops.gemm.custom import Quantizer
from octavo.torch.ops.linear import delayed
from octavo.torch.ops.moe import adapters, composed
from octavo.torch.ops.moe.composed import Projection
from octavo.torch.ops.moe.gates import Resolved, as_halves, fuses
from octavo.torch.ops.permute import routing
from octavo.torch.ops.plans import gradient
from octavo.torch.ops.quantize.api import draw_seed, quantize
from octavo.torch.quantized import Quantized, restack


class Experts(gradient.Node):
    refusal = "give the experts a callable as their activation, or build them from linear layers"


class ForwardCopy(Quantized):
    """A ready copy of a stack for a fused forward alone. Backward quantises the weight again, and so keeps no copy."""

    @classmethod
    def of(cls, weight: Tensor) -> Quantized:
        q = quantize(weight.detach(), FP8_TILE)
        q.__class__ = cls
        return q


class Sparse(Quantized):
    """Tokens of whose slots at most `used` are experts'.

    Their weights must be fp32. On the Hopper kernels, and with no sink for a weight's gradient, fused experts then
    keep rows only for those.
    """

    used: int

    @classmethod
    def of(cls, q: Any, used: int) -> Any:
        q.__class__, q.used = cls, max(used, 1)
        return q


def layer(
    x: Tensor,
    quantized_x: Quantized | None,
    ids: Tensor | None,
    sizes: Tensor | None,
    weights: Tensor | None,
    up: Projection,
    down: Projection,
    form: Resolved,
    interleaved: bool,
    recipe: Recipe | Quantizer | None,
    dtype: torch.dtype,
) -> Tensor:
    """Return y [T, H]. Routing is `ids` and `weights`, both [T, k], or `sizes` [E] and optional `weights` [T]."""
    (experts, hidden, width), named = down.operand.shape, UNQUANTIZED if recipe is None else recipe
    ready = [each.operand if isinstance(each.operand, Quantized) else None for each in (up, down)]
    fused = hopper = False
    if isinstance(named, Recipe) and not callable(form):
        native = arguments.native(named, quantized_x, *ready)
        sinks = up.options.sink is not None or down.options.sink is not None
        # Ready tiles that straddle gate and up cannot be split without changing their values' scales.
        straddling = ready[0] is not None and ready[0].ndim == 3 and (interleaved or width % BLOCK != 0)
        fused = gradient.constant(named.fused and native and fuses(form, interleaved, sinks) and not straddling)
        if fused:
            hopper = lowering.takes(named)
        elif native and not interleaved and up.operand.ndim == 3:
            hopper = gradient.constant(lowering.takes_projections(named, form, NAMES[dtype], hidden, width))
        hopper = (
            hopper
            and backends.choose(x.device, checks.any_empty(x, ids, down.operand), plain=recipe is None) == "hopper"
        )
    planned = fused or hopper or (recipe is not None and up.operand.ndim == 3)
    if not planned or not isinstance(named, Recipe) or callable(form):
        order = routing.order(ids, sizes, x.shape[0], experts)
        return composed.experts(x, quantized_x, order, weights, up, down, form, interleaved, recipe, dtype)

    gate_up, gate_up_bias, halved = up.trained, up.bias, fused and interleaved
    if halved:
        gate_up = None if gate_up is None else as_halves(gate_up, True)
        gate_up_bias = None if gate_up_bias is None else as_halves(gate_up_bias, True).flatten(1)
    if fused and ready[0] is not None:
        ready[0] = _by_halves(ready[0])
    trained = x, weights, gate_up, down.trained, gate_up_bias, down.bias
    low, scales, ranks, experts_last = adapters.for_plan(up.adapter, down.adapter, None if fused else dtype, halved)
    grads = autograd.grads(*trained, *low) or (None,) * (6 + len(low))
    options, factors = (up.options, down.options), None
    if named.delayed is not None:
        states: list[Any] = [each.state for each in options]
        reached = reaches(grads, weights is not None)
        factors = torch.stack([delayed.factors(states[index], reached[index]) for index in range(2)])
    seeds = [draw_seed(each.generator, x.device) if named.stochastic_rounding else None for each in options]
    used = [quantized_x.used] if isinstance(quantized_x, Sparse) and hopper and not sinks else []
    top_k = 1 if ids is None else ids.shape[1]
    counts = [x.shape[0], *used, top_k, hidden, width, form.inputs * width, experts, *ranks]
    inputs = *trained, *low, *scales, quantized_x, *ready, ids, sizes, factors, *seeds
    passed = isinstance(down.operand, ForwardCopy)
    others = form.key, fused, halved, interleaved and not fused, (), passed, experts_last, bool(used)
    return gradient.run(Experts, "experts", hopper, counts, inputs, named, dtype, grads, options, *others)


def _by_halves(q: Quantized) -> Quantized:
    """Return tiles [E, 2I, H] or [E, 2, I, H] as [2E, I, H], with scales that a sum can read across both halves."""
    if q.ndim == 3:
        q = restack(q, lambda part: part.unflatten(1, (2, part.shape[1] // 2)))
    q = restack(q, lambda part: part.flatten(0, 1))
    q.scales = q.scales.contiguous()
    return q
