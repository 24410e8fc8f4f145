import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import octavo.jax as oj
from octavo.formats import FORMATS, Format
from tests.jax.support import BF16, FP16, FP32, ints, to_torch, uneven
from tests.support import assert_sum

slow = pytest.mark.slow
SIZES = ints([0, 130, 1, 19])
PLAIN = ((1,), (0,))
NVFP4_TILES = Format("e2m1", (16, 16), "two_level")
PAIRS = [(name, name) for name in FORMATS] + [
    (None, None),
    (None, "mxfp4"),
    ("nvfp4", NVFP4_TILES),
    (NVFP4_TILES, None),
]
PAIRS += [("fp8_row", "fp8_tile"), ("fp8_block", "fp8_tensor")]


def _operand(x, format, axis, sizes=None):
    return x if format is None else oj.quantize(x, format, axis, sizes)


def _values(x):
    return x.dequantize(FP32) if isinstance(x, oj.Quantized) else x.astype(FP32)


def _check(target, run, exact, *inputs):
    """`run` returns a result and its operands, of which `exact` is the product in fp64."""

    def traced(*inputs):
        result, *operands = run(*inputs)
        return result, [*map(_values, operands)]

    result, operands = jax.jit(traced)(*inputs)
    operands = [np.asarray(x, np.float64) for x in operands]
    expected = exact(*operands), exact(*map(np.abs, operands))
    assert_sum(to_torch(result), *to_torch(expected), target.accumulation)


def _dense(target, formats, m=70, k=150, n=136, dtype=BF16):
    def run(x, w, bias):
        a, b = _operand(x, formats[0], 1), _operand(w, formats[1], 0)
        return oj.gemm(a, b, PLAIN, bias, fuse_bias=True), a, b, bias

    _check(
        target, run, lambda a, b, bias: a @ b + bias, uneven(m, k, dtype=dtype), uneven(k, n, dtype=dtype), uneven(n)
    )


def _spans(sizes):
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


def _ragged_m(target, formats, offset=None, tokens=170):
    held = range(4) if offset is None else range(offset, offset + 2)

    def run(x, w, bias, sizes, offset):
        a, b = _operand(x, formats[0], 1, sizes), _operand(w, formats[1], 1)
        return oj.grouped_gemm(a, b, sizes, bias=bias, group_offset=offset), a, b, bias

    def exact(a, b, bias):
        out = np.zeros((len(a), b.shape[2]))
        for local, rows in enumerate(_spans(SIZES)[held.start : held.stop]):
            out[rows] = a[rows] @ b[local] + bias[local]
        return out

    x = uneven(tokens, 144)
    x[SIZES.sum() :] = np.nan
    _check(target, run, exact, x, uneven(len(held), 144, 40), uneven(len(held), 40), SIZES, offset)


def _ragged_k(target, formats):
    def run(x, dy, sizes):
        a, b = _operand(x, formats[0], 0, sizes).mT, _operand(dy, formats[1], 0, sizes)
        return oj.grouped_gemm(a, b, sizes, out_dtype=FP32), a, b

    x, dy = uneven(170, 37), uneven(170, 140)
    x[SIZES.sum() :] = dy[SIZES.sum() :] = np.nan
    _check(target, run, lambda a, b: np.stack([a[:, rows] @ b[rows] for rows in _spans(SIZES)]), x, dy, SIZES)


@pytest.mark.parametrize("kind", [_dense, functools.partial(_ragged_m, offset=2), _ragged_k], ids=["dense", "m", "k"])
def test_products(target, kind):
    kind(target, ("fp8_block", "fp8_tile"))


@slow
@pytest.mark.parametrize("formats", PAIRS, ids=lambda pair: "-".join(getattr(f, "key", str(f)) for f in pair))
@pytest.mark.parametrize("kind", [_dense, _ragged_m, _ragged_k])
def test_products_in_any_format(target, kind, formats):
    kind(target, formats)


E5M2_ROWS, MX_TILES = Format("e5m2", (1, None), "fp32"), Format("e4m3", (128, 128), "e8m0")
NARROW = [(name, name) for name in ("fp8_tensor", "mxfp8", "nvfp4")]
NARROW += [(E5M2_ROWS, "fp8_row"), (None, "mxfp4"), ("fp8_row", MX_TILES), (NVFP4_TILES, None), (None, "fp8_tensor")]


@pytest.mark.parametrize("formats", NARROW, ids=lambda pair: "-".join(getattr(f, "key", str(f)) for f in pair))
@pytest.mark.parametrize("kind", [_dense, *(pytest.param(kind, marks=slow) for kind in (_ragged_m, _ragged_k))])
def test_other_gpus_multiply_in_narrow_types(xla_target, no_fp32_products, kind, formats):
    if (xla_target.device, kind, formats) == ("cpu", _ragged_k, (None, "mxfp4")):
        pytest.skip("XLA has no such product of BF16 on a CPU")
    kind(xla_target, formats)


def test_other_gpus_do_not_round_a_users_scales(xla_target):
    q = oj.Quantized(np.ones((2, 128), jnp.float8_e4m3fn), np.full((2, 1), 1.001, np.float32), "fp8_block")
    np.testing.assert_allclose(oj.gemm(q, q, ((1,), (1,)), out_dtype=FP32), 128 * 1.001**2, 1e-5)


@slow
@pytest.mark.parametrize("shape", [(0, 16, 8), (5, 0, 8), (5, 16, 0), (1, 1, 1), (3, 257, 129)])
@pytest.mark.parametrize("formats", [("fp8_block", "fp8_tile"), ("nvfp4", "nvfp4"), (None, "mxfp8")])
def test_any_size(target, formats, shape):
    _dense(target, formats, *shape, dtype=FP16 if formats[0] else BF16)


