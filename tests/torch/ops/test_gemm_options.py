"""GELU, factors for each group, the bias's gradient, a quantised result and the limit on SMs."""

import math

import pytest
import torch

import octavo.torch as ot
from octavo.formats import FORMATS
from octavo.torch import backends
from octavo.torch.ops.gemm.custom import CustomQuantized
from tests.support import BF16, FLOATS, FP16, FP32, assert_same, assert_sum, oracle, views
from tests.support.gemms import DEFAULT, KINDS, SIZES, Gemm, make, operand, values

pytestmark = pytest.mark.broad

kinds = pytest.mark.parametrize("kind", KINDS)
grouped = pytest.mark.parametrize("kind", KINDS[1:])
FAMILIES = [("fp8_tensor", "fp8_tensor"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), (BF16, BF16)]


def factors(target, numbers):
    """Every second element of a buffer, so that a stride taken for granted shows."""
    return torch.tensor(numbers, dtype=FP32, device=target.device).repeat_interleave(2)[::2]


@kinds
def test_gelu_saves_its_pre_activation(target, dirty, kind):
    gemm = make(target, kind)
    gemm.check(gelu=True, bias=gemm.bias(), pre_activation=gemm.like_result().fill_(math.nan), out_dtype=BF16)
    # GELU takes the fp32 sum, so the buffer changes nothing.
    bias = gemm.bias()
    y = gemm.check(gelu=True, bias=bias, out_dtype=BF16)
    assert_same(gemm.run(gelu=True, bias=bias, pre_activation=gemm.like_result(), out_dtype=BF16), y)


@kinds
def test_gelus_gradient(target, dirty, kind):
    gemm = make(target, kind)
    h = 2 * gemm.like_result()
    if gemm.ragged_m:
        h[sum(SIZES) :] = math.nan
    before = h.clone()
    gemm.check(gelu_gradient=h.requires_grad_(), out_dtype=BF16)
    assert_same(h.detach().nan_to_num(), before.nan_to_num())


@kinds
def test_gelu_comes_before_beta_with_buffers_of_any_dtype_and_strides(target, kind):
    gemm = make(target, kind, sizes=[20, 0, 9], rows=33, k=40, n=27)
    options = {"bias": gemm.bias(FP32), "alpha": -1.5, "beta": 0.5}
    for index, dtype in enumerate(FLOATS):
        h, out = views(gemm.like_result(dtype))[index], views(gemm.like_result(FP32))[index - 1]
        gemm.check(gelu=True, pre_activation=h, out=out, **options)
        gemm.check(gelu_gradient=h, out=out, **options)
    gemm.check(gelu_gradient=h[..., :1].expand(gemm.shape), out=out, **options)


@pytest.mark.parametrize("formats", FAMILIES, ids=str)
def test_gelu_in_other_formats(target, dirty, formats):
    gemm = make(target, "dense", formats, rows=40)
    h = gemm.like_result()
    gemm.check(gelu=True, pre_activation=h, bias=gemm.bias(), out_dtype=BF16)
    gemm.check(gelu_gradient=h, out_dtype=BF16)


def test_gelu_of_a_stack(target):
    gemm = Gemm(target, operand(target.uneven(2, 3, 9, 40), "fp8_block"), make(target, "dense", k=40).b, None)
    h = target.randn(3, 2, 9, 72).transpose(0, 1)
    gemm.check(gelu=True, pre_activation=h, out_dtype=BF16)
    gemm.check(gelu_gradient=h, out_dtype=BF16)


def test_gelu_far_from_zero_and_of_nan(target):
    gemm = make(target, "dense", rows=8, k=16, n=8)
    far = torch.tensor([-3e4, -100, -12, 0, 12, 100, 3e4, math.nan], device=target.device)
    y = gemm.run(alpha=0.0, bias=far, gelu=True, out_dtype=FP32)
    torch.testing.assert_close(y, far.relu().expand(8, 8), equal_nan=True)
    slope = gemm.run(alpha=0.0, bias=torch.ones_like(far), gelu_gradient=far.expand(8, 8), out_dtype=FP32)
    torch.testing.assert_close(slope, (far.clamp(-1, 1) / 2 + 0.5).expand(8, 8), equal_nan=True)


@grouped
@pytest.mark.parametrize("formats", [DEFAULT, *FAMILIES], ids=str)
def test_alpha_and_beta_for_each_group(target, unread_sizes, kind, formats):
    gemm = make(target, kind, formats, [131, 0, 9, 4])
    alpha, beta = factors(target, [0.5, 3, -2, 0]), factors(target, [1, -0.5, 0, 2])
    out = gemm.like_result(FP32)
    gemm.members(out)[2].fill_(math.nan)
    gemm.check(out=out, alpha=alpha, beta=beta, bias=gemm.bias())
    gemm.check(out=out, alpha=alpha, beta=0.5)
    gemm.check(out=out, alpha=0.5, beta=beta)
    gemm.check(out=out.fill_(math.nan), alpha=alpha)


