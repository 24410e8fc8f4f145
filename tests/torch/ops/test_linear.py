import math

import pytest
import torch
import torch.nn.functional as F

import octavo.torch as ot
from octavo import Recipe
from tests.support import BF16, FLOATS, FP32, Target, assert_near, assert_same, assert_sum, moved, oracle, step, views
from tests.support.layers import linear_inputs

BLOCK, TILE = "fp8_block", "fp8_tile"
both_forms = pytest.mark.parametrize("sizes", [None, [0, 131, 9]], ids=["dense", "grouped"])


def layer(**inputs):
    return (ot.grouped_linear if "group_sizes" in inputs else ot.linear)(**inputs)


def check(target, inputs, dy, values=oracle.values, weight_format=TILE, x_format=TILE):
    """Check a step, per element, against the products of the operands as the recipe quantises them."""
    got = step(layer, inputs, dy)
    x, weight, bias = inputs["x"], inputs["weight"], inputs.get("bias")
    sizes = inputs["group_sizes"].tolist() if "group_sizes" in inputs else None
    y, magnitude = oracle.product(values(x, BLOCK), values(weight, weight_format).mT, sizes)
    if bias is not None:
        added = oracle.exact(bias) if sizes is None else oracle.per_row(bias, sizes, len(x))
        y, magnitude = y + added, magnitude + added.abs()
        sums = oracle.product(torch.ones(1, len(x)).double(), oracle.exact(dy), sizes)
        assert_sum(got["bias"], *(total.squeeze(-2) for total in sums), 2**-18)
    dx = oracle.product(values(dy, BLOCK), values(weight, weight_format, -2), sizes)
    dweight = oracle.product(values(dy, BLOCK, -2, sizes).mT, values(x, x_format, -2, sizes), sizes)
    for name, expected in {"y": (y, magnitude), "x": dx, "weight": dweight}.items():
        assert_sum(got[name], *expected, target.accumulation)
    return got


@pytest.mark.parametrize(
    "shape",
    [(256, 128, 256), (7, 96, 64), (129, 300, 131), (8, 1025, 3), (0, 8, 8), (8, 0, 8), (8, 8, 0)],
    ids=str,
)
def test_any_shape(target, dirty, shape):
    check(target, *linear_inputs(target, *shape))


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [([50, 70], 256), ([129, 256, 1], 386), ([0, 0], 5), ([0], 0)],
    ids=str,
)
def test_any_groups_with_nan_in_spare_rows(target, dirty, sizes, rows):
    inputs, dy = linear_inputs(target, rows, 137, 70, sizes)
    inputs["x"][sum(sizes) :] = dy[sum(sizes) :] = math.nan
    check(target, inputs, dy)


def test_1024_groups(target, unread_sizes):
    sizes = [(group % 97 == 53) * (group % 7 + 1) for group in range(1024)]
    check(target, *linear_inputs(target, sum(sizes), 16, 8, sizes))


@both_forms
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bias", [False, True])
def test_any_dtype(target, sizes, dtype, bias):
    got = check(target, *linear_inputs(target, sizes=sizes, dtype=dtype, bias=bias))
    assert {result.dtype for result in got.values()} == {dtype}


@both_forms
def test_any_strides(target, sizes):
    inputs, dy = linear_inputs(target, sizes=sizes)
    before = {name: value.clone() for name, value in inputs.items()}
    expected = step(layer, inputs, dy)
    for index, strided_dy in enumerate(views(dy)):
        assert_same(step(layer, {name: views(value)[index] for name, value in inputs.items()}, strided_dy), expected)
    check(target, inputs, dy[:1, :1].expand_as(dy))
    assert_same(inputs, before)


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 0, 3)], ids=str)
def test_leading_dimensions(target, leading):
    inputs, dy = linear_inputs(target, math.prod(leading), 40, 24)
    expected = step(layer, inputs, dy)
    x = inputs["x"].view(*leading, 40)
    got = step(layer, inputs | {"x": x, "quantized_x": ot.quantize(x)}, dy.view(*leading, 24))
    assert_same(got, expected | {"y": expected["y"].view(*leading, 24), "x": expected["x"].view(x.shape)})


def test_close_to_unquantised_autograd(target):
    inputs, dy = linear_inputs(target)
    exact = step(lambda x, weight, bias: F.linear(x, weight, bias), moved(inputs, "cpu", torch.float64), dy.cpu())
    assert_near(step(layer, inputs, dy), exact, 0.05, 0.1)


def test_matches_transformer_engine(target, te_vectors):
    inputs = moved({"x": te_vectors["linear/x"][0], "weight": te_vectors["linear/weight"]}, target.device)
    expected = {
        name: te_vectors[f"linear/fp8_block/0/{key}"] for name, key in {"y": "y", "x": "dx", "weight": "dw"}.items()
    }
    assert_near(step(layer, inputs, te_vectors["linear/dy"].to(target.device)), expected, 2e-3, 5e-3)


def test_unquantised_groups_match_transformer_engine(target, te_vectors):
    weight, bias = (
        torch.stack([te_vectors[f"modules/grouped_linear/state/{name}{group}"] for group in range(3)])
        for name in ("weight", "bias")
    )
    inputs = moved({"x": te_vectors["modules/x"].flatten(0, 1), "weight": weight, "bias": bias}, target.device)
    y = ot.grouped_linear(**inputs, group_sizes=target.ints([20, 0, 12]), recipe=None)
    assert_near({"y": y}, {"y": te_vectors["modules/grouped_linear/y"].flatten(0, 1)}, 2e-3, 5e-3)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("bias", [False, True])
