"""`quantize` and the GEMMs in the formats beyond those of the default recipe."""

import itertools
import math

import pytest
import torch
from torch.utils import _pytree

import octavo.torch as ot
from octavo import Format
from octavo.torch.codes import multipliers
from tests.support import E4M3, FLOATS, FP32, assert_same, assert_sum, formats, oracle, reference_backend, views
from tests.support.formats import stored

pytestmark = pytest.mark.broad

NAMED = [Format.named(name) for name in ("fp8_tensor", "fp8_row", "mxfp8", "mxfp4", "nvfp4")]
CUSTOM = [Format("e2m1", (16, 16), "two_level"), Format("e5m2", (32, 32), "e8m0_floor"), Format(scale="fp32")]
some_formats = pytest.mark.parametrize("format", NAMED + CUSTOM, ids=lambda format: format.key)
elements = pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1"])
rules = pytest.mark.parametrize("rule", formats.RULES)


def check(x, format, axis=-1):
    q = ot.quantize(x, format, axis)
    expected = [part.movedim(-1, axis) for part in formats.quantize(x.movedim(axis, -1), format)]
    assert (q.shape, q.dtype, q.format) == (x.shape, x.dtype, format)
    assert_same([stored(q.data), stored(q.scales), q.dequantize(torch.float64)], expected)
    assert_same(q.mT.dequantize(torch.float64), expected[2].mT)
    return q


def test_every_format_matches_the_oracle(target, dirty):
    x = target.uneven(133, 141)
    x[3], x[:32, :32] = 0, 0
    for format, axis in itertools.product(formats.sample(target, 50), [-1, -2]):
        check(x, format, axis)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("axis", [-1, -2])
def test_every_buffer_has_the_bits_of_the_reference(target, dirty, grouped, axis):
    if target == ("reference", "cpu"):
        pytest.skip("it is the reference")
    for index, format in enumerate(formats.sample(target, 30)):
        x = target.uneven(2, 150, 139, dtype=FLOATS[index // 3 % 3])
        x[0, 2, 3], x[0, 1, 130], x[0, 140:] = math.inf, -math.nan, math.nan
        x, sizes = (x[0], target.ints([0, 3, 131, 1])) if grouped else (x, None)
        seed = target.ints([index * 3**34], torch.int64) if index // 2 % 2 else None
        actual = ot.quantize(x, format, axis, sizes, seed=seed)
        with reference_backend():
            x, sizes, seed = _pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (x, sizes, seed))
            formats.assert_same_buffers(actual, ot.quantize(x, format, axis, sizes, seed=seed))


@elements
@rules
def test_every_binade_sets_its_scale(target, element, rule):
    x = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16).float()
    x = torch.stack([x, -x / 3], 1).to(target.device)
    for part in (x, x[:200], x * (1 + 2**-23)):
        assert multipliers(check(part, Format(element, (1, 16), rule)).scales).float().isfinite().all()


@elements
def test_ties_round_to_even(target, element):
    table = torch.tensor(formats.TABLES[element]).float()
    ties = (table[1:] + table[:-1]) / 2
    x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), -ties, table, -table])
    assert check(x[None].to(target.device), Format(element, (1, None), "pow2")).scales == 1


@some_formats
def test_any_dtype_strides_and_shape(target, dirty, format):
    for dtype in FLOATS:
        for view in views(target.uneven(19, 37, dtype=dtype)):
            check(view, format)
    for shape, axis in itertools.product([(2, 3, 33, 21), (1, 1), (0, 5), (2, 5, 0), (0, 3, 4)], [-1, -2]):
        x = target.uneven(*shape)
        assert_same(ot.quantize(x, format, axis).dequantize(torch.float64), formats.values(x, format, axis))


@pytest.mark.parametrize("format", NAMED, ids=lambda format: format.key)
def test_vectors_and_leading_axes(target, format):
    x = target.uneven(35, 3, 5)
    assert_same(ot.quantize(x[:, 0, 0], format).dequantize(torch.float64), formats.values(x[None, :, 0, 0], format)[0])
    if format.per_line:
        expected = formats.values(x.flatten(1), format, -2).view(x.shape)
        assert_same(ot.quantize(x, format, 0).dequantize(torch.float64), expected)


@some_formats
@pytest.mark.parametrize("axis", [-1, -2])
def test_groups_have_their_own_scales_and_ignore_spare_rows(target, dirty, format, axis):
    for sizes, rows in [([0, 37, 0, 131, 1], 300), ([0, 0], 9), ([0], 0), ([], 3)]:
        x = target.uneven(rows, 37)
        x[:37] *= 2.0**-20
        x[sum(sizes) :] = math.nan
        q, expected = ot.quantize(x, format, axis, target.ints(sizes)), formats.values(x, format, axis, sizes)
        assert q.shape == x.shape and multipliers(q.scales).float().isfinite().all()
        assert_same((q.dequantize(torch.float64), q.mT.dequantize(torch.float64)), (expected, expected.mT))


@some_formats
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_non_finite_value_spoils_its_scale_and_no_other_group(target, format, axis):
    for special in (math.nan, -math.nan, math.inf, -math.inf):
        x = torch.ones(32, 32, 32, device=target.device)
        x[range(32), range(32), range(32)] = special
        assert ot.quantize(x, format, axis).dequantize()[~x.isfinite()].isnan().all()
        values = ot.quantize(x[5], format, axis, target.ints([5, 1, 26])).dequantize()
        assert values[5, 5].isnan() and values[:5].isfinite().all() and values[6:].isfinite().all()


