"""Quantisation and the GEMMs on a mesh give one device's results, and move only what their sharding needs."""

import functools

import jax
import numpy as np
import pytest

import octavo.jax as oj
from octavo import Format
from octavo.formats import FORMATS
from tests.jax import meshes
from tests.jax.meshes import cases, compare, values

EXTRA = {"two_level_rows": Format("e4m3", (1, None), "two_level"), "nvfp4_tiles": Format("e2m1", (16, 16), "two_level")}
ALL_FORMATS = FORMATS | EXTRA


def quantized(kind, x, spec, *arguments, **options):
    """Check that the bits are those of one device, and return the run."""
    function = functools.partial(lambda x: oj.quantize(x, *arguments, **options))
    run = meshes.step(function, {"x": x}, None, meshes.mesh(kind, 2, 2), {"x": spec})
    meshes.assert_close(run.results, meshes.step(function, {"x": x}, None).results, 0)
    return run


@pytest.mark.parametrize(("kind", "name"), cases(ALL_FORMATS, ["auto-fp8_tensor"]))
def test_scales_follow_their_data(kind, name):
    format = ALL_FORMATS[name]
    run = quantized(kind, values(256, 256), "d m", format, 0)
    q, spans = run.results["y"], format.block[1] is None or format.scale == "two_level"
    assert set(run.moved) == ({"all-reduce"} if spans else set())
    for leaf in (q.payload, q.block_scales):
        assert leaf.sharding.shard_shape(leaf.shape) == tuple(max(size // 2, 1) for size in leaf.shape)


@pytest.mark.parametrize(("kind", "name"), cases(["fp8_block", "mxfp4", "fp8_tensor"], []))
def test_quantising_never_cuts_a_block(kind, name):
    quantized(kind, values(2, 6, 100), "d - m", name)


@pytest.mark.parametrize(("kind", "name"), cases(["fp8_block", "fp8_row", "fp8_tile", "fp8_tensor", "nvfp4"], []))
@pytest.mark.parametrize("axis", [0, 1])
def test_quantising_groups(kind, name, axis):
    quantized(kind, values(64, 256), "d m", name, axis, np.array([20, 0, 30], np.int32))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_nan_on_one_shard_spoils_the_scale_that_all_share(kind):
    x = values(8, 8)
    x[7, 7] = np.nan
    run = meshes.step(lambda x: oj.quantize(x, "fp8_tensor"), {"x": x}, None, meshes.mesh(kind, 2, 2), {"x": "d m"})
    assert all(np.isnan(shard.data).all() for shard in run.results["y"].block_scales.addressable_shards)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_tensor"])
def test_noise_differs_between_shards(kind, format):
    x = np.tile(values(8, 128), (4, 1))
    run = meshes.step(
        lambda x: oj.quantize(x, format, key=jax.random.key(0)).data,
        {"x": x},
        None,
        meshes.mesh(kind, 2, 2),
        {"x": "dm"},
    )
    assert len(np.unique(np.asarray(run.results["y"]).view(np.uint8).reshape(4, -1), axis=0)) == 4


@pytest.mark.parametrize("format", ["fp8_tile", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_dequantize_keeps_explicit_axes(format):
    def function(x):
        return oj.quantize(x, format, 0).dequantize()

    compare(function, {"x": values(256, 256)}, None, meshes.mesh("explicit", 2, 2), {"x": "d m", "y": "d m"}, 0)


# On a 2x2 mesh.
SPLITS = {
    "column": ({"x": "d", "w": "- m", "bias": "m", "y": "d m"}, ""),
    "row": ({"x": "d m", "w": "m", "y": "d"}, "f32[16,256]"),
}
PAIRS = [("fp8_block", "fp8_tile"), ("mxfp4", "nvfp4_tiles"), ("fp8_tensor", "fp8_row"), (None, "fp8_block")]
QUANTIZED = {f"{left}-{right}-{split}": (left, right, split) for left, right in PAIRS for split in SPLITS}


def product(left, right, **options):
    def function(x, w, bias):
        lhs = x if left is None else oj.quantize(x, ALL_FORMATS[left])
        rhs = w if right is None else oj.quantize(w, ALL_FORMATS[right], 0)
        return oj.gemm(lhs, rhs, ((-1,), (0,)), bias, True, **options)

    return function


@pytest.mark.parametrize(("kind", "name"), cases(QUANTIZED, ["auto-fp8_block-fp8_tile-row"]))
def test_quantised_operands_stay_local(kind, name):
    left, right, split = QUANTIZED[name]
    (specs, summed), inputs = SPLITS[split], {"x": values(32, 256), "w": values(256, 256), "bias": values(256)}
    run = compare(product(left, right), inputs, None, meshes.mesh(kind, 2, 2), specs)
    assert set(run.moved) <= {"all-reduce"}
    if left in ("fp8_block", None):
        assert run.moved.get("all-reduce", []) == summed.split()


CUTS = {
    "within-a-block": (128, "fp8_block", "fp8_tile", -2),
    "across-blocks": (600, "mxfp8", "fp8_tile", -1),
    "fp4": (200, "nvfp4", "nvfp4_tiles", -1),
    "with-an-array": (600, None, "fp8_block", -2),
}


@pytest.mark.parametrize(("kind", "name"), cases(CUTS, []))
def test_shards_may_cut_a_gemms_blocks(kind, name):
    length, left, right, axis = CUTS[name]
    mesh, x = meshes.mesh(kind, 2, 4), values(8, length)
    rhs = jax.jit(lambda w: oj.quantize(w, ALL_FORMATS[right], axis))(values(length, 168))
    lhs = x if left is None else jax.jit(lambda x: oj.quantize(x, left))(x)

    def function(lhs, rhs):
        y, pull = jax.vjp(
            lambda x: oj.gemm(x if left is None else lhs, rhs, ((1,), (0,))), lhs if left is None else 0.0
        )
        return y, pull(y)

    def spread(operand, spec):
        if not isinstance(operand, oj.Quantized):
            return meshes.put(mesh, operand, spec)
        return meshes.put(mesh, operand, "").replace(payload=meshes.put(mesh, operand.payload, spec))

    operands = spread(lhs, "- m"), spread(rhs, "d m" if axis == -2 else "m d")
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*operands).compile()
    meshes.assert_close(compiled(*operands), jax.jit(function)(lhs, rhs))
    assert set(meshes.Run({}, compiled.as_text()).moved) == {"all-reduce"}


@pytest.mark.parametrize(("kind", "name"), cases(["fused", "after"], []))
def test_batch_dimensions_and_gradients(kind, name):
    function = functools.partial(oj.gemm, dimension_numbers=(((0, 3), (2, 1)), ((1,), (0,))), fuse_bias=name == "fused")
    inputs = {"lhs": values(8, 2, 5, 3), "rhs": values(2, 3, 8, 6), "bias": values(6)}
    run = compare(function, inputs, values(2, 5, 6), meshes.mesh(kind, 2, 4), {"lhs": "m d", "rhs": "d - m", "y": "d"})
    run.assert_moved(all_reduce="f32[1,5,6] f32[6]")


SIZES = np.array([37, 0, 50, 30], np.int32)
RAGGED_M = {
    "data-expert": {"lhs": "d", "rhs": "m", "bias": "m", "y": "d"},
    "row-column": {"lhs": "- d", "rhs": "- d m", "bias": "- m", "y": "- m"},
}


@pytest.mark.parametrize(("kind", "name"), cases(RAGGED_M, []))
@pytest.mark.parametrize("format", [None, "fp8_block"])
def test_ragged_m(kind, name, format):
    def function(lhs, rhs, bias):
        if format:
            lhs, rhs = oj.quantize(lhs, format, -1, SIZES), oj.quantize(rhs, "fp8_tile", -2)
        return oj.grouped_gemm(lhs, rhs, SIZES, bias=bias)

    inputs = {"lhs": values(128, 256), "rhs": values(4, 256, 256), "bias": values(4, 256)}
    run = compare(function, inputs, None if format else values(128, 256), meshes.mesh(kind, 2, 2), RAGGED_M[name])
    assert set(run.moved) == {"all-reduce"}


@pytest.mark.parametrize(("kind", "name"), cases(["arrays", "quantised"], []))
def test_ragged_k(kind, name):
    def function(lhs, rhs, bias):
        if name == "quantised":
            lhs, rhs = oj.quantize(lhs.T, "fp8_block", 0, SIZES).mT, oj.quantize(rhs, "fp8_tile", 0, SIZES)
        return oj.grouped_gemm(lhs, rhs, SIZES, bias=bias)

    inputs = {"lhs": values(8, 128), "rhs": values(128, 256), "bias": values(4, 256)}
    if name == "quantised":
        compare(
            function, inputs, None, meshes.mesh(kind, 2, 2), {"lhs": "d", "rhs": "- m", "bias": "- m", "y": "- d m"}
        ).assert_moved()
    else:
        specs = {"lhs": "- d", "rhs": "d m", "bias": "- m", "y": "- - m"}
        run = compare(function, inputs, values(4, 8, 256), meshes.mesh(kind, 2, 2), specs)
        run.assert_moved(all_reduce="f32[4,8,128] f32[8,64]")
