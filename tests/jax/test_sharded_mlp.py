"""The fused MLP on meshes."""

import functools

import jax
import numpy as np
import pytest
from jax import checkpoint_policies as policies

from tests.jax import meshes
from tests.jax.meshes import assert_close, values
from tests.jax.support import BF16
from tests.jax.test_delayed import error
from tests.jax.test_fused_mlp import compatible, gradients, mlp
from tests.jax.test_traffic import received

slow = pytest.mark.slow
X = values(4, 8, 128, dtype=BF16)
DATA = {"x": "d", "y": "d"}
TENSOR = DATA | {"up": "- - m", "down": "m"}
BOTH = {"x": "d - m", "y": "d - m", "gamma": "d", "up": "d - m", "down": "m d"}


def inputs(width=256, biases=False):
    found = {"x": X, "gamma": values(128), "up": values(128, 2, width) / 32, "down": values(width, 128) / 16}
    return found | ({"up_bias": values(2, width), "down_bias": 8 * values(128)} if biases else {})


def moved(x, **others):
    """Backward's tokens are split otherwise than forward's."""
    y = mlp(jax.lax.with_sharding_constraint(x, jax.P(("d", "m"))), **others)
    return jax.lax.with_sharding_constraint(y, jax.P(("m", "d")))


WHOLE = inputs(256, True)
JOINED = WHOLE | {"up": WHOLE["up"].reshape(128, -1), "up_bias": WHOLE["up_bias"].ravel()}
# The inputs, the shardings, and the error that is allowed. Each shard of the width rounds its y and dx to BF16, and
# one that cuts a block rounds gate and up to other levels.
SPLITS = {
    "tensor": (WHOLE, TENSOR, 2**-7),
    "a block is cut": (inputs(384, True), TENSOR, 2**-5),
    "tensor and fsdp": (WHOLE, BOTH, 2**-7),
    "sequences": (WHOLE, BOTH | {"x": "d m", "y": "d m"}, 2**-10),
    "one matrix": (JOINED, TENSOR | {"up": "- m"}, 2**-7),
}
KINDS = "mixed", "explicit", "explicit", "mixed", "explicit"


@slow
@pytest.mark.parametrize(("kind", "name"), [("auto", name) for name in SPLITS] + [*zip(KINDS, SPLITS, strict=True)])
def test_it_gives_what_one_device_does(hopper_target, kind, name):
    if hopper_target.device != "cpu":
        pytest.skip("the mesh is of CPU devices")
    given, specs, limit = SPLITS[name]
    run, alone = meshes.step(mlp, given, X, meshes.mesh(kind, 2, 2), specs), meshes.step(mlp, given, X)
    assert max(error(run.results[key], expected) for key, expected in alone.results.items()) < limit
    for key in ("y", "x", "down"):
        assert tuple(run.results[key].sharding.spec)[: len(wanted := meshes.spec(specs[key]))] == tuple(wanted)


@slow
def test_a_split_width_is_not_gathered():
    run = meshes.compare(mlp, inputs(128, True), X, meshes.mesh("auto", 1, 2), TENSOR, 0.05)
    run.assert_moved(all_reduce="f32[4,8,128] f32[4,8,128] f32[128]")


@slow
def test_the_compatible_layer_gathers_the_sequences_if_its_axes_say_so():
    function = functools.partial(compatible, dot_1_input_axes=("batch", None, None))
    with pytest.importorskip("flax.linen").logical_axis_rules([("batch", "d")]):
        run = meshes.step(function, inputs(), X, meshes.mesh("auto", 2, 2), TENSOR | {"x": "d m"})
    assert_close(run.results, meshes.step(mlp, inputs(), X).results, 0.05)
    assert not any(each.startswith("u8") for each in run.moved["all-gather"])


FSDP = {"hidden": {"up": "m", "down": "- m"}, "width": {"up": "- - m", "down": "m"}}


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=slow)])
@pytest.mark.parametrize("name", ["hidden", pytest.param("width", marks=slow)])
def test_only_the_kernels_travel_under_fsdp(kind, name):
    given = inputs(512)
    run = meshes.compare(mlp, given, X, meshes.mesh(kind, 2, 2), FSDP[name] | {"x": "md", "y": "md"}, 1e-2)
    in_bf16 = 2 * (given["up"].size + given["down"].size)
    assert 0.5 <= received(run, "all-gather", "all-to-all", "collective-permute") / in_bf16 <= 0.55
    assert len(run.moved["reduce-scatter"]) == 2


def scanned(function, policy, x, **others):
    def block(x, _):
        return x + function(x, **others), None

    return jax.lax.scan(block if policy == "none" else jax.checkpoint(block, policy=policy), x, length=2)[0]


# The function, any policy, the width, the shardings, and the GEMMs of a layer.
STEPS = {
    "tensor": (mlp, "none", 384, TENSOR, 6),
    "fsdp over the width": (mlp, "none", 256, {"x": "dm", "y": "dm", "up": "- - d", "down": "d"}, 6),
    "dots": (mlp, policies.dots_saveable, 256, BOTH, 6),
    "recomputed": (mlp, None, 256, BOTH, 7),
    "by name": (compatible, policies.save_only_these_names("ffn1"), 256, BOTH, 6),
}


@slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("name", STEPS)
def test_each_device_launches_what_one_does(recorder, kind, name):
    (function, policy, width, specs, gemms), launches = STEPS[name], []
    recorder.launcher = lambda kernel, _: lambda *_: launches.append(kernel.type)
    meshes.step(functools.partial(scanned, function, policy), inputs(width), X, meshes.mesh(kind, 2, 2), specs)
    assert sum("Gemm<" in each for each in launches) == 2 * 4 * gemms
    assert sum("Swiglu" in each for each in launches) == 2 * 4 * (gemms - 4)


@slow
def test_backward_may_get_another_plan():
    run = meshes.step(moved, inputs(), X, meshes.mesh("auto", 2, 2), {"x": "dm", "y": "md"})
    assert_close(run.results, meshes.step(mlp, inputs(), X).results, 1e-2)


@slow
@pytest.mark.parametrize("trained", ["down", "down_bias", "gamma"])
def test_a_gradient_is_the_same_alone(trained):
    with jax.set_mesh(mesh := meshes.mesh("auto", 2, 2)):
        given = {name: meshes.put(mesh, x, TENSOR.get(name, "")) for name, x in WHOLE.items()}
        alone, together = (jax.jit(gradients(mlp, names))(given)[1][trained] for names in ([trained], [*given]))
    np.testing.assert_array_equal(alone, together)


@slow
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_map_over_sequences(kind):
    def mapped(x, **others):
        return jax.vmap(lambda x: mlp(x, **others))(x)

    meshes.compare(mapped, inputs(), X, meshes.mesh(kind, 2, 2), TENSOR, 0.05, mlp)


@slow
def test_in_a_shard_map():
    specs = {"x": "m", "y": "m"}
    meshes.compare(meshes.mapped(mlp, specs), inputs(128), X, meshes.mesh("explicit", 1, 2), specs, 1e-2, mlp)
