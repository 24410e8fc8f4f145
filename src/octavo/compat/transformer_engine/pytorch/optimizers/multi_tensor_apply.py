"""The multi-tensor ops. Each takes a chunk size, which changes nothing, a flag, and lists of tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import one_of
from octavo.compat.transformer_engine.pytorch.optimizers import steps
from octavo.formats import ELEMENTS, Format
from octavo.torch import _private
from octavo.torch.ops.quantize import scaling

Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    """Calls an op on this rank's shards."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag_buffer: Tensor, tensor_lists: Lists, *args: Any) -> Any:
        shards = [[_private.local(x) for x in tensors] for tensors in tensor_lists]
        return op(self.chunk_size, noop_flag_buffer, shards, *args)


multi_tensor_applier = MultiTensorApply(65536)


def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor) -> None:
    """Write the first list times `scale` to the second, and set the flag if a result is not finite."""
    inputs, outputs = tensor_lists
    # Two views of the same elements are one tensor, scaled in place.
    inputs = [y if x.is_set_to(y) and x.dtype == y.dtype else x for x, y in zip(inputs, outputs, strict=True)]
    if inputs:
        factor = scale.to(inputs[0].device, torch.float32) if isinstance(scale, Tensor) else scale
        _raise_flag(noop_flag, ot.scale_tensors(inputs, factor, out=outputs)[1] != 0)


multi_tensor_scale_tensor = multi_tensor_scale


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """Return the norm [1] of all the tensors, and with `per_tensor` each one's. Set the flag if it is not finite."""
    (tensors,) = tensor_lists
    norms = ot.l2_norm(tensors, per_tensor=bool(per_tensor))
    norms = norms if tensors else norms.to(noop_flag.device)
    total = torch.linalg.vector_norm(norms) if per_tensor else norms
    _raise_flag(noop_flag, ~total.isfinite())
    return total.view(1), norms if per_tensor else norms.new_empty(0)


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of the tensors times `inv_scale`."""
    total, each = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    return total * inv_scale.abs().view(()), each * inv_scale.abs().view(())


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Step lists of gradients, parameters, both moments and any masters. Mode 0 is Adam, and 1 is AdamW."""
    one_of("the number of tensor_lists", len(tensor_lists), 4, 5)
    one_of("mode", mode, 0, 1)
    rows = [
        steps.Row(param, grad, {"exp_avg": first, "exp_avg_sq": second}, *master)
        for grad, param, first, second, *master in zip(*tensor_lists, strict=True)
    ]
    options: dict[str, Any] = {"lr": lr, "betas": (beta1, beta2), "eps": epsilon, "weight_decay": weight_decay}
    steps.Stepper(ot.AdamW).adam(rows, step, bool(bias_correction), decoupled_weight_decay=mode == 1, **options)


def multi_tensor_compute_scale_and_scale_inv(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, max_fp8: float, force_pow_2_scales: bool, epsilon: float
) -> None:
    """From a list of amaxes, each taken as at least `epsilon`, fill lists of their factors and of their scales."""
    elements = {ELEMENTS[name].largest: name for name in ("e4m3", "e5m2")}
    one_of("max_fp8", max_fp8, *elements)
    format = Format(elements[max_fp8], (None, None), "pow2" if force_pow_2_scales else "fp32")
    for amax, factor, scale in zip(*tensor_lists, strict=True):
        scale.copy_(factor.copy_(ot.scale_factor(amax.clamp(min=epsilon), format)).reciprocal())


def multi_tensor_compute_scale_inv_e8m0(chunk_size: int, noop_flag: Tensor | None, tensor_lists: Lists) -> None:
    """From a list of amaxes, fill a list of MXFP8's scales for E4M3, as bytes."""
    for amax, scale in zip(*tensor_lists, strict=True):
        bytes = scaling.power_of_two(amax.float().nan_to_num(torch.inf, torch.inf), ELEMENTS["e4m3"].largest, "e8m0")
        scale.view(torch.uint8).copy_(bytes)


def _raise_flag(flag: Tensor, wanted: Tensor) -> None:
    flag.masked_fill_(wanted.to(flag.device), 1)
