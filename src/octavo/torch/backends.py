"""The one place that picks a backend."""

import functools
import os
import warnings

import torch

from octavo.recipes import DEFAULT, Recipe
from octavo.torch import bridge

BACKENDS = ("hopper", "reference")


def explain(recipe: str | Recipe | None, device: torch.device | str) -> tuple[str, str]:
    """Return the backend that serves layers of `recipe` on `device`, and why."""
    if recipe is None:
        return "torch", "unquantised layers use PyTorch's own matmuls"
    return _decide(torch.device(device), Recipe.named(recipe).formats_key)


@torch.compiler.assume_constant_result
def choose(device: torch.device, empty: bool, formats_key: str | None = None) -> str:
    """Return the backend for a call on `device`. Layers pass their recipe's `formats_key`.

    A call with an `empty` operand has nothing to multiply, and TMA cannot describe it, so the reference serves it.
    A compiled graph keeps the choice made when it was traced.
    """
    if empty:
        return "reference"
    backend, why = _decide(device, formats_key)
    if backend == "reference" and device.type == "cuda" and not os.environ.get("OCTAVO_BACKEND"):
        _warn_once(why)
    return backend


def _decide(device: torch.device, formats_key: str | None) -> tuple[str, str]:
    forced = os.environ.get("OCTAVO_BACKEND", "").strip().lower()
    if forced and forced not in BACKENDS:
        raise ValueError(f"OCTAVO_BACKEND must be one of {list(BACKENDS)} or unset, got {forced!r}")
    if forced == "reference":
        return "reference", "OCTAVO_BACKEND asks for it"
    refusal = bridge.refusal(device)
    if refusal is None and formats_key not in (None, DEFAULT.formats_key):
        refusal = "the Hopper layers take only the formats of the recipe fp8_block"
    if refusal is None:
        return "hopper", "the Hopper kernels serve this device and these formats"
    if forced and device.type != "meta":
        raise RuntimeError(f"OCTAVO_BACKEND={forced} cannot serve this call: {refusal}")
    return "reference", refusal


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(f"Octavo is using its slow reference backend on a GPU: {why}", RuntimeWarning, stacklevel=2)
