"""Collective GEMMs give the results of plain ones, by rings alone."""

import functools

import jax
import numpy as np
import pytest

import octavo.jax as oj
from octavo import Recipe
from octavo.jax import CollectiveOp, CollectiveOpSet
from tests.jax import meshes
from tests.jax.meshes import cases, compare, values
from tests.jax.support import BF16

GATHER = CollectiveOpSet(CollectiveOp.ALL_GATHER, mesh_axis="m")
SCATTER = CollectiveOpSet(output_op=CollectiveOp.REDUCE_SCATTER, mesh_axis="m")
BOTH = CollectiveOpSet(CollectiveOp.ALL_GATHER, CollectiveOp.REDUCE_SCATTER, "m")
RINGS = {
    "gather": (GATHER, {"x": "d m", "kernel": "- m", "bias": "m", "y": "d - m"}),
    "scatter": (SCATTER, {"x": "d - m", "kernel": "m", "bias": "", "y": "d m"}),
}
INPUTS = {"x": values(2, 128, 128), "kernel": values(128, 128), "bias": values(128)}
DY = values(2, 128, 128)[::-1]


def ringed(function, kind, name, inputs=INPUTS, dy=DY, shape=(2, 4), tolerance=1e-5):
    ops, specs = RINGS[name]
    ring = functools.partial(function, collective_op_set=ops)
    return compare(ring, inputs, dy, meshes.mesh(kind, *shape), specs, tolerance, function)


def gemm(x, kernel, bias, fuse_bias=True, **options):
    return oj.gemm(x, kernel, ((-1,), (0,)), bias, fuse_bias, **options)


@pytest.mark.parametrize(("kind", "name"), cases(RINGS, ["explicit-gather"]))
def test_each_gradient_uses_the_other_ring(kind, name):
    run = ringed(gemm, kind, name)
    # Three steps of one ring forward, and of the other backward; the kernel's gradient sends the tokens round again.
    assert set(run.moved) == {"collective-permute", "all-reduce"}
    assert run.moved["collective-permute"] in (["f32[1,32,128]"] * 6, ["f32[1,32,128]"] * 9)
    assert set(run.moved["all-reduce"]) <= {"f32[128,32]", "f32[32,128]", "f32[32]", "f32[128]"}


@pytest.mark.parametrize(("kind", "name"), cases(RINGS, ["auto-gather"]))
@pytest.mark.parametrize(
    "format",
    ["fp8_block", *(pytest.param(name, marks=pytest.mark.slow) for name in ("fp8_tile", "fp8_tensor", "nvfp4"))],
)
def test_a_quantised_operand_travels_quantised(kind, name, format):
    def function(x, kernel, bias, **options):
        return gemm(oj.quantize(x, format), oj.quantize(kernel, format, 0), bias, **options)

    inputs = {"x": values(2, 64, 512), "kernel": values(512, 512), "bias": values(512)}
    run = ringed(function, kind, name, inputs, None)
    if format == "fp8_block":
        run.assert_moved(
            collective_permute="u8[1,16,512] f32[1,16,4] " * 3 if name == "gather" else "f32[1,16,512] " * 3
        )


@pytest.mark.parametrize(("kind", "name"), cases(RINGS, ["explicit-scatter"]))
def test_dense(kind, name):
    run = ringed(oj.dense, kind, name, shape=(1, 4), tolerance=1e-4)
    # One array goes round by rows and by columns, in FP8, and one sum in fp32.
    sent = "u8[64,128] f32[64,1] u8[128,64] f32[2,32,128] " + ("f32[1,1] " if name == "gather" else "f32[128,1] ")
    run.assert_moved(collective_permute=sent * 3, **({} if name == "gather" else {"all_reduce": "f32[128]"}))


