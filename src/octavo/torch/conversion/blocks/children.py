"""What a call of a child module involves beside its `forward`."""

from typing import Any, NamedTuple

from torch import nn

from octavo.torch import _private
from octavo.torch.conversion import classes

_RECORDER = "transformers.utils.output_capturing", "output_capturing_hook"


class Linear(NamedTuple):
    """The role of a call of a linear layer."""

    outputs: int
    inputs: int


class Norm(NamedTuple):
    """The role of a call of an RMS norm, whose parameter is named `weight`.

    Attributes:
        keeps_dtype: whether a 16-bit input gives a 16-bit result beside an fp32 weight too.
    """

    width: int
    eps: float
    zero_centered: bool
    keeps_dtype: bool


def state(module: nn.Module) -> tuple[type, Any, bool] | None:
    """Return a module's class and forward, and whether transformers records its outputs; or None if a call does more.

    This runs for each child at each call.
    """
    kind = type(module)
    if "forward" in module.__dict__ and classes.split_style(module) not in ("column", "row"):
        return None
    if kind.__call__ is not nn.Module.__call__ or _private.compiled_call(module):
        return None
    recorded, rare = False, any(_private.other_hooks(module)) or any(_private.global_hooks())
    for hook in _private.all_hooks(module) if rare else _private.pre_hooks(module).values():
        if not classes.is_watch(hook) and not (recorded := _is_recorder(hook)):
            return None
    return kind, classes.own_forward(kind), recorded


def _is_recorder(hook: Any) -> bool:
    return (getattr(hook, "__module__", None), getattr(hook, "__name__", None)) == _RECORDER


def record(module: nn.Module, arguments: tuple[Any, ...], result: Any) -> None:
    """Run the hooks behind `output_attentions` and the like. transformers never removes them, and they only look."""
    for hook in filter(_is_recorder, _private.forward_hooks(module)):
        hook(module, arguments, result)


def weight_shape(module: Any) -> tuple[int, ...]:
    """Return the shape of a module's own `weight`, or () if it has none or computes it."""
    weight = _private.parameters(module).get("weight")
    return () if weight is None or issubclass(type(weight), nn.UninitializedParameter) else tuple(weight.shape)
