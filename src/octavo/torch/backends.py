"""The one place that picks a backend."""

import functools
import os
import warnings

import torch

from octavo.torch import bridge
from octavo.torch.triton import devices

BACKENDS = ("hopper", "triton", "reference")


def explain(recipe: object, device: torch.device | str) -> tuple[str, str]:
    """Return the backend that serves layers of a named recipe, or of None, on `device`, and why."""
    if recipe is None:
        return "torch", "unquantised dense layers use PyTorch's own matmuls"
    return _decide(torch.device(device), None, None, False)


@torch.compiler.assume_constant_result
def choose(
    device: torch.device, empty: bool, hopper: str | None = None, triton: str | None = None, plain: bool = False
) -> str:
    """Return the backend for a call on `device`. `hopper` and `triton` say why that one cannot take its arguments.

    A call with an `empty` operand has nothing to multiply, and TMA cannot describe it, so the reference serves it.
    A `plain` call has an unquantised operand: PyTorch's own matmuls may serve it, so it neither warns nor raises.
    A compiled graph keeps the choice made when it was traced.
    """
    if empty:
        return "reference"
    backend, why = _decide(device, hopper, triton, plain)
    if backend == "reference" and not plain and device.type == "cuda" and not os.environ.get("OCTAVO_BACKEND"):
        _warn_once(why)
    return backend


@torch.compiler.assume_constant_result
def fused(device: torch.device, empty: bool = False) -> str:
    """`choose`, for an op that has only Triton kernels. They serve Hopper too, even where its backend is forced."""
    if _forced() == "hopper":
        return "reference" if empty or devices.refusal(device) else "triton"
    return choose(device, empty, "this op has no Hopper kernel")


@torch.compiler.assume_constant_result
def lacks_triton(device: torch.device) -> bool:
    """Whether `device` has our Hopper kernels and no Triton, as with no C compiler. The main job must not warn then."""
    return bridge.refusal(device) is None and devices.refusal(device) is not None


def allows_kernels() -> bool:
    """Whether PyTorch's own fused kernels may run. They need no backend of ours."""
    return _forced() != "reference"


def _forced() -> str:
    return os.environ.get("OCTAVO_BACKEND", "").strip().lower()


def _decide(device: torch.device, hopper: str | None, triton: str | None, plain: bool) -> tuple[str, str]:
    forced = _forced()
    if forced and forced not in BACKENDS:
        raise ValueError(f"OCTAVO_BACKEND must be one of {list(BACKENDS)} or unset, got {forced!r}")
    if forced == "reference":
        return "reference", "OCTAVO_BACKEND asks for it"
    reasons = []
    if forced != "triton":
        refusal = bridge.refusal(device) or hopper
        if refusal is None:
            return "hopper", "the Hopper kernels serve this device"
        reasons.append(refusal)
    if forced != "hopper":
        # The op's reason comes first, since the device's may take an import of Triton.
        refusal = triton or devices.refusal(device)
        if refusal is None:
            return "triton", reasons[0] if reasons else "OCTAVO_BACKEND asks for it"
        reasons.append(refusal)
    if forced and not plain and device.type != "meta":
        raise RuntimeError(f"OCTAVO_BACKEND={forced} cannot serve this call: {reasons[0]}")
    return "reference", "; ".join(reasons)


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(f"Octavo is using its slow reference backend on a GPU: {why}", RuntimeWarning, stacklevel=2)