@slow
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_any_offset(target, offset):
    _ragged_m(target, ("fp8_tensor", "fp8_tensor"), offset)


LAYOUTS = [
    ("bmk,knb->bmn", (((2,), (0,)), ((0,), (2,))), ("fp8_block", "fp8_block"), (2, 0)),
    ("bmk,bnk->bmn", (((2,), (2,)), ((0,), (0,))), ("fp8_tile", "fp8_tile"), (2, 1)),
    ("bmk,kn->bmn", ((-1,), (0,)), ("nvfp4", NVFP4_TILES), (2, 1)),
    ("bkm,kjn->bmjn", ((1,), (0,)), ("fp8_tensor", "fp8_row"), (2, 0)),
    ("mjk,jkn->mn", ((1, 2), (0, 1)), ("mxfp8", None), (2, 0)),
    ("k,kn->n", ((0,), (0,)), ("fp8_tensor", "fp8_tensor"), (0, 0)),
    ("k,kn->n", ((0,), (0,)), ("fp8_block", "fp8_tile"), (0, 0)),
    ("mk,k->m", ((1,), (0,)), ("mxfp8", "nvfp4"), (1, 0)),
    ("kmb,nbk->bmn", (((0,), (2,)), ((2,), (1,))), (None, None), (0, 0)),
]


@pytest.mark.parametrize(
    "layout", [pytest.param(each, marks=[slow] * (i > 0), id=each[0]) for i, each in enumerate(LAYOUTS)]
)
def test_dimension_numbers(target, layout):
    formula, numbers, formats, axes = layout
    sizes = {"b": 2, "j": 3, "m": 20, "k": 133, "n": 9}

    def run(*pair):
        a, b = map(_operand, pair, formats, axes)
        return oj.gemm(a, b, numbers), a, b

    inputs = [uneven(*[sizes[letter] for letter in side]) for side in formula.split("->")[0].split(",")]
    _check(target, run, functools.partial(np.einsum, formula), *inputs)


def test_a_bias_is_added_before_rounding_only_if_fused():
    a, b, bias = np.array([[1, 1]], BF16), np.array([[256], [1]], BF16), np.array([-256], BF16)
    results = jax.jit(lambda: [oj.gemm(a, b, PLAIN, bias, fused) for fused in (True, False)])()
    assert [float(np.asarray(each)[0, 0]) for each in results] == [1, 0]


@slow
def test_other_sizes_than_an_operands_own_give_nan(target):
    def run(x, sizes, others):
        return oj.grouped_gemm(oj.quantize(x, "fp8_block", 0, sizes).mT, oj.quantize(x, "fp8_tile", 0, sizes), others)

    assert np.isnan(np.asarray(jax.jit(run)(uneven(20, 16), ints([5, 9]), ints([9, 5])), np.float32)).all()


@pytest.mark.parametrize("kind", ["dense", pytest.param("m", marks=slow), pytest.param("k", marks=slow)])
def test_arrays_get_gradients(kind):
    group = np.repeat(np.arange(3), [5, 0, 12])
    rows, sizes = np.pad(np.eye(3, dtype=np.float32)[group], ((0, 3), (0, 0))), ints([5, 0, 12])
    einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
    ours, theirs, shapes = {
        "dense": (
            lambda a, b, bias: oj.gemm(a, b, (((2,), (2,)), ((0,), (0,))), bias, True),
            lambda a, b, bias: einsum("gmk,gnk->gmn", a, b) + bias,
            [(2, 5, 8), (2, 6, 8), (6,)],
        ),
        "m": (
            lambda a, b, bias: oj.grouped_gemm(a, b, sizes, bias=bias),
            lambda a, b, bias: einsum("te,tk,ekn->tn", rows, a, b) + einsum("te,en->tn", rows, bias),
            [(20, 8), (3, 8, 6), (3, 6)],
        ),
        "k": (
            lambda a, b, bias: oj.grouped_gemm(a, b, sizes, bias=bias),
            lambda a, b, bias: einsum("te,mt,tn->emn", rows, a, b) + bias,
            [(8, 20), (20, 6), (6,)],
        ),
    }[kind]
    both = jax.jit(lambda *x: [jax.grad(lambda x, f=f: jnp.sin(f(*x)).sum())(x) for f in (ours, theirs)])
    for actual, expected in zip(*both(*[uneven(*shape, dtype=FP32) for shape in shapes]), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


X, W = np.ones((4, 8), BF16), np.ones((2, 8, 3), BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oj.gemm(X, X, PLAIN), ValueError, "must agree"),
        (lambda: oj.gemm(X, X, (1, 1)), TypeError, "dimension_numbers must be"),
        (lambda: oj.gemm(X, X, ((1.5,), (1,))), TypeError, "dimension_numbers must be"),
        (lambda: oj.gemm(X, X, ((2,), (1,))), ValueError, "distinct axes"),
        (lambda: oj.gemm(X, W[0], PLAIN, X[0]), ValueError, "bias must have shape"),
        (lambda: oj.gemm(X, oj.quantize(W[0]), PLAIN), ValueError, "rhs's blocks must lie along a contracted axis"),
        (lambda: oj.grouped_gemm(X, W, ints([1, 1, 1])), ValueError, "group_sizes must have shape"),
        (lambda: oj.grouped_gemm(oj.quantize(X, "fp8_tile"), W, ints([1, 1])), ValueError, "must not cross groups"),
        (lambda: oj.grouped_gemm(X.T, oj.quantize(X, axis=0), ints([1, 1])), ValueError, "with group_sizes"),
        (lambda: oj.grouped_gemm(X.T, X, ints([1, 1]), group_offset=1), ValueError, "group_offset needs"),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
