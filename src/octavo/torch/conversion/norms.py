"""transformers' RMS norms, each a chain of eager passes in fp32, on Octavo's one kernel."""

import functools
import inspect
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.hopper import norm
from octavo.hopper.arrays import Array, contiguous
from octavo.hopper.program import Context
from octavo.symbols import settle
from octavo.torch import _private, backends, bridge, checks
from octavo.torch.conversion import classes
from octavo.torch.nn import decoding
from octavo.torch.ops import arguments
from octavo.torch.ops.norm.api import rms_norm


class ConvertedNorm(nn.Module):
    """What a transformers norm's class is combined with."""

    weight: Tensor
    variance_epsilon: float

    @classes.stands_in
    def forward(self, hidden_states: Tensor) -> Tensor:
        dtype = hidden_states.dtype
        if dtype in checks.FLOATS and dtype == self.weight.dtype == arguments.output_dtype(hidden_states):
            return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)
        # Families differ in the dtype that they return for mixed ones.
        return super().forward(hidden_states)


class DecodingNorm(nn.Module):
    """What the class of a fused block's norm is combined with.

    A block that decodes runs its own code, and waits for the host. So its norms are one launch each, with few checks.
    """

    weight: Tensor
    variance_epsilon: float
    _octavo_fused = True

    @classes.stands_in
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and decoding.few(x := args[0]) and self._octavo_fused:
            weight = _private.parameters(self).get("weight")
            if _fits(x, weight) and _is_rms_norm(classes.own_forward(type(self))):
                bridge.launch(_normalize, y := torch.empty_like(x), x, weight, float(self.variance_epsilon))
                return y
        return super().forward(*args, **kwargs)


def _fits(x: Tensor, weight: Any) -> bool:
    if type(weight) is not nn.Parameter or (weight.dtype, weight.device, weight.shape) != (
        x.dtype,
        x.device,
        x.shape[-1:],
    ):
        return False
    if _private.intercepted() or backends.choose(x.device, not x.numel(), plain=True) != "hopper":
        return False
    in_vectors = x.is_contiguous() and weight.is_contiguous() and not (x.data_ptr() | weight.data_ptr()) % 16
    return in_vectors and x.dtype in checks.FLOATS and norm.takes(x.shape[-1], *[bridge.NAMES[x.dtype]] * 3)


def _normalize(context: Context, y: Array, x: Array, weight: Array, eps: float) -> None:
    shape = math.prod(x.shape[:-1]), settle(x.shape[-1])
    x, y = [contiguous(each.pointer, shape, each.dtype) for each in (x, y)]
    norm.forward(context, x, None, norm.gamma(weight, (eps, False)), x.dtype, y, None, None, None)


def find(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        kind, weight = type(module), _private.parameters(module).get("weight")
        theirs = classes.original(module).__module__.startswith("transformers.") and hasattr(module, "variance_epsilon")
        plain = type(weight) is nn.Parameter and weight.ndim == 1
        if theirs and plain and not classes.patched(module) and _is_rms_norm(classes.own_forward(kind)):
            yield name, module


@functools.cache
def _is_rms_norm(forward: Any) -> bool:
    """Try it, since some norms with these attributes subtract the mean, add one to the weight or take a gate."""
    if len(inspect.signature(forward).parameters) != 2:
        return False
    x = torch.arange(24, dtype=torch.float32, device="cpu").view(1, 3, 8).sin() + 0.5
    weight = x[0, 0].flip(0)
    try:
        y = forward(SimpleNamespace(weight=weight, variance_epsilon=0.25), x)
    except (AttributeError, TypeError):  # It depends on more than those two attributes.
        return False
    return torch.allclose(y, F.rms_norm(x, (8,), weight, 0.25), atol=1e-6)
