"""Which layers `convert` takes, and why it leaves the others."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from octavo.decisions import (
    ADAPTER,
    GATES,
    HEAD,
    HEADS,
    LEAST_OUTPUT_WIDTH,
    LEAST_WIDTH,
    REFUSED,
    ROUTER,
    Decision,
    Note,
)
from octavo.torch import _private, checks
from octavo.torch.conversion import classes, conv1d, experts, foreign, summary
from octavo.torch.conversion.blocks.module import Block, find_blocks
from octavo.torch.conversion.blocks.patterns import Found
from octavo.torch.nn import patches
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.linear import Linear
from octavo.torch.nn.moe import Experts

Filter = Callable[[str, nn.Module], bool]

_FP8_CAPABILITY = (8, 9)
_PRODUCTS = f"{conv1d.CLASS}.forward", "transformers.models.falcon.modeling_falcon.FalconLinear.forward"
# What PEFT adds to the name of a layer that it wraps.
_WRAPPED = re.compile(rf"(\.(base_layer|original_module|modules_to_save\.[^.]+|{_private.CHECKPOINT_WRAPPER}))+$")


class Summary(Note):
    """A transformers model's last decision, which is about the whole."""


class Plan(NamedTuple):
    """What `convert` is to do.

    Attributes:
        layers, blocks: the modules to convert and those to fuse, by name.
        missed: the share of the weights that cannot be converted, embeddings aside, and the largest of them.
    """

    decisions: list[Decision]
    layers: dict[str, Any]
    blocks: dict[str, nn.Module]
    missed: tuple[float, Decision] | None


def conversion_plan(model: nn.Module, filter: Filter | None = None, *, blocks: bool = True) -> list[Decision]:
    """Return what `convert` would do with each layer, each block and each other large parameter. Nothing is changed."""
    return make(model, filter, blocks).decisions


def check_filter(filter: Filter | None) -> None:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (name, module) or None, got {type(filter).__name__}")


def make(model: nn.Module, filter: Filter | None, blocks: bool) -> Plan:
    checks.instance("model", model, nn.Module, "a torch.nn.Module")
    check_filter(filter)
    found = list(find_blocks(model)) if blocks else []
    modules = {name: each for name, each in model.named_modules() if _is_layer(each) or foreign.class_for(each)}
    roles, joined = sensitive(model), _joined_features(found)
    outputs = {block.get_submodule(part.layers[0]) for _, block, parts in found for part in parts if part.is_output}
    decisions, obstacles = [], []
    for name, module in modules.items():
        if reason := obstacle(module, split=True):
            obstacles.append((_size(module), Decision(name, False, reason)))
        elif "_paused_recipe" in vars(module):
            reason = "quantising it again would undo the adapter that was merged into it; use checkpoints.pack"
        elif filter is None:
            reason = roles.get(name) or _no_gain(module, joined.get(module), module in outputs)
        elif not filter(name, module):
            reason = REFUSED
        if (
            reason
            and isinstance(module, QuantizedModule)
            and module.recipe is not None
            and not patches.bypassed(module)
        ):
            reason += ", but it stays quantised by the recipe that it has"
        decisions.append(Decision(name, reason is None, reason or _kind(module)))
    chosen = {name: modules[name] for name, converted, _ in decisions if converted}
    decisions += [Note(name, False, _describe(block, parts, {*chosen.values()})) for name, block, parts in found]

    total = summary.size([*model.parameters(), *(weight for layer in modules.values() for weight in _weights(layer))])
    for stray in summary.strays(model, modules.values(), total):
        decisions.append(Decision(stray.owner, False, stray.reason))
        obstacles += [] if stray.embedding else [(stray.size, decisions[-1])]
    if any(hasattr(type(module), "save_pretrained") for module in model.modules()):
        share = _size(*chosen.values()) / max(total, 1)
        decisions.append(Summary("", False, f"{share:.1%} of its {total:,} weights are converted"))
    missed = (sum(size for size, _ in obstacles) / max(total, 1), max(obstacles)[1]) if obstacles else None
    return Plan(decisions, chosen, {name: block for name, block, _ in found}, missed)


def _weights(layer: nn.Module) -> list[Any]:
    """A parametrised weight is not read, since computing it may change its state."""
    return [] if parametrize.is_parametrized(layer) else [getattr(layer, name, None) for name in weight_names(layer)]


def _size(*modules: nn.Module) -> int:
    return summary.size([weight for layer in modules for weight in _weights(layer)])


def _joined_features(found: list[Block]) -> dict[nn.Module, tuple[int, int]]:
    """Return the sizes of the joined GEMM by which each layer of a fused part is judged, since they share a recipe."""
    features: dict[nn.Module, tuple[int, int]] = {}
    for _, block, parts in found:
        for part in parts:
            members: list[Any] = [block.get_submodule(path) for path in part.layers]
            if part.joined:
                outputs = sum(layer.out_features for layer in members[: part.joined])
                features |= dict.fromkeys(members, (members[0].in_features, outputs))
    return features


