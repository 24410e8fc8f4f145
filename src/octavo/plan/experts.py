"""The definition of experts: a projection up, an activation times each row's weight, and a projection down."""

import functools
from collections.abc import Sequence
from typing import Any

from octavo.activations import Activation
from octavo.plan import steps
from octavo.plan.graph import Buffer
from octavo.plan.layer import Layer, Signature
from octavo.plan.linear import Nested, Projection
from octavo.plan.low_rank import LowRank, Term, plus
from octavo.recipes import UNQUANTIZED, Recipe
from octavo.symbols import Symbol

# COLUMNS are those of h, which is twice the WIDTH if the activation has a gate.
TOKENS, TOP_K, HIDDEN, WIDTH, COLUMNS, EXPERTS = SIZES = [Symbol() for _ in range(6)]
UP_RANK, DOWN_RANK = RANKS = [Symbol(), Symbol()]
USED = Symbol()


@functools.lru_cache(maxsize=1024)
def plan(signature: Signature) -> Layer:
    """The inputs are those of `_Experts`. The rows are routed by `ids`, or lie in groups of `sizes` already.

    With adapters, their four factors follow the six inputs that have gradients, then come their two scales, and the
    sizes end with their `RANKS`. If the signature is `partial`, `USED` is the second size.
    """
    experts = _Experts(signature)
    return experts.fused() if signature.fused else experts.projections()


