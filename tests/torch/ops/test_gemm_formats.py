"""GEMMs of every pair of formats, in every layout."""

import itertools
import math

import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.formats import FORMATS
from tests.support import BF16, FLOATS, FP16, FP32, assert_same, views
from tests.support.gemms import KINDS, Gemm, make, operand

pytestmark = pytest.mark.broad

E5M2_TENSOR, FP32_BLOCK = Format("e5m2", (None, None), "fp32"), Format("e4m3", (1, 128), "fp32")
NV_TILE, MX_TILE = Format("e2m1", (16, 16), "two_level"), Format("e2m1", (32, 32), "e8m0")
PAIRS = [
    *((name, name) for name in FORMATS),
    (E5M2_TENSOR, "fp8_tensor"),
    (FP32_BLOCK, FP32_BLOCK),
    ("nvfp4", NV_TILE),
    ("mxfp4", MX_TILE),
    ("mxfp8", "mxfp4"),
    ("fp8_row", "fp8_tile"),
    ("nvfp4", "fp8_block"),
    (BF16, "fp8_tile"),
    (BF16, "nvfp4"),
    (FP16, "mxfp4"),
    ("mxfp8", BF16),
    (FP32, "fp8_tensor"),
    *((dtype, dtype) for dtype in FLOATS),
    (BF16, FP32),
]
OTHER_PAIRS = [pair for pair in itertools.product([*FORMATS, BF16], repeat=2) if pair not in PAIRS]
kinds = pytest.mark.parametrize("kind", KINDS)


def label(value):
    return "-".join(map(label, value)) if isinstance(value, tuple) else getattr(value, "key", str(value))


def check_pair(target, kind, formats):
    """Hopper leaves one kind of pair to Triton: a format that it must decode, beside one with fp32 block scales."""
    gemm, names = make(target, kind, formats), set(formats)
    if target.backend == "hopper" and names & {"fp8_block", "fp8_tile"} and names & {"mxfp8", "mxfp4", "nvfp4"}:
        with pytest.raises(RuntimeError, match="one 16-bit type"):
            gemm.check(out_dtype=FP32)
    else:
        gemm.check(out_dtype=FP32)


@kinds
@pytest.mark.parametrize("formats", PAIRS, ids=label)
def test_pairs(target, dirty, unread_sizes, kind, formats):
    check_pair(target, kind, formats)


@pytest.mark.parametrize("formats", OTHER_PAIRS, ids=label)
def test_every_other_pair(gpu_target, dirty, formats):
    for kind in KINDS:
        check_pair(gpu_target, kind, formats)


@pytest.mark.parametrize("format", [*FORMATS, BF16], ids=label)
def test_several_tiles_and_the_whole_epilogue(gpu_target, dirty, format):
    for kind, dtype in zip(KINDS, FLOATS, strict=True):
        gemm = make(gpu_target, kind, (format, format), [300, 0, 1, 640, 128], 1100, 1040, 520)
        gemm.check(out_dtype=dtype)
        gemm.check(bias=gemm.bias(), out=gemm.like_result(dtype), alpha=0.75, beta=-0.5)


@pytest.mark.parametrize("formats", [("fp8_tensor",) * 2, ("mxfp8",) * 2, ("nvfp4",) * 2, (BF16, "mxfp4")], ids=label)
def test_odd_sizes_and_idle_ranks(target, dirty, unread_sizes, formats):
    make(target, "dense", formats, rows=1, k=33, n=9).check(out_dtype=FP32)
    for kind, (sizes, rows) in itertools.product(KINDS[1:], (([1, 0, 17], 21), ([0, 0], 5), ([0, 0], 0))):
        make(target, kind, formats, sizes, rows, 33, 9).check(out_dtype=FP32)


@pytest.mark.parametrize("format", [*FORMATS, NV_TILE, *FLOATS], ids=label)
def test_layouts(target, format):
    """Blocks along K, from memory that runs along either axis. Tiles may also be made for the other axis."""
    x, w = target.uneven(40, 72), target.uneven(24, 72)
    lefts = [operand(x, format), operand(x.mT.contiguous(), format, 0).mT]
    rights = [operand(w, format).mT, operand(w.mT.contiguous(), format, 0)]
    if not isinstance(format, torch.dtype) and Format.named(format).tiled:
        lefts[1], rights[1] = operand(x, format, 0), operand(w.mT, format)
    for a, b in itertools.product(lefts, rights):
        Gemm(target, a, b, None).check(out_dtype=FP32)


@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "nvfp4"])
def test_users_own_buffers_with_any_strides(target, format):
    def awkward(q):
        for data, scales in zip(
            *(views(t.view(torch.uint8) if t.itemsize == 1 else t) for t in (q.data, q.scales)), strict=True
        ):
            data, scales = data.view(q.data.dtype), scales.view(q.scales.dtype)
            yield ot.Quantized(data, scales, format, q.axis, tensor_scale=q.tensor_scale)

    _, a, b, _ = make(target, "dense", (format, format), rows=20, k=72, n=24)
    for left, right in zip(awkward(a), awkward(b), strict=True):
        Gemm(target, left, right, None).check(out_dtype=FP32)


@pytest.mark.parametrize("format", ["fp8_tensor", "mxfp4", "nvfp4", BF16], ids=label)
def test_stacks(target, format):
    a = operand(target.uneven(2, 2, 9, 40) * target.randn(2, 2, 1, 1), format)
    for w in (target.uneven(24, 40), target.uneven(2, 2, 24, 40) * target.randn(2, 2, 1, 1)):
        Gemm(target, a, operand(w, format).mT, None).check(out_dtype=FP32)


@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "nvfp4"])
def test_grouped_rows_also_multiply_as_one_matrix(target, format):
    x = target.uneven(20, 40)
    x[:5] *= 64
    q = operand(x, format, -1, target.ints([5, 12]))
    Gemm(target, q, q.mT, None).check(out_dtype=FP32)


@pytest.mark.parametrize("format", ["fp8_row", "mxfp8", "mxfp4"])
def test_a_nan_reaches_its_outputs_alone(target, format):
    x = target.randn(20, 96)
    x[3, 70] = math.nan
    y = ot.gemm(operand(x, format), operand(target.randn(24, 96), format).mT, out_dtype=FP32)
    assert_same(y.isfinite(), (torch.arange(20) != 3)[:, None].expand(20, 24))


@pytest.mark.parametrize("formats", [("mxfp8", "mxfp4"), (BF16, "nvfp4"), (BF16, BF16)], ids=label)
def test_batch_invariance(target, formats):
    x, b = target.uneven(70, 520), operand(target.uneven(24, 520), formats[1]).mT
    whole, one = (ot.gemm(operand(rows, formats[0]), b, out_dtype=FP32, batch_invariant=True) for rows in (x, x[66:67]))
    assert_same(one, whole[66:67])


@pytest.mark.parametrize("formats", [("fp8_row", BF16), ("nvfp4",) * 2, (BF16, "mxfp4"), ("fp8_block",) * 2], ids=label)
def test_a_repeat_gives_the_same_bits(gpu_target, formats):
    gemm = make(gpu_target, "dense", formats, rows=2100, k=1000, n=2056)
    first = gemm.run(out_dtype=FP32)
    assert all(torch.equal(gemm.run(out_dtype=FP32), first) for _ in range(100))
