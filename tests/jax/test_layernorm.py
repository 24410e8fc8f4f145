import functools

import jax
import numpy as np
import pytest

import octavo.jax as oj
import octavo.torch as ot
from octavo.activations import ACTIVATIONS
from octavo.jax import activations
from tests import support
from tests.jax.support import BF16, FP32, assert_like_pytorch, uneven

slow = pytest.mark.slow


def _norm(x, gamma, beta, norm_type, zero_centered):
    values = x.float() - x.float().mean(-1, keepdim=True) * (norm_type == "layernorm")
    values = values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return (values * (gamma.float() + zero_centered) + beta).to(x.dtype)


@pytest.mark.parametrize("norm", [("layernorm", False), pytest.param(("rmsnorm", True), marks=slow)])
def test_layernorm_dense(norm):
    def ours(x, kernel, gamma, beta):
        return oj.layernorm_dense(x, kernel, gamma, beta, None, *norm, recipe=None)

    def theirs(x, kernel, gamma, beta):
        return _norm(x, gamma, beta, *norm) @ kernel

    inputs = {"x": uneven(2, 9, 40), "kernel": uneven(40, 8), "gamma": uneven(40), "beta": uneven(40)}
    assert_like_pytorch(ours, theirs, inputs, uneven(2, 9, 8), 1e-2, 3e-2)


@pytest.mark.parametrize("recipe", [None, pytest.param("fp8_block", marks=slow)])
def test_layernorm_mlp(recipe):
    def ours(x, gamma, beta, first, second, bias):
        return oj.layernorm_mlp(x, gamma, beta, (first, second), (bias, None), activation="swiglu", recipe=recipe)

    def theirs(x, gamma, beta, first, second, bias):
        h = ot.linear(_norm(x, gamma, beta, "layernorm", False), first.flatten(1).T, bias.flatten(), recipe=recipe)
        return ot.linear(ot.activation(h, "swiglu"), second.T, recipe=recipe)

    shapes = {"x": (9, 40), "gamma": (40,), "beta": (40,), "first": (40, 2, 24), "second": (24, 8), "bias": (2, 24)}
    assert_like_pytorch(
        ours, theirs, {name: uneven(*shape) for name, shape in shapes.items()}, uneven(9, 8), 2e-2, 6e-2
    )


@slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(name):
    ours = functools.partial(activations.apply, activation=ACTIVATIONS[name])
    h, dy = 40 * uneven(9, 16, dtype=FP32), uneven(9, 16 // ACTIVATIONS[name].inputs, dtype=FP32)
    with support.reference_backend():
        assert_like_pytorch(ours, lambda h: ot.activation(h, name), {"h": h}, dy, 1e-5, 1e-4)


X, G = np.ones((4, 8), BF16), np.ones(8, BF16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oj.layernorm_dense(X, X.T, G[1:]), ValueError, "gamma must have shape"),
        (lambda: oj.layernorm_dense(X, X.T, G, norm_type="batch"), ValueError, "norm_type must be one of"),
        (lambda: oj.layernorm_dense(X, X.T, G, epsilon=-1), ValueError, "epsilon must be"),
        (lambda: oj.layernorm_mlp(X, G, None, X), TypeError, "kernels must be a pair"),
        (lambda: oj.layernorm_mlp(X, G, None, (X.T, X), activation="swiglu"), ValueError, r"kernels\[0\] must have"),
    ],
)
def test_refuses(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)
