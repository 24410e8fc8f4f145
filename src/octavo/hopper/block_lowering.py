"""Turns the plans of a decoder block's parts into launches. It extends `lowering`.

| Steps | Kernel |
|---|---|
| `normalize` or `renormalize`, then `quantize`; `norm_gradient` | those of norm.cuh |
| `turn_heads`; `heads_gradient`, `join_heads`, and all that `quantize` or sum the result | those of heads.cuh |
| `multiply` or `weight_gradient`, then `split`; `multiply`, `add` | a GEMM with an epilogue of parts.cuh |
| `drop`; `multiply_kept`; `multiply`, `add`, `gate_gradient` | those of dropping.cuh |
| `multiply`, `gate`, `to_levels`; `from_levels`, `gate_gradient` | the GEMMs of swiglu.cuh |
| `widen` | none: what it joins is written side by side |
"""

import itertools
from collections.abc import Sequence
from typing import Any

from octavo.formats import BLOCK, FP8_BLOCK, Format, cdiv
from octavo.hopper import dropping, gemm, heads, norm, parts, quantize, sums
from octavo.hopper.arrays import Array, contiguous
from octavo.hopper.lowering import Lowering
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.scaled import Scaled
from octavo.plan.block_steps import Norm
from octavo.plan.graph import Buffer, Plan, Step

_IN_VECTORS = (
    "compact",
    "move_experts",
    "reshape",
    "normalize",
    "renormalize",
    "norm_gradient",
    "turn_heads",
    "heads_gradient",
    "join_heads",
)


def in_vectors(plan: Plan, buffer: Buffer | None) -> bool:
    """Whether an input must be aligned to 16 bytes and contiguous, or if it is heads, have rows in whole vectors."""
    return any(step.kind in _IN_VECTORS for step in plan.readers(buffer))


def lower(context: Context, plan: Plan, sizes: Sequence[int], inputs: Sequence[Any], results: Sequence[Any]) -> None:
    context.replayed = True
    _BlockLowering(context, plan, sizes, inputs, results).run()


