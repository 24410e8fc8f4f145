"""The ops among JAX's and Flax's other features: strict modes, sharding types, export and checkpoints."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.meshes import assert_close, values

nnx, nn, serialization = map(pytest.importorskip, ("flax.nnx", "octavo.jax.nn", "flax.serialization"))

pytestmark = pytest.mark.usefixtures("on_the_cpu")
slow = pytest.mark.slow
X, KERNEL, BIAS, SIZES = values(8, 16, dtype=jnp.bfloat16), values(16, 16), values(16), np.int32([3, 5])
STACK, IDS = values(2, 16, 16), np.int32([[0, 1]] * 8)


def delayed(x, kernel, bias):
    state = oj.DelayedState.create()
    amaxes = jax.grad(lambda state: oj.dense(x, kernel, bias, recipe="fp8_delayed", state=state).sum())(state)
    return jax.lax.stop_gradient(state.update(amaxes).factors)


# Each takes X, KERNEL and BIAS.
OPS = {
    "dense": oj.dense,
    "unquantised": functools.partial(oj.dense, recipe=None),
    "nvfp4": lambda x, kernel, _: oj.einsum("tk,kn", x, kernel, preferred_element_type=x.dtype, recipe="nvfp4"),
    "grouped": lambda x, kernel, bias: oj.grouped_dense(x, jnp.stack([kernel] * 2), SIZES, jnp.stack([bias] * 2)),
    "moe": lambda x, kernel, _: oj.moe(x, IDS, x[:, :2], jnp.stack([kernel] * 2), STACK[:, :8], down_bias=STACK[:, 0]),
    "mlp": lambda x, kernel, bias: oj.layernorm_mlp(x, bias, bias, (kernel, kernel), (bias, bias)),
    "gemm": lambda x, kernel, bias: oj.gemm(x, oj.quantize(kernel, "nvfp4", 0), ((1,), (0,)), bias),
    "loss": lambda x, kernel, bias: oj.linear_cross_entropy(x, kernel, IDS[:, 1], bias),
    "attention": lambda x, *_: oj.attention(*[x.reshape(1, 8, 2, 8)] * 3, causal=True),
    "dequantize": lambda x, *_: oj.quantize(x, "fp8_tile", 0, SIZES).dequantize(),
}


def gradients(function):
    return jax.jit(jax.grad(lambda *inputs: function(*inputs).astype(jnp.float32).sum(), (0, 1, 2)))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dense", None),
        *(pytest.param(*case, marks=slow) for case in [*((name, None) for name in [*OPS][1:]), ("gemm", "auto")]),
    ],
)
def test_forbidding_implicit_promotions_changes_nothing(name, kind):
    inputs = [X, KERNEL, BIAS] if kind is None else [meshes.put(meshes.mesh(kind), x, "m") for x in (X, KERNEL, BIAS)]
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = gradients(OPS[name]).lower(*inputs).out_info
        assert jax.eval_shape(delayed, X, KERNEL, BIAS).shape == (3, 1)
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in inputs]


def test_a_variable_serves_as_an_array():
    assert jax.eval_shape(lambda sizes: oj.grouped_dense(X, STACK, nnx.Variable(sizes)), SIZES).shape == X.shape
    assert_close(
        oj.dense(X, nnx.Param(jnp.asarray(KERNEL)), nnx.Param(jnp.asarray(BIAS))), oj.dense(X, KERNEL, BIAS), 0
    )


def test_a_reduced_kernel_gets_its_gradient():
    def layer(x, kernel):
        return oj.dense(x, jax.sharding.reshard(kernel, jax.P(reduced={"d"})), recipe=None)

    specs, plain = {"x": "d", "kernel": "", "y": "d"}, functools.partial(oj.dense, recipe=None)
    meshes.compare(
        layer, {"x": values(8, 16), "kernel": KERNEL}, values(8, 16), meshes.mesh("explicit", 2, 2), specs, plain=plain
    )


@pytest.mark.parametrize("spec", ["- m -", "d m -", "d - m"])
def test_moe_returns_the_sharding_of_x(spec):
    with jax.set_mesh(mesh := meshes.mesh("explicit", 2, 2)):
        layer = nnx.eval_shape(lambda: nn.MoE(4, 16, 8, 2, recipe=None, rngs=nnx.Rngs(0)))
        x = meshes.put(mesh, values(4, 4, 16), spec)
        y, routing = jax.eval_shape(lambda layer, x: layer(x, return_routing=True), layer, x)
    assert y.sharding.spec == x.sharding.spec
    assert routing.expert_ids.shape == (16, 2)


@slow
@pytest.mark.parametrize(("kind", "spec"), [("explicit", "- m -"), ("auto", "d - m")])
def test_moe_is_right_on_any_sharding_of_x(kind, spec):
    layer = nnx.eval_shape(lambda: nn.MoE(4, 16, 8, 2, recipe=None, rngs=nnx.Rngs(0)))
    layer = jax.tree.map(lambda x: values(*x.shape) / 4, layer)

    mesh, x, run = meshes.mesh(kind, 2, 2), values(4, 4, 16), jax.jit(lambda layer, x: layer(x, return_routing=True))
    with jax.set_mesh(mesh):
        actual = run(layer, split := meshes.put(mesh, x, spec))
    assert_close(actual, run(layer, x))
    assert actual[0].sharding.is_equivalent_to(split.sharding, 3)


def test_with_partitioning_names_the_axes_of_a_whole_parameter():
    init = nnx.with_partitioning(nnx.initializers.ones, ("m", None, None))
    with jax.set_mesh(meshes.mesh("auto", 1, 2)):
        layer = nn.GroupedLinear(2, 4, 4, kernel_init=init, rngs=nnx.Rngs(0))
    assert layer.kernel[...].addressable_shards[0].data.tolist() == [[[1] * 4] * 4]


@pytest.mark.parametrize("recipe", ["fp8_delayed", "nvfp4", None])
def test_a_modules_recipe_can_be_assigned(recipe):
    def shapes(first):
        layer = nn.MoE(2, 16, 8, 1, recipe=first, rngs=nnx.Rngs(0))
        layer.recipe = recipe
        return nnx.grad(lambda layer: layer(X).sum(), argnums=nnx.DiffState(0, nn.TRAINED))(layer)

    found = nnx.to_pure_dict(jax.eval_shape(lambda: shapes("fp8_delayed" if recipe is None else "fp8_block")))
    assert ("down_scaling" in found["experts"]) == (recipe == "fp8_delayed")


def test_flax_saves_states_and_quantised_values():
    state, q = (
        oj.DelayedState.create(),
        oj.Quantized(X.astype(jnp.float8_e4m3fn), np.ones((8, 1), np.float32), "fp8_block"),
    )
    tree = {"state": jax.tree.map(lambda x: x + 2, state), "q": q}
    restored = serialization.from_bytes(jax.tree.map(np.zeros_like, tree), serialization.to_bytes(tree))
    assert_close(restored, tree, 0)


def test_a_program_on_the_reference_is_exported():
    mesh = jax.sharding.AbstractMesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P("d"))) for x in (X, KERNEL)]
    assert jax.export.export(jax.jit(functools.partial(oj.dense, recipe=None)))(*shapes).nr_devices == 2
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2 * b, 16"), X.dtype)
    exported = jax.export.export(jax.jit(oj.dense))(rows, KERNEL)
    assert str(exported.out_avals[0].shape) == "(2*b, 16)"
    assert_close(exported.call(X, KERNEL), jax.jit(oj.dense)(X, KERNEL), 0)


def test_an_exported_program_takes_states_and_quantised_values():
    inputs = (
        oj.Quantized(X.astype(jnp.float8_e4m3fn), np.ones((8, 1), np.float32), "fp8_block"),
        oj.DelayedState.create(),
    )
    function = jax.jit(lambda q, state: (q.dequantize(), state))
    exported = jax.export.deserialize(jax.export.export(function)(*inputs).serialize())
    assert_close(exported.call(*inputs), function(*inputs), 0)