class _Experts:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.recipe = signature, Recipe.from_key(signature.recipe)
        form = signature.activation
        self.form = Activation.from_key(form) if isinstance(form, str) else form
        order = 1 if signature.axis == -1 else -1
        tokens, slots = (TOKENS, HIDDEN), (TOKENS, TOP_K) if signature.inputs[-5] else (TOKENS,)
        first, second = (EXPERTS, *(COLUMNS, HIDDEN)[::order]), (EXPERTS, *(HIDDEN, WIDTH)[::order])
        adapted, up_rows = len(signature.grads) > 6, (2, WIDTH) if signature.halved else (COLUMNS,)
        adapters = [
            (EXPERTS, UP_RANK, HIDDEN), (EXPERTS, *up_rows, UP_RANK), (EXPERTS, DOWN_RANK, WIDTH),
            (EXPERTS, HIDDEN, DOWN_RANK), (1,), (1,),
        ] * adapted  # fmt: skip
        for index in signature.adapters:
            adapters[2 * index + 1] = (*adapters[2 * index + 1][1:], EXPERTS)
        self.inputs = signature.buffers(
            tokens, slots, (EXPERTS, 2, WIDTH, HIDDEN) if signature.halved else first, second, (EXPERTS, COLUMNS),
            (EXPERTS, HIDDEN), *adapters, tokens, first, second, slots, (EXPERTS,), (2, 3, EXPERTS), (1,), (1,),
        )  # fmt: skip
        self.x, self.weights, self.trained_gate_up, down, self.gate_up_bias, self.down_bias = self.inputs[:6]
        self.ready_x, ready_gate_up, ready_down, self.ids, self.sizes, self.factors, *self.seeds = self.inputs[-8:]
        self.gate_up, self.down = ready_gate_up or self.trained_gate_up, ready_down or down
        self.dy = Buffer(tokens, signature.dtype)
        self.used = [USED] * signature.partial
        sizes = [TOKENS, *self.used, *SIZES[1:], *RANKS * adapted]
        self._layer = functools.partial(Layer, sizes, self.inputs, self.ids or self.sizes, varying=1 + len(self.used))

    def _adapter(self, index: int, recipe: Recipe, width: Any = None) -> LowRank:
        """Return the adapter of gate_up, 0, or of down, 1."""
        own, given = slice(2 * index, 2 * index + 2), self.inputs[6:-8] or [None] * 6
        a, b = given[own]
        grads = self.signature.grads[6:][own] or (None, None)
        return LowRank(
            a, b, given[4 + index], grads, recipe, self.signature.dtype, width, index in self.signature.adapters
        )

    def _route(self, ready_x: Buffer | None) -> tuple[Buffer, Buffer | None, Buffer | None]:
        """Return the groups, the rows' weights and their order. Sorting takes microseconds, so backward sorts again."""
        if self.ids:
            return steps.sort(self.ids, self.weights, EXPERTS, *self.used)
        groups, row_weights = steps.lay_out(self.sizes, TOKENS, self.weights, ready_x)
        return groups, self.weights and row_weights, None

    def projections(self) -> Layer:
        """Two grouped linear layers, with 16-bit or wider rows between them. Adapters are not quantised."""
        signature, recipe, dtype = self.signature, self.recipe, self.signature.dtype
        of_x, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias = signature.grads[:6]
        groups, s, order = self._route(self.ready_x)
        kind = Nested if signature.nested else Projection
        up = kind(signature, 0, self.gate_up, groups, self.factors, self.seeds[0], of_x, of_gate_up, of_gate_up_bias)
        down = kind(signature, 1, self.down, groups, self.factors, self.seeds[1], dtype, of_down, None)
        plain = UNQUANTIZED.replace(batch_invariant=recipe.batch_invariant)
        low_up, low_down = self._adapter(0, plain), self._adapter(1, plain)
        as_it_is = self.x.dtype == dtype or ((recipe.fprop or recipe.wgrad) and not low_up.a)
        tokens = self.x if as_it_is else steps.convert(self.x, dtype)
        x = steps.dispatch(tokens, order)
        term = low_up.forward(x, groups)
        h = plus(up.forward(x, self.ready_x and steps.dispatch(self.ready_x, order), self.gate_up_bias), term, dtype)
        a = steps.gate(h, s, self.form, signature.interleaved, recipe, WIDTH, dtype)
        term = low_down.forward(a, groups)
        rows = plus(down.forward(a, None, None if s else self.down_bias), term, dtype)
        if s and self.down_bias:
            rows = steps.add_bias(rows, self.down_bias, s, groups, "f32" if order else dtype)
        y = _by_token(rows, order, dtype)
        scales = self.factors and steps.stack(2, EXPERTS, *up.scales, *down.scales)

        groups, s, order = self._route(None)
        up.groups = down.groups = groups
        kept, dy = scales and steps.kept(scales), steps.dispatch(self.dy, order)
        term = low_down.backward(dy, groups)
        second = down.backward(dy, kept)
        g, h = plus(second.x, term, dtype), steps.kept(h)
        a = steps.gate(h, s, self.form, signature.interleaved, recipe, WIDTH, dtype)
        down_factors = low_down.gradients(dy, a, groups)
        down_bias = of_down_bias and steps.column_sums(dy, groups, s, of_down_bias)
        dh, dots = steps.gate_gradient(g, h, s, self.form, signature.interleaved, recipe, dtype)
        weights = of_weights and self._weights_gradient(dots, dy, groups, order, of_weights)
        term = low_up.backward(dh, groups)
        first = up.backward(dh, kept)
        dx = of_x and _by_token(plus(first.x, term, of_x), order, of_x)
        factors = *low_up.gradients(dh, steps.dispatch(tokens, order), groups), *down_factors
        gradients = (dx, weights, first.weight, second.weight, first.bias, down_bias, *factors)[: len(signature.grads)]
        reached = (True, True) if signature.learns else reaches(signature.grads, bool(s))
        amaxes = scales and steps.stack(
            2, EXPERTS, first.amax if reached[0] else None, second.amax if reached[1] else None
        )
        amaxes = amaxes if any(reached) else None
        return self._layer([y], [self.dy], gradients, (first.operands, second.operands), scales, amaxes)

    def fused(self) -> Layer:
        """For blocks of 128 and a sigmoid gate. Rows exist only in FP8, and backward keeps only h and each token once.

        Gate and up are each padded to whole blocks, so that one GEMM serves both and they share no scale. Adapters
        follow the recipe, so that their terms are one more block of each GEMM's sum.
        """
        signature, recipe, dtype, axis = self.signature, self.recipe, self.signature.dtype, self.signature.axis
        of_x, of_weights, of_gate_up, of_down, of_gate_up_bias, of_down_bias = signature.grads[:6]
        assert recipe.fprop and recipe.dgrad and recipe.wgrad
        fprop, dgrad, wgrad, outputs = recipe.fprop, recipe.dgrad, recipe.wgrad, -3 - axis

        def weight(values: Buffer, format: Any, axis: int) -> Buffer:
            return values if values.format else steps.quantize_weight(values, format, axis, None, None)[0]

        def by_rows(rows: Buffer, format: Any) -> Buffer:
            return steps.quantize(rows, format, -1, None, None, None)

        def activation(h: Buffer, s: Buffer | None) -> Buffer:
            return by_rows(steps.gate(h, s, self.form, False, recipe, WIDTH, None), fprop[0])

        def multiply(rows: Buffer, right: Buffer, axis: int, bias: Any, term: Term | None, dtype: str) -> Buffer:
            return plus(steps.multiply(rows, right, axis, groups, bias, recipe, "f32" if term else dtype), term, dtype)

        low_up, low_down = self._adapter(0, recipe, WIDTH), self._adapter(1, recipe)
        groups, s, order = self._route(self.ready_x)
        gate_up = steps.pad_halves(self.gate_up, outputs, WIDTH)
        bias = self.gate_up_bias and steps.pad_halves(self.gate_up_bias, -1, WIDTH)
        right = weight(gate_up, fprop[1], axis)
        tokens = steps.copy(self.ready_x) if self.ready_x else by_rows(self.x, fprop[0])
        x = steps.dispatch(tokens, order) if order else tokens
        h = multiply(x, right, axis, bias, low_up.forward(x, groups), dtype)
        a, weighted = activation(h, s), s and self.down_bias
        right, bias = weight(self.down, fprop[1], axis), None if weighted else self.down_bias
        rows = multiply(a, right, axis, bias, low_down.forward(a, groups), "f32" if weighted else dtype)
        y = _by_token(steps.add_bias(rows, self.down_bias, s, groups, dtype) if s and weighted else rows, order, dtype)

        def weight_gradients(dy: Buffer, x: Buffer, index: int, dtype: Any, low: LowRank) -> tuple[Any, ...]:
            """Return a weight's gradient, or else its operands; and those of its adapter's factors."""
            left, right = (
                steps.quantize(values, format, -2, groups, None, None)
                for values, format in zip((dy, x), wgrad, strict=True)
            )
            factors = low.gradients(left, right, groups)
            if signature.apart[index]:
                return None, (left, right), factors
            return dtype and steps.weight_gradient(left, right, groups, recipe, dtype, axis), None, factors

        if signature.passed:
            self.gate_up, self.down = self.inputs[2:4]
        groups, s, order = self._route(None)
        right, dy = weight(self.down, dgrad[1], outputs), steps.dispatch(self.dy, order)
        dy_rows, h = by_rows(dy, dgrad[0]), steps.kept(h)
        down_bias = of_down_bias and steps.column_sums(dy, groups, s, of_down_bias)
        g = multiply(dy_rows, right, outputs, None, low_down.backward(dy_rows, groups), "f32")
        dh, dots = steps.gate_gradient(g, h, s, self.form, False, recipe, None)
        dh = by_rows(dh, dgrad[0])
        # The GEMM that gives dh makes the activation again for nothing. Without it, the activation is less to keep.
        a = activation(h, s) if of_weights or reaches(signature.grads, True)[0] else steps.kept(a)
        weights = of_weights and self._weights_gradient(dots, dy, groups, order, of_weights)
        sides = steps.convert(dy_rows, "f32"), steps.convert(a, "f32")
        down, down_operands, down_factors = weight_gradients(*sides, 1, of_down, low_down)
        right = weight(steps.pad_halves(self.gate_up, outputs, WIDTH), dgrad[1], outputs)
        term = low_up.backward(dh, groups)
        dx = of_x and _by_token(multiply(dh, right, outputs, None, term, of_x), order, of_x)
        dh, x = steps.convert(dh, "f32"), steps.dispatch(steps.kept(tokens), order)
        bias = of_gate_up_bias and steps.column_sums(dh, groups, None, of_gate_up_bias)
        bias = bias and steps.unpad_halves(bias, -1, WIDTH, *self.gate_up_bias.shape)
        up, up_operands, up_factors = weight_gradients(dh, steps.convert(x, "f32"), 0, of_gate_up, low_up)
        up = up and steps.unpad_halves(up, outputs, WIDTH, *self.trained_gate_up.shape)
        gradients = (dx, weights, up, down, bias, down_bias, *up_factors, *down_factors)[: len(signature.grads)]
        return self._layer([y], [self.dy], gradients, (up_operands, down_operands), None, None)

    def _weights_gradient(self, dots: Buffer, dy: Buffer, groups: Buffer, order: Any, dtype: str) -> Buffer:
        more = self.down_bias and steps.bias_dots(dy, groups, self.down_bias)
        return steps.unsort(dots, more, groups, order, self.recipe, dtype, *self.weights.shape)


def _by_token(rows: Buffer, order: Buffer | None, dtype: str) -> Buffer:
    return steps.combine(rows, order, TOKENS, dtype) if order else rows


def reaches(grads: Sequence[Any], weighted: bool) -> tuple[bool, bool]:
    """Return whether a gradient passes through each of the two projections. Only then does it learn its scales."""
    x, weights, gate_up, down, gate_up_bias, down_bias, *factors = [each is not None for each in grads]
    first = x or gate_up or gate_up_bias or any(factors[:2])
    return first, first or weights or down or (down_bias and not weighted)