def test_nvfp4_blocks_that_vanish_become_zeros(target):
    x = target.randn(3, 16, 64, scale=1e-3)
    x[0, 0, :16], x[1], x[2], x[2, :, :16] = 0, 0, 1e-4, 1e4
    q = ot.quantize(x, "nvfp4")
    assert q.tensor_scale.isfinite().all() and q.dequantize().isfinite().all()
    assert not q.dequantize()[0, 0, :16].any() and not q.dequantize()[1].any() and not q.dequantize()[2, :, 16:].any()


def test_extreme_e8m0_codes(target):
    scales = target.ints([[0], [255]], torch.uint8)
    values = ot.Quantized(torch.ones(2, 1, device=target.device).to(E4M3), scales, "mxfp8").dequantize(FP32).cpu()
    assert values[0].item() == 2.0**-127 and values[1].isnan()


def test_matches_transformer_engine(target, te_vectors):
    x = te_vectors["quantize/x"].to(target.device)
    assert_same(ot.quantize(x, "fp8_tensor").dequantize(FP32), te_vectors["quantize/fp8_tensor"])
    q = ot.quantize(x, "nvfp4")
    assert_same([q.data, stored(q.scales)], [te_vectors[f"quantize/nvfp4_{part}"] for part in ("data", "scales")])


@some_formats
@pytest.mark.parametrize("axis", [-1, -2])
def test_is_rebuilt_from_its_parts(format, axis):
    q = ot.quantize(torch.randn(2, 35, 49), format, axis)
    rebuilt = ot.Quantized(q.data, q.scales, format, axis, FP32, tensor_scale=q.tensor_scale, odd=q.odd)
    assert_same([rebuilt.dequantize(), _pytree.tree_map(torch.clone, q).dequantize()], [q.dequantize()] * 2)


@some_formats
def test_gemms(target, dirty, format):
    sizes, x, w = [0, 131, 9], target.uneven(150, 97), target.uneven(3, 24, 97)
    groups, rows, weights = target.ints(sizes), formats.values(x, format, -1, sizes), formats.values(w, format).mT
    dense = ot.gemm(ot.quantize(x, format), ot.quantize(w[0].mT, format, 0))
    assert_sum(dense, *oracle.product(formats.values(x, format), weights[0]), target.accumulation)
    ragged_m = ot.grouped_gemm(ot.quantize(x, format, -1, groups), ot.quantize(w, format).mT, groups)
    assert_sum(ragged_m, *oracle.product(rows, weights, sizes), target.accumulation)
    q, columns = ot.quantize(x, format, 0, groups), formats.values(x, format, -2, sizes)
    assert_sum(ot.grouped_gemm(q.mT, q, groups), *oracle.product(columns.mT, columns, sizes), target.accumulation)


@pytest.mark.parametrize("name", ["fp8_tensor", "mxfp4", "nvfp4"])
def test_compiles(target, fresh_compiler, name):
    def products(x, sizes):
        rows, columns = ot.quantize(x, name), ot.quantize(x, name, 0, sizes)
        return rows.dequantize(), ot.gemm(rows, rows.mT), ot.grouped_gemm(columns.mT, columns, sizes)

    inputs = target.uneven(40, 37), target.ints([7, 30])
    assert_same(torch.compile(products, fullgraph=True, backend="aot_eager")(*inputs), products(*inputs))


@some_formats
@pytest.mark.parametrize("axis", [-1, -2])
def test_a_graph_replays_with_new_sizes_and_seeds(gpu_target, format, axis):
    x, sizes = gpu_target.uneven(1500, 1100), gpu_target.ints([700, 0, 800])
    seed, graph = gpu_target.ints([1], torch.int64), torch.cuda.CUDAGraph()
    ot.quantize(x, format, axis, sizes, seed=seed)
    with torch.cuda.graph(graph):
        q = ot.quantize(x, format, axis, sizes, seed=seed)
    for new in ([1, 1029, 300], [0, 0, 0]):
        sizes.copy_(gpu_target.ints(new))
        seed += 1
        x[sum(new) :] = math.nan
        graph.replay()
        with reference_backend():
            formats.assert_same_buffers(q, ot.quantize(x.cpu(), format, axis, sizes.cpu(), seed=seed.cpu()))


X, SIZES = torch.ones(4, 32), torch.tensor([1, 3])
NV, MX = ot.quantize(X, "nvfp4"), ot.quantize(X, "mxfp8")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.quantize(X[None], "nvfp4", 0), ValueError, "tensor scale"),
        (lambda: ot.quantize(X, "fp8_tensor", both_axes=True), ValueError, "both_axes"),
        (lambda: ot.Quantized(NV.data, NV.scales, "nvfp4"), TypeError, "tensor_scale"),
        (lambda: ot.Quantized(MX.data, MX.scales, "mxfp8", tensor_scale=X), ValueError, "two_level"),
        (lambda: ot.Quantized(MX.data, MX.scales, "mxfp8", odd=True), ValueError, "odd"),
        (lambda: ot.Quantized(MX.data, X[:, :1], "mxfp8"), TypeError, "scales.*uint8"),
        (lambda: ot.gemm(X.mT, MX), ValueError, "reduced axis"),
        (lambda: ot.grouped_gemm(NV, torch.ones(2, 32, 3), SIZES), ValueError, "cross groups"),
        (lambda: ot.linear(X, X, quantized_x=NV), ValueError, "each token"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
