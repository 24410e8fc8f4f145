"""Changing a module's class in place, which keeps its parameters, its hooks and every reference to it."""

import functools
from typing import Any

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


def become(module: nn.Module, ours: type) -> None:
    """Give `module` the methods of `ours`. It stays an instance of the class that it was made as."""
    theirs = vars(type(module)).get("_theirs", type(module))
    if theirs.__module__.startswith("octavo.") and issubclass(theirs, nn.Linear):
        theirs = nn.Linear
    module.__class__ = _combined(ours, theirs)
    if "_old_forward" in vars(module):
        module._old_forward = type(module).forward.__get__(module)


def patched(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, other than accelerate's wrapper around its class's."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    if forward is not None and "_hf_hook" not in own:
        return True
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward
