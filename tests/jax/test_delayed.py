"""Delayed scaling uses no scale that it has not measured, however its state is shared, frozen or wrapped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import octavo.jax as oj
from octavo import Delayed, Recipe
from tests.jax import meshes
from tests.jax.support import BF16, ints

nnx = pytest.importorskip("flax.nnx")
nn = pytest.importorskip("octavo.jax.nn")

slow = pytest.mark.slow
DELAYED = Recipe.named("fp8_delayed")


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


X, KERNEL = normal(8, 16), normal(16, 4)


def error(actual, expected):
    actual, expected = np.float64(actual), np.float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


IDS, SIZES = ints([[0, 1], [1, 2]] * 16), ints([10, 0, 22])
# Each takes x [32, 32] and a kernel [3, 32, 32], and has states for these numbers of groups.
LAYERS = {
    "dense": (lambda x, w, state, **options: oj.dense(x, w[0], state=state[0], **options), [1]),
    "grouped": (lambda x, w, state, **options: oj.grouped_dense(x, w, SIZES, state=state[0], **options), [3]),
    "moe": (lambda x, w, **options: oj.moe(x, IDS, np.ones(IDS.shape, BF16), w, w[:, :16], **options), [3, 3]),
}


def _assert_near_unquantised(name, states, kept, mesh=None, specs=None, device=None, **options):
    """One column of x is past E4M3's range, and dy is below E5M2's."""
    (layer, _), x = LAYERS[name], normal(32, 32, dtype=BF16)
    x[:, 5] *= 3000
    inputs, dy = {"x": x, "w": normal(3, 32, 32, dtype=BF16)}, normal(2, 32, 32)[0] * 1e-6

    def delayed(factors=None, **inputs):
        given = [oj.DelayedState(factors[i], s.history, DELAYED) for i, s in enumerate(states)] if kept else states
        return layer(**inputs, recipe=DELAYED, state=given, **options)

    factors = {"factors": np.stack([state.factors for state in states])} if kept else {}
    actual = meshes.step(delayed, inputs | factors, dy, mesh, specs, device).results
    expected = meshes.step(functools.partial(layer, recipe=None, state=[None] * 2), inputs, dy, device=device).results
    errors = {key: error(actual[key], expected[key]) for key in expected}
    assert max(errors.values()) < (0.2 if name == "moe" else 0.1), errors


@pytest.mark.timeout(120)
@pytest.mark.parametrize("name", ["dense", *(pytest.param(name, marks=slow) for name in ("grouped", "moe"))])
def test_the_first_step_goes_by_its_own_amaxes(target, name):
    states = [oj.DelayedState.create(num_groups=count) for count in LAYERS[name][1]]
    _assert_near_unquantised(name, states, True, device=jax.devices(target.device)[0])


@slow
def test_an_expert_that_was_idle_goes_by_its_own_amaxes():
    state = oj.DelayedState.create(num_groups=3)
    amaxes = np.float32([[1e4, 0, 0], [5, 5, 5], [5e-6, 0, 0]])
    _assert_near_unquantised("grouped", [state.update(oj.DelayedState(amaxes, state.history, DELAYED))], True)


@slow
@pytest.mark.parametrize("name", LAYERS)
def test_a_state_that_is_not_differentiated_is_not_trusted(name):
    states = [oj.DelayedState.create(num_groups=count) for count in LAYERS[name][1]]
    _assert_near_unquantised(name, [oj.DelayedState(s.factors * 2, s.history, DELAYED) for s in states], False)


@slow
@pytest.mark.parametrize(
    ("kind", "name", "specs", "ops"),
    [
        ("explicit", "dense", {"x": "d m", "w": "- m", "y": "d"}, None),
        ("auto", "dense", {"x": "m", "w": "- - m", "y": "- m"}, oj.CollectiveOp.ALL_GATHER),
        ("auto", "grouped", {"x": "d m", "w": "- m", "y": "d"}, None),
        ("explicit", "moe", {"x": "d", "y": "d"}, None),
    ],
)
def test_the_first_step_is_right_on_a_mesh(kind, name, specs, ops):
    options = {"collective_op_set": oj.CollectiveOpSet(ops, mesh_axis="m")} if ops else {}
    states = [oj.DelayedState.create(num_groups=count) for count in LAYERS[name][1]]
    _assert_near_unquantised(name, states, True, meshes.mesh(kind, 2, 2), specs, **options)


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=slow)])
def test_lora_under_a_frozen_layer_gets_its_gradient(trained):
    def given(key, shape, dtype):
        return jnp.asarray(normal(*shape))

    def gradient(recipe):
        frozen = nn.Linear(16, 4, recipe=recipe, kernel_init=given, rngs=nnx.Rngs(0))
        if recipe and trained:
            nn.update_scaling(
                frozen, nnx.grad(lambda f: f(X).sum() * 1e4, argnums=nnx.DiffState(0, nn.TRAINED))(frozen)
            )
        adapter = nnx.LoRA(16, 2, 16, a_initializer=given, b_initializer=given, rngs=nnx.Rngs(0))
        run = nnx.grad(lambda model: (model(X) * X[:, :4]).sum() * 1e-6, argnums=nnx.DiffState(0, nnx.LoRAParam))
        return jax.tree.leaves(nnx.jit(run)(nnx.Sequential(adapter, frozen)))

    assert max(map(error, gradient(DELAYED), gradient(None))) < 0.1


def _turn(state, size):
    """A loss whose x and dy grow with `size`."""
    return size * oj.dense(size * X, KERNEL, recipe=state.recipe, state=state).sum()


def _amaxes(size):
    return [size * np.abs(X).max(), np.abs(KERNEL).max(), size]


SHARED = {
    "scan": lambda state, sizes: jax.grad(lambda state: lax.map(functools.partial(_turn, state), sizes).sum())(state),
    "calls": lambda state, sizes: jax.grad(lambda state: sum(_turn(state, size) for size in sizes))(state),
    "microbatches": lambda state, sizes: jax.tree.map(
        lambda leaf: leaf.mean(0), lax.map(functools.partial(jax.grad(_turn), state), sizes)
    ),
}


@pytest.mark.parametrize(
    ("name", "history", "tolerance"),
    [
        ("scan", 1024, 1e-3),
        *(pytest.param(name, n, 2e-2, marks=slow) for name, n in zip(SHARED, (16, 17, 64), strict=True)),
    ],
)
def test_calls_that_share_a_state_give_it_their_largest_amaxes(name, history, tolerance):
    state = oj.DelayedState.create(DELAYED.replace(delayed=Delayed(history)))
    step = jax.jit(lambda sizes: state.update(SHARED[name](state, sizes)).history[:, 0, 0])
    for sizes in ([1, 8, 2, 0], [3] * 4, [1.01, 1.02, 1.03, 1], [1e-12, 1e-9, 3e-9, 2e-9], [1e-6, 3e4, 1, 2e4]):
        np.testing.assert_allclose(step(np.float32(sizes)), _amaxes(max(sizes)), tolerance)


@pytest.mark.parametrize(("name", "history"), [("scan", 1), pytest.param("microbatches", 15, marks=slow)])
def test_a_short_history_gets_nearly_the_largest_amaxes_too(name, history):
    state = oj.DelayedState.create(DELAYED.replace(delayed=Delayed(history)))
    step = jax.jit(lambda state, sizes: state.update(SHARED[name](state, sizes)))
    for count, sizes in enumerate(([3] * 32, [3] * 32, [1] * 31 + [40], np.linspace(0, 4, 32))):
        state = step(state, np.float32(sizes))
        ratios, limit = state.history[:, 0, 0] / np.float32(_amaxes(max(sizes))), 1.25 if count else 3.2
        assert (ratios < limit).all() and (ratios > (0.9999 if name == "scan" else 1 / limit)).all()


@slow
@pytest.mark.parametrize("inside", [False, True])
def test_shard_map_without_varying_axes_gives_the_largest_amaxes(inside):
    state, mesh = oj.DelayedState.create(), meshes.mesh("auto", 4, 1)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("d")), check_vma=False)
    if inside:
        gradient = mapped(lambda state, sizes: lax.pmean(jax.grad(_turn)(state, sizes[0]), "d"), out_specs=jax.P())
    else:
        losses = mapped(lambda state, sizes: _turn(state, sizes[0])[None], out_specs=jax.P("d"))
        gradient = jax.grad(lambda *arguments: losses(*arguments).sum())
    state = jax.jit(lambda sizes: state.update(gradient(state, sizes)))(np.float32([1, 8, 2, 7]))
    np.testing.assert_allclose(state.history[:, 0, 0], _amaxes(8), 1e-6)


def _factors(size, margin=0):
    return np.float32([448, 448, 57344]) / 2**margin / _amaxes(size)


def test_update_scaling_takes_linens_variables():
    recipe = DELAYED.replace(delayed=Delayed(margin=1))
    layer = nnx.bridge.to_linen(nn.Linear, 16, 4, recipe=recipe, kernel_init=lambda *_: jnp.asarray(KERNEL))

    @jax.jit
    def step(variables):
        grads = jax.grad(lambda variables: layer.apply(variables, X).sum() + layer.apply(variables, X / 2).sum())
        nn.update_scaling(variables, grads(variables))
        return variables

    variables = step(jax.jit(layer.init)(jax.random.key(0), X))
    np.testing.assert_allclose(jax.tree.leaves(variables["Factors"])[0][:, 0], _factors(1, 1), 1e-6)
    with pytest.raises(TypeError, match="dict of variables"):
        nn.update_scaling(layer, variables)
    with pytest.raises(ValueError, match="lack 'Factors'"):
        nn.update_scaling(variables, variables["params"])


@slow
@pytest.mark.parametrize("way", ["module", "state", "through_linen"])
def test_update_scaling_finds_the_state_wherever_it_is(way):
    options = {"recipe": DELAYED, "kernel_init": lambda *_: jnp.asarray(KERNEL)}
    if way == "through_linen":
        layer = nnx.bridge.ToNNX(nnx.bridge.to_linen(nn.Linear, 16, 4, **options), rngs=nnx.Rngs(0)).lazy_init(X)
    else:
        layer = nn.Linear(16, 4, **options, rngs=nnx.Rngs(0))
    grads = nnx.grad(lambda layer: layer(X).sum() + layer(X / 2).sum(), argnums=nnx.DiffState(0, nn.TRAINED))(layer)
    held = nnx.state(layer) if way == "state" else layer
    nn.update_scaling(held, grads)
    factors = nnx.to_pure_dict(held if way == "state" else nnx.state(layer))["scaling"]["factors"]
    np.testing.assert_allclose(factors[:, 0], _factors(1), 1e-6)
