"""Inputs, and comparisons with PyTorch's reference, which defines every result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import octavo.jax as oj
import octavo.torch as ot
from tests import support
from tests.conftest import select

BF16, FP16, FP32 = jnp.bfloat16, jnp.float16, jnp.float32
_BY_BITS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def accumulation(self):
        # On a GPU, XLA's products use the FP8 tensor cores too.
        return support.Target(*("hopper", "cuda") if self == ("xla", "cuda") else self).accumulation


def uneven(*shape, dtype=BF16, spread=3):
    """Normal values in NumPy, whose size changes along both axes, so that a scale from the wrong block shows."""
    return (
        support.Target("reference", "cpu")
        .uneven(*(1, *shape)[-max(len(shape), 2) :], dtype=torch.float32, spread=spread)
        .numpy()
        .reshape(shape)
        .astype(dtype)
    )


def ints(values):
    return np.array(values, np.int32)


def to_torch(tree):
    def convert(x):
        x = np.array(x)
        return torch.from_numpy(x.view(_BY_BITS.get(x.dtype.name, x.dtype))).view(getattr(torch, x.dtype.name))

    return jax.tree.map(convert, tree)


def step(function, inputs, dy):
    """Return {"y": function(**inputs)} and the gradient of each floating-point input, from one compiled program."""

    def run(inputs, dy):
        trained = {name: x for name, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        y, pull = jax.vjp(lambda trained: function(**inputs | trained), trained)
        return {"y": y, **pull(dy.astype(y.dtype))[0]}

    return to_torch(jax.jit(run)(inputs, dy))


def assert_like_pytorch(ours, theirs, inputs, dy, overall=3e-3, per_row=1e-2, hopper_on=None):
    """Both functions of `inputs` agree in their result and gradients, within the rounding of a few sums.

    PyTorch runs its reference on the CPU, or the Hopper kernels on the device `hopper_on`.
    """
    actual, device = step(ours, inputs, dy), hopper_on or "cpu"
    with pytest.MonkeyPatch.context() as monkeypatch:
        select(support.Target("hopper" if hopper_on else "reference", device), monkeypatch)
        expected = support.step(theirs, support.moved(to_torch(inputs), device), to_torch(dy).to(device))
    assert {name: x.dtype for name, x in actual.items()} == {name: x.dtype for name, x in expected.items()}
    assert all(x.isfinite().all() for x in actual.values())
    support.assert_near(actual, expected, overall, per_row)


def seed_of(key):
    """Return the seed that gives PyTorch the noise of `key`."""
    return torch.from_numpy(np.array(jax.random.bits(key, (2,), jnp.uint32)).view(np.int64))


def _bytes(x):
    return x.where(~x.isnan(), torch.nan).view(torch.int32) if x.dtype == torch.float32 else x.view(torch.uint8)


def assert_pytorchs_bits(x, format, axis, sizes=None, key=None, factor=None):
    def run(x, sizes, key, factor):
        q = oj.quantize(x, format, axis, sizes, key=key, factor=factor)
        return q, (q.dequantize(FP32), q.data, q.scales, q.tensor_scale)

    q, results = jax.jit(run)(x, sizes, key, factor)
    with support.reference_backend():
        seed = None if key is None else seed_of(key)
        wanted = ot.quantize(to_torch(x), format, axis, to_torch(sizes), seed=seed, factor=to_torch(factor))
    values, *parts = to_torch(results)
    assert (q.shape, q.axis, q.odd, q.dtype) == (wanted.shape, wanted.axis, wanted.odd, x.dtype)
    torch.testing.assert_close(values, wanted.dequantize(torch.float32), rtol=0, atol=0, equal_nan=True)
    if sizes is None:
        for part, expected in zip(parts, (wanted.data, wanted.scales, wanted.tensor_scale), strict=True):
            assert part is expected is None or (part.dtype == expected.dtype and _bytes(part).equal(_bytes(expected)))
