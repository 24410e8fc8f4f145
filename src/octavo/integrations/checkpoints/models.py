"""Loading a checkpoint into a model, with its quantised weights left packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from octavo.integrations.checkpoints import experts, files
from octavo.integrations.checkpoints.api import decode
from octavo.integrations.checkpoints.experts import Value
from octavo.integrations.checkpoints.files import CheckpointError, PathLike
from octavo.recipes import Recipe
from octavo.torch.conversion import packed, plan
from octavo.torch.conversion.api import Model
from octavo.torch.conversion.experts import is_experts, weight_names
from octavo.torch.nn.linear import Linear
from octavo.torch.ops.linear.delayed import DelayedState
from octavo.torch.quantized import Quantized

# Calibrated scales of activations and of the KV cache. Recipes find their own.
_UNUSED = (".input_scale", ".input_global_scale", ".activation_scale", ".k_scale", ".v_scale")


def load_into(
    model: Model,
    path: PathLike,
    *,
    recipe: str | Recipe | None = "fp8_block",
    device: torch.device | str | None = None,
    rename: Callable[[str], str | None] | None = None,
) -> Model:
    """Load a checkpoint strictly, and return the model. Nothing is changed unless every tensor fits.

    A layer whose weight is quantised in the checkpoint keeps it so, frozen, and follows `recipe`.

    Args:
        model: may be on the meta device, so that its quantised weights never exist in high precision.
        device: where tensors on the meta device go, by default the CPU. The others stay where they are.
        rename: gives the model's name for each of the checkpoint's, or None to skip it.
    """
    if recipe is not None and Recipe.named(recipe).delayed is not None:
        raise ValueError("recipe cannot have delayed scaling, since the weights are frozen")
    if any(packed.packed_weights(model)):
        raise ValueError("model has packed weights already; load into a new one")
    contents, targets = files.read(path), model.state_dict(keep_vars=True)
    values: dict[str, Value] = {}
    stored: dict[str, str] = {}
    for key, value in decode(contents).items():
        name = key if rename is None else rename(key)
        if name in values:
            raise contents.error(key, f"and {stored[name]!r} both have the name {name!r} in the model")
        if name is not None and (name in targets or not name.endswith(_UNUSED)):
            values[name], stored[name] = value, key

    def error(name: str, problem: str) -> CheckpointError:
        return contents.error(stored.get(name, name), problem)

    stacks = experts.stacks(values, targets, error)
    sources = {name: [[values.pop(key) for key in keys] for keys in stack] for name, stack in stacks.items()}
    for name in (*values, *sources):
        if name not in targets:
            raise error(name, "has no place in the model")
        value = values[name] if name in values else sources[name][0][0]
        shape = tuple(value.shape)
        if name in sources:
            shape = (len(sources[name]), len(sources[name][0]) * shape[0], *shape[1:])
        if problem := _misfit(model, name, targets[name], value, shape, name in sources):
            raise error(stacks[name][0][0] if name in stacks else name, problem)
    filled = {id(targets[name]) for name in (*values, *sources) if not isinstance(values.get(name), Quantized)}
    for name, target in targets.items():
        absent = name not in values and name not in sources and id(target) not in filled
        if absent and not isinstance(model.get_submodule(name.rpartition(".")[0]), DelayedState):
            raise error(name, "is missing")

    for name in (*values, *sources):
        value = values.pop(name) if name in values else experts.join(sources.pop(name))
        _place(model, name, targets[name], value, recipe, torch.device(device or "cpu"))
    return model


def _misfit(model: nn.Module, name: str, target: Tensor, value: Value, shape: tuple[int, ...], joined: bool) -> str:
    """Return why `value`, which has `shape` once joined with its like, cannot take the place of `target`."""
    owner, _, attribute = name.rpartition(".")
    layer: Any = model.get_submodule(owner)
    wanted, transposed = tuple(target.shape), is_experts(layer) and layer.is_transposed
    if joined and (transposed or not getattr(layer, "is_concatenated", True)):
        return "is one expert's, but the model's stack is transposed or interleaved"
    if isinstance(value, Quantized):
        names = weight_names(layer) if is_experts(layer) else ("weight",) if isinstance(layer, nn.Linear) else ()
        obstacle = plan.obstacle(layer) if attribute in names else "it is no linear layer or transformers' experts"
        if isinstance(layer, Linear) and type(layer).forward is not Linear.forward:
            obstacle = "it has a forward of its own"
        if obstacle:
            return f"is quantised, and {owner or 'the model'} cannot hold it packed: {obstacle}"
        if value.axis != -1 or (transposed and value.format.tiled):
            return "must be [..., out, in], with its blocks along the last axis, and has no tiles if transposed"
        wanted = (wanted[0], wanted[2], wanted[1]) if transposed else wanted
        shape = (shape[0], 2 * shape[2], shape[3]) if len(shape) == 4 and shape[1] == 2 else shape
    elif target.is_floating_point() and value.dtype != target.dtype and value.element_size() == 1:
        return f"is {value.dtype}, and its scales are missing or in a format that is not supported"
    return "" if shape == wanted else f"gives shape {list(shape)}, and the model needs {list(wanted)}"


def _place(model: nn.Module, name: str, target: Tensor, value: Value, recipe: Any, device: torch.device) -> None:
    if isinstance(value, Quantized):
        owner, _, attribute = name.rpartition(".")
        layer: Any = model.get_submodule(owner)
        packed.pack(layer, attribute, value, device if target.is_meta else target.device)
        layer.recipe = recipe
    elif target.is_meta:
        loaded = value.to(device, target.dtype, copy=True)
        # In place, so that ties survive.
        fresh = nn.Parameter(loaded, target.requires_grad) if isinstance(target, nn.Parameter) else loaded
        torch.utils.swap_tensors(target, fresh)
    else:
        target.detach().copy_(value)
