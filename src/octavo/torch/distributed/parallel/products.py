"""The three GEMMs of a tensor-parallel linear layer, with the collectives between them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import Format
from octavo.recipes import Recipe
from octavo.torch import autograd
from octavo.torch.bridge import NAMES
from octavo.torch.distributed import collectives
from octavo.torch.distributed.chunks import Operand
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.gemms import all_gather_gemm, gather_and_multiply, gemm_all_reduce, gemm_reduce_scatter
from octavo.torch.distributed.parallel import travel
from octavo.torch.ops.bias_gradient.api import bias_gradient
from octavo.torch.ops.linear import delayed, hadamard, wgrad
from octavo.torch.ops.linear.options import Options
from octavo.torch.ops.plans.steps import multiply, reseed
from octavo.torch.ops.quantize.api import amax, quantize
from octavo.torch.ops.quantize.factors import scale_factor
from octavo.torch.ops.transpose.api import transpose
from octavo.torch.quantized import PARTS, Quantized, put_together, take_apart

_X, _WEIGHT, _DY = range(3)


class Call(NamedTuple):
    """One call of a layer. With `sequence`, a column layer gathers tokens and a row layer scatters them."""

    group: dist.ProcessGroup
    column: bool
    sequence: bool
    context: CommContext | None
    algo: str
    recipe: Recipe
    dtype: torch.dtype
    trained: bool
    options: Options
    factors: Tensor | None
    # Whether none of them is unset.
    settled: bool
    seed: Tensor | None

    def operand(self, x: Operand, gemm: str, side: int, tensor: int, axis: int = -1) -> Operand:
        """Return one side of a GEMM, from x, the weight or dy. A ready copy is returned as it is."""
        format = self._format(gemm, side)
        if isinstance(x, Quantized) or format is None:
            return x if isinstance(x, Quantized) else x.to(self.dtype)
        seed = None if tensor != _DY or self.seed is None else reseed(self.seed) if gemm == "wgrad" else self.seed
        return quantize(x, format, axis, factor=self._factor(tensor), seed=seed)

    def columns(self, x: Operand, tensor: int) -> Operand:
        """Return the weight gradient's operand, from x or dy, or from the rows that `survives` allowed."""
        side = int(tensor == _X)
        format = self._format("wgrad", side)
        if isinstance(x, Quantized):
            if format is not None and format.key == x.format.key:
                return x if format.per_tensor else transpose(x).mT
            x = travel.values(x)
        mixed = self.recipe.hadamard and format is not None
        return self.operand(hadamard.transform(x, None) if mixed else x, "wgrad", side, tensor, -2)

    def survives(self, tensor: int) -> bool:
        """Whether the quantised rows of x or dy are all that the weight gradient needs of it."""
        rows = self._format("fprop" if tensor == _X else "dgrad", 0)
        if rows is None or self.recipe.hadamard or (tensor == _DY and self.seed is not None):
            return False
        return travel.survives(rows, self._format("wgrad", int(tensor == _X)))

    def to_send(self, x: Tensor, tensor: int) -> Operand:
        """Return a rank's rows of x or dy: quantised, if they are then what they would be in the whole tensor."""
        gemm = "fprop" if tensor == _X else "dgrad"
        format = self._format(gemm, 0)
        if format is None or format.per_line or self.factors is not None:
            return self.operand(x, gemm, 0, tensor)
        if not format.per_tensor or format.scale != "fp32" or format.packed or self.seed is not None:
            return x
        return quantize(x, format, factor=scale_factor(collectives.share_amax(amax(x), self.group), format))

    def is_final(self, sent: Operand, gemm: str) -> bool:
        """Whether a GEMM can take each rank's rows as they come. A scale that spans the ranks needs them all first."""
        return isinstance(sent, Quantized) or getattr(self.recipe, gemm) is None

    def to_keep(self, x: Tensor, sent: Operand) -> Operand:
        """Return the smallest form of x from which the weight gradient's operand can be made."""
        if self.recipe.wgrad is None:
            return x.to(self.dtype)
        return sent if self.survives(_X) else x

    def measured(self, first: int, amaxes: Tensor) -> "Call":
        """Return the call with no unset factor for the tensors from `first` on, whose amaxes here are [n, 1]."""
        assert self.factors is not None
        if self.settled:
            return self
        rows, shared = slice(first, first + len(amaxes)), collectives.share_amax(amaxes.clone(), self.group)
        known = delayed.measured(self.factors[rows], shared, tuple(self.recipe.limits[rows]))
        return self._replace(factors=torch.cat([self.factors[:first], known, self.factors[rows.stop :]]))

    def _format(self, gemm: str, side: int) -> Format | None:
        pair = getattr(self.recipe, gemm)
        return None if pair is None else pair[side]

    def _factor(self, tensor: int) -> Tensor | None:
        return None if self.factors is None else self.factors[tensor]


