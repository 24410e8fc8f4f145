"""Inputs on which other libraries have failed. Tests share shapes where they can, since compiling takes their time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

import octavo.jax as oj
from octavo import Recipe
from octavo.recipes import RECIPES
from tests.jax.support import BF16, FP32, ints, to_torch, uneven
from tests.support import assert_near, assert_same, assert_sum, oracle

pytestmark = pytest.mark.usefixtures("dirty")
slow = pytest.mark.slow
PLAIN = ((1,), (0,))


@functools.cache
def _program(layer, _target, **options):
    def run(dy, *inputs):
        y, pull = jax.vjp(functools.partial(layer, **options), *inputs)
        return y, *(each for each in pull(dy) if each.dtype != jax.dtypes.float0)

    return jax.jit(run)


def _in_recipe(x, kernel, sizes, bias, recipe):
    state = oj.DelayedState.create(recipe, len(kernel)) if recipe.delayed else None
    key = jax.random.key(0) if recipe.stochastic_rounding else None
    return oj.grouped_dense(x, kernel, sizes, bias, recipe=recipe, state=state, key=key)


def _grouped(target, sizes, x, dy, kernel=None, recipe="fp8_block"):
    """Return y, dx and the gradients of kernel and bias, for five groups in 256 rows of 128 to 64."""
    kernel = np.ones((5, 128, 64), BF16) if kernel is None else kernel
    return to_torch(
        _program(_in_recipe, target, recipe=RECIPES[recipe])(dy, x, kernel, ints(sizes), np.zeros((5, 64), BF16))
    )


def _small_integers(*shape):
    """Values that the default recipe holds exactly, and so do sums of them."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(BF16)


def _assert_exact(target, sizes):
    x, kernel, dy = inputs = _small_integers(256, 128), _small_integers(5, 128, 64), _small_integers(256, 64)
    results = _grouped(target, sizes, x, dy, kernel)
    x, kernel, dy = (each.double() for each in to_torch(inputs))
    pairs = (x, kernel), (dy, kernel.mT), (x.T, dy), (x.new_ones(1, 256), dy)
    for result, pair in zip(results, pairs, strict=True):
        assert_same(result.double(), oracle.product(*pair, sizes)[0].squeeze(1))


def test_idle_experts_get_gradients_of_exactly_zero(target):
    _assert_exact(target, [0, 37, 0, 91, 0])


def test_one_program_follows_an_empty_group_that_moves(target):
    for shift in range(5):
        _assert_exact(target, np.roll([64, 0, 8, 56, 127], shift).tolist())


def test_rows_past_the_last_group_are_zero_every_time(target):
    for _ in range(3):
        _assert_exact(target, [50, 70, 0, 0, 0])


def _assert_padding_is_unread(target, recipe):
    x, dy, results = uneven(256, 128), uneven(256, 64), []
    for padding in (0, np.nan):
        x[120:] = dy[120:] = padding
        results.append(_grouped(target, [50, 70, 0, 0, 0], x.copy(), dy.copy(), recipe=recipe))
    assert_same(*results)


def test_nan_in_the_padding_changes_no_bit(target):
    _assert_padding_is_unread(target, "fp8_block")


@slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "fp8_block"])
def test_nan_in_the_padding_changes_no_bit_in_other_recipes(hopper_target, recipe):
    _assert_padding_is_unread(hopper_target, recipe)


def test_zeros_in_x_the_kernel_or_dy_come_back_as_zeros(target):
    x, kernel, dy = uneven(256, 128), uneven(5, 128, 64), uneven(256, 64)
    x[3] = kernel[1] = dy[200:] = 0
    y, dx, dkernel, _ = _grouped(target, [100, 100, 56, 0, 0], x, dy, kernel)
    assert all(each.isfinite().all() and each.any() for each in (y, dx, dkernel))
    assert not any(each.any() for each in (y[3], y[100:200], dx[100:], dkernel[2]))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_an_infinity_reaches_what_depends_on_it(target, value):
    for column in (0, 31, 77, 127):
        x = np.ones((256, 128), BF16)
        x[130, column] = value
        y, _, dkernel, _ = _grouped(target, [100, 100, 56, 0, 0], x, np.ones((256, 64), BF16))
        assert not y[130].isfinite().any() and not dkernel[1, column].isfinite().any()
        assert y[:130].isfinite().all() and dkernel[::2].isfinite().all()


