"""Spares a step its one wait for the device, where transformers looks for documents in positions that it just counted.

After that wait the device idles until the host has caught up, which in a narrow model takes all of forward. So the
ops before the first mask are watched, and positions that come from `arange` by steps that keep them in order are
known to hold one document.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from octavo.torch import _private

_SUMS = Tensor.add, Tensor.__add__, Tensor.__radd__
_VIEWS = Tensor.unsqueeze, Tensor.expand, Tensor.view, Tensor.reshape
_THREAD = threading.local()
# The classes of model that make no mask, and so would be watched to their end.
_MASKLESS: set[type] = set()


class _Counting(TorchFunctionMode):
    """Notes the integer tensors whose rows count up by one."""

    def __init__(self) -> None:
        self.watching = True
        self._noted: dict[int, tuple[Tensor, int]] = {}

    def counts(self, x: Any) -> bool:
        return id(x) in self._noted and self._noted[id(x)][1] == _private.version(x)

    def expands(self, x: Tensor) -> bool:
        """Whether x repeats the row of a noted tensor, as it does for a second mask, when no ops are watched."""
        rows = [each for each, _ in self._noted.values() if each.shape == (1, x.shape[-1]) and self.counts(each)]
        return any(x.is_set_to(row.expand(x.shape)) for row in rows if x.ndim == 2 and x.dtype == row.dtype)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if torch.compiler.is_compiling():
            return result
        options = {*(kwargs or ())} - {"device", "dtype"}
        if type(result) is not Tensor or result.dtype != torch.int64 or options or result.is_inference():
            return result
        if func is torch.arange:
            counts = len(args) < 3 and all(type(each) is int for each in args)
        else:
            keeps = type(args[1]) is int if func in _SUMS and len(args) == 2 else func in _VIEWS
            counts = keeps and self.counts(args[0]) and result.shape[-1:] == args[0].shape[-1:]
        if counts:
            self._noted[id(result)] = result, _private.version(result)
        return result


@contextlib.contextmanager
def watched(model: Any, inputs: list[Any]) -> Iterator[None]:
    """Go around a model's call. One with more `inputs` than its tokens waits anyway, or has an encoder to run first."""
    alone = sum(isinstance(each, Tensor) and each.ndim > 0 for each in inputs) == 1
    if not alone or type(model) in _MASKLESS or getattr(_THREAD, "mode", None) is not None:
        yield
        return
    _THREAD.mode = mode = _Counting().__enter__()  # type: ignore[no-untyped-call]
    try:
        yield
        if mode.watching:
            _MASKLESS.add(type(model))
    finally:
        stop()
        _THREAD.mode = None


def stop() -> None:
    """Stop watching ops, each of which that slows."""
    mode = getattr(_THREAD, "mode", None)
    if mode is not None and mode.watching and _private.innermost_function_mode() is mode:
        mode.watching = False
        mode.__exit__(None, None, None)


def find_documents(theirs: Callable[[Tensor], Tensor | None], position_ids: Tensor) -> Tensor | None:
    """Stand in for transformers' function, whose caller may have expanded the positions to the batch."""
    mode = None if torch.compiler.is_compiling() else getattr(_THREAD, "mode", None)
    counted = mode is not None and (mode.counts(position_ids) or mode.expands(position_ids))
    return None if counted else theirs(position_ids)
