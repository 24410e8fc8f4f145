"""Comparisons for ops that compute in fp32 and round once."""

import torch
import torch.nn.functional as F

from octavo.torch.ops.quantize.api import quantize
from tests.support import assert_sum, moved, reference_backend, step

_GATES = {"glu": "sigmoid", "geglu": "gelu", "qgeglu": "qgelu", "reglu": "relu", "sreglu": "srelu", "swiglu": "silu"}
_FUNCTIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
}


def plain_activation(x, name, interleaved=False, limit=7.0, alpha=1.702, offset=1.0):
    """The activation of that name, written apart from Octavo's."""
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](x)
    gate, up = (x[..., ::2], x[..., 1::2]) if interleaved else x.tensor_split(2, -1)
    if name != "clamped_swiglu":
        return _FUNCTIONS[_GATES[name]](gate) * up
    gate, up = torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, limit * up.sign(), up)
    return gate * torch.sigmoid(alpha * gate) * (up + offset)


def assert_rounded(actual, exact):
    """Each named tensor is the fp64 one, within fp32's error on values of the usual size and one rounding."""
    assert actual.keys() == exact.keys()
    for name, wanted in exact.items():
        assert_sum(actual[name], wanted, wanted.abs() + wanted.abs().mean().nan_to_num(), 2**-16)


def check_step(function, plain, inputs, dy):
    """Compare the result and every gradient with `plain` in fp64, and return them."""
    actual = step(function, inputs, dy)
    assert all(actual[name].dtype == value.dtype for name, value in inputs.items())
    assert_rounded(actual, step(plain, moved(inputs, "cpu", torch.float64), dy.to(actual["y"].dtype).cpu()))
    return actual


def assert_quantizes(q, y, format):
    """q has the bits and the layout of `quantize`."""
    with reference_backend():
        wanted = quantize(y, format)
    assert (q.format, q.axis, q.dtype, q.shape) == (wanted.format, wanted.axis, wanted.dtype, wanted.shape)
    assert torch.equal(q.data.view(torch.uint8), wanted.data.view(torch.uint8))
    assert torch.equal(q.scales.float(), wanted.scales.float())
    assert (q.data.stride(), q.scales.stride()) == (wanted.data.stride(), wanted.scales.stride())
