"""The autocast context: the only ambient state in Octavo, and each thread has its own."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import octavo
from octavo.compat.transformer_engine._unsupported import check
from octavo.compat.transformer_engine.common.recipe import CustomRecipe, DelayedScaling, Recipe, Variant
from octavo.compat.transformer_engine.pytorch import held
from octavo.compat.transformer_engine.pytorch.held import fp8_model_init, quantized_model_init
from octavo.compat.transformer_engine.pytorch.quantized_tensor import DelayedScalingRequest
from octavo.torch import checks, recompute

__all__ = [
    "DelayedScalingRequest",
    "FP8GlobalStateManager",
    "QuantizerRole",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_align_size_for_quantization",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]


@dataclass(frozen=True)
class QuantizerRole:
    """What a `CustomRecipe`'s factory is told about the tensor that it is to quantise."""

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


class Setting(NamedTuple):
    """What an autocast block asks of the modules in it."""

    recipe: octavo.Recipe | CustomRecipe | Variant | None = None


class _Block(NamedTuple):
    recipe: octavo.Recipe | Recipe | None
    in_backward: bool


class _Thread(threading.local):
    def __init__(self) -> None:
        self.block: _Block | None = None


_THREAD = _Thread()


def current() -> Setting | None:
    """Return the innermost block's setting, or None outside any."""
    block = _THREAD.block
    if block is None:
        return None
    recipe = block.recipe
    if isinstance(recipe, Recipe) and not isinstance(recipe, CustomRecipe):
        return Setting(recipe._counterpart)
    return Setting(recipe)


def given() -> octavo.Recipe | Recipe | None:
    """Return the recipe that the innermost block was given, or None if it quantises nothing."""
    return None if _THREAD.block is None else _THREAD.block.recipe


def entered_in_backward() -> bool:
    """Whether the innermost block is part of a recomputation, and not one around the call of `backward`."""
    return _THREAD.block is not None and _THREAD.block.in_backward


@contextlib.contextmanager
def applied(recipe: octavo.Recipe | Recipe | None) -> Iterator[None]:
    outer, _THREAD.block = _THREAD.block, _Block(recipe, not torch.compiler.is_compiling() and recompute.running())
    try:
        yield
    finally:
        _THREAD.block = outer


class autocast(contextlib.ContextDecorator):
    """Quantise the GEMMs of the modules that are called inside, and of their backward, wherever that runs.

    Args:
        recipe: by default `DelayedScaling()`. An `octavo.Recipe`, or the name of one, serves too.
        amax_reduction_group: changes nothing. No FP8 values cross ranks, so each rank keeps the scales that fit it.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | octavo.Recipe | str | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        check({"calibrating": calibrating})
        self._arguments = enabled, DelayedScaling() if recipe is None else recipe
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def _recreate_cm(self) -> "autocast":
        """Gives each call of a decorated function, which several threads may be in, a block of its own."""
        enabled, recipe = self._arguments
        return autocast(enabled, False, recipe)

    def __enter__(self) -> None:
        self._blocks.append(applied(_recipe(*self._arguments)))
        self._blocks[-1].__enter__()

    def __exit__(self, *_: Any) -> None:
        self._blocks.pop().__exit__(None, None, None)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | octavo.Recipe | str | None = None,
    fp8_group: Any = None,
) -> autocast:
    """`autocast` by its older name."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def _recipe(enabled: bool, recipe: Any) -> octavo.Recipe | Recipe | None:
    if not enabled:
        return None
    return recipe if isinstance(recipe, Recipe) else octavo.Recipe.named(recipe)


def check_fp8_support() -> tuple[bool, str]:
    """Every recipe runs on every device, so there is never a reason why not."""
    return True, ""


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    return check_fp8_support() if return_reason else True


check_fp8_block_scaling_support = check_mxfp8_support = check_nvfp4_support = check_fp8_support
is_fp8_block_scaling_available = is_mxfp8_available = is_nvfp4_available = is_fp8_available


def get_default_recipe() -> Recipe:
    return DelayedScaling()


get_default_fp8_recipe = get_default_recipe


class FP8GlobalStateManager:
    """Tells of this thread's autocast block."""

    @staticmethod
    def is_fp8_enabled() -> bool:
        return given() is not None

    @staticmethod
    def get_fp8_recipe() -> octavo.Recipe | Recipe:
        return given() or get_default_recipe()

    @staticmethod
    def with_fp8_parameters() -> bool:
        return held.current() is not None

    @staticmethod
    def reset() -> None:
        """Forget any block that this thread has left open. There is no other state."""
        _THREAD.block = None

    is_fp8_available = is_fp8_block_scaling_available = staticmethod(check_fp8_support)
    is_mxfp8_available = is_nvfp4_available = staticmethod(check_fp8_support)


def get_align_size_for_quantization(recipe: Recipe) -> int:
    """Return the multiple that TransformerEngine pads each group's rows to. Octavo's own GEMMs take any number."""
    if isinstance(recipe, CustomRecipe):
        return checks.count("quantization_alignment", recipe.quantization_alignment, 1)
    return 32 if recipe.mxfp8() else 128 if recipe.nvfp4() else 16
