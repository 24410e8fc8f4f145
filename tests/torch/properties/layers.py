"""Random steps of the four differentiable functions, in every recipe, which are compared with the reference's."""

import math
from typing import NamedTuple
from unittest import mock

import torch

import octavo.torch as ot
from octavo import Recipe
from octavo.formats import ELEMENTS, FORMATS
from octavo.torch.ops.gemm import reference
from tests.support import BF16, FLOATS, FP32, assert_near, reference_backend
from tests.support.layers import mlp_inputs, moe_inputs
from tests.support.recipes import EVERY, layer, options, states
from tests.torch.properties.draw import Call, accumulation, finite_parts

_WEIGHTS = ("weight", "gate_up", "down")


class Setup(NamedTuple):
    """What selects a layer's kernels. The four functions share their setups, and so most of their kernels."""

    recipe: Recipe | None
    dtype: torch.dtype
    weight_dtype: torch.dtype
    aligned: tuple[bool, bool]
    bias: bool
    main_grad: bool
    activation: str

    @property
    def fast(self):
        return self.recipe is not None and self.recipe.fast_accumulation


def setup(draw):
    fixed, (turn, index) = draw.fixed("layers"), divmod(draw.setup, len(EVERY))
    name = EVERY[index]
    recipe = name and Recipe.named(name).replace(fast_accumulation=turn > 0 and fixed.chance())
    # Each recipe comes as in training, with ragged widths, and in any other way.
    dtype = (BF16, fixed.dtype(), fixed.choice(FLOATS[1:]))[turn]
    aligned = ((True, True), (False, False), (fixed.chance(0.7), fixed.chance(0.7)))[turn]
    rest = fixed.chance(), fixed.chance(0.25), fixed.choice(("swiglu", "swiglu", "geglu"))
    return Setup(recipe, dtype, fixed.choice((dtype, dtype, FP32)), aligned, *rest)


def linear(draw):
    return _linear(draw, None, draw.rows())


def grouped_linear(draw):
    return _linear(draw, *draw.groups())


def _linear(draw, sizes, rows):
    fixed, stack = setup(draw), [len(sizes)] if sizes else []
    k, n = map(draw.width, fixed.aligned)
    x, dy = (draw.values(rows, columns, dtype=fixed.dtype) for columns in (k, n))
    inputs = {"x": x, "weight": draw.values(*stack, n, k, dtype=fixed.weight_dtype)}
    if fixed.bias:
        inputs["bias"] = draw.target.randn(*stack, n, dtype=draw.dtype())
    if sizes:
        x[sum(sizes) :] = dy[sum(sizes) :] = math.nan
        inputs["group_sizes"] = draw.ints(sizes)
    elif rows % 2 == 0 and draw.chance(0.3):
        inputs["x"], dy = x.view(2, -1, k), dy.view(2, -1, n)
    step = Step(draw, fixed, inputs, dy, broadcast=True)

    def compare(got):
        slack, magnitudes = accumulation(draw.target, fixed.fast, max(rows, n, k)), step.magnitudes()
        for name, (actual, wanted) in step.beside_reference(got).items():
            # An unquantised layer rounds a gradient to its own dtype on the way to that of the tensor.
            infos = map(torch.finfo, {wanted.dtype, wanted.dtype if fixed.recipe else fixed.dtype})
            bound = sum(info.eps * wanted.double().abs().clamp(min=info.tiny) for info in infos)
            bound += 0 if "amax" in name else slack * magnitudes[name].cpu().nan_to_num(0, 0)
            error = (actual.double() - wanted).abs()
            assert (error <= bound).all(), f"{name}: {(error > bound).sum()} wrong, worst {(error / bound).max():.3g}x"

    return Call(step.run, (step.inputs, step.dy), step.main_grads, compare)


def grouped_mlp(draw):
    fixed, (sizes, rows) = setup(draw), draw.groups()
    inputs, dy = mlp_inputs(draw.target, sizes, rows, **_shape(draw, fixed))
    inputs["group_sizes"], live = draw.ints(sizes), sum(sizes)
    inputs["x"][live:] = inputs["row_weights"][live:] = dy[live:] = math.nan
    if draw.chance():
        del inputs["row_weights"]
    return _experts(draw, fixed, inputs, dy, live)


def moe(draw):
    fixed, experts = setup(draw), draw.count() + draw.randint(0, 2)
    inputs, dy = moe_inputs(draw.target, draw.rows(), experts=experts, k=1, **_shape(draw, fixed))
    slots = len(dy), draw.choice((1, 2, 2, 3, 5))
    ids = torch.randint(*draw.choice(((0, experts), (-1, experts + 1))), slots)
    inputs["expert_ids"] = ids.to(draw.target.device, draw.choice((torch.int32, torch.int64)))
    inputs["expert_weights"] = (torch.rand(slots) + 0.5).to(draw.target.device, draw.dtype())
    return _experts(draw, fixed, inputs, dy, ((ids >= 0) & (ids < experts)).any(1).sum().item())


def _shape(draw, fixed):
    # In a narrower layer, one value that rounds the other way can be most of a result.
    hidden, width = (draw.width(aligned, 33) for aligned in fixed.aligned)
    return {"hidden": hidden, "width": width, "dtype": fixed.dtype, "bias": fixed.bias}


