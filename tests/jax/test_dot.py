"""The drop-ins for `lax.dot_general`, `jnp.einsum` and `lax.ragged_dot`, and Linen's class."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import octavo.jax as oj
from octavo import Recipe
from octavo.jax.ops.dense import records
from octavo.recipes import RECIPES
from tests.jax import meshes
from tests.jax.meshes import assert_close, values

pytestmark = pytest.mark.usefixtures("on_the_cpu")
slow = pytest.mark.slow
BF16, FP32 = jnp.bfloat16, jnp.float32
LAYER = ((1,), (0,)), ((), ())
X, KERNEL, SIZES = values(8, 16), values(16, 4), np.array([3, 0, 4], np.int32)


@pytest.mark.parametrize("kernel", [0, 1])
@pytest.mark.parametrize(
    "numbers",
    [
        (((0, 3), (2, 1)), ((1,), (0,))),
        pytest.param((((0, 3, 1), (2, 1, 0)), ((), ())), marks=slow),
        pytest.param((((), ()), ((0,), (2,))), marks=slow),
    ],
)
def test_dot_general_takes_any_dimension_numbers(numbers, kernel):
    lhs, rhs = values(8, 2, 5, 3, dtype=BF16), values(2, 3, 8, 6, dtype=BF16)
    options = {"dimension_numbers": numbers, "preferred_element_type": FP32}
    actual = jax.jit(functools.partial(oj.dot_general, **options, recipe=None, kernel=kernel))(lhs, rhs)
    assert_close(actual, lax.dot_general(lhs, rhs, **options))


@pytest.mark.parametrize("dtypes", [(BF16, FP32), (FP32, BF16), (BF16, BF16), (jnp.float16, BF16), (bool, BF16)])
def test_results_have_jaxs_dtypes(dtypes):
    x, kernel = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in zip([(8, 16), (16, 4)], dtypes, strict=True))

    def products(x, kernel):
        return (
            oj.dot_general(x, kernel, LAYER),
            oj.einsum("tk,kn", x, kernel),
            oj.ragged_dot(x, kernel[None], SIZES[:1]),
        )

    assert {y.dtype for y in jax.eval_shape(products, x, kernel)} == {jax.eval_shape(jnp.matmul, x, kernel).dtype}


@pytest.mark.parametrize(
    ("equation", "x", "w"),
    [
        ("bsd,dhk->bhsk", (2, 16, 128), (128, 2, 8)),
        ("dt,hd->ht", (128, 32), (16, 128)),
        pytest.param("bsd,ebd->bes", (2, 32, 128), (16, 2, 128), marks=pytest.mark.slow),
    ],
)
def test_a_large_token_spoils_no_other_whichever_way_einsum_orders_them(equation, x, w):
    x, w = (np.random.default_rng(shape).standard_normal(shape, np.float32) for shape in (x, w))
    of_x, of_w, of_y = equation.replace("->", ",").split(",")
    token = "s" if "s" in of_x else "t"
    np.moveaxis(x, of_x.index(token), 0)[0] *= 1e5
    expected = np.delete(np.einsum(equation, x, w), 0, of_y.index(token))
    ways = functools.partial(jnp.einsum, _dot_general=oj.dot_general), functools.partial(oj.einsum, kernel=0)
    for einsum, labels, pair in (
        (ways[0], equation, (x, w)),
        *((way, f"{of_w},{of_x}->{of_y}", (w, x)) for way in ways),
    ):
        y = jax.jit(functools.partial(einsum, labels))(*pair)
        assert np.linalg.norm(np.delete(y, 0, of_y.index(token)) - expected) < 0.045 * np.linalg.norm(expected)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "fp8_block")) for name in RECIPES])
def test_each_is_a_layer_in_every_recipe(name):
    """The programs are the layers' own, so there is little to compile beside them."""

    def options(groups=1):
        recipe = RECIPES[name]
        state = recipe.delayed and oj.DelayedState.create(recipe, groups)
        return {"recipe": name, "state": state, "key": jax.random.key(1) if recipe.stochastic_rounding else None}

    expected, kernels = oj.dense(X, KERNEL, **options()), values(3, 16, 4)
    assert_close(oj.dot_general(X, KERNEL, LAYER, **options()), expected, 0)
    assert_close(oj.einsum("kn,tk->nt", KERNEL, X, kernel=0, **options()), expected.T, 0)
    assert_close(oj.ragged_dot(X, kernels, SIZES, **options(3)), oj.grouped_dense(X, kernels, SIZES, **options(3)), 0)


def test_einsum_takes_what_jaxs_takes():
    arrays = values(2, 1, 4, 4), values(3, 4, 5), values(5, 6)
    equation = "...ii,...ij,jk->k..."
    actual = jax.jit(lambda *arrays: oj.einsum(equation, *arrays, recipe=None))(*arrays)
    assert_close(actual, np.einsum(equation, *arrays))


def test_labels_may_be_lists_and_dimensions_arrays():
    numbers = (np.array([1]), np.array([0])), (np.zeros(0, int),) * 2
    assert_close(oj.dot_general(X, KERNEL, numbers), oj.dense(X, KERNEL), 0)
    assert_close(oj.einsum(KERNEL, [1, 2], X, [0, 1], [0, 2], out=None, kernel=0), oj.dense(X, KERNEL), 0)


