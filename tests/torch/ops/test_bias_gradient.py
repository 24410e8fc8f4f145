import math

import pytest
import torch

import octavo.torch as ot
from octavo.torch.ops.bias_gradient.api import bias_gradient
from tests.support import BF16, FLOATS, FP32, assert_same, assert_sum, oracle, views
from tests.support.gemms import operand, values


def check(target, dy, sizes=None, **options):
    got = bias_gradient(dy, None if sizes is None else target.ints(sizes), **options)
    rows = values(dy).reshape(math.prod(dy.shape[:-1]), dy.shape[-1])
    exact, magnitude = oracle.product(rows.new_ones(1, len(rows)), rows, sizes)
    assert_sum(got, exact[..., 0, :], magnitude[..., 0, :], 2**-18)
    return got


@pytest.mark.parametrize("dtype", FLOATS)
def test_dense(target, dirty, dtype):
    for shape in ((300, 136), (2, 3, 5, 7), (9,), (0, 8), (8, 0)):
        assert check(target, target.randn(*shape, dtype=dtype)).dtype == dtype


@pytest.mark.parametrize(
    ("sizes", "rows"), [([0, 37, 0, 291, 0], 340), ([128, 128], 256), ([0, 0], 5), ([0], 0)], ids=str
)
def test_groups(target, dirty, unread_sizes, sizes, rows):
    dy = target.randn(rows, 137)
    dy[sum(sizes) :] = math.nan
    assert_same(check(target, dy, sizes, out_dtype=FP32), check(target, dy, sizes, out_dtype=FP32))


def test_any_strides(target):
    for dy, out in zip(views(target.randn(50, 24)), views(target.randn(2, 24, dtype=FP32)), strict=True):
        assert check(target, dy, [20, 25], out=out) is out
        check(target, dy, out=out[0])
    check(target, target.randn(1, 1).expand(50, 24))


@pytest.mark.parametrize("axis", [-1, -2])
def test_a_quantised_gradient(target, unread_sizes, axis):
    dy = operand(target.randn(50, 24), "nvfp4", axis, target.ints([20, 25]))
    assert check(target, dy, [20, 25]).dtype == BF16
    assert bias_gradient(dy, target.ints([25, 20])).isnan().all()


def test_it_compiles(target, fresh_compiler):
    dy, sizes = target.randn(50, 24), target.ints([20, 25])
    assert_same(torch.compile(bias_gradient, fullgraph=True, backend="aot_eager")(dy, sizes), bias_gradient(dy, sizes))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, s: bias_gradient(x.int()), TypeError, "dy must have a dtype"),
        (lambda x, s: bias_gradient(x[None], s), ValueError, "with group_sizes"),
        (lambda x, s: bias_gradient(x, s + 1), ValueError, "at most the 4 rows"),
        (lambda x, s: bias_gradient(x, s, out=x[0]), ValueError, r"out must have shape \[2, 4\]"),
        (lambda x, s: bias_gradient(x, out=x[0]), ValueError, "overlap the memory that dy"),
        (lambda x, s: bias_gradient(x, out_dtype=torch.int8), TypeError, "out_dtype"),
        (lambda x, s: bias_gradient(ot.quantize(x, group_sizes=s).mT, s), ValueError, "other axis"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 4), torch.tensor([1, 3]))
