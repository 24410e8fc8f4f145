"""Which layers `convert` takes, and why it leaves the others."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from octavo.torch import checks
from octavo.torch.conversion import classes, experts
from octavo.torch.nn.base import QuantizedModule

Filter = Callable[[str, nn.Module], bool]

# The least in * out / (in + out) that gains: a GEMM's work over what must be quantised for it, for each token.
# On an H100, layers of 512 lose at any token count, and those of 1,024 gain.
_LEAST_WIDTH = 768
_FP8_CAPABILITY = (8, 9)
_HEADS = {"lm_head", "head", "output", "output_layer", "embed_out", "classifier", "score", "qa_outputs"}
_GATES = {"gate", "wg", "shared_gate", "shared_expert_gate"}


class Decision(NamedTuple):
    """What `convert` does with one layer, and why."""

    name: str
    converted: bool
    reason: str

    def __str__(self) -> str:
        return f"{self.name or '(the model)'}: {'converted' if self.converted else 'left alone'}, {self.reason}"


def conversion_plan(model: nn.Module, filter: Filter | None = None) -> list[Decision]:
    """Return what `convert` would do with each linear layer and each stack of experts. Nothing is changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (name, module) or None, got {type(filter).__name__}")
    decisions, roles = [], sensitive(model)
    for name, module in layers(model):
        reason = obstacle(module)
        if reason is None and filter is None:
            reason = roles.get(name) or _no_gain(module)
        elif reason is None and filter is not None and not filter(name, module):
            reason = "the filter refuses it"
        decisions.append(Decision(name, reason is None, reason or _kind(module)))
    return decisions


def layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | QuantizedModule) or experts.is_experts(module):
            yield name, module


def obstacle(module: nn.Module) -> str | None:
    """Return why a layer cannot be converted, whatever a filter says."""
    if isinstance(module, QuantizedModule):
        return None
    dense = isinstance(module, nn.Linear)
    if classes.patched(module) or not (
        type(module).forward is nn.Linear.forward if dense else experts.dispatches(module)
    ):
        return "it has a forward of its own"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight and never calls it"
    if parametrize.is_parametrized(module):
        return "it is parametrised"
    if hasattr(module, "recipe"):
        return "it has an attribute named recipe"
    for name in ("weight",) if dense else experts.weight_names(module):
        weight: Any = getattr(module, name, None)
        if type(weight) not in (nn.Parameter, Tensor):
            return f"its {name} is a {type(weight).__name__}"
        if weight.dtype not in checks.FLOATS:
            return f"its {name} is {weight.dtype}"
    return None


def sensitive(model: nn.Module) -> dict[str, str]:
    """Return the role of each layer that is best kept in high precision, by name."""
    modules = dict(model.named_modules())
    embeddings = {id(module.weight) for module in modules.values() if isinstance(module, nn.Embedding)}
    heads = [m.get_output_embeddings() for m in modules.values() if hasattr(type(m), "get_output_embeddings")]
    roles = {}
    for name, module in layers(model):
        *above, last = parts = name.split(".")
        siblings = modules[".".join(above)]._modules
        in_block = any(part.isdecimal() for part in above)
        if any("router" in part for part in parts) or (last in _GATES and "experts" in siblings):
            roles[name] = "it is a router"
        elif module in heads or id(module._parameters.get("weight")) in embeddings or (last in _HEADS and not in_block):
            roles[name] = "it is the output head"
        elif any(part.startswith("lora_") for part in parts):
            roles[name] = "it is an adapter"
    return roles


def _no_gain(module: nn.Module) -> str | None:
    """A model that is not on a GPU yet is judged for the current one. With none, there is no speed to lose."""
    if not torch.cuda.is_available():
        return None
    device = next((p.device for p in module.parameters() if p.is_cuda), None)
    if torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
        return "this GPU has no FP8 tensor cores"
    if isinstance(module, nn.Linear):
        fan_in, fan_out = module.in_features, module.out_features
        if fan_in * fan_out < _LEAST_WIDTH * (fan_in + fan_out):
            return f"{fan_in} -> {fan_out} is too small to gain"
    return None


def _kind(module: nn.Module) -> str:
    return f"linear {module.in_features} -> {module.out_features}" if isinstance(module, nn.Linear) else "experts"
