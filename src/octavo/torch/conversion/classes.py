"""Knowing a module's class, and changing it in place, which keeps its parameters, hooks and every reference to it."""

import functools
import warnings
from collections.abc import Callable
from types import CellType
from typing import Any, TypeVar

import torch
from torch import nn

from octavo.torch import _private
from octavo.torch.nn import patches

_SPLITTER = "transformers.distributed.tensor_parallel"
# By the class of one of its styles, and the layouts of its input and output.
_STYLES: dict[tuple[str, ...], str] = {
    ("ColwiseParallel", "R", "S(-1)"): "column",
    ("RowwiseParallel", "S(-1)", "R"): "row",
    ("ColwiseParallel", "R", "R"): "gathered",
}
Function = TypeVar("Function", bound=Callable[..., Any])
_STAND_INS: set[Any] = set()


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


def stands_in(forward: Function) -> Function:
    """Mark a `forward` of ours that computes what the module's own does."""
    _STAND_INS.add(forward)
    return forward


def own_forward(kind: Any) -> Any:
    """Return the `forward` that defines what modules of a class compute."""
    if kind.forward not in _STAND_INS:
        return kind.forward
    # FSDP derives a class of its own from the combined one.
    return next(own["_theirs"] for own in map(vars, kind.__mro__) if "_theirs" in own).forward


def become(module: nn.Module, ours: type) -> None:
    """Give `module` the methods of `ours`. It stays an instance of the class that it was made as."""
    change(module, _combined(ours, original(module)))


def change(module: nn.Module, kind: type) -> None:
    """Set a module's class, and have the wrappers that hold its old `forward` call the new one."""
    before, own = type(module).forward, vars(module)
    module.__class__ = kind
    # accelerate keeps the method that it wraps, and leaves it on the instance when its hook is removed.
    for name in ("forward", "_old_forward"):
        if getattr(own.get(name), "__func__", None) is before:
            own[name] = type(module).forward.__get__(module)
    if (cell := split_forward(module)) is not None and cell.cell_contents.__func__ is before:
        cell.cell_contents = type(module).forward.__get__(module)


def split_forward(module: nn.Module) -> CellType | None:
    """If transformers has split the module over ranks, return where its wrapper keeps the method that it calls."""
    wrapper: Any = vars(module).get("forward")
    if getattr(wrapper, "__module__", None) != _SPLITTER:
        return None
    cells = [cell for cell in wrapper.__closure__ if getattr(cell.cell_contents, "__self__", None) is module]
    return cells[0] if len(cells) == 1 else None


def split_style(module: nn.Module) -> str | None:
    """Return how transformers has split a linear layer, if in one of the three usual ways.

    A "column" layer returns its own outputs, a "row" layer takes its own inputs, and a "gathered" one is a column
    layer that returns all outputs.
    """
    cell = split_forward(module) if isinstance(module, nn.Linear) else None
    if cell is None or cell.cell_contents.__func__ is not type(module).forward:
        return None
    style = _wrapped_with(module, "self")
    if not getattr(style, "use_local_output", False):
        return None
    sides = [getattr(style, name, None) for name in ("input_layouts", "output_layouts")]
    return _STYLES.get((origin(type(style)).removeprefix(f"{_SPLITTER}."), *map(str, sides)))


def split_group(module: nn.Module) -> Any:
    """Return the ranks of a layer that has a `split_style`, or else None."""
    mesh = _wrapped_with(module, "mesh") if split_style(module) else None
    return None if mesh is None else mesh.get_group("tp" if mesh.ndim > 1 else None)


def _wrapped_with(module: Any, name: str) -> Any:
    cells = dict(zip(module.forward.__code__.co_freevars, module.forward.__closure__, strict=True))
    return cells[name].cell_contents if name in cells else None


def patched(module: nn.Module) -> bool:
    """Whether the instance has a `forward` of its own, which would not follow a change of its class."""
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    changed = forward is not None and getattr(forward, "__func__", None) is not type(module).forward
    return changed or patches.bypassed(module)


def watch(module: nn.Module) -> None:
    """Have a converted layer say so if it is patched later, which Liger does past `__setattr__`.

    A hook also keeps `nn.TransformerEncoderLayer` from its fused path, which reads weights and calls no layer.
    """
    if _warn_if_bypassed not in _private.forward_hooks(module):
        module.register_forward_pre_hook(_warn_if_bypassed)


def is_watch(hook: Any) -> bool:
    return hook is _warn_if_bypassed


def _warn_if_bypassed(module: nn.Module, arguments: Any) -> None:
    if not torch.compiler.is_compiling() and "forward" in vars(module) and patches.bypassed(module):
        culprit = getattr(module.forward, "__qualname__", type(module.forward).__name__)
        warnings.warn(
            f"{culprit} has replaced the forward of a converted {type(module).__name__}, which no longer follows "
            f"recipe={module.recipe!r}; leave it unpatched, which for Liger is swiglu=False",
            stacklevel=1,
        )


@torch.compiler.assume_constant_result
def origin(owner: type, method: str = "") -> str:
    """Return where a class, or one of its methods, is defined. The compiler's own tracing gets these names wrong."""
    definition = getattr(owner, method) if method else owner
    # `functools.wraps` gives a wrapper the names of what it wraps.
    if hasattr(definition, "__wrapped__"):
        return ""
    return f"{definition.__module__}.{getattr(definition, '__qualname__', '')}"
