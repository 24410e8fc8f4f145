"""Inputs and comparisons that the conformance suites share."""

import contextlib
import os
from typing import NamedTuple
from unittest import mock

import torch

BF16, FP16, FP32 = FLOATS = (torch.bfloat16, torch.float16, torch.float32)
E4M3 = torch.float8_e4m3fn


class Target(NamedTuple):
    backend: str
    device: str

    @property
    def accumulation(self):
        """The error allowed in a sum, as a share of |a| @ |b|. FP8 tensor cores keep about 13 bits in a block."""
        return 2**-10 if self.backend == "hopper" or self == ("triton", "cuda") else 2**-18

    def randn(self, *shape, dtype=BF16, scale=1.0):
        """Normal values, the same on every device."""
        return (torch.randn(shape) * scale).to(dtype).to(self.device)

    def uneven(self, *shape, dtype=BF16, spread=3):
        """Normal values whose size changes along both axes, so that a scale taken from the wrong block shows."""
        rows, columns = torch.randint(-spread, spread + 1, (*shape[:-1], 1)), torch.arange(shape[-1]) // 128 % 3
        tiles = torch.arange(shape[-2])[:, None] // 128 % 2
        return (torch.randn(shape) * 2.0 ** (rows + columns - 2 * tiles - 3)).to(dtype).to(self.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)


@contextlib.contextmanager
def reference_backend():
    with mock.patch.dict(os.environ, OCTAVO_BACKEND="reference"):
        yield


def views(x):
    """Return x's values in awkward layouts: transposed, every second column, and at an odd address."""
    spaced = x.new_zeros(*x.shape[:-1], 2 * x.shape[-1])[..., ::2]
    shifted = x.new_zeros(x.numel() + 1)[1:].view(x.shape)
    return [x.mT.contiguous().mT if x.ndim > 1 else x, spaced.copy_(x), shifted.copy_(x)]


def step(function, inputs, dy):
    """Return {"y": function(**inputs)} and the gradient of each floating-point tensor among the inputs."""
    trained = {
        name: value.detach().requires_grad_()
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }
    y = function(**inputs | trained)
    gradients = torch.autograd.grad(y, list(trained.values()), dy.to(y.dtype))
    return {"y": y.detach(), **dict(zip(trained, gradients, strict=True))}


def moved(inputs, device, dtype=None):
    """Return the inputs on `device`, with floating-point tensors in `dtype`."""
    return {
        name: value.to(device, dtype if value.is_floating_point() else None) if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }


def assert_same(actual, expected):
    """Tensors, or collections of them, are equal in dtype, shape and every value, and hold no NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_sum(actual, exact, magnitude, accumulation):
    """Each element is `exact`, within `accumulation` times `magnitude` and one rounding to its dtype."""
    assert actual.shape == exact.shape
    info = torch.finfo(actual.dtype)
    slack = accumulation * magnitude
    bound = slack + info.eps / 2 * (exact.abs() + slack).clamp(min=info.tiny)
    excess = (actual.detach().to(exact.device, torch.float64) - exact).abs() / bound
    wrong = ~(excess <= 1)
    assert not wrong.any(), f"{wrong.sum()} wrong, first at {wrong.nonzero()[0].tolist()}, worst {excess.max():.3g}x"


def assert_near(actual, expected, overall, per_row):
    """Each named tensor's relative error is at most `overall`, each row's at most `per_row`, and zero rows are zero."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        if not wanted.numel():
            continue
        wanted = wanted.double().reshape(-1, wanted.shape[-1])
        errors = (actual[name].to(wanted).reshape(wanted.shape) - wanted).norm(dim=1)
        norms = wanted.norm(dim=1)
        assert errors.norm() <= overall * norms.norm(), f"{name}: error {errors.norm() / norms.norm():.3g}"
        # A row that is small through cancellation is held to the size of a usual one.
        usual = norms.norm() / norms.count_nonzero().clamp(min=1).sqrt()
        wrong = errors > per_row * torch.where(norms > 0, norms.maximum(usual), 0)
        assert not wrong.any(), f"{name}: rows {wrong.nonzero().flatten().tolist()[:8]} are wrong"
