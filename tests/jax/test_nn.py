"""The Flax NNX modules, and the example that trains them."""

import functools
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo import Recipe
from tests.jax import meshes
from tests.jax.meshes import assert_close, values

nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("octavo.jax.nn")

pytestmark = pytest.mark.usefixtures("on_the_cpu")
X = values(8, 16)
SIZES = np.array([3, 5], np.int32)


def made(build):
    """Build a module with random parameters, in far less time than its initialisers take to compile."""
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    nnx.update(module, jax.tree.map(lambda x: values(*x.shape, dtype=x.dtype) / 4, nnx.state(module, nnx.Param)))
    return module


def gradients(model, *arguments):
    return nnx.grad(lambda model: model(*arguments).sum(), argnums=nnx.DiffState(0, nn.TRAINED))(model)


def test_linear_has_the_parameters_of_flaxs_and_its_dot_general_agrees():
    ours = made(functools.partial(nn.Linear, 16, 4))
    theirs = made(functools.partial(nnx.Linear, 16, 4, dot_general=nn.dot_general))
    assert_close(nnx.state(ours), nnx.state(theirs), 0)
    expected = oj.dense(X, ours.kernel[...], ours.bias[...])
    assert_close([ours(X), theirs(X)], [expected, expected])


def test_a_nan_in_the_router_shows_whatever_its_sign():
    layer, run = made(functools.partial(nn.MoE, 4, 16, 8, 2, recipe=None)), nnx.jit(lambda layer: layer(X))
    for nan in (np.nan, -np.nan):
        layer.router.kernel.set_value(jnp.asarray(layer.router.kernel.get_value()).at[3, 1].set(nan))
        assert np.isnan(run(layer)).all()


@pytest.mark.parametrize(
    ("kind", "sizes", "others"),
    [
        ("Linear", (16, 4), ()),
        ("GroupedLinear", (2, 16, 4), (SIZES,)),
        ("LayerNormMLP", (16, 8), ()),
        ("MoE", (4, 16, 8, 2), ()),
    ],
)
def test_sums_can_travel_in_bf16(kind, sizes, others):
    layer = made(functools.partial(getattr(nn, kind), *sizes, sum_dtype=jnp.bfloat16))
    with jax.set_mesh(mesh := meshes.mesh("explicit", 2, 1)):
        step = jax.make_jaxpr(lambda layer, x: gradients(layer, x, *others))(layer, meshes.put(mesh, X, "d"))
    assert re.search(r"bf16\[[\d,]*\] = psum", str(step))


def test_grouped_linear():
    layer = made(functools.partial(nn.GroupedLinear, 2, 16, 4, use_bias=True, recipe=None))
    groups = np.repeat([0, 1], SIZES)
    assert_close(
        layer(X, SIZES), np.einsum("tk,tkn->tn", X, layer.kernel.get_value()[groups]) + layer.bias.get_value()[groups]
    )


def test_mlp():
    layer = made(functools.partial(nn.LayerNormMLP, 16, 8, activation="swiglu", norm_type="rmsnorm", recipe=None))
    normed = X / np.sqrt((X**2).mean(1, keepdims=True) + 1e-6) * layer.gamma.get_value()
    gate, up = np.einsum("th,hpf->ptf", normed, layer.up.get_value())
    assert_close(nnx.jit(lambda layer: layer(X))(layer), (gate / (1 + np.exp(-gate)) * up) @ layer.down.get_value())


def test_moe():
    layer = made(functools.partial(nn.MoE, 4, 16, 8, 2, recipe=None))
    y, routing = nnx.jit(lambda layer: layer(X.reshape(2, 4, 16), return_routing=True))(layer)
    odds = np.exp(X @ layer.router.kernel.get_value())
    odds[odds < np.sort(odds)[:, -2:-1]] = 0
    gate, up = np.einsum("th,ehpi->ptei", X, layer.experts.gate_up.get_value())
    weighted = gate / (1 + np.exp(-gate)) * up * (odds / odds.sum(1, keepdims=True))[..., None]
    assert_close(y, np.einsum("tei,eih->th", weighted, layer.experts.down.get_value()).reshape(2, 4, 16))
    assert routing.expert_ids[:, 0].tolist() == odds.argmax(1).tolist()


@pytest.mark.slow
def test_each_expert_is_initialised_for_its_own_fan_in():
    layer = nn.Experts(8, 256, 64, rngs=nnx.Rngs(0))
    assert float(layer.gate_up[...].std()) == pytest.approx(256**-0.5, rel=0.02)
    assert float(layer.down[...].std()) == pytest.approx(64**-0.5, rel=0.02)


def test_delayed_scaling_is_updated_or_refused():
    layer = nn.Linear(16, 4, recipe="fp8_delayed", kernel_init=nnx.initializers.constant(2), rngs=nnx.Rngs(0))
    nnx.jit(lambda layer: nn.update_scaling(layer, gradients(layer, X)))(layer)
    assert_close(layer.scaling.factors[...][:, 0], np.float32([448 / np.abs(X).max(), 448 / 2, 57344]))
    with pytest.raises(ValueError, match="gradient of its factors"):
        nnx.grad(lambda layer: layer(X).sum())(layer)
    with pytest.raises(ValueError, match="gradients of octavo.jax.nn.TRAINED"):
        nn.update_scaling(layer, nnx.state(layer, nnx.Param))