def _experts(target, ids):
    """Return y, dx and the gradients of the routing weights and of both kernels, for 8 tokens and 3 experts."""
    x, kernels = _small_integers(8, 64), (_small_integers(3, 64, 32), _small_integers(3, 16, 64))
    return to_torch(_program(oj.moe, target)(x, x, ints(ids), np.full((8, 2), 0.3, FP32), *kernels))


@slow
def test_tokens_that_all_go_elsewhere_give_zeros(target):
    y, *gradients = _experts(target, [[3, 7]] * 8)
    assert y.shape == (8, 64) and not any(each.any() for each in (y, *gradients))


@slow
def test_a_skipped_slot_adds_nothing_and_gets_no_gradient(target):
    y, dx, dweights, *_ = _experts(target, [[0, -1], [-1, -1], [2, 1]] + [[1, 0]] * 5)
    assert y[0].any() and dweights[0, 0] and dweights[2].all()
    assert not any(each.any() for each in (y[1], dx[1], dweights[0, 1], dweights[1]))


@slow
def test_experts_give_the_same_bits_on_every_run(target):
    first, *others = (_experts(target, [[0, 1], [1, 1], [2, 0], [1, 2]] * 2) for _ in range(4))
    assert_same(others, [first] * 3)


@slow
def test_a_tokens_experts_are_summed_in_fp32_and_rounded_once(target):
    # Each expert gives its weight. Added in BF16, 256 would swallow the ones.
    x, weights = np.eye(8, 64, dtype=BF16), np.tile(np.float32([256, 1, 1, 1, 1, 1, 1, 2]), (8, 1))
    gate_up, down = np.full((8, 64, 2, 16), [[32], [1 / 32]], BF16), np.full((8, 16, 64), 1 / 16, BF16)
    y = jax.jit(lambda *inputs: oj.moe(*inputs))(x, ints([range(8)] * 8), weights, gate_up, down)
    assert (np.asarray(y, FP32) == 264).all()


def _assert_product(target, x, kernel, formats=("fp8_block", "fp8_tile"), sizes=None):
    def run(x, kernel):
        a, b = oj.quantize(x, formats[0]), oj.quantize(kernel, formats[1], -2)
        y = oj.gemm(a, b, PLAIN) if sizes is None else oj.grouped_gemm(a, b, ints(sizes))
        return y, a.dequantize(FP32), b.dequantize(FP32)

    y, a, b = to_torch(jax.jit(run)(x, kernel))
    assert_sum(y, *oracle.product(a.double(), b.double(), sizes), target.accumulation)


@slow
def test_the_padding_of_scales_never_reaches_a_result(hopper_target):
    _assert_product(hopper_target, uneven(64, 96), uneven(2, 96, 96), ("mxfp8", "mxfp8"), [40, 24])


@slow
def test_a_buffer_may_be_shorter_than_a_tile(hopper_target):
    _assert_product(hopper_target, uneven(16, 256), uneven(4, 256, 256), sizes=[0, 1, 5, 8])


@slow
def test_rows_need_no_alignment(hopper_target):
    _assert_product(hopper_target, uneven(8, 1025), uneven(4, 1025, 24), sizes=[2] * 4)


@slow
def test_rows_and_widths_need_not_fill_their_blocks(hopper_target):
    rows, inner, width = (5743, 712, 896) if hopper_target.device == "cuda" else (7, 200, 136)
    _assert_product(hopper_target, uneven(rows, inner), uneven(inner, width))


@slow
def test_an_array_may_have_any_layout_on_its_device(hopper_target):
    x, sharding = uneven(24, 40), jax.sharding.SingleDeviceSharding(jax.devices(hopper_target.device)[0])
    by_columns = jax.device_put(x, Format(Layout((1, 0)), sharding))
    assert_same(*to_torch([jax.jit(lambda x: oj.quantize(x).data)(each).view(np.uint8) for each in (by_columns, x)]))


@slow
def test_nvfp4_takes_blocks_and_experts_that_are_zero_or_vanish(target):
    x = np.full((3, 16, 64), 1e-3, FP32)
    x[0, 0, :16], x[1], x[2, :, :16], x[2, :, 16:] = 0, 0, 1e4, 1e-4
    values = jax.jit(lambda x: oj.quantize(x, "nvfp4").dequantize())(x)
    np.testing.assert_allclose(values, np.where(x == np.float32(1e-4), 0, x), rtol=1e-5, equal_nan=False)


