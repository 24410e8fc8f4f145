"""`amax`, and `quantize` with a given factor or stochastic rounding."""

import math

import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.torch.ops.quantize import reference
from octavo.torch.ops.quantize.api import amax
from tests.support import FLOATS, FP32, assert_same, formats, views

E5M2_TENSOR = Format("e5m2", (None, None), "fp32")


def seed_of(target, value):
    return target.ints([value], torch.int64)


@pytest.mark.parametrize("dtype", FLOATS)
def test_amax_of_matrices(target, dirty, dtype):
    x = target.uneven(2, 3, 37, 50, dtype=dtype)
    for view in (x, *views(x), x.transpose(0, 1), x[0, 0]):
        assert_same(amax(view), view.abs().amax((-2, -1)).float())
    assert_same(amax(x[0, 0, 0]), x[0, 0, 0].abs().max().float())
    assert_same(amax(x[0, :, :0]), torch.zeros(3))


def test_amax_of_groups_keeps_nan_and_ignores_spare_rows(target, dirty):
    x = target.uneven(300, 37)
    x[131, 3], x[132, 4], x[133, 36], x[140:] = -math.inf, math.inf, -math.nan, math.nan
    found = amax(x, target.ints([0, 131, 1, 8]))
    assert found[:3].tolist() == [0, x[:131].abs().max().item(), math.inf] and found[3].isnan()
    assert amax(x).isnan()


