"""A low-rank adapter on grouped weights W, which then act as W + scale * B A."""

from typing import Any, NamedTuple

from octavo.formats import Format
from octavo.plan import steps
from octavo.plan.graph import Buffer
from octavo.recipes import Pair, Recipe


class Term(NamedTuple):
    """What an adapter adds to a product: rows of its rank, times one of its factors."""

    rows: Buffer
    weight: Buffer
    axis: int
    groups: Buffer
    recipe: Recipe


def plus(product: Buffer, term: Term | None, dtype: str) -> Buffer:
    """Return a product with any term added. The term must have been written first, since one GEMM may sum both."""
    return steps.add_product(product, *term, dtype) if term else product


class LowRank:
    """Factors A [E, r, in] and B [E, out, r], whose products follow a `recipe`. The rows that it is given do already.

    Backward keeps only u = scale * x A^T. With v = scale * dy B, the gradients are dB = dy^T u and dA = v^T x.
    If there is a `width`, B's rows are gate and up, and h has padded halves. Without factors, all results are None.
    With `experts_last`, B and its gradient are [out, r, E], as PEFT stores them.
    """

    def __init__(
        self, a: Any, b: Any, scale: Any, grads: Any, recipe: Recipe, dtype: str, width: Any, experts_last: bool
    ) -> None:
        self.a, self.b, self.scale, self.grads = a, b, scale, grads
        self.recipe, self.dtype, self.width, self.experts_last = recipe, dtype, width, experts_last

    def forward(self, x: Buffer, groups: Buffer) -> Term | None:
        if self.a is None:
            return None
        self._u, term = self._through(x, *self._factors(), -1, groups, self.recipe.fprop)
        return term

    def backward(self, dy: Buffer, groups: Buffer) -> Term | None:
        """Return the term of dx."""
        if self.a is None:
            return None
        self._v, term = self._through(dy, *self._factors()[::-1], -2, groups, self.recipe.dgrad)
        return term

    def gradients(self, dy: Buffer, x: Buffer, groups: Buffer) -> tuple[Any, Any]:
        """Return those of A and B, given the operands that W's gradient would have."""
        (of_a, of_b), recipe = self.grads, self.recipe
        da = of_a and steps.weight_gradient(self._columns(self._v, 0, groups), x, groups, recipe, of_a, -1)
        db = of_b and steps.weight_gradient(dy, self._columns(steps.kept(self._u), 1, groups), groups, recipe, of_b, -1)
        if db and self.width is not None:
            db = steps.unpad_halves(db, -2, self.width, *self._b().shape)
        return da, steps.move_experts(db, -1) if db and self.experts_last else db

    def _b(self) -> Buffer:
        return steps.move_experts(self.b, 0) if self.experts_last else steps.compact(self.b)

    def _factors(self) -> tuple[Buffer, Buffer]:
        a, b = steps.compact(self.a), self._b()
        return a, b if self.width is None else steps.pad_halves(b, -2, self.width)

    def _through(
        self, rows: Buffer, first: Buffer, second: Buffer, axis: int, groups: Buffer, formats: Pair
    ) -> tuple[Buffer, Term]:
        of_rows, of_weights = formats or (None, None)
        low = steps.multiply(rows, _weight(first, of_weights, axis), axis, groups, None, self.recipe, "f32")
        low = steps.rescale(low, self.scale, self.dtype)
        left = steps.quantize(low, of_rows, -1, None, None, None) if of_rows else low
        return low, Term(left, _weight(second, of_weights, axis), axis, groups, self.recipe)

    def _columns(self, low: Buffer, side: int, groups: Buffer) -> Buffer:
        formats = self.recipe.wgrad
        return steps.quantize(low, formats[side], -2, groups, None, None) if formats else low


def _weight(factor: Buffer, format: Format | None, axis: int) -> Buffer:
    return steps.quantize_weight(factor, format, axis, None, None)[0] if format else factor
