"""Turns a plan into launches. A step's method launches a kernel, which may do the work of later steps too.

| Steps | Kernel |
|---|---|
| all that `quantize` or sum one tensor's rows, and a `dispatch` before or after | the pass of quantize.cuh |
| `multiply`, `gate` or `gate_gradient`, then `quantize` in blocks of 128 | a GEMM with an epilogue of swiglu.cuh |
| any other `gate` or `gate_gradient`, and the maxima of its result | the pass of gating.cuh |
| `multiply`, `add_product` in blocks of 128, and the above or below | the same GEMM, with the loader of two_sums.cuh |
| `quantize_weight` of BF16 in tiles, and the grouped `multiply` that reads it | any of these GEMMs, with weights.cuh |
| `multiply`, `rescale` or `add_bias`; `weight_gradient`, `unpad_halves` | a GEMM |

`block_lowering` adds the steps of a decoder block's parts.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from octavo.activations import Activation
from octavo.formats import BLOCK, Format, cdiv
from octavo.hopper import delayed, gating, gemm, groups, maxima, operands, sums, weights, whole_axis
from octavo.hopper import quantize as passes
from octavo.hopper.arrays import Array, contiguous
from octavo.hopper.groups import Groups, Order, Routing
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context
from octavo.hopper.scaled import Scaled
from octavo.hopper.transpose import transpose
from octavo.plan.graph import Buffer, Plan, Step
from octavo.plan.linear import DY
from octavo.recipes import DEFAULT, Recipe


def takes(recipe: Recipe) -> bool:
    """Whether the passes quantise to all of a recipe's formats."""
    return recipe.whole_axis or recipe.formats_key == DEFAULT.formats_key


def takes_projections(recipe: Recipe, form: Activation, dtype: str, hidden: int, width: int) -> bool:
    """Whether experts that are not `fused` have kernels, which need 16-bit rows in whole vectors."""
    plain = recipe.fprop is None and recipe.dgrad is None and recipe.wgrad is None
    return (plain or recipe.whole_axis) and form.sigmoid_gate and dtype != "f32" and hidden % 8 == 0 and width % 8 == 0


def layout(plan: Plan, buffer: Buffer, sizes: Sequence[int]) -> list[tuple[tuple[int, ...], str]]:
    """Return the shapes and dtypes of the arrays in which the kernels keep a buffer."""
    *shape, count = plan.evaluate((*buffer.shape, buffer.groups), sizes)
    if buffer.format is None:
        assert buffer.dtype is not None
        return [(tuple(shape), buffer.dtype)]
    return operands.layout(buffer.format, buffer.axis, shape[0], shape[1], count)


def view(plan: Plan, buffer: Buffer, sizes: Sequence[int], arrays: Sequence[Array]) -> Array | Operand:
    """Return arrays that have `layout` as `lower` takes them."""
    if buffer.format is None:
        return arrays[0]
    return operands.view(buffer.format, buffer.axis, *plan.evaluate((*buffer.shape, buffer.groups), sizes), *arrays)


def lower(context: Context, plan: Plan, sizes: Sequence[int], inputs: Sequence[Any], results: Sequence[Any]) -> None:
    """Launch the plan's work. Inputs that it would `convert` must have been converted."""
    Lowering(context, plan, sizes, inputs, results).run()


class _Rows(NamedTuple):
    """What a pass reads: an array, or FP8 with `scales`; if there is an `order`, the token of each row."""

    array: Array
    scales: Array | None = None
    order: Order | None = None


def _rows(value: Any) -> _Rows:
    if isinstance(value, Operand | Scaled):
        return _Rows(value.data, value.scales)
    return value if isinstance(value, _Rows) else _Rows(value)