@pytest.mark.parametrize("format", [Format.named("fp8_tensor"), E5M2_TENSOR], ids=["e4m3", "e5m2"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_factor_saturates_and_hides_no_overflow(target, dirty, format, axis):
    x, factor = target.uneven(3, 35, 50), target.ints([0.3, 77.7, 3e38], FP32)
    x[:, 1, 2], x[:, 3, 4], x[:, 34, 49] = math.inf, -math.inf, math.nan
    top = float(formats.TABLES[format.element][-1])
    for given in (factor, factor[1], factor[1:2]):
        q, factors = ot.quantize(x, format, axis, factor=given), given.expand(3).cpu()[:, None, None]
        expected = (x.cpu().float() * factors).clamp(-top, top).to(q.data.dtype).view(torch.uint8)
        assert_same(q.data.view(torch.uint8), expected.masked_fill(~x.isfinite().cpu(), 0x7F))
        assert_same(q.scales, 1 / factors)


def test_each_group_has_its_factor(target, dirty):
    x, sizes, factor = target.uneven(200, 37), target.ints([131, 0, 40]), target.ints([3.3, 1, 500], FP32)
    x[171:] = math.nan
    parts = [ot.quantize(x[a:b], "fp8_tensor", factor=f) for a, b, f in ((0, 131, factor[0]), (131, 171, factor[2]))]
    expected = torch.cat([*(q.dequantize(FP32) for q in parts), torch.zeros_like(x[171:], dtype=FP32)])
    assert_same(ot.quantize(x, "fp8_tensor", -1, sizes, factor=factor).dequantize(FP32), expected)
    assert_same(reference.emulate(x, Format.named("fp8_tensor"), -1, sizes, factor), expected)


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1"])
def test_stochastic_rounding_picks_a_neighbour_without_bias(target, element):
    table, count = torch.tensor(formats.TABLES[element]).float(), 1024
    low, high = torch.cat([table[:-1], -table[:-1]])[:, None], torch.cat([table[1:], -table[1:]])[:, None]
    share = torch.rand(low.shape).index_fill(0, torch.tensor([0, 5]), 0)
    x = torch.cat([(low + share * (high - low)).expand(-1, count), table[-1].expand(len(low), 1)], 1)
    q = ot.quantize(x.to(target.device), Format(element, (1, None), "pow2"), seed=seed_of(target, 1))
    values = q.dequantize(FP32).cpu()
    assert_same(values[:, -1], x[:, -1])
    up, values = values[:, :-1] == high, values[:, :-1]
    assert (up | (values == low)).all()
    errors, variances = up.sum(1, keepdim=True) - count * share, count * share * (1 - share)
    assert (errors.abs() <= 5 * variances.sqrt() + (share > 0)).all()
    assert errors.sum().abs() < 4 * variances.sum().sqrt()


def test_stochastic_rounding_is_independent_across_lines_positions_and_seeds(target):
    x = torch.full((2, 128, 257), 1.25, device=target.device).index_fill(2, target.ints([256], torch.int64), 6)
    format = Format("e2m1", (1, None), "pow2")
    draws = [ot.quantize(x, format, seed=seed_of(target, seed)).dequantize(FP32) for seed in (0, 1, 2**32, -1)]
    signs = (torch.stack(draws)[..., :256].cpu() - 1.25) * 4
    for lines in (signs.flatten(0, 2), signs.flatten(0, 2).mT, signs.flatten(1)):
        length = lines.shape[1]
        assert (lines @ lines.mT).fill_diagonal_(0).abs().max() < 5.5 * length**0.5
        assert lines.sum(1).abs().max() < 4.5 * length**0.5


@pytest.mark.parametrize("name", ["fp8_block", "fp8_tensor", "nvfp4"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_noise_follows_the_element_in_every_layout(target, name, axis):
    x, seed, format = target.uneven(2, 140, 37), seed_of(target, -(3**39)), Format.named(name)
    for values, sizes in ((x, None), (x[0], target.ints([3, 0, 131]))):
        q = ot.quantize(values, format, axis, sizes, seed=seed)
        expected = reference.emulate(values, format, axis, sizes, None, seed)
        assert_same(q.dequantize(FP32)[..., :134, :], expected[..., :134, :])
        assert not torch.equal(q.dequantize(), ot.quantize(values, format, axis, sizes).dequantize())


def test_a_second_copy_shares_the_noise(target, dirty):
    q = ot.quantize(target.uneven(2, 130, 21), "fp8_tile", both_axes=True, stochastic=True)
    assert_same(q.across.view(torch.uint8).mT.flatten(1, 2)[:, :130], q.data.view(torch.uint8))


def test_a_generator_repeats_and_moves_on(target):
    x, generator = target.uneven(16, 64), torch.Generator(target.device)
    draws = [ot.quantize(x, "nvfp4", stochastic=True, generator=generator.manual_seed(3)).data for _ in range(2)]
    assert_same(*draws)
    assert not torch.equal(draws[0], ot.quantize(x, "nvfp4", stochastic=True, generator=generator).data)
    assert not torch.equal(*(ot.quantize(x, "nvfp4", stochastic=True).data for _ in range(2)))


def test_compiles(target, fresh_compiler):
    def run(x, sizes):
        delayed = ot.quantize(x, "fp8_tensor", 0, sizes, factor=100 / amax(x, sizes))
        return delayed.dequantize(), ot.quantize(x, "nvfp4", stochastic=True).dequantize()

    inputs, results = (target.uneven(40, 37), target.ints([7, 30])), []
    for function in (torch.compile(run, fullgraph=True, backend="aot_eager"), run):
        torch.manual_seed(1)
        results.append(function(*inputs))
    assert_same(*results)


X, ONE = torch.ones(3, 4, 32), torch.ones(1)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.quantize(X, "fp8_row", factor=ONE), ValueError, "factor needs"),
        (lambda: ot.quantize(X, Format("e2m1", (None, None), "fp32"), factor=ONE), ValueError, "FP8"),
        (lambda: ot.quantize(X, "fp8_tensor", factor=2.0), TypeError, "factor must be a tensor"),
        (lambda: ot.quantize(X, "fp8_tensor", factor=torch.ones(2)), ValueError, r"factor must have shape \[3\]"),
        (lambda: ot.quantize(X, generator=torch.Generator()), ValueError, "stochastic=True"),
        (lambda: ot.quantize(X, stochastic=True, generator=3), TypeError, "generator"),
        (lambda: ot.quantize(X, seed=ONE), TypeError, "seed.*int64"),
        (lambda: ot.quantize(X, seed=torch.tensor([1, 2])), ValueError, r"seed must have shape \[1\]"),
        (lambda: amax(X, torch.tensor([1])), ValueError, r"\[T, C\]"),
        (lambda: amax(X.double()), TypeError, "x.*float64"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
