import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree

import octavo.torch as ot
from octavo import Format
from octavo.torch.ops.quantize import reference
from tests.support import BF16, E4M3, FLOATS, FP32, assert_same, oracle, views

formats = pytest.mark.parametrize("format", ["fp8_block", "fp8_tile"])


def check(x, format, axis=-1):
    q = ot.quantize(x, format, axis)
    codes, scales, _ = oracle.quantize(x.movedim(axis, -1), format)
    assert (q.shape, q.dtype, q.format, q.data.dtype) == (x.shape, x.dtype, Format.named(format), E4M3)
    assert_same(q.data.view(torch.uint8), codes.movedim(-1, axis))
    torch.testing.assert_close(q.scales.cpu(), scales.movedim(-1, axis), rtol=0, atol=0, equal_nan=True)
    return q


@formats
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize("shape", [(256, 128), (1, 1), (7, 129), (131, 300), (2, 3, 130, 20), (0, 5), (2, 5, 0)])
def test_matches_the_oracle(target, dirty, format, axis, shape):
    x = target.uneven(*shape)
    assert_same(check(x, format, axis).dequantize(torch.float64), oracle.values(x, format, axis))


@formats
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_dtype_and_strides(target, format, axis, dtype):
    x = target.uneven(130, 136, dtype=dtype)
    for view in (x, *views(x), x[:1].expand(130, -1), x[:, :70]):
        check(view, format, axis)


def test_vectors_and_leading_axes(target):
    x = target.uneven(130, 3, 5)
    check(x, "fp8_block", 0)
    check(x.permute(1, 2, 0), "fp8_block")
    assert_same(ot.quantize(x[:, 0, 0]).dequantize(), ot.quantize(x, axis=0).dequantize()[:, 0, 0])


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_finite_16_bit_value_sets_its_scale(target, dtype, axis):
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    x = (bits.int() << 16 | 1).view(FP32) if dtype == FP32 else bits.view(dtype)
    x = x[x.isfinite()].view(-1, 128)
    # Each binade as it is, and again with 1.75, the largest value that keeps the lower scale, as its amax.
    x = torch.cat([x, x * (torch.arange(128) <= 96)]).to(target.device)
    check(x if axis == -1 else x.mT.contiguous(), "fp8_block", axis)


def test_ties_round_to_even_once(target):
    ties = ((oracle.VALUES[1:] + oracle.VALUES[:-1]) / 2).float()
    x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), -ties])
    x = F.pad(x, (0, 1), value=448.0)
    q = check(x.to(target.device), "fp8_block")
    assert_same(reference.emulate(x, q.format), q.dequantize())


@formats
def test_zeros_come_back_with_scale_one(target, format):
    q = check(torch.zeros(32, 256, dtype=BF16, device=target.device), format)
    assert (q.scales == 1).all() and not q.dequantize().any()


@formats
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize("special", [math.nan, -math.nan, math.inf, -math.inf])
def test_a_non_finite_value_spoils_its_block_alone(target, format, axis, special):
    x = torch.ones(130, 130, dtype=BF16, device=target.device)
    x[:128, :128].fill_diagonal_(special)
    assert check(x, format, axis).dequantize()[128:, 128:].isfinite().all()
    x[1:128, :128] = 1
    assert check(x, format, axis).dequantize()[0, 0].isnan()


@formats
def test_matches_transformer_engine(target, te_vectors, format):
    q = ot.quantize(te_vectors["quantize/x"].to(target.device), format)
    assert_same(q.dequantize(FP32), te_vectors[f"quantize/{format}"])


@formats
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    ("sizes", "rows"), [([0, 37, 0, 131, 0], 168), ([128, 1, 129], 400), ([0, 0], 9), ([0], 0), ([], 3)]
)
def test_blocks_restart_at_groups_and_ignore_spare_rows(target, dirty, format, axis, sizes, rows):
    x = target.uneven(rows, 137)
    x[sum(sizes) :] = math.nan
    group_sizes = target.ints(sizes, torch.int64)
    q = ot.quantize(x, format, axis, group_sizes)
    group_sizes.zero_()
    expected = oracle.values(x, format, axis, sizes)
    assert q.shape == x.shape and q.scales.isfinite().all()
    assert_same(q.dequantize(torch.float64), expected)
    assert_same(q.mT.dequantize(torch.float64), expected.mT)


