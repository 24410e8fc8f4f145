"""Layers whose weights are frozen and stay quantised."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from octavo.torch.conversion import classes
from octavo.torch.conversion.experts import ConvertedExperts
from octavo.torch.conversion.plan import class_for
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.linear import Linear
from octavo.torch.quantized import Quantized, assemble

_PARTS = ("data", "scales", "tensor_scale")


class Packed(QuantizedModule):
    """A layer in which some weights are a `Quantized`. Their buffers are integers, so that no cast can touch them."""

    # By weight: the dtype of each part, and the `Quantized`'s format, dtype and `odd`.
    _packed: dict[str, tuple[tuple[torch.dtype, ...], Any, torch.dtype, bool]]
    # Frozen weights have no amax to follow.
    _STATES: ClassVar[Mapping[str, str]] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_packed", ()):
            return super().__getattr__(name)
        dtypes, format, dtype, odd = self._packed[name]
        buffers: Any = self._buffers
        data, scales, *outer = [buffers[f"{name}_{part}"].view(own) for part, own in zip(_PARTS, dtypes, strict=False)]
        return assemble(data, scales, None, None, format, -1, dtype, None, odd, outer[0] if outer else None)

    def _weights_to_cache(self) -> dict[str, Tensor]:
        return {}

    def _copy_of(self, name: str) -> None:
        return None


class PackedLinear(Packed, Linear):
    pass


class PackedExperts(Packed, ConvertedExperts):
    pass


def pack(layer: Any, name: str, q: Quantized, device: torch.device) -> None:
    """Put `q`, which is [..., out, in] and lies along its last axis, in the place of a parameter."""
    if not isinstance(layer, Packed):
        layer.recipe = None  # Drops any state of delayed scaling.
        classes.become(layer, PackedLinear if isinstance(layer, nn.Linear) else PackedExperts)
        layer._packed = {}
    dtype = getattr(layer, name).dtype
    layer._parameters.pop(name, None)
    parts = [part for part in (q.data, q.scales, q.tensor_scale) if part is not None]
    for label, part in zip(_PARTS, parts, strict=False):
        raw = part.view(torch.uint8 if part.element_size() == 1 else torch.int32)
        layer.register_buffer(f"{name}_{label}", raw.to(device, copy=True, memory_format=torch.contiguous_format))
    layer._packed[name] = tuple(part.dtype for part in parts), q.format, dtype, q.odd


def packed_weights(model: nn.Module) -> Iterator[tuple[str, Packed, str]]:
    """Yield the layer's name, the layer and the weight's name for each packed weight."""
    for prefix, layer in model.named_modules():
        if isinstance(layer, Packed):
            yield from ((prefix, layer, name) for name in layer._packed)


def buffer_names(name: str) -> list[str]:
    return [f"{name}_{part}" for part in _PARTS]


def values(layer: Packed, name: str) -> Tensor:
    """Return a packed weight dequantised, in the shape of the parameter that it replaced."""
    weight = getattr(layer, name).dequantize()
    weight = weight.flatten(1, 2) if weight.ndim == 4 else weight
    return weight.mT.contiguous() if getattr(layer, "is_transposed", False) else weight


def unpack(model: nn.Module) -> None:
    """Turn every packed weight into an ordinary parameter, in place, to train it or to merge an adapter into it."""
    for _, layer, name in list(packed_weights(model)):
        parameter = nn.Parameter(values(layer, name))
        del layer._packed[name]
        for buffer in buffer_names(name):
            layer._buffers.pop(buffer, None)
        layer.register_parameter(name, parameter)
        if not layer._packed:
            del layer._packed
            classes.become(layer, class_for(layer))