class _BlockLowering(Lowering):
    def run(self) -> None:
        # What is reshaped into a result is written there.
        for step in self.plan.steps:
            if step.kind == "reshape" and step.results[0] in self.plan.results:
                source = step.arguments[0]
                self.values[source] = self.reshape(step, self.values[step.results[0]], *self._shape(source))
            elif step.kind == "widen":
                self.values = dict(zip(step.inputs, self._sides(step), strict=True)) | self.values
        super().run()

    def _shape(self, buffer: Buffer) -> tuple[int, ...]:
        return self.plan.evaluate(buffer.shape, self.sizes)

    def _wanted(self, buffer: Buffer) -> Any:
        """Return a buffer's room, unless it is no result and all that read it are done."""
        return self._room(buffer) if buffer in self.plan.results or set(self.plan.readers(buffer)) - self.done else None

    def _cast(self, buffer: Buffer, axis: int) -> Any:
        """Return the room of the step that quantises a buffer along an axis, if there is one, and count it as done."""
        step = self._take(buffer, "quantize", axis=axis)
        return step and self._room(step.results[0])

    def reshape(self, step: Step, x: Array, *shape: int) -> Array:
        return contiguous(x.pointer, shape, x.dtype)

    def transpose(self, step: Step, x: Array) -> Array:
        return x.mT

    beside = Lowering.keep

    # Norms and heads.

    def normalize(self, step: Step, x: Array, residual: Any, weight: Array, settings: Norm, dtype: str) -> None:
        rows = self._cast(step.results[0], -1)
        y, stream, rstd = map(self._wanted, step.results)
        norm.forward(self.context, x, residual, norm.gamma(weight, settings), dtype, y, stream, rstd, rows)

    def renormalize(self, step: Step, stream: Array, rstd: Array, weight: Array, settings: Norm, dtype: str) -> None:
        norm.again(self.context, stream, rstd, norm.gamma(weight, settings), dtype, self._cast(step.results[0], -2))

    def norm_gradient(
        self, step: Step, dy: Array, dstream: Any, stream: Array, rstd: Array, weight: Array, settings: Norm
    ) -> None:
        dx, dweight = self._room(step.results[0]), self._wanted(step.results[1])
        norm.gradient(self.context, dy, dstream, stream, rstd, norm.gamma(weight, settings), dx, dweight)

    def turn_heads(self, step: Step, q: Array, k: Array, *turning: Any) -> None:
        heads.forward(self.context, (q, k), _turning(*turning), [*map(self._room, step.results)])

    def heads_gradient(self, step: Step, dq: Array, dk: Array, q: Any, k: Any, *turning: Any) -> None:
        inputs, dweights = [q, k] if q else [], [*map(self._wanted, step.results[2:])]
        joining = self._take(step.results[0], "join_heads")
        if joining is None:
            out = [*map(self._room, step.results[:2])]
            heads.gradient(self.context, (dq, dk), inputs, _turning(*turning), out, dweights)
            return
        (joined,), dv = joining.results, self.arguments(joining)[2]
        summing, (rows, columns) = self._take(joined, "column_sums"), self._shape(joined)
        partials = summing and self.context.empty((cdiv(rows), columns), "f32")
        casts = heads.Joined(self._cast(joined, -1), self._cast(joined, -2), partials)
        heads.gradient(self.context, (dq, dk, dv), inputs, _turning(*turning), casts, dweights)
        if summing:
            sums.block_partials(self.context, partials, None, self._room(summing.results[0]))

    # Joined weights.

    def join_weights(self, step: Step, format: Format, axis: int, gated: bool, more: Any, *weights: Any) -> Operand:
        shapes = [*map(self._shape, step.arguments[4:])]
        if len(weights) > 1 or not gated:
            return parts.join(self.context, weights, shapes, axis, gated, more)
        (weight,), (rows, hidden) = weights, shapes[0]
        halves: Sequence[Array | Scaled]
        if isinstance(weight, Scaled):
            data, scales = _halves(weight.data, rows, hidden), _halves(weight.scales, cdiv(rows), cdiv(hidden))
            if more is None:
                return self._operand(weight._replace(data=data, scales=scales, axis=-1), -1)
            halves = [weight._replace(data=data.at(half), scales=scales.at(half)) for half in range(2)]
        else:
            halves = [_halves(weight, rows, hidden).at(half) for half in range(2)]
        return parts.join(self.context, halves, [(rows // 2, hidden)] * 2, axis, gated, more)

    def _sides(self, widen: Step) -> list[Operand]:
        """Return the two parts of its result."""
        wide, sides, start = self._room(widen.results[0]), [], 0
        for rows, columns in map(self._shape, widen.inputs):
            data = wide.data.view((1, rows, columns), wide.data.strides, start)
            scales = wide.scales.view((1, rows, cdiv(columns)), wide.scales.strides, start // BLOCK * rows)
            sides.append(wide._replace(data=data, scales=scales))
            start += columns
        return sides

    def widen(self, step: Step, x: Operand, more: Operand) -> None:
        """Rows that are kept for backward lie elsewhere."""
        if step.arguments[0] in self.plan.results:
            room = self._sides(step)[0]
            quantize.quantize(self.context, x.data, quantize.without_scales(room))
            parts.copy(self.context, [(x.scales.at(0), room.scales.at(0))])

    def place(self, step: Step, rows: int, columns: int, *given: Any) -> None:
        parts.place(self.context, [*zip(*[iter(given)] * 4, strict=True)], self._room(step.results[0]))

    def cut(self, step: Step, x: Array, row: int, column: int, factor: float, *_: Any) -> None:
        out = self._room(step.results[0])
        parts.place(self.context, [(x.view(out.shape, x.strides, row * x.strides[0] + column), 0, 0, factor)], out)

    def drop(self, step: Step, x: Operand, *mask: Any) -> Operand:
        return dropping.drop(self.context, x, dropping.mask(*mask))

    def multiply_kept(self, step: Step, rows: Operand, weight: Operand, addend: Any, *rest: Any) -> None:
        dropping.multiply(self.context, rows, weight, dropping.mask(*rest[:3]), addend, self._room(step.results[0]))

    def join_biases(self, step: Step, gated: bool, *biases: Array) -> None:
        """A gated GEMM reads up's bias straight after gate's."""
        out, widths = self._room(step.results[0]), [bias.shape[0] for bias in biases]
        starts = itertools.accumulate(widths, initial=0) if gated else parts.starts(widths)
        parts.copy(self.context, [(b, out.view(b.shape, (1,), at)) for b, at in zip(biases, starts, strict=False)])

    def split(self, step: Step, x: Array, axis: int, *widths: int) -> None:
        """Only biases' gradients come here, since a GEMM splits its own result."""
        outs = zip(map(self._wanted, step.results), parts.starts(widths), strict=False)
        parts.copy(self.context, [(x.view(out.shape, (1,), start), out) for out, start in outs if out])

    def multiply(self, step: Step, rows: Any, weight: Any, axis: int, table: Any, bias: Any, *rest: Any) -> None:
        after = self._take(step.results[0], "split", "add")
        if after is None:
            super().multiply(step, rows, weight, axis, table, bias, *rest)
        elif after.kind == "split":
            self._multiply_apart(after, self._operand(rows, -1), self._operand(weight, axis), bias)
        elif gate := self._take(after.results[0], "gate_gradient"):
            self._add_to_gate_gradient(gate, rows, self._operand(weight, axis), self.arguments(after)[1])
        else:
            out, residual = self._room(after.results[0]), self.arguments(after)[1]
            parts.multiply_add(self.context, rows, self._operand(weight, axis), bias, residual, out)

    def weight_gradient(self, step: Step, dy: Any, x: Any, *rest: Any) -> None:
        if after := self._take(step.results[0], "split"):
            self._multiply_apart(after, dy, x, None)
        else:
            super().weight_gradient(step, dy, x, *rest)

    def _add_to_gate_gradient(self, step: Step, dy: Operand, down: Operand, term: Array) -> None:
        """The epilogue writes dh and the activation, whether or not they are needed."""
        _, h, _, form, *_ = self.arguments(step)
        again = self._take(step.arguments[1], "gate")
        a = again and self._cast(again.results[0], -1)
        a = a or self._room(Buffer(step.arguments[0].shape, None, FP8_BLOCK))
        dropping.swiglu_gradient(self.context, dy, down, term, h, a, self._cast(step.results[0], -1), form)

    def _multiply_apart(self, split: Step, a: Operand, b: Operand, bias: Array | None) -> None:
        _, axis, *widths = self.arguments(split)
        parts.multiply_apart(self.context, a, b, bias, [*map(self._wanted, split.results)], widths, axis)

    def _kept_h(self, h: Buffer) -> gemm.Levels | None:
        step = self._take(h, "to_levels")
        return gemm.Levels(*map(self._room, step.results)) if step else None

    def from_levels(self, step: Step, levels: Array, steps: Array) -> gemm.Levels:
        return gemm.Levels(levels, steps)


def _turning(q_weight: Any, k_weight: Any, cos: Any, sin: Any, norms: tuple[Norm, ...], rotary: int) -> heads.Turning:
    return heads.Turning([*map(norm.gamma, (q_weight, k_weight), norms)], cos, sin, rotary)


def _halves(x: Array, rows: int, columns: int) -> Array:
    return x.view((2, rows // 2, columns), (rows // 2 * x.strides[0], *x.strides))
