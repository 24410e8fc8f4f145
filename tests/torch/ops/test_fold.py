"""The fold of MX formats into those of the FP8 GEMM."""

import itertools
import math

import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.torch.ops.quantize.api import fold
from tests.support import E4M3, FP32, assert_same, assert_sum, formats, oracle, reference_backend

sources = pytest.mark.parametrize("source", ["mxfp8", "mxfp4"])
targets = pytest.mark.parametrize("format", ["fp8_block", "fp8_tile"])


def check(q, format):
    """Fold q, and return its values before and after."""
    folded = fold(q, format)
    assert (folded.format, folded.axis, folded.shape, folded.dtype) == (Format.named(format), q.axis, q.shape, q.dtype)
    with reference_backend():
        formats.assert_same_buffers(folded, fold(q, format))
    return q.dequantize(torch.float64), folded.dequantize(torch.float64)


def narrow(target, *shape):
    """Values whose scales differ, but too little for any to underflow."""
    x = target.uneven(*shape)
    return x.abs().clamp(min=2**-8, max=8).copysign(x)


@sources
@targets
@pytest.mark.parametrize("axis", [-1, -2])
def test_keeps_the_values(target, dirty, source, format, axis):
    for shape in [(2, 2, 33, 21), (1, 1), (0, 5), (2, 5, 0), (136, 259)]:
        q = ot.quantize(narrow(target, *shape), source, axis)
        assert_same(*check(q, format))
    for moved in formats.layouts(q):
        assert_same(*check(moved, format))


def test_other_blocks_and_axes(target, dirty):
    x = narrow(target, 37, 2, 141)
    for block, format in itertools.product([(1, 16), (32, 32), (1, None), (None, None)], ["fp8_block", "fp8_tile"]):
        assert_same(*check(ot.quantize(x[:, 0], Format("e2m1", block, "e8m0_floor"), 0), format))
    assert_same(*check(ot.quantize(x, "mxfp4", 0), "fp8_block"))
    assert_same(*check(ot.quantize(x[0, 0], "mxfp4"), "fp8_block"))


@sources
def test_groups(target, dirty, source):
    x, sizes = narrow(target, 150, 141), target.ints([0, 131, 9])
    x[140:] = math.nan
    rows, columns = (ot.quantize(x, source, axis, sizes) for axis in (-1, 0))
    for q, format in [(rows, "fp8_block"), (columns.mT, "fp8_block"), (columns, "fp8_tile")]:
        assert_same(*check(q, format))
    product = ot.grouped_gemm(fold(columns.mT), fold(columns, "fp8_tile"), sizes)
    values = columns.dequantize(torch.float64).cpu()
    assert_sum(product, *oracle.product(values.mT, values, [0, 131, 9]), target.accumulation)


@sources
@targets
def test_only_underflow_loses_anything(target, source, format):
    packed, scales = source == "mxfp4", torch.randint(0, 28, (256, 4)) + torch.arange(256)[:, None] - 20
    data = torch.randint(0, 256, (256, 64 if packed else 128), dtype=torch.uint8)
    data = data if packed else data.masked_fill(data & 127 == 127, 0).view(E4M3)
    q = ot.Quantized(data.to(target.device), scales.clamp(0, 254).byte().to(target.device), source)
    before, after = check(q, format)
    step = fold(q, format).scales.double().repeat_interleave(128 if format == "fp8_tile" else 1, 0) * 2**-9
    assert ((after - before).abs() <= torch.where(before.abs() < 8 * step, step / 2, 0)).all()


@sources
@targets
def test_zeros_set_no_scale_and_nan_is_kept(target, source, format):
    x = torch.full((130, 256), 2.0**-40, device=target.device)
    x[:, :32], x[129, 200] = 0, math.inf
    q = ot.quantize(x, source)
    q.scales[:, 0] = 127
    before, after = check(q, format)
    assert_same((after[:128], after[:, :128]), (before[:128], before[:, :128]))
    assert after[129, 128:].isnan().all()


def test_compiles_and_feeds_the_gemm(target, fresh_compiler):
    def product(a, b):
        return ot.gemm(fold(a), fold(b, "fp8_tile"), out_dtype=FP32)

    a, b = ot.quantize(narrow(target, 40, 161), "mxfp8"), ot.quantize(narrow(target, 24, 161), "mxfp4").mT
    result = product(a, b)
    assert_sum(result, *oracle.product(*(q.dequantize(torch.float64).cpu() for q in (a, b))), target.accumulation)
    assert_same(torch.compile(product, fullgraph=True, backend="aot_eager")(a, b), result)


X = torch.ones(4, 32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fold(X), TypeError, "q must be a Quantized"),
        (lambda: fold(ot.quantize(X, "nvfp4")), ValueError, "E8M0 scales"),
        (lambda: fold(ot.quantize(X, Format("e5m2", (1, 32), "e8m0"))), ValueError, "E4M3 or E2M1"),
        (lambda: fold(ot.quantize(X, "mxfp8"), "fp8_row"), ValueError, "fp8_block or fp8_tile"),
        (lambda: fold(ot.quantize(X, "mxfp8", -1, torch.tensor([1, 3])), "fp8_tile"), ValueError, "cross"),
        (lambda: fold(ot.quantize(X[0], "mxfp8"), "fp8_tile"), ValueError, "tiles"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