def _describe(block: nn.Module, parts: list[Found], chosen: set[nn.Module]) -> str:
    descriptions = []
    for part in parts:
        converted = {block.get_submodule(path) in chosen for path in part.layers}
        if part.joined:
            descriptions.append(part.description if len(converted) == 1 else "norm")
        elif False not in converted:
            descriptions.append(part.description)
    counted = (each if count == 1 else f"{each} x {count}" for each, count in Counter(descriptions).items())
    return f"fused as {'; '.join(counted)}"


def layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers whose weights other tools can read too, which leaves out `foreign` experts."""
    return ((name, module) for name, module in model.named_modules() if _is_layer(module))


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.Linear | QuantizedModule):
        return not isinstance(module, foreign.Foreign)
    return experts.is_experts(module) or conv1d.is_conv1d(module)


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    if experts.is_experts(layer):
        return experts.weight_names(layer)
    if foreign.class_for(layer):
        return foreign.weight_names(layer)
    return ("gate_up_proj", "down_proj") if isinstance(layer, Experts) else ("weight",)


def class_for(layer: Any) -> type:
    if experts.is_experts(layer):
        return experts.ConvertedExperts if layer.has_gate else experts.ConvertedUngatedExperts
    return Linear if isinstance(layer, nn.Linear) else foreign.class_for(layer) or conv1d.ConvertedConv1D


def obstacle(module: nn.Module, split: bool = False) -> str | None:
    """Return why a layer cannot be converted, whatever a filter says. With `split`, transformers may have split it."""
    if isinstance(module, QuantizedModule):
        return "its forward was replaced, so it follows no recipe" if patches.bypassed(module) else None
    split = split and _is_split(module)
    if (classes.patched(module) and not split) or not _has_usual_forward(module):
        return "it has a forward of its own"
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "MultiheadAttention reads its weight and never calls it"
    if parametrize.is_parametrized(module):
        return "it is parametrised"
    if hasattr(module, "recipe"):
        return "it has an attribute named recipe"
    for name in weight_names(module):
        weight: Any = getattr(module, name, None)
        weight = _private.local(weight) if split else weight
        if type(weight) not in (nn.Parameter, Tensor):
            return f"its {name} is a {type(weight).__name__}"
        if weight.dtype not in checks.FLOATS:
            return f"its {name} is {weight.dtype}"
    return None


def _is_split(module: nn.Module) -> bool:
    """Whether transformers' tensor or expert parallelism has wrapped the usual `forward` of a layer that follows it."""
    cell = classes.split_forward(module) if isinstance(module, nn.Linear) or experts.is_experts(module) else None
    return cell is not None and cell.cell_contents.__func__ is type(module).forward


def _has_usual_forward(module: nn.Module) -> bool:
    if experts.is_experts(module):
        return experts.dispatches(module)
    if foreign.class_for(module):
        return True
    return type(module).forward is nn.Linear.forward or classes.origin(type(module), "forward") in _PRODUCTS


def sensitive(model: nn.Module) -> dict[str, str]:
    """Return the role of each layer that is best kept in high precision, by name."""
    modules = dict(model.named_modules())
    embeddings = {id(module.weight) for module in modules.values() if isinstance(module, nn.Embedding)}
    heads = [m.get_output_embeddings() for m in modules.values() if hasattr(type(m), "get_output_embeddings")]
    roles = {}
    for name, module in layers(model):
        outer = _WRAPPED.sub("", name)
        *above, last = parts = outer.split(".")
        holders = [modules[".".join(parts[:index])] for index, part in enumerate(parts) if part in GATES]
        gate = any("experts" in _private.children(holder) for holder in holders)
        named_head = last in HEADS and not any(part.isdecimal() for part in above)
        if gate or any("router" in part for part in parts):
            roles[name] = ROUTER
        elif named_head or modules[outer] in heads or id(_private.parameters(module).get("weight")) in embeddings:
            roles[name] = HEAD
        elif any(part.startswith("lora_") for part in parts):
            roles[name] = ADAPTER
    return roles


def _no_gain(module: nn.Module, joined: tuple[int, int] | None, is_output: bool) -> str | None:
    """A model that is not on a GPU yet is judged for the current one. With none, there is no speed to lose."""
    if not torch.cuda.is_available():
        return None
    device = next((p.device for p in module.parameters() if p.is_cuda), None)
    if torch.cuda.get_device_capability(device) < _FP8_CAPABILITY:
        return "this GPU has no FP8 tensor cores"
    if sizes := joined or _features(module):
        fan_in, fan_out = sizes
        if fan_in * fan_out < (LEAST_OUTPUT_WIDTH if is_output else LEAST_WIDTH) * (fan_in + fan_out):
            return f"{'its joined GEMM of ' if joined else ''}{fan_in} -> {fan_out} is too small to gain"
    return None


def _kind(module: nn.Module) -> str:
    return "linear {} -> {}".format(*sizes) if (sizes := _features(module)) else "experts"


def _features(module: Any) -> tuple[int, int] | None:
    """Return a dense layer's inputs and outputs."""
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    return (module.nx, module.nf) if conv1d.is_conv1d(module) else None
