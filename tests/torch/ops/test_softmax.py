from functools import partial

import pytest
import torch

from octavo.torch.ops.softmax.api import softmax
from tests.support import BF16, FP16, FP32, assert_same, assert_sum, step, views


def check(x, scale=1.0, mask=None, causal=False):
    dy, hidden = torch.randn(x.shape).to(x), torch.zeros(x.shape, dtype=torch.bool, device=x.device)
    if mask is not None:
        hidden |= mask
    if causal:
        hidden |= torch.ones_like(hidden).triu(x.shape[-1] - x.shape[-2] + 1)
    # What is hidden must not matter, in x or in the gradient.
    spoilt = x.masked_fill(hidden, torch.nan), dy.masked_fill(hidden, torch.inf)
    got = step(partial(softmax, scale=scale, mask=mask, causal=causal), {"x": spoilt[0]}, spoilt[1])
    want = step(lambda x: (x * scale).masked_fill(hidden, -1e300).softmax(-1) * ~hidden, {"x": x.double()}, dy)
    assert got["y"].dtype == got["x"].dtype == x.dtype
    assert_sum(got["y"], want["y"], want["y"], 2**-17)
    # Backward works from the rounded result.
    info = torch.finfo(x.dtype)
    y, size = want["y"] + info.tiny, dy.double().abs()
    assert_sum(got["x"], want["x"], abs(scale) * y * (size + (size * y).sum(-1, keepdim=True)), info.eps + 2**-16)
    assert not got["y"][hidden].any() and not got["x"][hidden].any()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1,), FP32), ((2, 9, 5), FP32), ((2, 11, 136), FP16), ((2, 4096), BF16), ((2, 16392), BF16), ((2, 4099), FP32)],
)
def test_any_row_length(op_target, dirty, shape, dtype):
    x = op_target.randn(*shape, dtype=dtype, scale=3)
    check(x, -0.7, causal=x.ndim > 1)
    check(x, mask=torch.rand(shape[-1], device=x.device) < 0.3)


@pytest.mark.parametrize("shape", [(), (2, 1, 1, 1, 24), (3, 1, 3, 24), (2, 3, 1), (2, 3, 2, 3, 24)])
def test_masks_broadcast_and_may_hide_whole_rows(op_target, shape):
    x = op_target.randn(2, 3, 2, 3, 24)
    check(x, 0.5, torch.rand(shape, device=x.device) < 0.6, causal=True)


@pytest.mark.parametrize("keys", [5, 4099])
def test_special_values(op_target, keys):
    x = op_target.randn(4, keys, dtype=FP32)
    x[0], x[1], x[2, 1], x[3, 1] = -torch.inf, torch.finfo(FP32).min, torch.nan, torch.inf
    y = softmax(x, scale=0.9)
    assert not y[0].any() and y[2:].isnan().all()
    torch.testing.assert_close(y[1], torch.full_like(y[1], 1 / keys))


def test_any_strides(op_target):
    x = op_target.randn(2, 3, 8, dtype=FP32)
    mask = x[0] > 1
    want = step(partial(softmax, mask=mask), {"x": x}, x)
    for view, other in zip(views(x), views(mask), strict=True):
        torch.testing.assert_close(step(partial(softmax, mask=other), {"x": view}, view), want)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
def test_empty(op_target, shape):
    x = op_target.randn(*shape)
    assert_same(step(partial(softmax, causal=True), {"x": x}, x), {"y": x, "x": x})


def test_compiles_once_for_all_lengths(op_target, fresh_compiler):
    def function(x):
        return softmax(x, scale=0.5, mask=x[0] > 1, causal=True)

    backend = "inductor" if op_target.device == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for shape in ((3, 16), (5, 24)):
        x = op_target.randn(*shape)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same(step(compiled, {"x": x}, x), step(function, {"x": x}, x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(4)}, TypeError, "mask must have a dtype"),
        ({"mask": torch.ones(2, 4).bool()}, ValueError, "mask must broadcast"),
        ({"mask": torch.ones(3).bool()}, ValueError, "mask must broadcast"),
        ({"causal": True}, ValueError, "queries, keys"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"scale": torch.nan}, ValueError, "scale must be finite"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        softmax(torch.ones(4), **options)