class Lowering:
    """Each method that is named after a step takes it, then its arguments' values, and returns its results'."""

    def __init__(
        self, context: Context, plan: Plan, sizes: Sequence[int], inputs: Sequence[Any], results: Sequence[Any]
    ) -> None:
        self.context, self.plan, self.sizes = context, plan, sizes
        self.values: dict[Any, Any] = dict(zip((*plan.inputs, *plan.results), (*inputs, *results), strict=True))
        self.done: set[Step] = set()
        self.groups: Any = None
        self._scalings: dict[Buffer, whole_axis.Scaling] = {}
        self._delayed: delayed.Pass | None = None

    def run(self) -> None:
        for step in self.plan.steps:
            if step not in self.done:
                made = getattr(self, step.kind)(step, *self.arguments(step))
                if made is not None:
                    self.values.update(zip(step.results, made if len(step.results) > 1 else [made], strict=True))

    def arguments(self, step: Step) -> list[Any]:
        arguments = self.plan.evaluate(step.arguments, self.sizes)
        return [self.values.get(each) if isinstance(each, Buffer) else each for each in arguments]

    def _room(self, buffer: Buffer) -> Any:
        """Return where a buffer goes: its result, or scratch memory."""
        if buffer not in self.values:
            arrays = [self.context.empty(*each) for each in layout(self.plan, buffer, self.sizes)]
            self.values[buffer] = view(self.plan, buffer, self.sizes, arrays)
        return self.values[buffer]

    def _take(self, buffer: Buffer | None, *kinds: str, axis: int | None = None) -> Any:
        """Return the step of some kinds that reads a buffer, if there is one, and count it as done."""
        for step in self.plan.readers(buffer, *kinds):
            if axis in (None, step.results[0].axis):
                self.done.add(step)
                return step
        return None

    def _through(self, buffer: Buffer, kind: str) -> Buffer:
        """Return what a step of this kind makes of a buffer, or if there is none, the buffer."""
        step = self._take(buffer, kind)
        return step.results[0] if step else buffer

    # Steps that launch nothing.

    def keep(self, step: Step, x: Any, *_: Any) -> Any:
        return x

    compact = keep

    def convert(self, step: Step, x: Any, dtype: str) -> Any:
        return _rows(x) if step.arguments[0].format else x

    def pick(self, step: Step, factors: Array, layer: int, tensor: int) -> Array:
        return factors.at(layer).at(tensor)

    def stack(self, step: Step, *_: Any) -> None:
        """Its rows have been written in place."""

    def pad_halves(self, step: Step, x: Any, axis: int, width: int) -> Any:
        """The GEMM reads halves where they lie: a bias as it is, and a weight as [E, 2, ...]."""
        if isinstance(x, Scaled) or x.ndim != 3:
            return x
        count, *matrix = x.shape
        matrix[axis] = width
        return x.view((count, 2, *matrix), (x.strides[0], width * x.strides[axis], *x.strides[1:]))

    def move_experts(self, step: Step, x: Array, axis: int) -> None:
        split = 1 if axis else x.ndim - 1
        rows, columns = math.prod(x.shape[:split]), math.prod(x.shape[split:])
        transpose(self.context, x, rows, columns, self._room(step.results[0]))

    # Routing.

    def lay_out(self, step: Step, sizes: Array, rows: int, weights: Any, ready_x: Scaled | None) -> Any:
        self.groups = groups.plan(self.context, sizes, rows, ready_x and ready_x.group_sizes)
        return self.groups, weights

    def sort(self, step: Step, ids: Array, weights: Array, experts: int, *used: int) -> Routing:
        routing = groups.sort(self.context, ids, weights, experts, *used)
        self.groups = routing.groups
        return routing

    def dispatch(self, step: Step, x: Any, order: Order | None) -> Any:
        """Passes gather as they read. Only rows that no pass quantises are written out."""
        (result,) = step.results
        multiplied = any(each.kind in ("multiply", "weight_gradient") for each in self.plan.readers(result))
        if result not in self.plan.results and not multiplied:
            return _rows(x)._replace(order=order)
        gating.gather(self.context, Routing(self.groups, None, order), x, self._room(result))
        return None

    def combine(self, step: Step, rows: Array, order: Order, *_: Any) -> None:
        sums.combine(self.context, rows, order.row_of_slot, order.top_k, self._room(step.results[0]))

    def unsort(self, step: Step, dots: Any, more: Any, table: Groups, order: Order | None, *_: Any) -> None:
        out = self._room(step.results[0])
        if order and len(step.arguments[3].step.arguments) > 3:
            # Some unused slots have no row.
            maxima.clear(self.context, out)
        sums.row_partials(self.context, self.values[step], Routing(table, None, order), out)

    def _partials(self, dots: Buffer) -> Array:
        """Return room [column blocks, rows] for the parts of each row's dot. Those that `unsort` adds up adjoin."""
        reader, rows = next(iter(self.plan.readers(dots)), None), self.groups.rows
        terms = [*filter(None, reader.arguments[:2])] if reader else [dots]
        parts = self.plan.evaluate([cdiv(term.step.arguments[0].shape[1]) for term in terms], self.sizes)
        if reader is None or reader not in self.values:
            self.values[reader] = self.context.empty((sum(parts), rows), "f32")
        place = terms.index(dots)
        return self.values[reader].view((parts[place], rows), (rows, 1), sum(parts[:place]) * rows)

    # The passes between GEMMs.

    def quantize(self, step: Step, x: Any, *_: Any) -> None:
        """Read x once, for every step that quantises or sums it."""
        source, (array, scales, order) = step.arguments[0], _rows(x)
        by_rows, by_columns = self._take(source, "quantize", "copy", axis=-1), self._take(source, "quantize", axis=-2)
        summing, dotting = self._take(source, "column_sums"), self._take(source, "bias_dots")
        rows = by_rows and by_rows.results[0]
        scattering, chaining = self._take(rows, "dispatch"), self._take(rows, "convert")
        if chaining:
            by_columns = self._take(chaining.results[0], "quantize")
        # Tokens are quantised once, before they have groups.
        table = None if scattering or (by_rows and by_rows.kind == "copy") else self.groups
        taken = passes.Sums()
        if summing:
            blocks = table.blocks if table else cdiv(array.shape[-2])
            taken = passes.Sums(self.context.empty((blocks, array.shape[-1]), "f32"), self.arguments(summing)[2])
        if dotting:
            taken = taken._replace(bias_dots=self._partials(dotting.results[0]), bias=self.arguments(dotting)[2])
        cast = by_rows or by_columns
        by = cast and self._scaling(cast, array, table, order)
        passes.quantize(
            self.context,
            array,
            self._room(rows) if rows and (rows in self.plan.results or not scattering) else None,
            by_columns and self._room(by_columns.results[0]),
            scales=scales,
            groups=table,
            gather=order,
            scatter=scattering and (self.arguments(scattering)[1], self._room(scattering.results[0])),
            chained=bool(chaining),
            sums=taken,
            given=(by.rows, by.columns) if by else (None, None),
            amax=by and by.amax,
        )
        if summing and taken.column_sums:
            total = self._through(summing.results[0], "unpad_halves")
            sections = 1 if total is summing.results[0] else 2
            sums.block_partials(self.context, taken.column_sums, table, self._room(total), sections)

    copy = column_sums = bias_dots = quantize

    def quantize_weight(self, step: Step, weight: Array, format: Format, axis: int, *_: Any) -> Any:
        values = weight if axis == -1 else weight.mT
        *stack, lines, length = values.stacked(4).shape
        matrices, k_blocks, by = stack[0] * stack[1], cdiv(length), self._scaling(step, weight)
        data = self.context.empty((matrices, k_blocks, lines, BLOCK), format.element)
        scales = self.context.empty((matrices, cdiv(length, format.block[1]), cdiv(lines, format.block[0])), "f32").mT
        operand = operands.whole_axis(data, scales) if by else Operand(data, scales, True)
        reader, *others = self.plan.readers(step.results[0])
        if not by and not others and self._prepares(reader) and weights.readable(values):
            return operand._replace(source=values), None
        given = (by.rows, by.columns)[:: 1 if axis == -1 else -1] if by else (None, None)
        passes.quantize(self.context, values, operand, given=given, amax=by and by.amax)
        return operand, self.values.get(step.results[1])

    def _prepares(self, step: Step) -> bool:
        """Whether a step is a GEMM that can prepare its own weights: a grouped one, with an epilogue in BF16."""
        if step.kind != "multiply" or step.arguments[3] is None:
            return False
        (result,) = step.results
        for kind in ("add_product", "add_bias", "gate_gradient"):
            for each in self.plan.readers(result, kind):
                result = each.arguments[1] if kind == "gate_gradient" else each.results[0]
        return result.dtype == "bf16"

    def _scaling(self, cast: Step, array: Array, table: Groups | None = None, order: Order | None = None) -> Any:
        """Return what the whole-axis scales of a step that quantises come from, after any amax pass; or None."""
        source, format = cast.arguments[0], cast.results[0].format
        if format is None or format.block[1] is not None or source in self._scalings:
            return self._scalings.get(source)
        weight = cast.kind == "quantize_weight"
        factor, found = cast.arguments[3:5] if weight else (cast.arguments[4], None)
        if factor is not None:
            factors = self.values[factor]
            amax = factor.step.kind == "delayed_scale" and self.values[factor.step.results[1]]
            return whole_axis.delayed(factors, amax or self.context.empty(factors.shape, "f32"))
        shape = self.plan.evaluate(source.shape, self.sizes)
        room = self.values.get(found or cast.results[1]) if weight else None
        by = whole_axis.current(
            self.context, format, shape, table.number if table else (1, *shape)[-3], room, bool(found)
        )
        if by.pending:
            maxima.find(self.context, array, by.pending, table, order)
        return by

    def delayed_scale(self, step: Step, x: Any, table: Any, factors: Array, layer: int, tensor: int, *_: Any) -> None:
        """One launch measures two tensors, if the next is there already. The casts find the amaxes."""
        pending = [each for each in self.plan.steps if each.kind == "delayed_scale" and each not in self.done]
        if self._delayed is None:
            tally = next((self.values[b] for b in self.plan.results if b.step and b.step.kind == "stack"), None)
            measured = {each.arguments[4] for each in pending if each.arguments[5]}
            self._delayed = delayed.begin(self.context, factors, tally, measured, tensor == DY)
        both = [each for each in pending[:2] if each.arguments[0] in self.values]
        tensors = []
        for each in both:
            source, table, factors, layer, tensor, limit = self.arguments(each)
            self.values.update(zip(each.results, self._delayed.of(layer, tensor), strict=True))
            array, order = _rows(source).array, _rows(source).order
            given, used = factors.at(layer).at(tensor), self.values[each.results[0]]
            tensors += [delayed.Unset(given, used, limit, array, table, order)] if limit else []
            if not self.plan.readers(each.arguments[0], "quantize", "quantize_weight"):
                maxima.find(self.context, array, maxima.Maxima(whole=self.values[each.results[1]]), table, order)
        self.done.update(both)
        delayed.measure(self.context, tensors)

    def gate(self, step: Step, h: Array, row_weights: Any, form: Activation, *_: Any) -> None:
        self._gate(step.results[0], h, row_weights, form)

    def gate_gradient(self, step: Step, g: Array, h: Array, row_weights: Any, form: Activation, *_: Any) -> None:
        self._gate(step.results[0], h, row_weights, form, g, self._partials(step.results[1]))

    def _gate(
        self, result: Buffer, h: Array, row_weights: Any, form: Activation, g: Any = None, partials: Any = None
    ) -> None:
        out, found = self._room(result), maxima.Maxima()
        for cast in self.plan.readers(result, "quantize")[:1]:
            if cast.arguments[4] is None:
                by = self._scalings[result] = whole_axis.current(
                    self.context, cast.arguments[1], out.shape, self.groups.number
                )
                found = by.pending or found
        gating.swiglu(self.context, Routing(self.groups, row_weights), h, out, found, g, partials, form)

    # The GEMMs.

    def multiply(
        self, step: Step, rows: Any, weight: Any, axis: int, table: Any, bias: Any, recipe: Recipe, dtype: str
    ) -> None:
        left, right, (result,) = self._operand(rows, -1), self._weight(step.arguments[1], axis, step), step.results
        alphas = term = None
        if scaling := self._take(result, "rescale"):
            alphas, (result,) = self.arguments(scaling)[1].view((table.number,), (0,)), scaling.results
        if adding := self._take(result, "add_product"):
            (_, low, *_, dtype), (result,) = self.arguments(adding), adding.results
            term = self._operand(low, -1), self._weight(adding.arguments[2], axis)
        if recipe.fused and (gate := self._take(result, "gate")):
            _, row_weights, form, *_ = self.arguments(gate)
            activation = self._room(self._through(gate.results[0], "quantize"))
            h = self._kept_h(result)
            gemm.swiglu(self.context, table, left, right, bias, row_weights, dtype, h, activation, form, term)
        elif recipe.fused and (gate := self._take(result, "gate_gradient")):
            self._multiply_gate_gradient(gate, left, right, term)
        else:
            row_weights = None
            if adding := self._take(result, "add_bias"):
                (_, bias, row_weights, *_), (result,) = self.arguments(adding), adding.results
            for combining in self.plan.readers(result, "combine"):
                out = self._room(combining.results[0])
                self.values[result] = sums.empty_addends(self.context, table.rows, out)
            # Rows past the last group matter only where no later step skips them.
            schedule = gemm.ragged_m(table, not self.plan.readers(result)) if table else gemm.dense(left.lines)
            out, fast = self._room(result), recipe.fast_accumulation
            options: dict[str, Any] = dict(
                bias_weights=row_weights, alphas=alphas, second=term if recipe.fused else None
            )
            gemm.multiply(self.context, schedule, left, right, out, fast, bias, **options)
            if term and not recipe.fused:
                gemm.multiply(self.context, gemm.ragged_m(table, False), *term, out, fast, beta=1.0)

    def _kept_h(self, h: Buffer) -> Any:
        return self.values.get(h)

    def _multiply_gate_gradient(self, step: Step, dy: Operand, down: Operand, term: gemm.Second) -> None:
        """The epilogue writes dh and the activation, whether or not they are needed."""
        _, h, row_weights, form, *_ = self.arguments(step)
        again, format, outputs = self._take(step.arguments[1], "gate"), DEFAULT.formats_by_tensor()[0][0], []
        for values, like in ((again and again.results[0], step.arguments[0]), (step.results[0], step.results[0])):
            cast = self._take(values, "quantize")
            outputs.append(self._room(cast.results[0] if cast else Buffer(like.shape, None, format)))
        partials = self.groups and self._partials(step.results[1])
        gemm.swiglu_gradient(
            self.context, self.groups, dy, down, row_weights, h, outputs[0], outputs[1], partials, form, term
        )

    def weight_gradient(self, step: Step, dy: Any, x: Any, table: Any, recipe: Recipe, _: str, axis: int) -> None:
        result = self._through(step.results[0], "unpad_halves")
        out, sections = self._room(result), 1 if result is step.results[0] else 2
        if out.ndim == 4:
            out = contiguous(out.pointer, (out.shape[0], 2 * out.shape[2], out.shape[3]), out.dtype)
        out = out if axis == -1 else out.mT
        schedule = gemm.ragged_k(table, out.shape[-2] // sections, sections) if table else gemm.dense(out.shape[-2])
        left, right = self._operand(dy, -2), self._operand(x, -2)
        gemm.weight_gradient(self.context, schedule, left, right, out, recipe.fast_accumulation)

    def _operand(self, value: Any, axis: int, blocked: bool = False) -> Operand:
        """Return a value for a sum along one of its axes. An `Operand` was made for that."""
        if isinstance(value, Operand):
            return value
        value = value if axis == -1 else value.mT
        return value.operand(self.context, blocked) if isinstance(value, Scaled) else operands.plain(value)

    def _weight(self, buffer: Buffer, axis: int, reader: Step | None = None) -> Operand:
        """Gate and up are a matrix each, unless the sum runs through both."""
        source = buffer.step.arguments[0] if buffer.step and buffer.step.kind == "quantize_weight" else buffer
        joined = bool(source.step and source.step.kind == "pad_halves" and source.step.arguments[1] == axis)
        value, operand = self.values[buffer], None
        if isinstance(value, Scaled) and reader and self._prepares(reader):
            operand = weights.turned(self.context, value if axis == -1 else value.mT, self.groups.number, joined)
        operand = operand or self._operand(value, axis, joined)
        return operands.join_pairs(operand) if joined else operand