@formats
def test_blocked_layout(target, dirty, format):
    x = target.uneven(300, 130)
    q = ot.quantize(x, format, 0, target.ints([130, 0, 20]))
    for block, rows in enumerate([x[:128], x[128:130], x[130:150], x[:0], x[:0]]):
        codes, scales, _ = oracle.quantize(F.pad(rows.mT, (0, 128 - len(rows))), format)
        assert_same((q.data[block].view(torch.uint8), q.scales[block]), (codes, scales[:, 0]))


def test_rows_are_padded_with_zeros(target, dirty):
    data = ot.quantize(target.uneven(5, 21)).data
    assert data.stride() == (32, 1)
    assert not data.view(torch.uint8).as_strided((5, 32), (32, 1))[:, 21:].any()


@pytest.mark.parametrize("axis", [-1, -2])
def test_second_copy_is_the_same_bytes_transposed(target, dirty, axis):
    x = target.uneven(2, 200, 140)
    q = ot.quantize(x, "fp8_tile", axis, both_axes=True)
    codes = oracle.quantize(x.movedim(axis, -1), "fp8_tile")[0]
    assert_same(q.data.view(torch.uint8).movedim(axis, -1), codes)
    assert_same(q.across.view(torch.uint8), F.pad(codes, (0, 0, 0, 256 - codes.shape[1])).unflatten(1, (2, 128)).mT)


def test_quantized_is_a_pytree_without_gradients():
    x = torch.randn(10, 200, requires_grad=True)
    for q in (ot.quantize(x), ot.quantize(x, "fp8_tile", 0, torch.tensor([4, 6])).mT):
        assert not any(leaf.requires_grad for leaf in _pytree.tree_leaves(q))
        assert_same(_pytree.tree_map(torch.clone, q).dequantize(), q.dequantize())


def test_users_own_scales_are_used_as_they_are():
    q = ot.Quantized(torch.ones(130, 256).to(E4M3), torch.full((2, 2), 0.3), "fp8_tile")
    assert_same(q.dequantize(FP32), torch.full((130, 256), 0.3))


X = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ot.quantize([1.0]), TypeError, "x must be a tensor"),
        (lambda: ot.quantize(X.double()), TypeError, "x.*float64"),
        (lambda: ot.quantize(X.to_sparse()), TypeError, "dense"),
        (lambda: ot.quantize(X[0, 0]), ValueError, "x must have shape"),
        (lambda: ot.quantize(X[0, :1].expand(2**31)), ValueError, "at most"),
        (lambda: ot.quantize(X, axis=2), ValueError, "axis"),
        (lambda: ot.quantize(X[0], "fp8_tile"), ValueError, "tiles"),
        (lambda: ot.quantize(X[None], "fp8_tile", 0), ValueError, "tiles"),
        (lambda: ot.quantize(X, both_axes=True), ValueError, "both_axes"),
        (lambda: ot.quantize(X, group_sizes=[4]), TypeError, "group_sizes"),
        (lambda: ot.quantize(X, group_sizes=torch.tensor([4.0])), TypeError, "group_sizes"),
        (lambda: ot.quantize(X, group_sizes=torch.tensor([3, 2])), ValueError, "4 rows, got 5"),
        (lambda: ot.quantize(X, group_sizes=torch.tensor([3, -1])), ValueError, "negative"),
        (lambda: ot.quantize(X, group_sizes=torch.zeros(4097).int()), ValueError, "4096"),
        (lambda: ot.quantize(X[None], group_sizes=torch.tensor([1])), ValueError, r"\[T, C\]"),
        (lambda: ot.Quantized(X, X[:, :1], "fp8_block"), TypeError, "data"),
        (lambda: ot.Quantized(X.to(E4M3), X[:, :1].half(), "fp8_block"), TypeError, "scales"),
        (lambda: ot.Quantized(X.to(E4M3), X[:, :1], "fp8_tile"), ValueError, r"scales must have shape \[1, 1\]"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