def test_rows_past_the_last_group_keep_their_bits_under_a_beta_for_each(target):
    gemm = make(target, "ragged_m", sizes=[5, 3], rows=200)
    out = gemm.like_result(FP32)
    before = out.clone()
    assert_same(gemm.run(out=out, beta=factors(target, [0, 0]))[8:], before[8:])


@kinds
@pytest.mark.parametrize("formats", [DEFAULT, (BF16, BF16)], ids=str)
def test_a_limit_on_sms_changes_no_bit(target, dirty, kind, formats):
    gemm = make(target, kind, formats, k=136, n=264)
    results = [gemm.check(max_sms=limit, out_dtype=FP32) for limit in (2, 3, 100_000)]
    assert_same(results[1:], results[:-1])


def test_the_reference_says_that_it_cannot_limit_sms(monkeypatch):
    plain = []
    monkeypatch.setattr(backends, "choose", lambda *args: plain.append(args[-1]) or "reference")
    for limit in (None, 8):
        ot.gemm(torch.ones(2, 2), torch.ones(2, 2), max_sms=limit)
    assert plain == [True, False]


@pytest.mark.parametrize("kind", ["dense", "ragged_k"])
@pytest.mark.parametrize("formats", [DEFAULT, (BF16, BF16)], ids=str)
def test_the_gradient_of_the_bias_comes_with_that_of_the_weight(target, dirty, kind, formats):
    gemm = make(target, kind, formats)
    sums = torch.full(gemm.shape[:-1], math.nan, device=target.device)
    gemm.check(bias_gradient=sums, alpha=2.0, out_dtype=FP32)
    dy = values(gemm.a)
    exact, magnitude = oracle.product(dy, dy.new_ones(dy.shape[1], 1), gemm.sizes)
    assert_sum(sums, exact[..., 0], magnitude[..., 0], 2**-18)


@kinds
@pytest.mark.parametrize("format", FORMATS)
def test_a_quantised_result(target, kind, format):
    gemm = make(target, kind, sizes=[20, 0, 9], rows=33, k=40)
    y, sizes = gemm.run(out_dtype=FP32), target.ints(gemm.sizes) if gemm.ragged_m else None
    for axis in (-1, -2):
        q = gemm.run(out_format=format, out_axis=axis, out_dtype=FP32)
        assert (q.format, q.shape, q.dtype) == (FORMATS[format], y.shape, FP32)
        assert_same(q.dequantize(), operand(y, format, axis, sizes).dequantize())


@kinds
def test_a_given_output_factor_takes_effect(target, kind):
    gemm = make(target, kind, sizes=[20, 0, 9], rows=64, k=64, n=64)
    out = gemm.like_result(FP32)
    # Far from zero and from saturation, so that a power of two changes no rounding.
    options = {"bias": gemm.bias().fill_(40), "alpha": 0.25, "out": out, "out_format": "fp8_tensor"}
    one, four = (gemm.run(out_factor=torch.tensor(f, device=target.device), **options) for f in (1.0, 4.0))
    assert_same(four.data.float(), 4 * one.data.float())
    assert_same(one.dequantize(), out.to(torch.float8_e4m3fn).float())


class Halves:
    def quantize(self, x, *, role, transposed):
        return x.float() / 2, 2

    def qgemm(self, qx, qw, m_params, out_dtype, sx, sw, **_):
        return (qx @ qw.mT * sx * sw).to(out_dtype)


@kinds
def test_a_users_own_product_gets_the_whole_epilogue(reference_target, kind):
    gemm = make(reference_target, kind, (FP32, FP32))
    groups = () if gemm.sizes is None else (reference_target.ints(gemm.sizes),)
    if kind == "ragged_k":
        a, b = CustomQuantized(gemm.a.mT, Halves(), 0, *groups).mT, CustomQuantized(gemm.b, Halves(), 0, *groups)
    else:
        a, b = CustomQuantized(gemm.a, Halves(), -1, *groups), CustomQuantized(gemm.b.mT, Halves()).mT
    call, out, h = ot.grouped_gemm if groups else ot.gemm, gemm.like_result(FP32), gemm.like_result(FP32)
    assert call(a, b, *groups, out_dtype=BF16).dtype == BF16
    options = {"bias": gemm.bias(), "alpha": 0.5, "beta": 2.0, "gelu": True}
    expected = gemm.check(out=out.clone(), pre_activation=h, **options), h.clone()
    torch.testing.assert_close((call(a, b, *groups, out=out, pre_activation=h.zero_(), **options), h), expected)
    for left, right in ((a, gemm.b), (gemm.a, b)):
        with pytest.raises(TypeError, match="both be CustomQuantized"):
            call(left, right, *groups, out=out)
    with pytest.raises(ValueError, match="need built-in operands"):
        call(a, b, *groups, max_sms=8)


