import math
from functools import partial

import pytest
import torch

from octavo.activations import ACTIVATIONS, Activation
from octavo.torch.ops.activation.api import activation
from tests.support import BF16, FP16, FP32, assert_same, step, views
from tests.support.fused_ops import assert_quantizes, assert_rounded, check_step, plain_activation


def plain(x, name, bias=0, row_scale=None, **options):
    y = plain_activation(x + bias, name, **options)
    return y if row_scale is None else y * row_scale[..., None]


def draw(target, name, shape, dtype=BF16):
    inputs = {
        "x": target.randn(*shape, dtype=dtype, scale=4),
        "bias": target.randn(shape[-1], dtype=dtype),
        "row_scale": target.randn(*shape[:-1], dtype=FP32),
    }
    return inputs, target.randn(*shape[:-1], shape[-1] // Activation.named(name).inputs, dtype=dtype)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_name_matches_fp64(op_target, dirty, name):
    inputs, dy = draw(op_target, name, (2, 3, 96))
    x = inputs["x"]
    x[0, 0, :6], x[0, 1, 48:51] = x.new_tensor([0, 7, -7, 0, -60, 60]), x.new_tensor([0, 7, -7])
    check_step(partial(activation, name=name), partial(plain, name=name), {"x": x}, dy)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "interleaved"),
    [
        ("gelu", (67, 24), BF16, False),
        ("srelu", (13,), FP16, False),
        ("swiglu", (2, 5, 528), BF16, False),
        ("geglu", (3, 22), FP32, False),
        ("clamped_swiglu", (9, 272), BF16, True),
        ("glu", (3, 22), FP16, True),
    ],
)
def test_bias_and_row_scale(op_target, dirty, name, shape, dtype, interleaved):
    options = {"name": name, "interleaved": interleaved}
    check_step(partial(activation, **options), partial(plain, **options), *draw(op_target, name, shape, dtype))


def test_parameters_have_their_effect(op_target):
    options, (inputs, dy) = {"alpha": 0.5, "limit": 2, "offset": -3}, draw(op_target, "swiglu", (6, 96))
    exact = partial(plain, name="clamped_swiglu", **options)
    check_step(partial(activation, name=Activation(**options)), exact, {"x": inputs["x"]}, dy)


@pytest.mark.parametrize("name", ["bias", "row_scale"])
def test_one_gradient_alone(op_target, name):
    inputs, dy = draw(op_target, "swiglu", (5, 32))
    alone = step(partial(activation, name="swiglu", **inputs), {name: inputs[name]}, dy)
    exact = step(partial(plain, name="swiglu"), {key: value.double() for key, value in inputs.items()}, dy)
    assert_rounded(alone, {key: exact[key] for key in alone})


def test_strides_change_no_bit(op_target):
    (inputs, dy), function = draw(op_target, "swiglu", (2, 3, 32)), partial(activation, name="swiglu")
    wanted = step(function, inputs, dy)
    for change in (*[lambda t, i=i: views(t)[i] for i in range(3)], lambda t: torch.cat([t, t], -1).chunk(2, -1)[1]):
        assert_same(step(function, {name: change(t) for name, t in inputs.items()}, change(dy)), wanted)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)])
def test_empty(op_target, dirty, shape):
    inputs, dy = draw(op_target, "swiglu", shape)
    zeros = {name: torch.zeros_like(t) for name, t in inputs.items()}
    assert_same(step(partial(activation, name="swiglu"), inputs, dy), {"y": dy, **zeros})


@pytest.mark.parametrize(
    ("format", "width", "interleaved"),
    [("fp8_block", 528, False), ("mxfp8", 272, True), ("fp8_block", 22, False), ("mxfp4", 96, False)],
)
def test_emits_what_quantize_gives(op_target, dirty, format, width, interleaved):
    inputs, _ = draw(op_target, "glu", (2, 5, width))
    inputs["x"].requires_grad_()
    y, q = activation(**inputs, name="glu", interleaved=interleaved, quantize=format)
    assert_quantizes(q, y, format)
    assert y.requires_grad and not q.scales.requires_grad


@pytest.mark.parametrize("name", ["gelu", "relu", "sreglu", "clamped_swiglu"])
def test_nan_passes_and_large_values_make_none(op_target, name):
    inputs, dy = draw(op_target, name, (3, 96))
    x = inputs["x"]
    x[0, 0], x[1, 48] = torch.nan, torch.nan
    x[2, :2] = x.new_tensor([-1e30, 1 if name == "sreglu" else 1e30])
    results = step(partial(activation, name=name), {"x": x}, dy)
    assert results["y"].isnan().sum(1).tolist() == [1, 1, 0]
    assert results["x"].isfinite().all(1).tolist() == [False, False, True]


def test_compiles_whole(op_target, fresh_compiler):
    def function(**inputs):
        y, q = activation(**inputs, name="clamped_swiglu", interleaved=True, quantize="fp8_block")
        return y * q.scales

    backend = "aot_eager" if op_target.device == "cpu" else "inductor"
    inputs, dy = draw(op_target, "swiglu", (5, 32))
    assert_same(step(torch.compile(function, fullgraph=True, backend=backend), inputs, dy), step(function, inputs, dy))


@pytest.mark.gpu
def test_many_rows_repeat_their_bits():
    shapes = {"x": (9001, 2064), "bias": (2064,), "row_scale": (9001,)}
    inputs = {name: torch.randn(shape, device="cuda", dtype=BF16) for name, shape in shapes.items()}
    function, dy = partial(activation, name="swiglu"), torch.randn(9001, 1032, device="cuda", dtype=BF16)
    actual = step(function, inputs, dy)
    assert_rounded(actual, step(partial(plain, name="swiglu"), {k: t.double() for k, t in inputs.items()}, dy))
    assert_same(step(function, inputs, dy), actual)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x, function = torch.randn(2**19 + 8, 4096, device="cuda", dtype=BF16), partial(activation, name="swiglu")
    whole = step(function, {"x": x}, x[:, :2048])
    assert_same({name: t[-8:] for name, t in whole.items()}, step(function, {"x": x[-8:]}, x[-8:, :2048]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"name": "mish"}, ValueError, "activation must be one of"),
        ({"name": torch.relu}, TypeError, "activation must be a name"),
        ({"x": torch.ones(2, 5)}, ValueError, "must be even"),
        ({"name": "gelu", "interleaved": True}, ValueError, "interleaved needs"),
        ({"interleaved": 32}, TypeError, "interleaved must be a bool"),
        ({"bias": torch.ones(2)}, ValueError, "bias must have shape"),
        ({"row_scale": torch.ones(2, 1)}, ValueError, "row_scale must have shape"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        activation(**{"x": torch.ones(2, 4), "name": "swiglu"} | change)


@pytest.mark.parametrize(
    "fields",
    [
        {"function": "swiglu"},
        {"function": "gelu", "alpha": 2},
        {"gated": False, "limit": 7},
        {"limit": 0},
        {"offset": math.nan},
    ],
)
def test_bad_values(fields):
    with pytest.raises(ValueError, match=list(fields)[-1]):
        Activation(**fields)