def _experts(draw, fixed, inputs, dy, live):
    for name in ("gate_up", "down"):
        inputs[name] = inputs[name].to(fixed.weight_dtype)
    if draw.chance(0.3):
        inputs.pop("down_bias", None)
    draw.spoil(inputs["x"])
    step = Step(draw, fixed, inputs | {"activation": fixed.activation}, draw.spoil(dy))

    def compare(got):
        overall, per_row = _tolerance(fixed.recipe)
        for name, pair in step.beside_reference(got).items():
            if name in ("expert_weights", "row_weights") and live < 4:
                # So few sums may all be small through cancellation, so they are held to the size of a usual one.
                pair = [torch.cat([sums, pair[1].any(-1, keepdim=True)], -1) for sums in pair]
            actual, wanted = ({name: value} for value in pair)
            # With few tokens, one row that is off by a step weighs on the overall error too.
            assert_near(actual, wanted, math.hypot(overall, per_row / math.sqrt(max(live, 1))), per_row)

    return Call(step.run, (step.inputs, step.dy), step.main_grads, compare)


def _tolerance(recipe):
    """Return the relative errors, overall and in the worst row, between two right results of experts.

    Sums that differ in their last bits move a few quantised values by a step, and one value may dominate a row. Fast
    sums move more of them. So does a scale that follows a tensor's amax, since it moves with that one value.
    """
    if recipe is None:
        return 6e-3, 3e-2
    format = recipe.dgrad[0]
    step = 2.0 ** -ELEMENTS[format.element].mantissa_bits
    follows = not format.per_line and recipe.delayed is None
    overall = 0.12 * step * (1 + recipe.fast_accumulation + follows)
    return overall, step if recipe.fused else step + overall


class Step:
    """A forward and a backward in any strides, with some inputs frozen or quantised ahead."""

    def __init__(self, draw, fixed, inputs, dy, broadcast=False):
        self.recipe, self.seed = fixed.recipe, draw.getrandbits(32)
        self.dy, self.inputs = draw.layout(dy, broadcast=broadcast), dict(inputs)
        for name, value in inputs.items():
            if torch.is_tensor(value) and name != "group_sizes":
                self.inputs[name] = draw.layout(value, broadcast=broadcast)
        if self.recipe is not None:
            with reference_backend():
                self._quantize_ahead(draw)
        floats = [name for name, value in self.inputs.items() if torch.is_tensor(value) and value.is_floating_point()]
        self.trained = [name for name in floats if draw.chance(0.75)]
        self.main_grads = {
            name: torch.zeros(self.inputs[name].shape, device=dy.device)
            for name in self.trained
            if fixed.main_grad and name in _WEIGHTS
        }

    def _quantize_ahead(self, draw):
        (of_x, of_weights), inputs = self.recipe.fprop, self.inputs
        if of_x.per_line and draw.chance(0.25):
            inputs["quantized_x"] = ot.quantize(inputs["x"], of_x)
        for name in _WEIGHTS:
            if name in inputs and draw.chance(0.25):
                tiles = of_weights == FORMATS["fp8_tile"]
                weight = inputs[name].unflatten(1, (2, -1)) if name == "gate_up" and tiles else inputs[name]
                axis, both = draw.choice((-1, -2)) if tiles else -1, tiles and draw.chance()
                inputs[draw.choice((name, f"quantized_{name}"))] = ot.quantize(weight, of_weights, axis, both_axes=both)

    def run(self, change=lambda tensor: tensor):
        torch.manual_seed(self.seed)
        inputs = {name: change(value) if torch.is_tensor(value) else value for name, value in self.inputs.items()}
        leaves = {name: inputs[name].detach().requires_grad_() for name in self.trained}
        for name, main_grad in self.main_grads.items():
            leaves[name].main_grad = main_grad.zero_()
        given = options(self.recipe, inputs)
        y = layer(**inputs | leaves | given, main_grad=bool(self.main_grads))
        results = {"y": y.detach()}
        if leaves:
            gradients = torch.autograd.grad(y, list(leaves.values()), change(self.dy), allow_unused=True)
            results |= dict(zip(leaves, gradients, strict=True))
        for index, state in enumerate(states(given)):
            results[f"amaxes {index}"] = state.history[..., 0]
        return results | {name: main_grad.clone() for name, main_grad in self.main_grads.items()}

    def beside_reference(self, got):
        """Return the finite parts of each result and of the reference's."""
        with reference_backend():
            expected = self.run()
        assert {name: value.dtype for name, value in got.items()} == {n: v.dtype for n, v in expected.items()}
        if self.recipe and self.recipe.delayed:
            # The reference keeps an overflow to its element, and a backend may spoil others that share its scale.
            for name, wanted in expected.items():
                if not wanted.isfinite().all():
                    expected[name] = wanted.cpu().masked_fill(got[name].isnan(), math.nan)
        return {name: finite_parts(got[name], wanted) for name, wanted in expected.items()}

    def magnitudes(self):
        """Return a linear layer's sums of absolute values, which bound the errors of its sums."""
        product = reference.product

        def absolute(a, b, *rest):
            return product(a.abs(), b.abs(), *rest)

        # On a GPU, plain operands would go past `product` to PyTorch's own kernel, and keep their signs.
        with reference_backend(), mock.patch.multiple(reference, product=absolute, _native=lambda *_: None):
            return self.run(lambda tensor: tensor.float().abs() if tensor.is_floating_point() else tensor)
