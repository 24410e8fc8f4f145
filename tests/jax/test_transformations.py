"""The ops under JAX's transformations, and without PyTorch."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.support import FP32, ints, to_torch, uneven
from tests.support import assert_near, assert_same

slow = pytest.mark.slow
SIZES, IDS = ints([5, 0, 9]), ints([[0, 2], [1, -1]] * 8)
# Each takes x [16, 16] and a kernel of this shape.
LAYERS = {
    "dense": (oj.dense, (16, 16)),
    "grouped_dense": (lambda x, kernel: oj.grouped_dense(x, kernel, SIZES, recipe="fp8_tensor"), (3, 16, 16)),
    "moe": (lambda x, kernel: oj.moe(x, IDS, x[:, :2], kernel, kernel[:, :8]), (3, 16, 16)),
    "gemm": (lambda x, kernel: oj.gemm(x, oj.quantize(kernel, "mxfp8", 0), ((1,), (0,))), (16, 16)),
}


def _gradients(layer):
    return jax.grad(lambda *inputs: jnp.square(layer(*inputs).astype(FP32)).sum(), (0, 1))


def _assert_near(actual, expected):
    assert_near(*(dict(enumerate(to_torch(each))) for each in (actual, expected)), 1e-2, 4e-2)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "dense")) for name in LAYERS])
def test_vmap_scan_and_checkpoint_change_nothing(target, name):
    layer, shape = LAYERS[name]
    x, kernel = uneven(2, 16, 16), uneven(2, *shape)
    mapped = jax.jit(_gradients(jax.vmap(layer)))(x, kernel)
    scanned = jax.jit(_gradients(lambda *inputs: lax.map(lambda each: jax.checkpoint(layer)(*each), inputs)))(x, kernel)
    assert np.asarray(mapped[0]).any()
    _assert_near(mapped, scanned)


@slow
def test_eager_and_nested_maps_over_some_arguments(target):
    x, kernel = uneven(2, 16, 16), uneven(16, 3, 16)
    nested = jax.vmap(jax.vmap(oj.dense, (None, 1)), (0, None))(x, kernel)
    with jax.disable_jit():
        _assert_near([nested[1, 2]], [oj.dense(x[1], kernel[:, 2])])


@slow
def test_vmap_over_group_sizes(target):
    x, sizes = uneven(16, 16), ints([[5, 0, 9], [1, 12, 3]])
    q = jax.jit(jax.vmap(lambda sizes: oj.quantize(x, "fp8_tile", 0, sizes)))(sizes)
    assert q.shape == (2, 16, 16)
    assert (q.dequantize()[1] == oj.quantize(x, "fp8_tile", 0, sizes[1]).dequantize()).all()


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_64_bit_mode_changes_nothing(target, name):
    layer, shape = LAYERS[name]
    inputs = uneven(16, 16), uneven(*shape)
    with jax.enable_x64():
        wide = jax.jit(_gradients(layer))(*inputs)
    _assert_near(wide, jax.jit(_gradients(layer))(*inputs))


@pytest.mark.parametrize("name", ["dense", pytest.param("moe", marks=slow)])
def test_a_state_that_a_vmap_shares_gets_the_largest_amaxes(name):
    x, kernel = uneven(4, 16, 16), uneven(3, 16, 16)
    state = oj.DelayedState.create() if name == "dense" else (oj.DelayedState.create(num_groups=3),) * 2

    def loss(state, x):
        if name == "dense":
            return oj.dense(x, kernel[0], recipe="fp8_delayed", state=state).sum()
        return oj.moe(x, IDS, x[:, :2], kernel, kernel[:, :8], recipe="fp8_delayed", state=state).sum()

    @jax.jit
    def run(state, x):
        states = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(x)), state)
        shared = jax.grad(lambda state: jax.vmap(loss, (None, 0))(state, x).sum())(state)
        return shared, jax.tree.map(lambda leaf: leaf.max(0), jax.vmap(jax.grad(loss))(states, x))

    shared, largest = (to_torch(jax.tree.leaves(each)[::2]) for each in run(state, x))
    assert largest[0].all()
    assert_same(shared, largest)


@pytest.mark.parametrize("kind", [None, "explicit", "auto"])
def test_a_second_derivative_is_refused(kind):
    def gradient(x, kernel):
        return jnp.sin(jax.grad(lambda x: jnp.sin(oj.dense(x, kernel, recipe="fp8_tensor")).sum())(x)).sum()

    inputs = [uneven(16, 16)] * 2
    if kind:
        inputs = [meshes.put(meshes.mesh(kind, 2, 2), x, spec) for x, spec in zip(inputs, ("d", "- m"), strict=True)]
    with pytest.raises(NotImplementedError, match="no second derivative"):
        jax.jit(jax.grad(gradient)).trace(*inputs)


@pytest.mark.parametrize("kind", [None, pytest.param("explicit", marks=slow)])
def test_a_second_derivative_of_unquantised_dense_is_right(kind):
    def penalty(layer, inputs):
        first = jax.grad(lambda inputs: jnp.square(layer(*inputs).astype(FP32)).sum())(inputs)
        return sum(jnp.square(each.astype(FP32)).sum() for each in first)

    inputs = [uneven(*shape, spread=0) for shape in ((8, 16), (16, 8), (8,))]
    expected = jax.grad(lambda inputs: penalty(lambda x, w, b: x @ w + b, inputs))([x.astype(FP32) for x in inputs])
    if kind:
        inputs = [meshes.put(meshes.mesh(kind, 2, 2), *pair) for pair in zip(inputs, ("d m", "m", ""), strict=True)]
    actual = jax.jit(jax.grad(lambda inputs: penalty(lambda *x: oj.dense(*x, recipe=None), inputs)))(inputs)
    meshes.assert_close([x.astype(FP32) for x in actual], expected, 2e-2)


def test_needs_no_pytorch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import jax, numpy as np, octavo.jax as oj\n"
        "print(oj.dense(np.ones((1, 3), 'float32'), np.full((3, 1), 2, 'float32')))"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(oj.__file__).parents[2]), "JAX_PLATFORMS": "cpu"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "[[6.]]\n"


SHARED = {
    "dense": oj.dense,
    "gemm": lambda x, kernel, bias: oj.gemm(x, kernel, ((1,), (0,)), bias),
    "loss": lambda x, kernel, bias: x * oj.linear_cross_entropy(x, kernel, IDS[:, 0], bias),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [("dense", None), *(pytest.param(*case, marks=slow) for case in [("dense", "explicit"), ("dense", "auto")])]
    + [pytest.param(name, None, marks=slow) for name in [*SHARED][1:]],
)
def test_a_trained_and_a_frozen_layer_share_one_trace(on_the_cpu, name, kind):
    inputs = [uneven(*shape, dtype=FP32) for shape in ((16, 16), (16, 16), (16,))]
    placed = [meshes.put(meshes.mesh(kind, 1, 2), x, "") for x in inputs] if kind else inputs

    def gradients(layer, given):
        def loss(*trained):
            return layer(layer(*trained), *given[1:]).sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))(*given)

    meshes.assert_close(gradients(jax.jit(SHARED[name]), placed), gradients(SHARED[name], inputs))