def test_unquantised_groups(target, dirty, dtype, bias):
    inputs, dy = linear_inputs(target, sizes=[0, 131, 9], dtype=dtype, bias=bias)
    inputs["x"][140:] = dy[140:] = math.nan
    check(target, inputs | {"recipe": None}, dy, lambda x, *_: oracle.exact(x))


def test_unquantised_is_torch_linear(target):
    inputs, dy = linear_inputs(target)
    assert_same(
        step(layer, inputs | {"recipe": None}, dy), step(lambda x, weight, bias: F.linear(x, weight, bias), inputs, dy)
    )


@both_forms
def test_recipe_with_other_formats(sizes):
    target, pair = Target("reference", "cpu"), (BLOCK, BLOCK)
    inputs, dy = linear_inputs(target, sizes=sizes)
    # Only values that underflow beside their tile's amax tell the formats apart.
    inputs["weight"][..., 0, 0] = inputs["x"][0, 0] = 2.0**18
    check(target, inputs | {"recipe": Recipe(pair, pair, pair)}, dy, weight_format=BLOCK, x_format=BLOCK)


def test_nan_stays_in_its_group(target):
    inputs, dy = linear_inputs(target, 30, 40, 24, [10, 20])
    clean = step(layer, inputs, dy)
    inputs["x"][9, 0] = math.nan
    got = step(layer, inputs, dy)
    assert got["y"][9].isnan().all() and got["weight"][0, :, 0].isnan().all()
    assert_same((got["y"][10:], got["weight"][1]), (clean["y"][10:], clean["weight"][1]))


@both_forms
@pytest.mark.parametrize("options", [{}, {"both_axes": True}, {"axis": -2}], ids=str)
def test_ready_copies_stand_in_and_frozen_weights_pass_dx(target, sizes, options):
    inputs, dy = linear_inputs(target, sizes=sizes)
    expected, q = step(layer, inputs, dy), ot.quantize(inputs["weight"], TILE, **options)
    ready = {
        "weight": torch.zeros_like(inputs["weight"]),
        "quantized_weight": q,
        "quantized_x": ot.quantize(inputs["x"]),
    }
    assert_same(step(layer, inputs | ready, dy), expected)
    del expected["weight"]
    assert_same(step(layer, inputs | {"weight": q}, dy), expected)


def test_ready_x_serves_forward_only(target):
    inputs, dy = linear_inputs(target, bias=False)
    got = step(layer, inputs | {"quantized_x": ot.quantize(2 * inputs["x"])}, dy)
    expected = step(layer, inputs, dy)
    assert_same(got, expected | {"y": 2 * expected["y"]})


@both_forms
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_one_gradient_alone(target, sizes, name):
    inputs, dy = linear_inputs(target, sizes=sizes)
    expected = step(layer, inputs, dy)[name]
    inputs[name].requires_grad_()
    layer(**inputs).backward(dy)
    assert_same(inputs[name].grad, expected)


@pytest.mark.parametrize("trained", [False, True])
def test_backward_keeps_only_an_fp8_x_and_only_for_the_weight_gradient(target, trained):
    inputs, _ = linear_inputs(target, 512, 256, 512)
    inputs["x"].requires_grad_(), inputs["weight"].requires_grad_(trained)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        layer(**inputs)
    held = sum(tensor.nbytes for tensor in saved if tensor is not inputs["weight"])
    assert 512 * 256 <= held < 1.3 * 512 * 256 if trained else held == 0


X, SIZES = torch.ones(4, 4), torch.tensor([1, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.linear(X, X[:, :3]), ValueError, r"weight must have shape \[4, 4\], got \[4, 3\]"),
        (lambda: ot.linear(X, X[None]), ValueError, r"weight must have shape \[N, K\]"),
        (lambda: ot.linear(X, X.to("meta")), ValueError, "weight must be on cpu"),
        (lambda: ot.linear(X.long(), X), TypeError, "x must have a dtype"),
        (lambda: ot.linear(ot.quantize(X), X), TypeError, "x must be a tensor"),
        (lambda: ot.linear(X, X, X[0, :1]), ValueError, "bias"),
        (lambda: ot.linear(X, X, recipe="fp8"), ValueError, "recipe"),
        (lambda: ot.linear(X, ot.quantize(X, axis=0)), ValueError, "weight must have tiles or blocks along"),
        (lambda: ot.linear(X, X, quantized_weight=X), TypeError, "quantized_weight must be a Quantized"),
        (lambda: ot.linear(X, X, quantized_weight=ot.quantize(X[:2], TILE)), ValueError, "quantized_weight.*shape"),
        (lambda: ot.linear(X, X, quantized_x=ot.quantize(X, axis=0)), ValueError, "quantized_x must be fp8_block"),
        (lambda: ot.linear(X, X, quantized_x=ot.quantize(X), recipe=None), ValueError, "recipe=None"),
        (lambda: ot.linear(X, X, quantized_x=ot.quantize(X, group_sizes=SIZES)), ValueError, "no group_sizes"),
        (lambda: ot.grouped_linear(X, X, SIZES), ValueError, r"\[E, N, K\]"),
        (lambda: ot.grouped_linear(X, X.expand(2, 4, 4), None), TypeError, "group_sizes"),
        (lambda: ot.grouped_linear(X, X.expand(3, 4, 4), SIZES), ValueError, r"group_sizes must have shape \[3\]"),
        (lambda: ot.grouped_linear(X, X.expand(2, 4, 4), -SIZES, recipe=None), ValueError, "negative"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
