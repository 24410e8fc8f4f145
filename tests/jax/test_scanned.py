"""Scanned layers on Auto axes keep their products for backward, as on Explicit axes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.meshes import assert_close, values

slow = pytest.mark.slow
LAYERS = 2
X = values(4, 8, 64, dtype=jnp.bfloat16)
IDS = np.random.default_rng(0).integers(-1, 8, (4, 8, 2), np.int32)
KERNELS = {"gate_up": values(LAYERS, 8, 64, 2, 32) / 64, "down": values(LAYERS, 8, 32, 64) / 16}
POLICIES = {"dots": jax.checkpoint_policies.dots_saveable, "nothing": None}


def _moe(x, gate_up, down, **options):
    return oj.moe(x, IDS, x[..., :2], gate_up, down, **options)


def _delayed(x, gate_up, down, **options):
    state = oj.DelayedState.create(num_groups=8)
    # Factors that are differentiated, so that the layer goes by them.
    state = oj.DelayedState(state.factors * 4 + 0 * down.sum(), state.history, state.recipe)
    return _moe(x, gate_up, down, recipe="fp8_delayed", state=(state, state), **options)


def _run(layer, kind, shape, specs, inputs, policy=None):
    def block(x, kernels):
        return x + layer(x, **kernels), None

    def model(x, **kernels):
        body = jax.checkpoint(block, policy=POLICIES[policy]) if policy else block
        return jax.lax.scan(body, x, kernels, length=LAYERS)[0]

    return meshes.step(model, inputs, inputs["x"], meshes.mesh(kind, *shape), specs | {"y": specs["x"]})


def _split(tokens, experts, width="-"):
    return {"x": tokens, "gate_up": f"- {experts} - - {width}", "down": f"- {experts} {width}"}


@pytest.fixture
def launches(recorder):
    found = []
    recorder.launcher = lambda kernel, _: lambda *_: found.append(kernel.type)
    return found


OWN, GATHERED = ((2, 2), _split("d", "m")), ((1, 2), _split("m", "m"))
# The layer, the mesh, the shardings and any policy.
MOES = {
    "experts on their own axis": (_moe, *OWN, None),
    "gathered": (_moe, *GATHERED, "dots"),
    "gathered and their own": (functools.partial(_moe, recipe=None), (2, 2), _split("- m", "md"), None),
    "fp8_tensor": (functools.partial(_moe, recipe="fp8_tensor"), (2, 2), _split("d", "-", "m"), None),
    "fsdp over the width": (_moe, (2, 2), _split("dm", "-", "d"), None),
    "nested": (functools.partial(_delayed, activation="reglu"), *OWN, None),
    "recomputed": (_moe, *OWN, "nothing"),
}


@slow
@pytest.mark.parametrize("name", MOES)
def test_moe_multiplies_no_more_than_plain_jax(launches, name):
    layer, shape, specs, policy = MOES[name]
    _run(layer, "auto", shape, specs, KERNELS | {"x": X}, policy)
    # Recomputing takes only the first GEMM, since nothing reads the result again.
    assert sum("Gemm<" in each for each in launches) == (6 + (policy == "nothing")) * LAYERS * np.prod(shape)


@slow
@pytest.mark.parametrize("name", ["gathered and their own", "fsdp over the width", "nested"])
def test_moe_gives_and_sends_what_explicit_axes_do(slow_hopper_target, name):
    if slow_hopper_target.device != "cpu":
        pytest.skip("the mesh is of CPU devices")
    layer, shape, specs, _ = MOES[name]
    auto, explicit = (_run(layer, kind, shape, specs, KERNELS | {"x": X}) for kind in ("auto", "explicit"))
    assert_close(auto.results, explicit.results, 0)
    assert auto.moved.get("all-to-all") == explicit.moved.get("all-to-all")
    assert "collective-permute" not in auto.moved


HEADS = {"x": values(4, 150, 4, 16, dtype=jnp.bfloat16) / 4}
BOUNDS = np.array([[0, 3, 3, 140], [129, 150, 150, 150], [0, 0, 0, 0], [1, 2, 22, 149]], np.int32)


def _attention(bounds, x):
    return oj.attention(x, x[:, :, ::2], x[:, :, 1::2], causal=True, cu_seqlens=bounds)


@pytest.mark.parametrize("policy", [None, pytest.param("dots", marks=slow)])
def test_attention_runs_its_forward_once(launches, policy):
    run = _run(functools.partial(_attention, None), "auto", (2, 2), {"x": "d - m"}, HEADS, policy)
    assert sum("AttentionForward" in each for each in launches) == LAYERS * 4
    run.assert_moved()


@pytest.mark.parametrize("bounds", [None, BOUNDS], ids=["rows", "packed"])
def test_attention_gives_what_explicit_axes_do(slow_hopper_target, bounds):
    if slow_hopper_target.device != "cpu":
        pytest.skip("the mesh is of CPU devices")
    layer = functools.partial(_attention, bounds)
    assert_close(*[_run(layer, kind, (2, 1), {"x": "d"}, HEADS).results for kind in ("auto", "explicit")], 0)


@slow
def test_a_gradient_outside_jit_keeps_no_more_for_its_tokens_than_on_explicit_axes():
    def run(kind):
        with jax.set_mesh(mesh := meshes.mesh(kind, 2, 2)):
            x, kernels = meshes.put(mesh, X, "d"), [meshes.put(mesh, each[0], "m") for each in KERNELS.values()]
            y, pull = jax.vjp(_moe, x, *kernels)
            # The kernels, in either form, are the arrays that start with the 8 experts.
            kept = [each for each in jax.tree.leaves(pull) if isinstance(each, jax.Array) and each.shape[:1] != (8,)]
            return pull(y), sum(each.addressable_shards[0].data.nbytes for each in kept)

    (auto, kept), (explicit, most) = run("auto"), run("explicit")
    assert_close(auto, explicit, 0)
    assert kept <= most
