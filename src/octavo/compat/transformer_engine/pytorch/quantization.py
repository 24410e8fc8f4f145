"""The autocast context: the only ambient state in Octavo, and each thread has its own."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.distributed as dist

import octavo
from octavo.compat.transformer_engine._unsupported import check
from octavo.compat.transformer_engine.common.recipe import CustomRecipe, DelayedScaling, Recipe

__all__ = ["QuantizerRole", "autocast", "fp8_autocast"]


@dataclass(frozen=True)
class QuantizerRole:
    """What a `CustomRecipe`'s factory is told about the tensor that it is to quantise."""

    module_type: str = ""
    tensor_type: str = ""
    name: str = ""


class Setting(NamedTuple):
    """What an autocast block asks of the modules in it."""

    recipe: octavo.Recipe | CustomRecipe | None = None
    amax_group: Any = None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.setting: Setting | None = None


_THREAD = _Thread()


def current() -> Setting | None:
    """Return the innermost block's setting, or None outside any."""
    return _THREAD.setting


@contextlib.contextmanager
def applied(setting: Setting) -> Iterator[None]:
    outer, _THREAD.setting = _THREAD.setting, setting
    try:
        yield
    finally:
        _THREAD.setting = outer


class autocast(contextlib.ContextDecorator):
    """Quantise the GEMMs of the modules that are called inside, and of their backward, wherever that runs.

    Args:
        recipe: by default `DelayedScaling()`. An `octavo.Recipe`, or the name of one, serves too.
        amax_reduction_group: the ranks that share delayed scaling's amaxes; by default, all.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | octavo.Recipe | str | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        check({"calibrating": calibrating})
        self._arguments = enabled, DelayedScaling() if recipe is None else recipe, amax_reduction_group
        self._blocks: list[contextlib.AbstractContextManager[None]] = []

    def _recreate_cm(self) -> "autocast":
        """Gives each call of a decorated function, which several threads may be in, a block of its own."""
        enabled, recipe, group = self._arguments
        return autocast(enabled, False, recipe, group)

    def __enter__(self) -> None:
        self._blocks.append(applied(_setting(*self._arguments)))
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


def _setting(enabled: bool, recipe: Any, group: Any) -> Setting:
    if not enabled:
        return Setting()
    if not isinstance(recipe, Recipe):
        return Setting(octavo.Recipe.named(recipe), group)
    if not isinstance(recipe, DelayedScaling) or not recipe.reduce_amax:
        group = None
    elif group is None and dist.is_initialized() and dist.get_world_size() > 1:
        group = dist.group.WORLD
    return Setting(recipe if isinstance(recipe, CustomRecipe) else recipe.to_octavo(), group)
