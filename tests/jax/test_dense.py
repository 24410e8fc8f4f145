import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import octavo.jax as oj
import octavo.torch as ot
from octavo import Delayed, Recipe
from octavo.hopper import gemm, tiles
from octavo.recipes import RECIPES
from tests import support
from tests.jax.support import BF16, FP16, FP32, assert_like_pytorch, ints, seed_of, step, to_torch, uneven

slow = pytest.mark.slow
SIZES = ints([0, 130, 1, 19])
KEY = 5
OTHERS = {
    "none": None,
    "plain_wgrad": Recipe(wgrad=None),
    "hadamard": Recipe(hadamard=True),
    "invariant": Recipe(fprop=None, batch_invariant=True),
    "fast": Recipe(fast_accumulation=True),
}
STATELESS = {name: recipe for name, recipe in (RECIPES | OTHERS).items() if name != "fp8_delayed"}


def _inputs(grouped, tokens=170, inner=128, width=136, dtype=BF16, master=BF16):
    stack = (len(SIZES),) * grouped
    x, dy = uneven(tokens, inner, dtype=dtype), uneven(tokens, width, dtype=dtype)
    inputs = {"x": x, "kernel": uneven(*stack, inner, width, dtype=master), "bias": uneven(*stack, width, dtype=master)}
    if grouped:
        x[SIZES.sum() :] = dy[SIZES.sum() :] = np.nan
        inputs["group_sizes"] = SIZES
    return inputs, dy


def _ours(x, kernel, bias=None, group_sizes=None, **options):
    if group_sizes is None:
        return oj.dense(x, kernel, bias, **options)
    return oj.grouped_dense(x, kernel, group_sizes, bias, **options)


def _theirs(x, kernel, bias=None, group_sizes=None, **options):
    # PyTorch takes a wider kernel only under autocast.
    with torch.autocast("cpu", x.dtype, enabled=x.dtype != kernel.dtype):
        if group_sizes is None:
            return ot.linear(x, kernel.mT, bias, **options)
        return ot.grouped_linear(x, kernel.mT, group_sizes, bias, **options)


def _check(monkeypatch, recipe, inputs, dy):
    key = jax.random.key(KEY) if recipe and recipe.stochastic_rounding else None
    if key is not None:
        monkeypatch.setattr(torch, "randint", lambda *_, **__: seed_of(key))
    ours, theirs = functools.partial(_ours, recipe=recipe, key=key), functools.partial(_theirs, recipe=recipe)
    assert_like_pytorch(ours, theirs, inputs, dy)


def test_agrees_with_pytorch(target, monkeypatch):
    _check(monkeypatch, RECIPES["fp8_block"], *_inputs(True))


@slow
@pytest.mark.parametrize(("name", "grouped"), [("fp8_block", False), ("fp8_block", True), ("fp8_row", False)])
def test_other_gpus_run_a_layer_in_narrow_types(xla_target, no_fp32_products, monkeypatch, name, grouped):
    # A bias's gradient is not quantised.
    inputs, dy = _inputs(grouped)
    _check(monkeypatch, RECIPES[name], {key: x for key, x in inputs.items() if key != "bias"}, dy)


@slow
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", STATELESS)
def test_agrees_with_pytorch_in_any_recipe(target, monkeypatch, name, grouped):
    _check(monkeypatch, STATELESS[name], *_inputs(grouped, inner=192))


@slow
@pytest.mark.parametrize("name", ["fp8_block", "fp8_row"])
@pytest.mark.parametrize(
    "case",
    [
        (False, 1, 7, 5),
        (False, 0, 8, 8),
        (False, 3, 0, 8),
        (True, 150, 133, 0),
        (True, 151, 133, 61, FP16, FP16),
        (False, 256, 320, 392, BF16, FP32),
        (True, 300, 64, 40, FP32, FP32),
    ],
    ids=str,
)
def test_any_size_and_dtype(target, monkeypatch, name, case):
    _check(monkeypatch, RECIPES[name], *_inputs(*case))


@slow
@pytest.mark.parametrize("name", [name for name in RECIPES if name in STATELESS])
def test_every_recipe_takes_one_row_of_a_width_that_fills_no_block(hopper_target, monkeypatch, name):
    _check(monkeypatch, RECIPES[name], *_inputs(False, 1, 96, 64))


