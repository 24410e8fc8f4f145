"""TransformerEngine's JAX names, used as MaxText uses them."""

import functools

import jax
import jax.numpy as jnp
import pytest

import octavo.compat.transformer_engine.jax as te
import octavo.jax as oj
from octavo import Activation
from octavo.compat.transformer_engine.common import recipe as recipes
from octavo.compat.transformer_engine.jax import cpp_extensions as tex
from octavo.compat.transformer_engine.jax.quantize import QuantizerFactory
from octavo.compat.transformer_engine.jax.sharding import MeshResource, global_shard_guard
from tests.jax import meshes
from tests.jax.meshes import assert_close, values

linen = pytest.importorskip("flax.linen")

pytestmark = pytest.mark.usefixtures("on_the_cpu")
X, KERNEL, GAMMA = values(2, 4, 16), values(16, 4), values(16)
COLLECTION = "_overwrite_with_gradient"


def layer(recipe):
    class Product(te.flax.module.TransformerEngineBase):
        @linen.compact
        def __call__(self, x, kernel, numbers, **_):
            found = self.generate_quantizer_set("", COLLECTION, "quantization", recipe)
            ops = tex.noop_collective_op_set
            return te.dense.dense(x, kernel, contracting_dims=numbers[0], quantizer_set=found, collective_op_set=ops)

    return linen.DenseGeneral(4, (1, 2), use_bias=False, dot_general_cls=Product)


@pytest.mark.parametrize(
    "recipe",
    [recipes.MXFP8BlockScaling(), pytest.param(recipes.NVFP4BlockScaling(), marks=pytest.mark.slow), None],
    ids=["mxfp8", "nvfp4", "none"],
)
def test_a_module_quantises_by_its_recipe(recipe):
    x, variables = X.reshape(8, 2, 8), {"params": {"kernel": KERNEL.reshape(2, 8, 4)}}
    expected = oj.dense(X.reshape(8, 16), KERNEL, recipe=recipe and recipe.to_octavo())
    assert_close(layer(recipe).apply(variables, x), expected)
    jax.eval_shape(jax.grad(lambda variables: layer(recipe).apply(variables, x).sum()), variables)


@pytest.mark.slow
def test_delayed_scaling_goes_on_in_the_gradient():
    model, x = layer(recipes.DelayedScaling(amax_history_len=4)), X.reshape(8, 2, 8)
    variables = model.init(jax.random.key(0), x)
    step = jax.jit(jax.value_and_grad(lambda variables, x: jnp.abs(model.apply(variables, x)).sum()))
    first, gradients = step(variables, x)
    variables[COLLECTION] = gradients[COLLECTION]
    assert float(step(variables, x)[0]) == pytest.approx(float(first), 1e-5)
    # The scale of the last step saturates an x that has grown.
    assert step(variables, 64 * x)[0] < 32 * first


def test_autocast_sets_the_recipe_of_new_sets():
    with te.autocast(True, recipes.MXFP8BlockScaling()):
        inside = QuantizerFactory.create_set(2)
    assert [each.recipe for each in inside] == [recipes.MXFP8BlockScaling().to_octavo()] * 2
    assert QuantizerFactory.create_set() == te.quantize.noop_quantizer_set


def test_the_norm_layers_are_octavos():
    kernels, biases = (values(16, 2, 8), values(8, 16)), (values(2, 8), GAMMA)
    theirs = {"activation_type": ("clamped_silu", "clamped_linear"), "activation_params": {"limit": 2.0}}
    ours = {"activation": Activation("silu", True, 1.702, 2.0, 1.0), "recipe": None}

    @jax.jit
    def both(x):
        mlp, dense = (x, GAMMA, None, kernels, biases, "rmsnorm"), (x, KERNEL, GAMMA, GAMMA)
        actual = te.layernorm_mlp.layernorm_mlp(*mlp, **theirs), te.layernorm_dense.layernorm_dense(*dense)
        return actual, (oj.layernorm_mlp(*mlp, **ours), oj.layernorm_dense(*dense, recipe=None))

    assert_close(*both(X))
    with pytest.raises(ValueError, match="activation_type must be one of"):
        te.layernorm_mlp.layernorm_mlp(X, GAMMA, None, kernels, biases, "rmsnorm", activation_type=("tanh",))


def test_a_collective_runs_over_the_sequence_axis():
    with pytest.raises(ValueError, match="tpsp_resource"):
        tex.CollectiveOpSet.create(tex.CollectiveOp.ALL_GATHER)
    tex.collective_gemm_bootstrap(2, 2, 0, 2)
    with global_shard_guard(MeshResource(dp_resource="d", tpsp_resource="m")):
        ops = tex.CollectiveOpSet.create(tex.CollectiveOp.REDUCE_SCATTER)
    function = functools.partial(te.dense.dense, contracting_dims=((2,), (0,)), collective_op_set=ops)
    specs, mesh = {"x": "- - m", "kernel": "m", "y": "- m"}, meshes.mesh("explicit", 1, 2)
    run = meshes.compare(function, {"x": X, "kernel": KERNEL}, None, mesh, specs, plain=lambda x, kernel: x @ kernel)
    assert set(run.moved) == {"collective-permute"}


def test_8_bit_attention_is_refused():
    recipe = recipes.DelayedScaling(fp8_dpa=True)
    with pytest.raises(ValueError, match="fp8_dpa in JAX"), te.autocast(True, recipe):
        pass
    with pytest.raises(ValueError, match="fp8_dpa in JAX"):
        QuantizerFactory.create_set(fp8_recipe=recipe)
    for call in (functools.partial(oj.convert, linen.Dense(4)), functools.partial(oj.dense, X, KERNEL)):
        with pytest.raises(NotImplementedError, match=r"no 8-bit attention: pass recipe.replace\(attention=False\)"):
            call(recipe=recipe.to_octavo())
