"""Knowing a module's class, and changing it in place, which keeps its parameters, hooks and every reference to it."""

import functools
from typing import Any

import torch
from torch import nn


@functools.cache
def _combined(ours: type, theirs: type) -> type:
    if issubclass(ours, theirs):
        return ours
    if issubclass(theirs, ours):
        return theirs

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (ours, theirs), self.__getstate__()

    # Libraries choose how to wrap, shard and initialise a module by its class's name.
    return type(theirs.__name__, (ours, theirs), {"__reduce_ex__": reduce, "__module__": __name__, "_theirs": theirs})


def _blank(ours: type, theirs: type) -> Any:
    """Pickled models name this function, since a combined class cannot be imported."""
    return object.__new__(_combined(ours, theirs))


def original(module: nn.Module) -> type:
    """Return the class that `module` has without Octavo's methods."""
    theirs: type = vars(type(module)).get("_theirs", type(module))
    return nn.Linear if theirs.__module__.startswith("octavo.") and issubclass(theirs, nn.Linear) else theirs


def become(module: nn.Module, ours: type) -> None:
    """Give `module` the methods of `ours`. It stays an instance of the class that it was made as."""
    module.__class__ = _combined(ours, original(module))
    if "_old_forward" in vars(module):
        module._old_forward = type(module).forward.__get__(module)


def patched(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, other than accelerate's wrapper around its class's."""
    own = vars(module)
    if "_hf_hook" not in own:
        return "forward" in own
    return "_old_forward" in own and getattr(own["_old_forward"], "__func__", None) is not type(module).forward


@torch.compiler.assume_constant_result
def origin(owner: type, method: str = "") -> str:
    """Return where a class, or one of its methods, is defined. The compiler's own tracing gets these names wrong."""
    definition = getattr(owner, method) if method else owner
    # `functools.wraps` gives a wrapper the names of what it wraps.
    if hasattr(definition, "__wrapped__"):
        return ""
    return f"{definition.__module__}.{getattr(definition, '__qualname__', '')}"
