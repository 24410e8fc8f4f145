"""`pack`."""

import warnings
from collections import Counter
from collections.abc import Container
from typing import Any

from torch import Tensor, nn

from octavo.decisions import NOTABLE
from octavo.formats import BLOCK, Format
from octavo.recipes import Recipe
from octavo.torch import _private, checks
from octavo.torch.conversion import experts, gates, guards, packed, plan
from octavo.torch.conversion.api import Model
from octavo.torch.ops.linear.options import resolve
from octavo.torch.ops.moe.gates import as_halves
from octavo.torch.ops.quantize.api import quantize


def pack(model: Model, format: str | Format = "fp8_tile", filter: plan.Filter | None = None) -> Model:
    """Quantise the frozen weights of linear layers and experts in place, one at a time, and return the model.

    A layer that is converted keeps its recipe, and any other gets the default one.

    Args:
        format: "fp8_tile", at one byte a weight; "nvfp4" or "mxfp4", at about half; or any other that `quantize` takes.
        filter: chooses layers by (name, module). Without one, routers, adapters and the output head are left alone.
    """
    checks.instance("model", model, nn.Module, "a torch.nn.Module")
    format, chosen = named(format), choose(model, filter)
    frozen = {key: (layer, name) for key, (layer, name) in chosen.items() if not getattr(layer, name).requires_grad}
    if not frozen and (chosen or not any(packed.packed_weights(model))):
        why = "call requires_grad_(False) or add adapters first" if chosen else "it has no layer that can be packed"
        raise ValueError(f"model has no frozen weight to pack: {why}")
    for key, (layer, name) in frozen.items():
        if getattr(layer, name).is_meta:
            raise ValueError(f"{key!r} is on the meta device, so it has no values to pack")
        recipe = resolve(getattr(layer, "recipe", None))
        if recipe is not None and (not isinstance(recipe, Recipe) or recipe.delayed is not None):
            raise ValueError(f"{key!r} cannot be packed, since its layer's recipe is delayed or custom")
    if filter is None:
        warn_of_the_rest(model, chosen, False)
    for layer, name in frozen.values():
        # Merging turns a layer's recipe off until it is packed again.
        paused = vars(layer).pop("_paused_recipe", None)
        pack_weight(layer, name, format, getattr(layer, "recipe", "fp8_block") or paused)
    guards.mark(model)
    return model


def named(format: str | Format) -> Format:
    if format == "fp8_block":
        raise ValueError("'fp8_block' is the format of activations; that recipe's weights are in 'fp8_tile'")
    return Format.named(format)


def choose(model: nn.Module, filter: plan.Filter | None) -> dict[str, tuple[Any, str]]:
    """Return, by its key in the model, the layer and the name of each parameter that can be packed."""
    plan.check_filter(filter)
    roles, chosen = plan.sensitive(model), {}
    # Packing one holder of a tied weight would untie it, and free nothing.
    holders = Counter(id(each) for module in model.modules() for each in _private.parameters(module).values())
    for prefix, layer in plan.layers(model):
        if packed.obstacle(layer) is None and (prefix not in roles if filter is None else filter(prefix, layer)):
            for name in plan.weight_names(layer):
                weight = _private.parameters(layer).get(name)
                if type(weight) is nn.Parameter and holders[id(weight)] == 1:
                    chosen[f"{prefix}.{name}".lstrip(".")] = layer, name
    return chosen


def warn_of_the_rest(model: nn.Module, chosen: Container[str], trained_too: bool) -> None:
    """Say so if a tenth of the weights or more cannot be packed, leaving aside those that are better not."""
    roles, total, rest = plan.sensitive(model), 0, {}
    for key, weight in model.named_parameters():
        owner = key.rpartition(".")[0]
        if weight.ndim > 1 and (trained_too or not weight.requires_grad):
            total += weight.numel()
            if key not in chosen and owner not in roles and not isinstance(model.get_submodule(owner), nn.Embedding):
                rest[key] = weight.numel()
    total += sum(getattr(layer, name).shape.numel() for _, layer, name in packed.packed_weights(model))
    if rest and sum(rest.values()) >= NOTABLE * total:
        share, largest = sum(rest.values()) / total, max(rest, key=rest.__getitem__)
        message = "only untied weights of nn.Linear and of transformers' usual experts can"
        warnings.warn(f"{share:.0%} of the weights cannot be packed, such as {largest!r}: {message}", stacklevel=3)


def pack_weight(layer: Any, name: str, format: Format, recipe: Any) -> None:
    weight: Tensor = experts.weight(layer, name) if experts.is_experts(layer) else getattr(layer, name)
    if name == "gate_up_proj" and format.tiled and format.block[0] is not None:
        interleaved = gates.recognise(layer)[1]
        # The GEMM that applies the activation takes no tile that holds both gate and up.
        weight = as_halves(weight, interleaved) if interleaved or weight.shape[1] % (2 * BLOCK) else weight
    seed = packed.rounding_seed(layer, name, format, weight.device)
    packed.pack(layer, name, quantize(weight, format, seed=seed), weight.device)
    layer.recipe = recipe
