"""The layers in the recipes that only the reference serves."""

import math

import pytest
import torch
import torch.nn.functional as F

import octavo.torch as ot
from octavo import Format, Recipe
from tests.support import assert_near, assert_same, assert_sum, formats, moved, oracle, step
from tests.support.layers import Model, linear_inputs, mlp_inputs, model_step, moe_inputs

TENSOR, GRADIENT = Format("e4m3", (None, None), "fp32"), Format("e5m2", (None, None), "fp32")
ROW, MX = Format("e4m3", (1, None), "fp32"), Format("e4m3", (1, 32), "e8m0")
BLOCK, TILE = Format(scale="fp32"), Format(block=(128, 128), scale="fp32")
NV, NV_TILE = Format.named("nvfp4"), Format("e2m1", (16, 16), "two_level")
RECIPES = {
    "fp8_tensor": Recipe((TENSOR, TENSOR), (GRADIENT, TENSOR), (GRADIENT, TENSOR)),
    "fp8_row": Recipe(*[(ROW, ROW)] * 3),
    "mxfp8": Recipe(*[(MX, MX)] * 3),
    "fp32_scales": Recipe((BLOCK, TILE), (BLOCK, TILE), (BLOCK, BLOCK)),
    "fp4": Recipe((NV, NV_TILE), (NV, NV_TILE), ("mxfp4", NV)),
}
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


@pytest.fixture
def target(reference_target):
    return reference_target


def linear(**inputs):
    return (ot.grouped_linear if "group_sizes" in inputs else ot.linear)(**inputs)


@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_row", "mxfp8"])
def test_named_recipes(name):
    assert Recipe.named(name) == RECIPES[name]


@recipes
@pytest.mark.parametrize(
    ("shape", "sizes"),
    [
        *[(shape, None) for shape in [(129, 141, 35), (1, 96, 64), (0, 8, 8), (8, 0, 8), (8, 8, 0)]],
        ((200, 96, 35), [0, 37, 0, 131]),
        ((5, 8, 8), [0, 0]),
    ],
    ids=str,
)
def test_linear_multiplies_the_quantised_operands(target, dirty, recipe, shape, sizes):
    inputs, dy = linear_inputs(target, *shape, sizes, bias=False)
    x, weight = inputs["x"], inputs["weight"]
    if sizes is not None:
        x[sum(sizes) :] = dy[sum(sizes) :] = math.nan
    got = step(linear, inputs | {"recipe": recipe}, dy)
    operands = {
        "y": (formats.values(x, recipe.fprop[0], -1, sizes), formats.values(weight, recipe.fprop[1]).mT),
        "x": (formats.values(dy, recipe.dgrad[0], -1, sizes), formats.values(weight, recipe.dgrad[1], -2)),
        "weight": (formats.values(dy, recipe.wgrad[0], -2, sizes).mT, formats.values(x, recipe.wgrad[1], -2, sizes)),
    }
    for name, pair in operands.items():
        assert_sum(got[name], *oracle.product(*pair, sizes), target.accumulation)


def test_fp8_tensor_matches_transformer_engine(target, te_vectors):
    inputs = moved({name: te_vectors[f"linear/{name}"] for name in ("x", "weight")}, target.device)
    keys = {"y": "y", "x": "dx", "weight": "dw"}
    got = step(linear, inputs | {"recipe": "fp8_tensor"}, te_vectors["linear/dy"].to(target.device))
    assert_near(got, {name: te_vectors[f"linear/fp8_tensor/0/{key}"] for name, key in keys.items()}, 2e-3, 5e-3)


def test_ready_and_frozen_operands(target):
    inputs, dy = linear_inputs(target, 20, 37, 24)
    x, weight = inputs["x"], inputs["weight"]
    for name, ready in [
        ("mxfp8", {"quantized_x": ot.quantize(x, MX)}),
        ("fp8_tensor", {"quantized_weight": ot.quantize(weight, TENSOR)}),
        ("fp4", {"weight": ot.quantize(weight, NV_TILE)}),
    ]:
        expected = step(linear, inputs | {"recipe": RECIPES[name]}, dy)
        got = step(linear, inputs | ready | {"recipe": RECIPES[name]}, dy)
        assert_same(got, {key: expected[key] for key in got})


@recipes
def test_moe_is_close_to_unquantised_autograd(target, dirty, recipe):
    inputs, dy = moe_inputs(target, 60, 72, 40)
    inputs["expert_ids"][0] = -1
    exact = step(oracle.moe, moved(inputs, "cpu", torch.float64), dy.cpu())
    # Three quantised GEMMs, with one, two or three bits of mantissa.
    overall = {"e2m1": 0.35, "e5m2": 0.13, "e4m3": 0.09}[recipe.dgrad[0].element]
    assert_near(step(ot.moe, inputs | {"recipe": recipe}, dy), exact, overall, 4 * overall)


@recipes
def test_experts_are_two_grouped_layers(target, dirty, recipe):
    def layers(x, group_sizes, gate_up, down, row_weights):
        gate, up = ot.grouped_linear(x, gate_up, group_sizes, recipe=recipe).float().chunk(2, 1)
        a = row_weights[:, None] * (F.silu(gate) * up)
        return ot.grouped_linear(a.to(x.dtype), down, group_sizes, recipe=recipe)

    inputs, dy = mlp_inputs(target, [20, 0, 15], 40, hidden=72, width=40, bias=False)
    expected = step(layers, inputs, dy)
    inputs["x"][35:] = dy[35:] = math.nan
    assert_same(step(ot.grouped_mlp, inputs | {"recipe": recipe}, dy), expected)


def test_experts_take_ready_operands(target):
    inputs, dy = moe_inputs(target, 20, 37, 24)
    for name, ready in [
        ("mxfp8", {"quantized_x": ot.quantize(inputs["x"], MX)}),
        ("fp4", {f"quantized_{key}": ot.quantize(inputs[key], NV_TILE) for key in ("gate_up", "down")}),
    ]:
        inputs["recipe"] = RECIPES[name]
        assert_same(step(ot.moe, inputs | ready, dy), step(ot.moe, inputs, dy))


@recipes
def test_cached_weights_change_no_bit(target, recipe):
    model = Model(target.device, recipe=recipe)
    inputs = model.inputs(40)
    expected = model_step(model, *inputs)
    with ot.cached_weights(model):
        assert_same(model_step(model, *inputs), expected)
        model.linear.recipe = "fp8_block"
        assert_same(model.linear(inputs[0]), ot.linear(inputs[0], model.linear.weight, model.linear.bias))


@pytest.mark.parametrize("name", ["mxfp8", "fp4"])
def test_compiles(target, fresh_compiler, name):
    layer = ot.GroupedLinear(2, 37, 37, device=target.device, recipe=RECIPES[name])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = target.uneven(40, 37), target.ints([7, 30])
    expected = model_step(layer, *inputs)
    with ot.cached_weights(layer):
        assert_same(model_step(layer, *inputs, call=compiled), expected)


@pytest.mark.gpu
@pytest.mark.timeout(120)
@recipes
def test_a_step_never_waits_for_the_device(monkeypatch, recipe):
    monkeypatch.setenv("OCTAVO_BACKEND", "reference")
    model = Model("cuda", recipe=recipe)
    inputs = model.inputs(300)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = model_step(model, *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results.values())