@pytest.mark.parametrize(
    ("kind", "sizes", "groups"),
    [
        ("Linear", (16, 4), 1),
        ("GroupedLinear", (2, 16, 4), 2),
        ("LayerNormMLP", (16, 4), 1),
        ("Experts", (2, 16, 4), 2),
    ],
)
def test_a_stack_along_any_axis_gets_a_state_for_each_layer(kind, sizes, groups):
    build = nnx.vmap(lambda key: getattr(nn, kind)(*sizes, rngs=nnx.Rngs(key)), out_axes=1)
    layers = nnx.eval_shape(lambda: build(jax.random.split(jax.random.key(0), 5)))
    layers.recipe = "fp8_delayed"
    assert {x.shape[:3] for x in jax.tree.leaves(nnx.state(layers, nnx.Not(nnx.Param)))} == {(5, 3, groups)}


@pytest.mark.slow
def test_a_trained_modules_state_fits_a_fresh_one():
    layer, fresh = (nn.Linear(16, 4, recipe="fp8_delayed", rngs=nnx.Rngs(seed)) for seed in (0, 1))
    train = nnx.jit(lambda layer: nn.update_scaling(layer, gradients(layer, X)) or layer(X))
    train(layer)
    saved = jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(layer)))
    assert jax.tree.map(np.shape, saved) == jax.tree.map(np.shape, nnx.to_pure_dict(nnx.state(fresh)))
    nnx.update(fresh, saved)
    assert_close([train(fresh), nnx.state(fresh)], [train(layer), nnx.state(layer)], 0)


@pytest.mark.slow
def test_each_call_draws_a_new_key():
    layer = nn.Linear(16, 16, recipe=Recipe(stochastic_rounding=True), rngs=nnx.Rngs(0))
    dx = nnx.jit(nnx.grad(lambda layer, x: (layer(x) * X).sum(), argnums=1))
    first, second = dx(layer, X), dx(layer, X)
    assert_close(first, second, 0.2)
    assert (first != second).any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_metadata_shards_the_parameters(kind):
    ops = oj.CollectiveOpSet(oj.CollectiveOp.ALL_GATHER, oj.CollectiveOp.REDUCE_SCATTER, "m")
    build = functools.partial(nn.LayerNormMLP, 16, 8, activation="swiglu", use_bias=True, recipe=None)
    metadata = {"up_metadata": {"out_sharding": (None, None, "m")}, "down_metadata": {"out_sharding": ("m", None)}}
    expected, mesh = gradients(build(rngs=nnx.Rngs(0)), X), meshes.mesh(kind)
    with jax.set_mesh(mesh):
        layer = build(**metadata, collective_op_set=ops, rngs=nnx.Rngs(0))
        actual = nnx.jit(gradients)(layer, meshes.put(mesh, X, "m"))
    assert layer.up[...].addressable_shards[0].data.shape == (16, 2, 2)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda rngs: nn.MoE(2, 4, 4, 3, rngs=rngs), ValueError, "top_k must be at most 2"),
        (lambda rngs: nn.GroupedLinear(2.0, 4, 4, rngs=rngs), TypeError, "num_groups must be an int"),
        (lambda rngs: nn.GroupedLinear(4097, 4, 4, rngs=rngs), ValueError, "num_groups must be at most 4096"),
        (lambda rngs: nn.Experts(4097, 4, 4, rngs=rngs), ValueError, "num_experts must be at most 4096"),
        (lambda rngs: nn.Linear(4, 4, precision="highest", rngs=rngs), TypeError, "does not take.*precision"),
        (lambda rngs: nn.LayerNormMLP(4, 4, norm_type="batch", rngs=rngs), ValueError, "norm_type"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build(nnx.Rngs(0))


@pytest.mark.slow
def test_the_ops_need_no_flax():
    code = f"import sys; sys.path = {sys.path}; sys.modules['flax'] = None; import octavo.jax"
    assert subprocess.run([sys.executable, "-c", code], timeout=120, check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", ["", "--data 2 --experts 2", "--recipe nvfp4 --data 2", "--recipe fp8_delayed --experts 2"]
)
def test_the_example_learns(arguments):
    if arguments and jax.device_count() < 4:
        pytest.skip("needs four devices")
    losses = pytest.importorskip("jax_moe").main([*arguments.split(), "--steps", "30"])
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("dtypes", [("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("float16", "float16")])
def test_the_routers_logits_are_not_rounded(dtypes):
    x, layer = X.astype(dtypes[0]), nn.MoE(4, X.shape[-1], 8, 2, param_dtype=dtypes[1], rngs=nnx.Rngs(0))
    logits = jax.jit(lambda layer: layer(x, return_routing=True)[1].logits)(layer)
    exact = np.float64(x) @ np.float64(layer.router.kernel.get_value())
    np.testing.assert_allclose(logits, exact.reshape(logits.shape), rtol=1e-5, atol=1e-5)
