"""Shardings and rings through the Hopper binding, whose calls XLA cannot look into. The emulator runs them."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.emulated import Emulated
from tests.jax.meshes import cases, values
from tests.jax.test_collectives import RINGS
from tests.jax.test_delayed import error
from tests.jax.test_sharded_layers import COLUMN, GROUPED, GROUPED_CASES, MOE, ROW, experts

BF16 = jnp.bfloat16
DENSE = {"x": values(2, 16, 128, dtype=BF16), "kernel": values(128, 64), "bias": values(64)}
DY = values(2, 16, 64)


def gemm(x, kernel, bias):
    return oj.gemm(oj.quantize(x), oj.quantize(kernel, "fp8_tile", 0), ((2,), (0,)), bias, True)


def ring(name, function=oj.dense):
    return functools.partial(function, collective_op_set=RINGS[name][0]), function, DENSE, DY, RINGS[name][1]


CASES = {
    "column": (oj.dense, oj.dense, DENSE, DY, COLUMN),
    "row": (oj.dense, oj.dense, DENSE, DY, ROW),
    "gemm": (gemm, gemm, DENSE | {"x": values(2, 16, 256), "kernel": values(256, 64)}, None, ROW),
    "gather": ring("gather"),
    "scatter": ring("scatter"),
    "gather-fp8_tensor": ring("gather", functools.partial(oj.dense, recipe="fp8_tensor")),
    "grouped": (oj.grouped_dense, oj.grouped_dense, GROUPED, values(128, 32), GROUPED_CASES["expert-row"][0]),
    "data-expert": (oj.moe, oj.moe, MOE | {"x": MOE["x"].astype(BF16)}, values(32, 64), experts("d", "m", "-")),
    "expert-tensor": (oj.moe, oj.moe, MOE, values(32, 64), experts("-", "d", "m")),
    "shard_map": (meshes.mapped(oj.dense, COLUMN), oj.dense, DENSE, DY, COLUMN),
}


@pytest.fixture
def emulated(hopper_target):
    if hopper_target.device != "cpu":
        pytest.skip("the mesh is of CPU devices")


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(("kind", "name"), cases(CASES, ["auto-data-expert", "explicit-grouped", "auto-gather"]))
def test_kernels_run_on_each_shard(kind, name):
    function, plain, inputs, dy, specs = CASES[name]
    run = meshes.compare(function, inputs, dy, meshes.mesh(kind, 2, 2), specs, 1e-2, plain)
    assert "octavo_launch" in run.text
    assert set(run.moved) <= {"all-reduce", "collective-permute"}


@pytest.mark.slow
@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_kernels_run_in_every_round_of_an_exchange(kind):
    inputs = MOE | {"x": MOE["x"].astype(BF16), "expert_ids": MOE["expert_ids"] % 2}
    run = meshes.compare(oj.moe, inputs, values(32, 64), meshes.mesh(kind, 1, 4), experts("m", "m", "-"), 1e-2)
    assert "all-to-all" in run.moved


@pytest.mark.usefixtures("emulated")
def test_several_calls_and_shardings_stay_apart():
    """One jitted function is partitioned in two ways, between the user's own callbacks."""
    mesh, layer = meshes.mesh("auto", 2, 2), jax.jit(oj.dense)

    def function(x, first, second):
        x = jax.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        y = layer(layer(x, first), second)
        return jax.pure_callback(lambda y: -y, jax.ShapeDtypeStruct(y.shape, y.dtype), y)

    inputs = {"x": values(8, 128), "first": values(128, 128), "second": values(128, 128).T}
    meshes.compare(function, inputs, None, mesh, {"first": "- m", "second": "m"}, 1e-2)


def _scanned(policy, x, **others):
    def block(x, _):
        return jnp.sin(oj.moe(x, **others)), None

    return jax.lax.scan(block if policy == "no remat" else jax.checkpoint(block, policy=policy), x, length=2)[0]


def _moved(**inputs):
    """Backward's tokens are split otherwise than forward's."""
    rows = jax.lax.with_sharding_constraint(inputs["x"], jax.P(("d", "m")))
    return jax.lax.with_sharding_constraint(oj.moe(**inputs | {"x": rows}), jax.P(("m", "d")))


DOTS, FSDP = jax.checkpoint_policies.dots_saveable, {"gate_up": "- d", "down": "- - d"}
# The function, the mesh, the shardings, and the forwards that each device runs.
FORWARDS = {
    "experts": (oj.moe, (2, 2), experts("d", "m", "-"), 1),
    "gathered": (oj.moe, (1, 2), experts("m", "m", "-"), 1),
    "all-to-all": (oj.moe, (1, 4), experts("m", "m", "-"), 1),
    "fsdp, scan": (functools.partial(_scanned, "no remat"), (2, 2), experts("d", "-", "m") | FSDP, 2),
    "all-to-all, scan": (functools.partial(_scanned, DOTS), (1, 4), experts("m", "m", "-"), 2),
    "gathered, remat": (functools.partial(_scanned, None), (1, 2), experts("m", "m", "-"), 4),
    "another plan": (_moved, (2, 2), experts("dm", "-", "-"), 2),
}


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "experts")) for n in FORWARDS])
def test_moe_on_auto_axes_runs_no_more_forwards_than_on_one_device(monkeypatch, name):
    (function, shape, specs, forwards), launch, kernels = FORWARDS[name], Emulated._launch, []
    monkeypatch.setattr(Emulated, "_launch", lambda *given: kernels.append(given[1].type) or launch(*given))
    inputs = {"x": MOE["x"].astype(BF16), "gate_up": values(4, 64, 2, 256) / 16, "down": values(4, 256, 64) / 16}
    inputs |= {"expert_ids": np.arange(64, dtype=np.int32).reshape(32, 2) % 4, "expert_weights": values(32, 2)}
    run = meshes.step(function, inputs, values(32, 64), meshes.mesh("auto", *shape), specs)
    assert sum("Swiglu<" in kernel for kernel in kernels) == forwards * math.prod(shape)
    expected = meshes.step(oj.moe if function is _moved else function, inputs, values(32, 64)).results
    assert max(error(run.results[key], expected[key]) for key in expected) < 0.05


def test_a_mesh_of_one_device(hopper_target):
    """What one GPU can show: the kernels under `shard_map`, with a ring's layouts."""
    function, plain, inputs, dy, specs = CASES["gather"]
    mesh = jax.make_mesh((1, 1), ("d", "m"), devices=jax.devices(hopper_target.device)[:1])
    expected = jax.jit(lambda inputs: jax.vjp(lambda inputs: plain(**inputs), inputs)[1](dy.astype(BF16))[0])(inputs)
    results = meshes.step(function, inputs, dy, mesh, specs).results
    meshes.assert_close({name: results[name] for name in inputs}, expected, 1e-2)
