import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo.formats import FORMATS, Format
from octavo.jax.ops.quantize.scaling import divide
from tests.jax.support import BF16, FP16, FP32, assert_pytorchs_bits, ints, uneven

slow = pytest.mark.slow
OTHERS = {
    "e5m2_tensor": Format("e5m2", (None, None), "fp32"),
    "nvfp4_tiles": Format("e2m1", (16, 16), "two_level"),
    "ocp": Format("e2m1", (1, 32), "e8m0_floor"),
    "fp32_blocks": Format("e4m3", (1, 128), "fp32"),
    "two_level_rows": Format("e4m3", (1, None), "two_level"),
}
ALL = FORMATS | OTHERS
SIZES = ints([0, 130, 1, 19])


def _awkward(dtype):
    x = uneven(3, 131, 141, dtype=dtype)
    x[0, 3], x[0, :, 5], x[1, 7, 9], x[2, 130, 140] = 0, 0, np.nan, -np.inf
    return x


@pytest.mark.parametrize("name", FORMATS)
def test_has_pytorchs_bits(target, name):
    assert_pytorchs_bits(_awkward(BF16), name, -2 if name in ("fp8_tile", "mxfp4", "fp8_row") else -1)


@slow
@pytest.mark.parametrize(("axis", "dtype"), [(-1, FP32), (-2, FP16)])
@pytest.mark.parametrize("name", ALL)
def test_has_pytorchs_bits_in_any_format(target, name, axis, dtype):
    assert_pytorchs_bits(_awkward(dtype), ALL[name], axis, key=jax.random.key(3) if axis == -2 else None)


def _grouped():
    x = uneven(170, 45)
    x[SIZES.sum() :] = np.nan
    return x


def test_groups_and_noise_have_pytorchs_bits(target):
    assert_pytorchs_bits(_grouped(), "nvfp4", 0, SIZES, jax.random.key(1))


@slow
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALL)
def test_groups_in_any_format(target, name, axis):
    assert_pytorchs_bits(_grouped(), ALL[name], axis, SIZES, jax.random.PRNGKey(2) if "e2m1" in ALL[name].key else None)


@slow
@pytest.mark.parametrize("sizes", [None, SIZES])
def test_a_given_factor(target, sizes):
    factor = np.array([3, 900, 0.1, 7], np.float32)
    assert_pytorchs_bits(
        _awkward(BF16) if sizes is None else _grouped(),
        "fp8_tensor",
        -1,
        sizes,
        factor=factor[: 3 + (sizes is not None)],
    )


@slow
@pytest.mark.parametrize(
    ("shape", "name", "axis"),
    [((33,), "nvfp4", 0), ((33,), "fp8_tensor", 0), ((40, 2, 3, 5), "mxfp4", 0), ((2, 3, 2, 5, 20), "fp8_tile", -2)]
    + [((0, 5), name, axis) for name in ("fp8_tile", "fp8_row", "nvfp4") for axis in (0, 1)],
)
def test_any_shape(target, shape, name, axis):
    assert_pytorchs_bits(uneven(*shape), name, axis)


def test_division_is_correctly_rounded(target):
    by = np.exp(np.random.default_rng(0).uniform(-70, 70, 100_000)).astype(np.float32)
    by[:6] = 448, np.nextafter(np.float32(448), 0), np.nextafter(np.float32(448), 999), 1, np.inf, np.nan
    np.testing.assert_array_equal(jax.jit(lambda by: divide(448.0, by))(by), np.float32(448) / by)


def test_is_a_pytree_that_maps_and_transposes(target):
    x = uneven(2, 3, 40)

    @jax.jit
    def run(x):
        q, mapped = oj.quantize(x, "mxfp4"), jax.vmap(lambda member: oj.quantize(member, "mxfp4"))(x)
        own = oj.ScaledTensor(q.data.mT, q.scales.mT, "mxfp4", -2)
        return q.dequantize(), mapped.dequantize(), q.mT.dequantize().mT, own.dequantize().mT

    first, *others = map(np.asarray, run(x))
    assert first.any() and all((other == first).all() for other in others)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be an array"),
        ({"x": ints([1])}, TypeError, "x must have a dtype"),
        ({"format": "fp7"}, ValueError, "format must be one of"),
        ({"axis": 2}, ValueError, "axis must be in"),
        ({"group_sizes": ints([3, 2])}, ValueError, "sum to at most 4"),
        ({"group_sizes": ints([-1])}, ValueError, "must not be negative"),
        ({"factor": np.float32(2)}, ValueError, "factor needs"),
        ({"key": 3}, TypeError, "key must be a PRNG key"),
    ],
)
def test_refuses(arguments, error, message):
    with pytest.raises(error, match=message):
        oj.quantize(**{"x": np.ones((4, 8), jnp.bfloat16)} | arguments)