def test_every_option_compiles(target, fresh_compiler):
    def products(x, w, sizes, alpha, out, h, sums):
        rows, tiles = ot.quantize(x), ot.quantize(w, "fp8_tile").mT
        y = ot.grouped_gemm(rows, tiles, sizes, alpha=alpha, gelu=True, pre_activation=h, max_sms=4)
        dh = ot.grouped_gemm(rows, tiles, sizes, gelu_gradient=h, out_format="fp8_block")
        dy, columns = ot.quantize(y, "fp8_block", 0, sizes).mT, ot.quantize(x, "fp8_tile", 0, sizes)
        ot.grouped_gemm(dy, columns, sizes, out=out, beta=alpha, bias_gradient=sums)
        return y, dh.dequantize(), out, h, sums

    compiled = torch.compile(products, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (50, 140):
        inputs = target.uneven(tokens, 40), target.uneven(2, 24, 40), target.ints([20, 25]), factors(target, [2, 0.5])
        buffers = target.randn(2, 24, 40, dtype=FP32), target.randn(tokens, 24), target.randn(2, 24)
        assert_same(compiled(*inputs, *[buffer.clone() for buffer in buffers]), products(*inputs, *buffers))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda x: {"gelu": "tanh"}, TypeError, "gelu must be True or False"),
        (lambda x: {"gelu": True, "gelu_gradient": x[1]}, ValueError, "GELU or its gradient"),
        (lambda x: {"pre_activation": x[1]}, ValueError, "needs gelu=True"),
        (lambda x: {"gelu": True, "pre_activation": x[1, 0]}, ValueError, "pre_activation must have shape"),
        (lambda x: {"gelu_gradient": x[1].int()}, TypeError, "gelu_gradient must have a dtype"),
        (lambda x: {"gelu": True, "pre_activation": x[0]}, ValueError, "overlap the memory that pre_activation"),
        (lambda x: {"gelu_gradient": x[0]}, ValueError, "overlap the memory that gelu_gradient"),
        (lambda x: {"bias_gradient": x[1, 0]}, ValueError, "bias_gradient must have shape"),
        (lambda x: {"bias_gradient": x[0, 1, :, :2]}, ValueError, "overlap the memory that bias_gradient"),
        (lambda x: {"alpha": x[0, 0, 0, :2]}, ValueError, "overlap the memory that alpha"),
        (lambda x: {"alpha": torch.ones(3)}, ValueError, r"alpha must have shape \[2\]"),
        (lambda x: {"beta": torch.ones(2, dtype=FP16)}, TypeError, "beta must have a dtype"),
        (lambda x: {"beta": torch.ones(2), "out": None}, ValueError, "beta must be 0 when there is no out"),
        (lambda x: {"max_sms": 0}, ValueError, "max_sms must be at least 1"),
        (lambda x: {"max_sms": 1.5}, TypeError, "max_sms must be an int"),
        (lambda x: {"out_format": "fp9"}, ValueError, "format must be one of"),
        (lambda x: {"out_format": "fp8_tile", "out_axis": 0}, ValueError, "axis must be"),
        (lambda x: {"out_axis": -2}, ValueError, "need out_format"),
        (lambda x: {"out_format": "mxfp8", "out_factor": torch.ones(())}, ValueError, "out_factor needs"),
        (lambda x: {"out_format": "fp8_tensor", "out_factor": torch.ones(3)}, ValueError, "out_factor must have shape"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, error, message):
    a, buffers = torch.ones(2, 4), torch.ones(2, 2, 2, 4)
    with pytest.raises(error, match=message):
        ot.grouped_gemm(a, torch.ones(4, 4), torch.tensor([1, 3]), **{"out": buffers[0]} | options(buffers))
    assert (buffers == 1).all()


def test_only_a_weight_gradient_has_a_bias_gradient():
    x = torch.ones(4, 4)
    with pytest.raises(ValueError, match="weight gradient's form"):
        ot.grouped_gemm(x, x[None], torch.tensor([4]), bias_gradient=torch.ones(4))
    with pytest.raises(ValueError, match=r"\[M, K\] with bias_gradient"):
        ot.gemm(x[None], x, bias_gradient=torch.ones(1, 4))
