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

BACKENDS = ("hopper", "reference")
# The keys of what the Hopper kernels quantise to, and of what they multiply.
_QUANTIZED = {None, DEFAULT.formats_key, FP8_BLOCK.key, FP8_TILE.key}
_MULTIPLIED = tuple(replace(format, scale=rule).key for format in (FP8_BLOCK, FP8_TILE) for rule in ("pow2", "fp32"))


def foreign(*operands: object) -> bool:
    """Whether one of `operands` is a `Quantized` that the Hopper kernels cannot multiply."""
    for q in operands:  # noqa: SIM110 (a generator costs each step more host time)
        if isinstance(q, Quantized) and q.format.key not in _MULTIPLIED:
            return True
    return False


def explain(recipe: str | Recipe | None, device: torch.device | str) -> tuple[str, str]:
    """Return the backend that serves layers of `recipe` on `device`, and why."""
    if recipe is None:
        return "torch", "unquantised layers use PyTorch's own matmuls"
    return _decide(torch.device(device), Recipe.named(recipe).formats_key)


@torch.compiler.assume_constant_result
def choose(device: torch.device, empty: bool, formats_key: str | None = None, foreign: bool = False) -> str:
    """Return the backend for a call on `device`.

    `formats_key` is what the call quantises to: a recipe's `formats_key` or a format's `key`. `foreign` is what that
    function says of its operands.

    A call with an `empty` operand has nothing to multiply, and TMA cannot describe it, so the reference serves it.
    A compiled graph keeps the choice made when it was traced.
    """
    if empty:
        return "reference"
    backend, why = _decide(device, formats_key, foreign)
    if backend == "reference" and device.type == "cuda" and not os.environ.get("OCTAVO_BACKEND"):
        _warn_once(why)
    return backend


def _decide(device: torch.device, formats_key: str | None, foreign: bool = False) -> tuple[str, str]:
    forced = os.environ.get("OCTAVO_BACKEND", "").strip().lower()
    if forced and forced not in BACKENDS:
        raise ValueError(f"OCTAVO_BACKEND must be one of {list(BACKENDS)} or unset, got {forced!r}")
    if forced == "reference":
        return "reference", "OCTAVO_BACKEND asks for it"
    refusal = bridge.refusal(device)
    if refusal is None and formats_key not in _QUANTIZED:
        refusal = "the Hopper kernels quantise only to the formats of the recipe fp8_block"
    if refusal is None and foreign:
        refusal = "the Hopper kernels multiply only E4M3 formats with 1x128 or 128x128 blocks and fp32 scales"
    if refusal is None:
        return "hopper", "the Hopper kernels serve this device and these formats"
    if forced and device.type != "meta":
        raise RuntimeError(f"OCTAVO_BACKEND={forced} cannot serve this call: {refusal}")
    return "reference", refusal


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(f"Octavo is using its slow reference backend on a GPU: {why}", RuntimeWarning, stacklevel=2)
