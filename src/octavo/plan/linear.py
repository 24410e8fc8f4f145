"""The definition of a linear layer, dense or grouped, in any recipe.

Backward quantises the weight again. Keeping a transposed FP8 copy from forward would save under 2% of the time.
"""

import functools
from typing import Any, NamedTuple

from octavo.formats import Format
from octavo.plan import steps
from octavo.plan.graph import Buffer
from octavo.plan.layer import Layer, Signature
from octavo.recipes import Recipe
from octavo.symbols import Symbol

# Their places in the factors of delayed scaling.
X, WEIGHT, DY = range(3)
TOKENS, INPUTS, OUTPUTS, GROUPS = SIZES = Symbol(), Symbol(), Symbol(), Symbol()


@functools.lru_cache(maxsize=1024)
def plan(signature: Signature) -> Layer:
    """The inputs are x, weight, bias, ready copies of the first two, group sizes, factors and a seed."""
    stack = (GROUPS,) if signature.inputs[5] else ()
    matrices = *stack, *(OUTPUTS, INPUTS)[:: 1 if signature.axis == -1 else -1]
    tokens = TOKENS, INPUTS
    x, weight, bias, ready_x, ready_weight, sizes, factors, seed = inputs = signature.buffers(
        tokens, matrices, (*stack, OUTPUTS), tokens, matrices, stack, (1, 3, GROUPS), (1,)
    )
    groups = sizes and steps.lay_out(sizes, TOKENS, None, ready_x)[0]
    layer = Projection(signature, 0, ready_weight or weight, groups, factors, seed, *signature.grads)
    y = layer.forward(x, ready_x, bias)
    scales = factors and steps.stack(1, GROUPS, *layer.scales)

    dy = Buffer(y.shape, signature.dtype)
    if groups and ready_x:
        layer.groups = steps.lay_out(sizes, TOKENS, None, None)[0]
    dx, dweight, dbias, operands, amax = layer.backward(dy, scales and steps.kept(scales))
    amaxes = amax and steps.stack(1, GROUPS, amax) if signature.learns or any(signature.grads) else None
    return Layer(SIZES, inputs, sizes, [y], [dy], (dx, dweight, dbias), [operands], scales, amaxes)


class Gradients(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    operands: tuple[Buffer, Buffer] | None
    amax: Buffer | None


class Projection:
    """The three GEMMs of one weight, which is the `index`th of its layer. `grads` are of x, the weight and the bias."""

    def __init__(
        self, signature: Signature, index: int, weight: Buffer, groups: Any, factors: Any, seed: Any, *grads: Any
    ) -> None:
        self.signature, self.recipe, self.index = signature, Recipe.from_key(signature.recipe), index
        self.weight, self.groups, self.factors, self.seed = weight, groups, factors, seed
        self.grads = grads

    def forward(self, x: Buffer, ready_x: Buffer | None, bias: Buffer | None) -> Buffer:
        """Return y. `scales` then has this layer's part of `Layer.scales`."""
        of_x, x_amax = self._scale(x, self.groups, self.factors, X)
        of_weight, weight_amax = self._scale(self.weight, None, self.factors, WEIGHT)
        of_dy = self.factors and steps.pick(self.factors, self.index, DY)
        self.scales: tuple[Any, ...] = of_x, of_weight, of_dy, x_amax, weight_amax
        first, second = self.recipe.fprop or (None, None)
        right, self._maxima = self._weight(second, self.signature.axis, of_weight, None)
        left = ready_x or self._rows(x, first, of_x, None)
        dtype = "f32" if self.signature.partial else self.signature.dtype
        y = steps.multiply(left, right, self.signature.axis, self.groups, bias, self.recipe, dtype)
        self._x = self._columns(x, 1, of_x, None)[0]
        return y

    def backward(self, dy: Buffer, scales: Any) -> Gradients:
        """Return the gradients that have a dtype. `scales` is what was kept of `Layer.scales`."""
        recipe, groups, axis = self.recipe, self.groups, self.signature.axis
        of_x, of_weight, of_bias = self.grads
        factor, amax = self._scale(dy, groups, scales, DY)
        first, second = recipe.dgrad or (None, None)
        # The blocks of a ready weight may lie across this sum. Rounding it again would give another weight's gradient.
        exact = self.weight.format and not self.weight.format.tiled
        left = self._rows(dy, None if exact else first, factor, self.seed)
        dbias = of_bias and steps.column_sums(dy, groups, None, of_bias)
        keeps = self.signature.keeps_maxima and recipe.whole_axis and not scales and self._maxima
        given = scales and steps.pick(scales, self.index, WEIGHT), steps.kept(keeps) if keeps else None
        right = self._plain(self.weight) if exact else self._weight(second, -3 - axis, *given)[0]
        dx = of_x and steps.multiply(left, right, -3 - axis, groups, None, recipe, of_x)
        columns, groups = self._columns(dy, 0, factor, self.seed and steps.reseed(self.seed))
        x = steps.kept(self._x, groups)
        if self.signature.apart[self.index]:
            return Gradients(dx, None, dbias, (columns, x), amax)
        x = x if recipe.wgrad else self._plain(x)
        dweight = of_weight and steps.weight_gradient(columns, x, groups, recipe, of_weight, axis)
        return Gradients(dx, dweight, dbias, None, amax)

    def _scale(self, x: Buffer, groups: Buffer | None, factors: Buffer | None, tensor: int) -> Any:
        """Return a tensor's factor and amax under delayed scaling."""
        if factors is None or x.format:
            return factors and steps.pick(factors, self.index, tensor), None
        return steps.delayed_scale(x, groups, factors, self.index, tensor, self.recipe.limits[tensor])

    def _plain(self, x: Buffer) -> Buffer:
        return x if x.dtype == self.signature.dtype else steps.convert(x, self.signature.dtype)

    def _rows(self, x: Buffer, format: Format | None, factor: Any, seed: Any) -> Buffer:
        return steps.quantize(x, format, -1, self.groups, factor, seed) if format else self._plain(x)

    def _weight(self, format: Format | None, axis: int, factor: Any, maxima: Any) -> tuple[Buffer, Any]:
        if self.weight.format or format is None:
            return self.weight if self.weight.format else self._plain(self.weight), None
        return steps.quantize_weight(self.weight, format, axis, factor, maxima)

    def _columns(self, x: Buffer, side: int, factor: Any, seed: Any) -> tuple[Buffer, Any]:
        """Return dy, on side 0, or x, on side 1, as an operand of the weight's gradient, and the groups of its rows."""
        groups = self.groups
        if self.recipe.wgrad is None:
            return x, groups
        if self.recipe.hadamard:
            x, groups = steps.hadamard(x, groups), groups and steps.pad_groups(groups, x.shape[0])
        return steps.quantize(x, self.recipe.wgrad[side], -2, groups, factor, seed), groups


class Nested(Projection):
    """A projection that is one step each way, so that it can be lowered even though the steps around it cannot."""

    def forward(self, x: Buffer, ready_x: Buffer | None, bias: Buffer | None) -> Buffer:
        inputs = x, self.weight, bias, self.factors, self.seed, self.groups
        results = steps.project(*inputs, self.index, self.recipe, self.grads if self.signature.learns else None)
        self._x, self.scales = results[1], results[2:]
        return results[0]

    def backward(self, dy: Buffer, scales: Any) -> Gradients:
        *found, amax = steps.project_gradient(steps.kept(self._x), dy, self.weight, self.seed, self.groups, self.grads)
        dx, dweight, dbias = [each if each.dtype else None for each in found]
        return Gradients(dx, dweight, dbias, None, amax)
