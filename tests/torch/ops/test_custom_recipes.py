"""Users' own `Quantizer`s, in the layers and the GEMMs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
from int8 import Int8
from octavo.torch import CustomQuantized, GEMMType, MMParams
from tests.support import BF16, FP32, assert_near, assert_same, assert_sum, moved, oracle, step
from tests.support.layers import Model, linear_inputs, model_step, moe_inputs
from tests.support.recipes import layer


@pytest.fixture
def target(reference_target):
    return reference_target


class Watched(Int8):
    def __init__(self):
        self.calls = []

    def quantize(self, x, *, role, transposed):
        assert (
            x.ndim == 2 and x.numel() and not torch.is_grad_enabled() and not torch.is_autocast_enabled(x.device.type)
        )
        return *super().quantize(x), role, transposed

    def qgemm(
        self, qx, qw, m_params, out_dtype, sx, sw, bias=None, out=None, accumulate=False, *, gemm_type, **results
    ):
        for (data, scale), result in zip([(qx, sx), (qw, sw)], results.values(), strict=True):
            held = (result.data_t, result.scale_t) if result.extras[1] else (result.data, result.scale)
            assert data is held[0] and scale is held[1]
        self.calls.append((gemm_type, m_params, out_dtype, results["qresult_x"].extras, results["qresult_w"].extras))
        return super().qgemm(qx, qw, m_params, out_dtype, sx, sw)


def values(x, axis=-1, sizes=None):
    """What x stands for in INT8."""
    x = x.detach()
    result = torch.zeros(x.shape, dtype=torch.float64)
    for rows in [slice(None)] if sizes is None else oracle.slices(sizes):
        if x[rows].numel():
            data, scale = Int8().quantize(x[rows].movedim(axis, -1))
            result[rows] = (oracle.exact(data) * oracle.exact(scale)).movedim(-1, axis)
    return result


@pytest.mark.parametrize(
    ("shape", "sizes"),
    [((33, 41, 7), None), ((0, 8, 8), None), ((8, 0, 8), None), ((33, 24, 24), [19, 0, 9]), ((3, 8, 8), [0, 0])],
    ids=str,
)
def test_linear_multiplies_the_users_operands(target, dirty, shape, sizes):
    inputs, dy = linear_inputs(target, *shape, sizes)
    x, weight, bias = inputs["x"], inputs["weight"], inputs["bias"]
    if sizes is not None:
        x[sum(sizes) :] = dy[sum(sizes) :] = math.nan
    got = step(layer, inputs | {"recipe": Watched()}, dy)
    y, magnitude = oracle.product(values(x, -1, sizes), values(weight).mT, sizes)
    added = oracle.exact(bias) if sizes is None else oracle.per_row(bias, sizes, len(x))
    assert_sum(got["y"], y + added, magnitude + added.abs(), 2**-18)
    assert_sum(got["x"], *oracle.product(values(dy, -1, sizes), values(weight, -2), sizes), 2**-18)
    assert_sum(got["weight"], *oracle.product(values(dy, -2, sizes).mT, values(x, -2, sizes), sizes), 2**-18)
    assert_same(got["bias"], step(layer, inputs, dy)["bias"])


def test_each_product_says_what_it_is_with_any_leading_dimensions(target):
    recipe, (inputs, dy) = Watched(), linear_inputs(target, 24, 16, 8, dtype=FP32, bias=False)
    with torch.autocast(target.device, BF16):
        got = step(layer, inputs | {"x": inputs["x"].view(2, 3, 4, 16), "recipe": recipe}, dy.view(2, 3, 4, 8))
    assert (got["y"].shape, got["x"].shape) == ((2, 3, 4, 8), (2, 3, 4, 16))
    assert isinstance(recipe, ot.Quantizer) and recipe.calls == [
        (GEMMType.FPROP, MMParams(BF16, True), BF16, ("input", False), ("weight", False)),
        (GEMMType.DGRAD, MMParams(FP32, True), FP32, ("grad_output", False), ("weight", True)),
        (GEMMType.WGRAD, MMParams(FP32, True), FP32, ("grad_output", True), ("input", True)),
    ]


def test_moe_is_close_to_unquantised_autograd(target, dirty):
    inputs, dy = moe_inputs(target, 60, 72, 40)
    inputs["expert_ids"][inputs["expert_ids"] == 1] = -1
    exact = step(oracle.moe, moved(inputs, "cpu", torch.float64), dy.cpu())
    assert_near(step(layer, inputs | {"recipe": Watched()}, dy), exact, 0.03, 0.1)


def test_modules_take_a_quantizer_that_is_a_module_under_recompute(target):
    class Module(torch.nn.Module, Int8):
        pass

    model = Model(target.device, recipe=Int8())
    inputs = model.inputs(9)
    expected = model_step(model, *inputs)
    model.moe.recipe = model.linear.recipe = Module()
    with ot.cached_weights(model):
        got = model_step(model, *inputs, call=lambda *args: checkpoint(model, *args, use_reentrant=False))
    assert_same(got, expected)
    model.moe.recipe = None
    assert model.moe.experts.recipe is None


def test_a_dense_layer_compiles_whole(target, fresh_compiler):
    inputs, dy = linear_inputs(target, 9, 16, 8)
    inputs["recipe"] = Int8()
    compiled = torch.compile(ot.linear, fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, inputs, dy), step(ot.linear, inputs, dy))


def test_gemm_drops_no_option(target):
    recipe, x, w, bias = Watched(), target.randn(2, 3, 5, 16), target.randn(8, 16), target.randn(8)
    out, h = target.randn(2, 3, 5, 8, dtype=FP32), target.randn(2, 3, 5, 8, dtype=FP32)
    z = 0.5 * values(x) @ values(w).mT + oracle.exact(bias)
    expected = F.gelu(z, approximate="tanh") + 2 * oracle.exact(out)
    a, b = CustomQuantized(x, recipe), CustomQuantized(w, recipe).mT
    ot.gemm(a, b, bias=bias, out=out, alpha=0.5, beta=2.0, gelu=True, pre_activation=h, fast_accumulation=True)
    assert_near({"out": out, "h": h}, {"out": expected, "h": z}, 1e-5, 1e-5)
    assert {call[:2] for call in recipe.calls} == {(GEMMType.FPROP, MMParams(FP32, False))}


X, SIZES = torch.ones(4, 4), torch.tensor([1, 3])


def custom(x=X, *args, **methods):
    return CustomQuantized(x, type("Changed", (Int8,), methods)(), *args)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.gemm(custom(), ot.quantize(X).mT), TypeError, "both be CustomQuantized.*and Quantized"),
        (lambda: ot.gemm(X, custom().mT), TypeError, "both be CustomQuantized.*got Tensor"),
        (lambda: ot.grouped_gemm(custom(X, -1, SIZES), X.expand(2, 4, 4), SIZES), TypeError, "both be"),
        (lambda: ot.grouped_gemm(custom(X, -1, SIZES), [X, X], SIZES), TypeError, "both be"),
        (lambda: ot.linear(X, ot.quantize(X), recipe=Int8()), TypeError, "weight cannot be a Quantized"),
        (lambda: ot.linear(X, X, recipe=Int8(), quantized_x=ot.quantize(X)), TypeError, "quantized_x cannot"),
        (lambda: ot.linear(X, X, recipe=Int8), TypeError, "recipe must be"),
        (lambda: ot.gemm(custom(), custom()), ValueError, "b must have been quantised along the reduced axis"),
        (lambda: ot.gemm(custom(X, -1, SIZES), custom().mT), ValueError, "a must.*groups"),
        (
            lambda: ot.grouped_gemm(custom(X, 0, SIZES).mT, custom(X, 0, SIZES.flip(0)), SIZES),
            ValueError,
            "b must.*groups",
        ),
        (lambda: custom(quantize=lambda _, x, **__: x), TypeError, "quantize must return a tuple"),
        (
            lambda: ot.gemm(custom(qgemm=lambda *_, **__: X[0]), custom().mT),
            ValueError,
            "qgemm's result must have shape",
        ),
        (lambda: CustomQuantized(X, "fp8_block"), TypeError, "quantizer must have"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
