"""Shardings and rings through the Hopper binding, whose calls XLA cannot look into. The emulator runs them."""

import functools

import jax
import jax.numpy as jnp
import pytest

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.meshes import cases, values
from tests.jax.test_collectives import RINGS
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


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("plain", 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in (("explicit", 2), ("scanned", 3), ("fsdp", 2))),
    ],
)
def test_moe_on_auto_axes_runs_no_more_forwards_than_on_one_device(name, calls):
    specs, mesh = experts("d", "m", "-"), meshes.mesh("auto", 2, 2)
    specs |= {"gate_up": "m d", "down": "m - d"} if name == "fsdp" else {}
    inputs = {name: meshes.put(mesh, x, specs[name]) for name, x in MOE.items()}

    def layer(inputs):
        return oj.moe(**inputs)

    def scanned(inputs):
        block = jax.checkpoint(lambda x, _: (jnp.sin(oj.moe(**inputs | {"x": x})), None))
        return jax.lax.scan(block, inputs["x"], length=2)[0]

    layer = scanned if name == "scanned" else layer
    if name == "explicit":
        layer = jax.sharding.explicit_axes(layer, in_sharding=({name: meshes.spec(specs[name]) for name in MOE},))
    with jax.set_mesh(mesh):
        step = jax.jit(jax.value_and_grad(lambda inputs: layer(inputs).sum(), allow_int=True))
        assert step.lower(inputs).compile().as_text().count("octavo_launch") == calls


def test_a_mesh_of_one_device(hopper_target):
    """What one GPU can show: the kernels under `shard_map`, with a ring's layouts."""
    function, plain, inputs, dy, specs = CASES["gather"]
    mesh = jax.make_mesh((1, 1), ("d", "m"), devices=jax.devices(hopper_target.device)[:1])
    expected = jax.jit(lambda inputs: jax.vjp(lambda inputs: plain(**inputs), inputs)[1](dy.astype(BF16))[0])(inputs)
    results = meshes.step(function, inputs, dy, mesh, specs).results
    meshes.assert_close({name: results[name] for name in inputs}, expected, 1e-2)
