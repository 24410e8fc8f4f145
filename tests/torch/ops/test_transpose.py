import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.torch.ops.transpose.api import transpose
from tests.support import FP16, FP32, assert_same, reference_backend, views

FP4_TILES = Format("e2m1", (16, 16), "two_level")


def quantized(*arguments):
    with reference_backend():
        return ot.quantize(*arguments)


def assert_alike(got, want):
    assert (got.shape, got.axis, got.format, got.odd) == (want.shape, want.axis, want.format, want.odd)
    assert got.rows is not None or got.data.stride(got.axis) == 1
    assert_same([got.data.view(torch.uint8), got.scales.float()], [want.data.view(torch.uint8), want.scales.float()])
    assert_same(got.dequantize(FP32), want.dequantize(FP32))


@pytest.mark.parametrize(
    "format", ["fp8_tile", Format("e5m2", (None, None), "fp32"), FP4_TILES], ids=["tile", "e5m2", "fp4"]
)
@pytest.mark.parametrize(("shape", "axis"), [((2, 131, 160), -1), ((2, 1, 33, 7), -2), ((0, 5), -1)])
def test_tiles_and_tensors_keep_their_bits(op_target, dirty, format, shape, axis):
    x = op_target.uneven(*shape)
    assert_alike(transpose(quantized(x, format, axis)), quantized(x.mT, format, axis))


def test_hopper_moves_and_requantises_any_strides(hopper_target, dirty):
    x = hopper_target.uneven(2, 131, 150)
    for q in (quantized(x, "fp8_tile"), quantized(x[0], "fp8_block")):
        with reference_backend():
            want = transpose(q)
        for data in (q.data, *views(q.data.view(torch.uint8))):
            assert_alike(transpose(ot.Quantized(data.view(q.data.dtype), q.scales, q.format)), want)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row", "nvfp4"])
@pytest.mark.parametrize("axis", [-1, -2])
def test_blocks_along_one_axis_are_quantised_anew(reference_target, format, axis):
    x, sizes = reference_target.uneven(35, 40, dtype=FP16), reference_target.ints([20, 0, 9])
    q, grouped = ot.quantize(x, format, axis), ot.quantize(x, format, axis, sizes)
    assert_alike(transpose(q), ot.quantize(q.dequantize(FP32).mT, format, axis))
    want = ot.quantize(grouped.dequantize(FP32), format, -3 - axis, sizes)
    assert_alike(transpose(grouped), want.mT)
    assert_alike(transpose(grouped.mT), want)
    assert transpose(q).dtype == transpose(grouped).dtype == FP16


def test_compiles(triton_target, fresh_compiler):
    def function(*operands):
        return [transpose(q) for q in operands]

    operands = [quantized(triton_target.uneven(9, 32), format) for format in (FP4_TILES, "fp8_block")]
    compiled = torch.compile(
        function, fullgraph=True, backend="inductor" if triton_target.device == "cuda" else "aot_eager"
    )
    for got, want in zip(compiled(*operands), function(*operands), strict=True):
        assert_alike(got, want)


def test_bad_input_names_its_cause():
    with pytest.raises(TypeError, match="q must be a Quantized"):
        transpose(torch.ones(2, 2))
    for q in (ot.quantize(torch.ones(2)), ot.quantize(torch.ones(2, 2, 2), axis=0)):
        with pytest.raises(ValueError, match="a trailing matrix's two axes"):
            transpose(q)
