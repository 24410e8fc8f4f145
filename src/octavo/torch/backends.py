"""The one place that picks a backend."""

import functools
import os
import warnings
from dataclasses import replace

import torch

from octavo.formats import FP8_BLOCK, FP8_TILE
from octavo.recipes import DEFAULT, Recipe
from octavo.torch import bridge
from octavo.torch.quantized import Quantized

BACKENDS = ("hopper", "triton", "reference")
_MULTIPLIED = tuple(replace(format, scale=rule).key for format in (FP8_BLOCK, FP8_TILE) for rule in ("pow2", "fp32"))


def foreign(*operands: object) -> bool:
    """Whether one of `operands` is a `Quantized` that the default recipe's launch sequences cannot take."""
    for q in operands:  # noqa: SIM110 (a generator costs each step more host time)
        if isinstance(q, Quantized) and q.format.key not in _MULTIPLIED:
            return True
    return False


def unserved(formats_key: str | None, foreign: bool = False) -> str | None:
    if formats_key not in (None, DEFAULT.formats_key, FP8_BLOCK.key, FP8_TILE.key):
        return "the Hopper kernels quantise only to the formats of the recipe fp8_block"
    return "the Hopper kernels multiply only E4M3 formats with 1x128 or 128x128 blocks" if foreign else None


def explain(recipe: str | Recipe | None, device: torch.device | str) -> tuple[str, str]:
    """Return the backend that serves layers of `recipe` on `device`, and why."""
    if recipe is None:
        return "torch", "unquantised layers use PyTorch's own matmuls"
    return _decide(torch.device(device), unserved(Recipe.named(recipe).formats_key), None, False)


@torch.compiler.assume_constant_result
def choose(
    device: torch.device, empty: bool, hopper: str | None = None, triton: str | None = None, plain: bool = False
) -> str:
    """Return the backend for a call on `device`. `hopper` and `triton` say why that one cannot take its arguments.

    A call with an `empty` operand has nothing to multiply, and TMA cannot describe it, so the reference serves it.
    A `plain` call has no quantised operand: PyTorch's own matmuls serve it well, so it neither warns nor raises.
    A compiled graph keeps the choice made when it was traced.
    """
    if empty:
        return "reference"
    backend, why = _decide(device, hopper, triton, plain)
    if backend == "reference" and not plain and device.type == "cuda" and not os.environ.get("OCTAVO_BACKEND"):
        _warn_once(why)
    return backend


def _decide(device: torch.device, hopper: str | None, triton: str | None, plain: bool) -> tuple[str, str]:
    forced = os.environ.get("OCTAVO_BACKEND", "").strip().lower()
    if forced and forced not in BACKENDS:
        raise ValueError(f"OCTAVO_BACKEND must be one of {list(BACKENDS)} or unset, got {forced!r}")
    if forced == "reference":
        return "reference", "OCTAVO_BACKEND asks for it"
    refusal = bridge.refusal(device) or hopper
    if refusal is None:
        return "hopper", "the Hopper kernels serve this device and these formats"
    if forced and not plain and device.type != "meta":
        raise RuntimeError(f"OCTAVO_BACKEND={forced} cannot serve this call: {refusal}")
    return "reference", refusal


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(f"Octavo is using its slow reference backend on a GPU: {why}", RuntimeWarning, stacklevel=2)