def test_integers_take_the_dtype_of_the_result():
    """FP16 would overflow, and BF16 would round."""
    counts, kernel = np.full((8, 16), 100_001, np.int32), KERNEL.astype(jnp.float16)
    dot = jax.jit(functools.partial(oj.einsum, "tk,kn->tn", recipe=None, preferred_element_type=FP32))
    assert_close(dot(counts, kernel), counts.astype(FP32) @ kernel.astype(FP32))
    assert_close(dot(X > 0, KERNEL > 0), (X > 0).astype(FP32) @ (KERNEL > 0).astype(FP32))


def test_a_batch_dimension_may_be_symbolic():
    product, x = jax.jit(lambda x: oj.einsum("bqd,bkd->bqk", x, x, recipe=None)), values(3, 2, 4)
    exported = jax.export.export(product)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 4"), FP32))
    assert_close(exported.call(x), x @ x.transpose(0, 2, 1))


def test_without_a_key_the_noise_follows_the_operands():
    recipe = Recipe(None, ("fp8_block", "fp8_tile"), None, stochastic_rounding=True)

    @jax.jit
    def dx(x):
        return jax.vjp(lambda x: oj.dot_general(x, np.eye(16, dtype=FP32), LAYER, recipe=recipe), x)[1](X)[0]

    draws = np.stack([dx(X + step) for step in range(256)])
    assert_close(draws[0], dx(X), 0)
    assert np.abs(draws.mean(0) - X).max() < np.abs(draws[0] - X).max() / 4


SHARDED = {
    "two sums": ((((1, 2), (0, 1)), ((), ())), (8, 4, 32), (4, 32, 16), {"x": "d - m", "w": "- m", "y": "d"}),
    "batch": ((((2,), (1,)), ((0,), (0,))), (4, 8, 32), (4, 32, 16), {"x": "d", "w": "d - m", "y": "d - m"}),
}


@pytest.mark.parametrize(("kind", "name"), meshes.cases(SHARDED, ["explicit-two sums", "explicit-batch"]))
def test_any_dimension_can_be_sharded(kind, name):
    numbers, x, w, specs = SHARDED[name]
    inputs = {"x": values(*x), "w": values(*w)}
    dy = values(*lax.dot_general(*inputs.values(), numbers).shape)
    ours, theirs = (
        (lambda x, w: oj.dot_general(x, w, numbers, recipe=None)),
        lambda x, w: lax.dot_general(x, w, numbers),
    )
    assert set(meshes.compare(ours, inputs, dy, meshes.mesh(kind, 2, 2), specs, plain=theirs).moved) == {"all-reduce"}


def test_a_batch_that_only_one_operand_splits():
    numbers, *shapes, _ = SHARDED["batch"]
    mesh, (x, w) = meshes.mesh("explicit", 2, 2), (values(*shape) for shape in shapes)
    y = jax.eval_shape(
        lambda *pair: oj.dot_general(*pair, numbers), meshes.put(mesh, x, "d"), meshes.put(mesh, w, "- d m")
    )
    assert y.sharding.spec == jax.P("d", None, "m")


def test_linens_class_keeps_delayed_scaling_in_its_gradient():
    """The layer is called twice in a step, and two microbatches' gradients are added up."""
    linen, nn = pytest.importorskip("flax.linen"), pytest.importorskip("octavo.jax.nn")
    layer = linen.Dense(4, use_bias=False, dot_general_cls=functools.partial(nn.DotGeneral, "fp8_delayed"))
    variables = jax.tree.map(jnp.zeros_like, jax.eval_shape(layer.init, jax.random.key(0), X))
    variables["params"], collection = {"kernel": KERNEL}, "_overwrite_with_gradient"
    gradient = jax.jit(jax.grad(lambda variables, x: sum(layer.apply(variables, x * i).sum() for i in (1, 3))))
    for scale in (8, 1):
        parts = [gradient(variables, X * scale * i)[collection] for i in (1, 2)]
        variables[collection] = jax.tree.map(jnp.add, *parts)
    state = jax.jit(records.state, static_argnums=0)(RECIPES["fp8_delayed"], *jax.tree.leaves(variables[collection]))
    largest = np.abs(X).max()
    np.testing.assert_allclose(state.history[0, 0, :3], [6 * largest, 48 * largest, 0], rtol=2e-3)
    np.testing.assert_allclose(state.factors[:, 0], [448 / 48 / largest, 448 / np.abs(KERNEL).max(), 57344], rtol=2e-3)
    with pytest.raises(ValueError, match="take that collection from init"):
        layer.apply({"params": variables["params"]}, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oj.dot_general(X, KERNEL, LAYER, recipe="fp8_delayed"), TypeError, "state must be a DelayedState"),
        (lambda: oj.dot_general(X, KERNEL, LAYER, kernel=2), ValueError, "kernel must be the place"),
        (lambda: oj.dot_general(SIZES, SIZES, ((0,), (0,))), TypeError, "common dtype must be one of"),
        (lambda: oj.einsum("ij,jk,kl", X, KERNEL, KERNEL.T, kernel=1), ValueError, "kernel needs two operands"),
        (lambda: oj.ragged_dot(X, KERNEL[None], SIZES[:1], sum_dtype="float16"), TypeError, "sum_dtype must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
