"""The fused parts of a block whose layers transformers has split over ranks: each runs on this rank's shards.

A part that starts with column layers adds up its input's gradient over the ranks, once for all its layers. One that
ends with a row layer adds up its result. The functions take what those of `parts` do.
"""

import zlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from octavo.torch import _private, host
from octavo.torch.conversion import classes
from octavo.torch.conversion.blocks import children
from octavo.torch.nn.sharded import Sum, SumGradient

Part = Callable[..., Any]


def watch(block: Any) -> None:
    """Have a block with split layers run fused only when it does on all ranks, since backward's collectives differ."""
    block._octavo_wanted = block._octavo_fused
    if _agree not in _private.all_hooks(block) and any(map(classes.split_style, block.modules())):
        block.register_forward_pre_hook(_agree)


def _agree(block: Any, _: Any) -> None:
    if torch.compiler.is_compiling():
        return
    block._octavo_fused = block._octavo_wanted
    if block._octavo_fused and torch.is_grad_enabled():
        parts = [*block.modules()][1:]
        # One rank may have hooked a layer, to look at it.
        states = zlib.crc32(repr([state and state[2] for state in map(children.state, parts)]).encode())
        group = next(filter(None, map(classes.split_group, parts)), None)
        block._octavo_fused = group is None or len(set(host.exchange(group, states))) == 1


def run(part: Part, modules: Sequence[nn.Module], layers: Sequence[Any], operands: Sequence[Any]) -> Any:
    """Return the results of a part, or None if its layers are not split as it needs, or it cannot take them."""
    styles = [*map(classes.split_style, modules)]
    wanted, function = _PARTS.get(part.__name__, (None, None))
    if function is None or styles != wanted or None in layers:
        return None
    mesh: Any = getattr(layers[0][1], "device_mesh", None)
    for style, (_, weight, *_, adapters) in zip(styles, layers, strict=True):
        if mesh is None or mesh.ndim != 1 or getattr(weight, "device_mesh", None) != mesh or adapters:
            return None
        if weight.shape[style == "row"] % mesh.size():
            return None
    local = [(recipe, weight.to_local(), _local(bias), *rest) for recipe, weight, bias, *rest in layers]
    return function(part, mesh.get_group(), local, *operands)


def _local(bias: Any) -> Any:
    return bias.to_local() if hasattr(bias, "placements") else bias


def _entered(group: Any, x: Tensor, of: Any) -> tuple[Any, Any]:
    """Return x and its norm, for a part that gives each of them this rank's term of its gradient."""
    module, role = of
    return SumGradient.apply(x, group), (SimpleNamespace(weight=SumGradient.apply(module.weight, group)), role)


def _unbiased(layer: Any) -> Any:
    return *layer[:2], None, *layer[3:]


def _summed(group: Any, y: Tensor, layer: Any) -> Any:
    y, bias = Sum.apply(y, group), layer[2]  # type: ignore[no-untyped-call]
    return y if bias is None else y + bias.to(y.dtype)


def _attention_input(part: Part, group: Any, layers: Any, x: Any, of: Any, *others: Any) -> Any:
    # The heads are as wide as the model's whole layers allow, which its shards may not.
    if type(x) is not Tensor or any(layer[1].shape[0] % others[0] for layer in layers):
        return None
    made = part(layers, *_entered(group, x, of), *others)
    return made and (*made[:3], x)


def _attention_output(part: Part, group: Any, layers: Any, x: Any, residual: Any, adds: bool) -> Any:
    if (made := part([_unbiased(layers[0])], x, None, False)) is None:
        return None
    y = _summed(group, made[0], layers[0])
    return (residual + y if adds else y,)


def _feed_forward(part: Part, group: Any, layers: Any, x: Any, other: Any, of: Any, activation: str, add: bool) -> Any:
    if type(stream := x if other is None else x + other) is not Tensor:
        return None
    entered, of = _entered(group, stream, of)
    if (made := part([*layers[:-1], _unbiased(layers[-1])], entered, None, of, activation, False)) is None:
        return None
    y = _summed(group, made[0], layers[-1])
    return (stream + y,) if add else (y, stream)


_PARTS: dict[str, tuple[Any, Any]] = {
    "attention_input": (["column"] * 3, _attention_input),
    "attention_output": (["row"], _attention_output),
    "feed_forward": (["column", "column", "row"], _feed_forward),
}