def test_the_extreme_e8m0_scales_are_tiny_and_nan():
    q = oj.Quantized(np.ones((2, 1), jnp.float8_e4m3fn), np.uint8([[0], [255]]), "mxfp8")
    tiny, nan = np.asarray(jax.jit(lambda q: q.dequantize(FP32))(q))[:, 0]
    # XLA flushes subnormal values on a CPU.
    assert tiny in (2.0**-127, 0) and np.isnan(nan)


def _sum_of(length, value, scale):
    """Return the products of E4M3 ones and `value`, whose tiles have `scale`."""
    blocks = length // 128
    a = oj.Quantized(np.ones((8, length), jnp.float8_e4m3fn), np.ones((8, blocks), FP32), "fp8_block")
    b = oj.Quantized(np.full((length, 8), value, jnp.float8_e4m3fn), np.full((blocks, 1), scale, FP32), "fp8_tile", 0)
    return np.asarray(jax.jit(lambda a, b: oj.gemm(a, b, PLAIN, out_dtype=FP32))(a, b))


@slow
def test_scales_that_are_no_power_of_two_are_used_as_they_are(target):
    np.testing.assert_allclose(_sum_of(256, 1, 0.3), 256 * 0.3, rtol=1e-5)


@slow
def test_a_long_sum_keeps_its_low_bits(target):
    assert (_sum_of(16384, 1.125, 1) == 18432).all()


@slow
def test_both_layouts_under_one_scale_have_the_same_bytes(hopper_target):
    def run(x):
        return [oj.quantize(x, "fp8_tensor", axis).data.view(np.uint8) for axis in (0, 1)]

    assert_same(*to_torch(jax.jit(run)(uneven(136, 144))))


@slow
def test_a_norm_and_its_layer_give_the_same_gradients_when_recomputed(hopper_target):
    inputs, layer = (
        (uneven(16, 256), uneven(256, 16), uneven(256)),
        functools.partial(oj.layernorm_dense, norm_type="rmsnorm"),
    )
    dy = uneven(16, 16)
    plain, again = (
        dict(enumerate(to_torch(_program(f, hopper_target)(dy, *inputs)))) for f in (layer, jax.checkpoint(layer))
    )
    assert_near(again, plain, 1e-2, 4e-2)


@slow
def test_a_rows_bits_do_not_depend_on_its_batch(target):
    x, kernel = uneven(129, 256), uneven(256, 16)
    layer = jax.jit(functools.partial(oj.dense, recipe=Recipe(batch_invariant=True)))
    assert_same(*to_torch([np.asarray(layer(x[:rows], kernel))[0] for rows in (1, 129)]))


@slow
def test_a_frozen_quantised_kernel_passes_the_gradient_on(target):
    x, kernel = _small_integers(8, 144), _small_integers(144, 16)

    def gradient(x, kernel):
        frozen = oj.quantize(kernel, "fp8_tile", 0)
        return jax.grad(lambda x: oj.gemm(x, frozen, PLAIN).sum())(x)

    assert (np.asarray(jax.jit(gradient)(x, kernel)) == kernel.astype(FP32).sum(1)).all()


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_data_and_scales_alone_restore_every_byte(name):
    def run(x):
        q = oj.quantize(x, name)
        return q, oj.Quantized(q.data, q.scales, name, dtype=FP32, tensor_scale=q.tensor_scale)

    x = uneven(3, 64, dtype=FP32)
    x[0, 0] = 225
    assert_same(*(to_torch(jax.tree.leaves(q)) for q in jax.jit(run)(x)))


@slow
def test_the_rows_of_experts_that_are_held_elsewhere_are_zero(hopper_target):
    x, kernel = _small_integers(256, 16), _small_integers(16, 16, 16)
    y, dx, _ = to_torch(
        _program(oj.grouped_dense, hopper_target, group_offset=16)(x, x, kernel, np.full(64, 4, np.int32))
    )
    x, kernel = (each.double() for each in to_torch((x, kernel)))
    for result, matrices in ((y, kernel), (dx, kernel.mT)):
        assert_same(result[64:128].double(), (x[64:128].view(16, 4, 16) @ matrices).flatten(0, 1))
        assert not result[:64].any() and not result[128:].any()