@pytest.mark.parametrize("master", [BF16, FP32])
@pytest.mark.parametrize(
    ("tile", "grouped"), [(tiles.WIDE, False), (tiles.WIDE, True), (tiles.SQUARE, True), (tiles.NARROW, False)]
)
def test_every_tile_writes_the_kernels_gradient_transposed(slow_hopper_target, monkeypatch, tile, grouped, master):
    epilogue, writings = gemm.store_epilogue, set()
    monkeypatch.setattr(tiles, "choose", lambda *_: tile)
    monkeypatch.setattr(gemm, "store_epilogue", lambda *choice: writings.add(choice[1]) or epilogue(*choice))
    _check(monkeypatch, RECIPES["fp8_block"], *_inputs(grouped, inner=328, width=192, master=master))
    assert "TRANSPOSED" in writings


@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=slow)])
def test_delayed_scaling_follows_pytorchs(target, grouped):
    recipe, groups = RECIPES["fp8_delayed"].replace(delayed=Delayed(2, 1)), len(SIZES) if grouped else 1
    ours, theirs = oj.DelayedState.create(recipe, groups), ot.DelayedState(recipe, groups)

    @jax.jit
    def train(inputs, dy, state):
        y, pull = jax.vjp(lambda x, state: _ours(**inputs | {"x": x}, recipe=recipe, state=state), inputs["x"], state)
        dx, observed = pull(dy)
        return {"y": y, "x": dx}, state.update(observed)

    for _ in range(3):
        inputs, dy = _inputs(grouped, inner=24, width=16)
        actual, ours = train(inputs, dy, ours)
        with support.reference_backend():
            wanted = support.step(functools.partial(_theirs, recipe=recipe, state=theirs), *to_torch((inputs, dy)))
        support.assert_near(to_torch(actual), {name: wanted[name] for name in actual}, 3e-3, 1e-2)
        support.assert_same(to_torch((ours.factors, ours.history)), (theirs.factors, theirs.history))


@slow
def test_an_offset_leaves_other_groups_zero(target):
    inputs, dy = _inputs(True, inner=24, width=16)
    whole = step(_ours, inputs, dy)
    held = inputs | {"kernel": inputs["kernel"][2:], "bias": inputs["bias"][2:], "group_offset": ints(2)}
    whole["y"][:130] = whole["x"][:130] = 0
    support.assert_same(step(_ours, held, dy), whole | {name: whole[name][2:] for name in ("kernel", "bias")})


def _kept(function, *inputs):
    residuals = jax.eval_shape(lambda *inputs: jax.tree.leaves(jax.vjp(function, *inputs)[1]), *inputs)
    return sum(leaf.size * leaf.dtype.itemsize for leaf in residuals)


def test_keeps_a_quantised_x_and_only_for_the_kernels_gradient():
    x, kernel = np.ones((1024, 256), BF16), np.ones((256, 8), BF16)
    assert x.size < _kept(oj.dense, x, kernel) - kernel.nbytes < 1.01 * x.size
    assert _kept(lambda x: oj.dense(x, kernel), x) <= kernel.nbytes


def test_no_temporary_grows_with_the_number_of_experts():
    shapes = [(4096, 256), BF16], [(64, 256, 256), BF16], [(64,), jnp.int32]
    x, kernel, sizes = (jax.ShapeDtypeStruct(*each) for each in shapes)
    gradient = jax.grad(lambda *inputs: jnp.square(oj.grouped_dense(*inputs)).sum(), (0, 1))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = jax.jit(gradient).lower(x, kernel, sizes).compile().memory_analysis()
    # One copy of x for each expert would be 128 MiB in BF16.
    assert memory.temp_size_in_bytes < 4 * 4 * (x.size + kernel.size)


X, W = np.ones((4, 8), BF16), np.ones((2, 8, 3), BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oj.dense(X, X), ValueError, "kernel must have shape"),
        (lambda: oj.dense(X, W[0], X[0]), ValueError, "bias must have shape"),
        (lambda: oj.dense(X, W[0], recipe="fp7"), ValueError, "recipe must be one of"),
        (lambda: oj.dense(X, W[0], recipe="fp8_delayed"), TypeError, "state must be a DelayedState"),
        (lambda: oj.dense(X, W[0], state=oj.DelayedState.create()), ValueError, "state needs a recipe"),
        (lambda: oj.dense(X, W[0], key=jax.random.key(0)), ValueError, "key needs a recipe"),
        (lambda: jax.vjp(lambda x: oj.dense(x, W[0], recipe="nvfp4"), X), ValueError, "key must be a PRNG key"),
        (lambda: oj.grouped_dense(X, W, ints([4])), ValueError, "group_sizes must have shape"),
        (lambda: oj.grouped_dense(X, W, ints([4, 1])), ValueError, "sum to at most 4"),
        (lambda: oj.grouped_dense(X, W, ints([4]), group_offset=0.5), TypeError, "group_offset must be"),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