@pytest.mark.slow
@pytest.mark.parametrize("name", RINGS)
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "mxfp4", "nvfp4", None])
def test_dense_in_other_recipes(name, recipe):
    recipe = recipe and Recipe.named(recipe).replace(stochastic_rounding=False)
    run = ringed(functools.partial(oj.dense, recipe=recipe), "auto" if name == "gather" else "explicit", name)
    assert set(run.moved) == {"collective-permute", "all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("name", RINGS)
def test_dense_with_delayed_scaling(name):
    state = oj.DelayedState.create()

    def function(factors, **arguments):
        return oj.dense(**arguments, recipe="fp8_delayed", state=oj.DelayedState(factors, state.history, state.recipe))

    ringed(function, "auto", name, INPUTS | {"factors": np.full((3, 1), 2, np.float32)})


@pytest.mark.parametrize(("kind", "name"), cases(["gelu", "swiglu"], []))
def test_layernorm_mlp(kind, name):
    def function(x, gamma, first, second, first_bias, second_bias, **options):
        arguments = x, gamma, None, (first, second), (first_bias, second_bias), "rmsnorm"
        return oj.layernorm_mlp(*arguments, activation=name, recipe=None, **options)

    parts = (2, 128) if name == "swiglu" else (128,)
    inputs = {"x": values(2, 16, 64), "gamma": values(64), "first": values(64, *parts) / 8, "second": values(128, 64)}
    inputs |= {"first_bias": values(*parts), "second_bias": values(64)}
    columns = "- " * (len(parts) - 1) + "m"
    specs = {"x": "d m", "y": "d m", "gamma": "", "first": f"- {columns}", "first_bias": columns, "second": "m"}
    ring = functools.partial(function, collective_op_set=BOTH)
    run = compare(ring, inputs, values(2, 16, 64), meshes.mesh(kind, 2, 4), specs, plain=function)
    assert set(run.moved) == {"collective-permute", "all-reduce"}


@pytest.mark.slow
@pytest.mark.parametrize("function", [gemm, functools.partial(oj.dense, recipe="fp8_tensor")], ids=["gemm", "dense"])
@pytest.mark.parametrize("name", RINGS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(function, name, check_vma):
    ops, specs = RINGS[name]
    ring = meshes.mapped(functools.partial(function, collective_op_set=ops), specs, check_vma)
    compare(ring, INPUTS, DY, meshes.mesh("auto", 1, 4), specs, plain=function)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("function", [gemm, functools.partial(oj.dense, recipe=None)], ids=["gemm", "dense"])
def test_a_scatter_adds_the_bias_before_it_rounds(function, devices):
    inputs = {"x": np.ones((2, 2), BF16), "kernel": np.array([[256], [1]], BF16), "bias": np.array([-256], BF16)}
    ring, mesh = functools.partial(function, collective_op_set=SCATTER), meshes.mesh("explicit", 1, devices)
    assert meshes.step(ring, inputs, None, mesh, {"x": "- m", "kernel": "m"}).results["y"].tolist() == [[1]] * 2


LAYOUTS = {
    "matrix-gather": (GATHER, (1, 8), {"x": "m", "kernel": "- m", "y": "- m"}),
    "matrix-scatter": (SCATTER, (1, 8), {"x": "- m", "kernel": "m", "y": "m"}),
    "data-gather": (GATHER, (2, 4), {"x": "dm", "kernel": "- m", "y": "d m"}),
    "one-device": (BOTH, (4, 1), {"x": "d", "y": "d"}),
    "both": (BOTH, (1, 4), {"x": "m", "kernel": "m", "y": "m"}),
}


@pytest.mark.parametrize(("kind", "name"), cases(LAYOUTS, []))
@pytest.mark.parametrize("function", [gemm, functools.partial(oj.dense, recipe=None)], ids=["gemm", "dense"])
def test_layouts(kind, name, function):
    ops, shape, specs = LAYOUTS[name]
    inputs = {"x": values(32, 16), "kernel": values(16, 8), "bias": values(8)}
    ring = functools.partial(function, collective_op_set=ops)
    run = compare(ring, inputs, values(32, 8), meshes.mesh(kind, *shape), specs, plain=function)
    assert name == "both" or "all-to-all" not in run.moved


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("function", [gemm, functools.partial(oj.dense, recipe="fp8_row")], ids=["gemm", "dense"])
def test_another_token_axis_and_a_kernel_that_is_not_split(kind, function):
    ring = functools.partial(
        function, collective_op_set=CollectiveOpSet(CollectiveOp.ALL_GATHER, mesh_axis="m", token_axis=0)
    )
    inputs = {"x": values(8, 2, 16), "kernel": values(16, 7), "bias": values(7)}
    run = meshes.step(ring, inputs, values(8, 2, 7), meshes.mesh(kind, 2, 4), {"x": "m d", "y": "- d"})
    meshes.assert_close(run.results, meshes.step(function, inputs, values(8, 2, 7)).results)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((CollectiveOp.REDUCE_SCATTER, CollectiveOp.NONE, "m"), ValueError, "input_op must be NONE or ALL_GATHER"),
        ((CollectiveOp.NONE, CollectiveOp.ALL_GATHER, "m"), ValueError, "output_op must be NONE or REDUCE_SCATTER"),
        (("all_gather",), TypeError, "input_op must be a CollectiveOp"),
        ((CollectiveOp.ALL_GATHER,), ValueError, "mesh_axis must name"),
        ((CollectiveOp.ALL_GATHER, CollectiveOp.NONE, ("d", "m")), TypeError, "one mesh axis"),
    ],
)
def test_bad_sets(arguments, error, message):
    with pytest.raises(error, match=message):
        CollectiveOpSet(*arguments)


@pytest.mark.parametrize(
    ("ops", "shape", "error", "message"),
    [
        (CollectiveOp.ALL_GATHER, (8, 8), TypeError, "must be a CollectiveOpSet"),
        (CollectiveOpSet(CollectiveOp.ALL_GATHER, mesh_axis="tp"), (8, 8), ValueError, r"\['d', 'm'\].*got 'tp'"),
        (CollectiveOpSet(CollectiveOp.ALL_GATHER, mesh_axis="m", token_axis=-1), (8, 8), ValueError, "free axes"),
        (GATHER, (8,), ValueError, "free axes"),
        (GATHER, (6, 8), ValueError, "token axis must divide into the 4 devices"),
        (SCATTER, (8, 6), ValueError, "contracted axis must divide into the 4 devices"),
    ],
)
@pytest.mark.parametrize("function", [gemm, oj.dense])
def test_bad_calls(function, ops, shape, error, message):
    with jax.set_mesh(meshes.mesh("auto")), pytest.raises(error, match=message):
        function(values(*shape), values(shape[-1], 8), None, collective_op_set=ops)


def test_a_ring_needs_a_mesh():
    with pytest.raises(ValueError, match="jax.set_mesh"):
        oj.dense(**INPUTS, collective_op_set=GATHER)
