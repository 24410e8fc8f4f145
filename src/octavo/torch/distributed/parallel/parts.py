"""Runs a part of `plan.split_blocks` on this rank's shards, as one autograd node.

It makes the collectives that its column layer and its row layer would, and overlaps the same ones.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import FP8_BLOCK
from octavo.hopper import block_lowering
from octavo.plan.layer import Signature
from octavo.plan.split_blocks import Part
from octavo.torch import autograd
from octavo.torch.bridge import NAMES
from octavo.torch.distributed.parallel import travel
from octavo.torch.distributed.parallel.linear import Split
from octavo.torch.ops.bias_gradient.api import bias_gradient
from octavo.torch.ops.plans.executor import Executor
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import PARTS, Quantized, put_together, restack, take_apart


class Call(NamedTuple):
    """One call of a part, whose x is [B, S, C]. Under sequence parallelism, the ranks split B.

    Attributes:
        column, row: whether it starts with a column layer, and whether it ends with a row layer.
        signature: lacks the inputs and the gradients.
        sizes: the plan's, with the tokens of all ranks.
        turns: by its place among the tensors, for one whose rows are interleaved, how many each part has in a turn.
    """

    define: Callable[[Signature], Part]
    column: bool
    row: bool
    split: Split
    hopper: bool
    signature: Signature
    sizes: list[int]
    turns: Mapping[int, tuple[int, ...]]

    def run(self, x: Tensor, rows: Quantized | None, *others: Tensor | None) -> Any:
        """Return the outputs. `rows` is x in "fp8_block", if that is at hand. A row layer's bias comes last."""
        return _Node.apply(self, rows, x, *others)

    def apart(self, tensors: Sequence[Any]) -> list[Any]:
        """Return the plan's inputs, but for dy. Only the first rank adds a row layer's bias."""
        inputs: list[Any] = []
        for place, x in enumerate(tensors):
            parts = self.turns.get(place, ())
            if x is None or not parts:
                inputs += [x] * (len(parts) or 1)
            else:
                inputs += [each.flatten(0, 1) for each in x.unflatten(0, (-1, sum(parts))).split(parts, 1)]
        return [*inputs[:-1], None] if self.row and self.split.mesh.get_local_rank() else inputs

    def together(self, place: int, gradients: Iterator[Any]) -> Any:
        """Return a tensor's gradient, from the next of the plan's."""
        if place not in self.turns:
            return next(gradients, None)
        pieces = [(next(gradients), part) for part in self.turns[place]]
        if pieces[0][0] is None:
            return None
        return torch.cat([piece.unflatten(0, (-1, part)) for piece, part in pieces], 1).flatten(0, 1)

    def gather(self, rows: Quantized) -> Callable[[], Quantized]:
        return (lambda: rows) if self.split.sequence_dim is None else travel.gather(rows, self.split.mesh.get_group())

    def reduce(self, x: Tensor) -> Callable[[], Tensor]:
        return travel.reduce(x, self.split.mesh.get_group(), self.split.sequence_dim is not None)


@functools.lru_cache(maxsize=256)
def _executors(define: Any, signature: Signature, hopper: bool) -> tuple[Part, list[Executor]]:
    layer, late, _ = part = define(signature)
    plans = [plan for plan in (layer.forward, layer.backward, late) if plan.results]
    return part, [Executor(layer, plan, signature, hopper and block_lowering) for plan in plans]


def _execute(executor: Executor, sizes: list[int], known: dict[Any, Sequence[Any]]) -> None:
    """Add a plan's results to the tensors that are `known` of each buffer."""
    tensors = [each for buffer in executor.plan.inputs for each in known[buffer]]
    tensors += executor(sizes, tensors)
    known |= {buffer: [tensors[at] for at in executor.places[buffer]] for buffer in executor.plan.results}


class _Node(autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, rows: Quantized | None, *tensors: Any) -> Any:
        x, own, inputs = tensors[0], None, call.apart(tensors)
        kinds: list[Any] = [None if each is None else NAMES[each.dtype] for each in inputs]
        needs = [need for at, need in enumerate(ctx.needs_input_grad[2:]) for _ in call.turns.get(at, [1])]
        grads = tuple([kind if need else None for kind, need in zip(kinds, needs, strict=True)])
        travelled, values = (FP8_BLOCK.key, -1, call.signature.dtype, False), [[each] for each in inputs]
        if call.column:
            own = quantize(x.flatten(0, 1), FP8_BLOCK) if rows is None else restack(rows, lambda b: b.flatten(0, 1))
            kinds[0], values[0] = travelled, [*take_apart(call.gather(own)())[0]]
        if call.row:
            kinds, values = [*kinds, travelled], [*values, [None] * PARTS]
        signature = call.signature._replace(inputs=tuple(kinds), grads=grads)
        ctx.part, (forward, *ctx.executors) = _executors(call.define, signature, call.hopper)
        layer = ctx.part.layer
        _execute(forward, call.sizes, known := dict(zip(layer.forward.inputs, values, strict=True)))
        # Only this rank's tokens are kept, and backward gathers them again.
        held, ctx.rest = take_apart(own if ctx.part.late.results else None)
        kept = [known[buffer][0] for buffer in layer.kept]
        ctx.save_for_backward(*held, None if call.column else x, *tensors[1:], *kept)
        ctx.call, ctx.count, ctx.lead = call, len(tensors), x.shape[:2]
        outputs = tuple([known[buffer][0] for buffer in layer.outputs])
        return call.reduce(outputs[0])() if call.row else outputs

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        call, (layer, _, wanted), saved = ctx.call, ctx.part, ctx.saved_tensors
        tensors, kept, inputs = saved[PARTS : PARTS + ctx.count], saved[PARTS + ctx.count :], layer.forward.inputs
        values = [*call.apart(tensors), *kept, *dys[: len(layer.dys)]]
        buffers = [*inputs[: len(inputs) - call.row], *layer.kept, *layer.dys]
        known: dict[Any, Any] = {buffer: [each] for buffer, each in zip(buffers, values, strict=True)}
        arrival = call.gather(quantize(dys[0], FP8_BLOCK)) if call.row and ctx.executors else None
        coming = ctx.rest and call.gather(put_together(saved[:PARTS], ctx.rest))
        if arrival:
            known[inputs[-1]] = take_apart(arrival())[0]
        if ctx.executors:
            _execute(ctx.executors[0], call.sizes, known)
        summed = call.reduce(known[wanted[0]][0]) if call.column and wanted[0] else None
        if coming:
            known[inputs[0]] = take_apart(coming())[0]
            _execute(ctx.executors[1], call.sizes, known)
        found = iter([buffer and known[buffer][0] for buffer in wanted])
        dx, *gradients = [call.together(place, found) for place in range(ctx.count)]
        if call.row and ctx.needs_input_grad[-1]:
            gradients[-1] = bias_gradient(dys[0], out_dtype=tensors[-1].dtype)
        dx = summed() if summed else dx
        return None, None, None if dx is None else dx.unflatten(0, ctx.lead), *gradients
