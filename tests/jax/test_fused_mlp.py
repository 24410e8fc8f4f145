"""`layernorm_mlp` where it is the plan of PyTorch's `feed_forward`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies

import octavo.compat.transformer_engine.jax as te
import octavo.jax as oj
from octavo.compat.transformer_engine.jax.quantize import QuantizerSet
from octavo.recipes import DEFAULT
from octavo.torch.ops.blocks.api import feed_forward
from octavo.torch.ops.blocks.parts import Norm, Projection
from tests.jax.meshes import assert_close, values
from tests.jax.support import BF16, FP32, assert_like_pytorch, uneven

slow = pytest.mark.slow
INPUTS = {
    "x": values(4, 8, 128, dtype=BF16),
    "gamma": values(128),
    "up": values(128, 2, 128) / 32,
    "down": values(128, 128) / 16,
}


def mlp(x, gamma, up, down, up_bias=None, down_bias=None, centered=False, activation="swiglu"):
    return oj.layernorm_mlp(
        x, gamma, None, (up, down), (up_bias, down_bias), "rmsnorm", centered, activation=activation
    )


def compatible(x, gamma, up, down, **options):
    options |= {"activation_type": ("silu", "linear"), "quantizer_sets": (QuantizerSet(DEFAULT),) * 2}
    return te.layernorm_mlp.layernorm_mlp(x, gamma, None, (up, down), (None, None), "rmsnorm", **options)


def gradients(function, trained=tuple(INPUTS)):
    def loss(own, inputs):
        return jnp.sin(function(**inputs | own).astype(FP32)).sum()

    return lambda inputs: jax.value_and_grad(loss)({name: inputs[name] for name in trained}, inputs)


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=slow)])
def test_it_is_pytorchs(target, full):
    hidden, width, activation = (136, 256, "geglu") if full else (64, 128, "swiglu")
    inputs = {"x": uneven(3, 50 if full else 5, hidden), "gamma": uneven(hidden, dtype=FP32)}
    inputs |= {"up": uneven(hidden, 2 * width, dtype=FP32) / 16, "down": uneven(width, hidden)}
    inputs |= {"up_bias": uneven(2 * width), "down_bias": uneven(hidden)} if full else {}

    def theirs(x, gamma, up, down, up_bias=None, down_bias=None):
        layers = Projection(up.T, up_bias), Projection(down.T, down_bias)
        return feed_forward(x, None, Norm(gamma, 1e-6, full), layers, activation=activation, add=False)[0]

    ours = functools.partial(mlp, centered=full, activation=activation)
    hopper_on = target.device if target.backend == "hopper" else None
    assert_like_pytorch(ours, theirs, inputs, uneven(*inputs["x"].shape), hopper_on=hopper_on)


@slow
@pytest.mark.parametrize("trained", ["down", "gamma"])
def test_a_gradient_is_the_same_alone_and_recomputed(hopper_target, trained):
    expected = jax.jit(gradients(mlp))(INPUTS)[1][trained]
    assert_close(jax.jit(gradients(jax.checkpoint(mlp), [trained]))(INPUTS)[1][trained], expected, 0)


@pytest.mark.parametrize(
    ("function", "policy", "gemms"),
    [(mlp, None, 7), (mlp, policies.dots_saveable, 6), (compatible, policies.save_only_these_names("ffn1"), 6)],
    ids=["nothing", "dots", "compatible by name"],
)
def test_the_gate_is_in_a_gemm_which_a_policy_saves(recorder, function, policy, gemms):
    launches = []
    recorder.launcher = lambda kernel, _: lambda *_: launches.append(kernel.type)
    jax.block_until_ready(jax.jit(gradients(jax.checkpoint(function, policy=policy)))(INPUTS))
    assert sum("Gemm<" in each for each in launches) == gemms
    assert sum("Swiglu" in each for each in launches) == gemms - 4


@slow
def test_a_map_over_layers(on_the_cpu):
    stacked = jax.tree.map(lambda x: np.stack([x, x[::-1]]), INPUTS)
    last = jax.tree.map(lambda x: x[1], (stacked, jax.jit(jax.vmap(gradients(mlp)))(stacked)))
    assert_close(last[1], jax.jit(gradients(mlp))(last[0]), 1e-2)