class Product(autograd.Function):
    """x [T, K] times this rank's shard of the weight, or its `ready` copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, ready: Quantized | None, call: Call) -> Tensor:
        operand, amaxes = weight if ready is None else ready, None
        if call.factors is not None:
            amaxes = torch.stack([amax(x).flatten(), amax(weight if ready is None else ready.dequantize()).flatten()])
            call = call.measured(_X, amaxes)
        right = call.operand(operand, "fprop", 1, _WEIGHT).mT
        if call.column and call.sequence:
            sent = call.to_send(x, _X)
            y = _gathered(call, sent, right, bias)
            # Only this rank's tokens are kept, and backward gathers them again.
            kept = call.to_keep(x, sent) if call.trained else None
        else:
            left = call.operand(x, "fprop", 0, _X)
            y = _multiply(call, left, right, bias) if call.column else _reduced(call, left, right, bias)
            kept = call.columns(x, _X) if call.trained else None
        (first, first_rest), (second, second_rest) = take_apart(operand), take_apart(kept)
        ctx.save_for_backward(*first, *second, amaxes, call.factors, call.seed)
        ctx.settings = first_rest, second_rest, call, weight.dtype, None if bias is None else bias.dtype
        return y

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_rest, second_rest, call, weight_dtype, bias_dtype = ctx.settings
        tensors, (needs_x, _, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        weight, x = put_together(tensors[:PARTS], first_rest), put_together(tensors[PARTS:-3], second_rest)
        amaxes, factors, seed = tensors[-3:]
        call = call._replace(factors=factors, seed=seed)
        if amaxes is not None:
            of_dy = amax(dy).flatten()
            call = call.measured(_DY, of_dy[None])
        # It travels while the input's gradient is computed.
        arrival = travel.gather(x, call.group) if call.trained and call.column and call.sequence else None
        dbias = bias_gradient(dy, out_dtype=bias_dtype) if needs_bias else None
        dx, whole = _input_gradient(call, dy, weight if needs_x else None)
        # It travels while the weight's gradient is computed.
        summed = travel.reduce(dx, call.group, call.sequence) if call.column and dx is not None else None
        dweight = None
        if call.trained:
            pair = call.columns(whole, _DY), x if arrival is None else call.columns(arrival(), _X)
            if call.options.sink is None:
                out = dy.new_empty(weight.shape, dtype=weight_dtype)
                dweight = wgrad.multiply(*pair, None, out, 0.0, call.recipe.fast_accumulation)
            else:
                call.options.sink.take(*pair, None, call.recipe.fast_accumulation)
        if amaxes is not None:
            call.options.record(call.recipe, amaxes, of_dy, [])
        return dx if summed is None else summed(), dweight, dbias, None, None


def _input_gradient(call: Call, dy: Tensor, weight: Operand | None) -> tuple[Tensor | None, Operand]:
    """Return this rank's product for dx, if given the `weight`, and dy for all the tokens that the layer multiplied."""
    arrival = None
    right: Operand | None
    if call.sequence and not call.column and (weight is not None or call.trained):
        sent = call.to_send(dy, _DY) if call.survives(_DY) or not call.trained else dy
        # Both gradients need all of dy, so only a GEMM that takes it in chunks can hide its journey.
        chunked = call.algo != "default" and call.is_final(sent, "dgrad")
        if chunked and weight is not None and call.context is not None and not call.context.closed:
            with call.context.agreed():
                right = _for_dgrad(call, weight)
                return gather_and_multiply(call.context, sent, right, call.algo, **_keywords(call, None))
        arrival = travel.gather(sent, call.group)
    right = None if weight is None else _for_dgrad(call, weight)
    whole = dy if arrival is None else arrival()
    return None if right is None else _multiply(call, call.operand(whole, "dgrad", 0, _DY), right, None), whole


def _for_dgrad(call: Call, weight: Operand) -> Operand:
    return call.operand(weight, "dgrad", 1, _WEIGHT, -2)


def _multiply(call: Call, a: Operand, b: Operand, bias: Tensor | None) -> Tensor:
    return multiply(a, b, -2, None, bias, call.recipe, NAMES[call.dtype])


def _gathered(call: Call, sent: Operand, right: Operand, bias: Tensor | None) -> Tensor:
    if call.context is None or not call.is_final(sent, "fprop"):
        return _multiply(call, call.operand(travel.gather(sent, call.group)(), "fprop", 0, _X), right, bias)
    sizes = [sent.shape[0]] * call.group.size()
    with call.context.agreed():
        y: Tensor = all_gather_gemm(call.context, sent, right, call.algo, sizes=sizes, **_keywords(call, bias))
    return y


def _reduced(call: Call, left: Operand, right: Operand, bias: Tensor | None) -> Tensor:
    if call.context is None:
        partial = _multiply(call, left, right, None if call.group.rank() else bias)
        return travel.reduce(partial, call.group, call.sequence)()
    op: Any = gemm_reduce_scatter if call.sequence else gemm_all_reduce
    with call.context.agreed():
        y: Tensor = op(call.context, left, right, call.algo, **_keywords(call, bias))
    return y


def _keywords(call: Call, bias: Tensor | None) -> dict[str, Any]:
    switches = {"fast_accumulation": call.recipe.fast_accumulation, "batch_invariant": call.recipe.batch_invariant}
    return {"bias": bias, "out_dtype": call.dtype, **switches}
