"""Loading a checkpoint into a model, with its quantised weights left packed."""

import re
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from octavo.formats import Format
from octavo.integrations.checkpoints import experts, files, packing
from octavo.integrations.checkpoints.api import decode
from octavo.integrations.checkpoints.experts import Value
from octavo.integrations.checkpoints.files import CheckpointError, Contents, PathLike
from octavo.recipes import Recipe
from octavo.torch import codes
from octavo.torch.conversion import guards, packed, plan
from octavo.torch.conversion.api import Model
from octavo.torch.conversion.experts import is_experts
from octavo.torch.ops.linear.delayed import DelayedState
from octavo.torch.quantized import Quantized

# What was calibrated for activations and the KV cache. Recipes find their own scales.
_CALIBRATED = re.compile(r"(input|output|activation|q|k|v|kv)_(scale|global_scale|zero_point)")
_EXTRA = "_extra_state"

Rename = Callable[[str], str | None]


def load_into(
    model: Model,
    path: PathLike,
    *,
    recipe: str | Recipe | None = "fp8_block",
    device: torch.device | str | None = None,
    rename: Rename | None = None,
) -> Model:
    """Load a checkpoint strictly, and return the model. Nothing is changed unless every tensor fits.

    A layer whose weight is quantised in the checkpoint keeps it so, frozen, and follows `recipe`.

    Args:
        model: may be on the meta device, so that its quantised weights never exist in high precision.
        device: where tensors on the meta device go, by default the CPU. The others stay where they are.
        rename: gives the model's name for each of the checkpoint's, or None to skip it.
    """
    fill(model, files.read(path), recipe, torch.device("cpu" if device is None else device), rename)
    return model


def fill(
    model: nn.Module,
    contents: Contents,
    recipe: str | Recipe | None,
    device: torch.device,
    rename: Rename | None,
    adapt: Callable[[dict[str, Value]], None] | None = None,
    pack: Format | None = None,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> None:
    """`load_into`, for files that have been read.

    Args:
        adapt: may first suit the model and the values to each other.
        pack: the format for the weights that `checkpoints.pack` would choose. Each is packed before the next is read.
        progress: is given the names that are to be filled, and yields them.
    """
    if recipe is not None and Recipe.named(recipe).delayed is not None:
        raise ValueError("recipe cannot have delayed scaling, since the weights are frozen")
    if any(packed.packed_weights(model)):
        raise ValueError("model has packed weights already; load into a new one")
    config, settings = files.quantization(contents.path.parent)
    # A rotation changes what a stored weight means, and need leave no tensor to show it.
    if settings.get("transform_config"):
        raise CheckpointError(f"{config} has a transform_config, and Octavo does not apply such transforms")
    own = {key.removesuffix(":data") for key in contents.tensors if key.endswith(":data")}
    values, stored = _renamed(contents, rename, _targets(model))
    if adapt is not None:
        adapt(values)

    def error(name: str, problem: str) -> CheckpointError:
        return contents.error(stored.get(name, name), problem)

    stacks = experts.stacks(values, _targets(model), error)
    _check(model, values, stacks, {name for name in stored if stored[name] in own}, error)
    # Scales that were learnt on other weights mean nothing.
    for state in model.modules():
        if isinstance(state, DelayedState):
            (state.to_empty(device=device) if state.factors.is_meta else state).reset_parameters()
    targets, chosen = _targets(model), packing.choose(model, None) if pack else {}
    if pack:
        packing.warn_of_the_rest(model, chosen, True)
    pieces = {name: [[values.pop(key) for key in keys] for keys in stack] for name, stack in stacks.items()}
    for name in progress([*pieces, *values]):
        value = experts.join(pieces.pop(name)) if name in pieces else values.pop(name)
        _place(model, name, targets.pop(name), value, recipe, device)
        if pack and name in chosen and isinstance(value, Tensor):
            packing.pack_weight(*chosen[name], pack, recipe)
    guards.mark(model)


def _targets(model: nn.Module) -> dict[str, Tensor]:
    """Extra state is left out, since the module that reads it may unpickle it."""
    return {name: x for name, x in model.state_dict(keep_vars=True).items() if not name.endswith(_EXTRA)}


def _renamed(
    contents: Contents, rename: Rename | None, targets: dict[str, Tensor]
) -> tuple[dict[str, Value], dict[str, str]]:
    """Return the values by their names in the model, and the name that each has in the checkpoint."""
    values: dict[str, Value] = {}
    stored: dict[str, str] = {}
    decoded = decode(contents)
    for key, value in decoded.items():
        name = key if rename is None else rename(key)
        if name is None or (name.endswith(_EXTRA) and not value.shape.numel()):
            continue
        if name in values:
            raise contents.error(key, f"and {stored[name]!r} both have the name {name!r} in the model")
        # `decode` has refused a quantised weight's zero point unless it is all zeros.
        zeros = key.endswith("_zero_point") and isinstance(decoded.get(key.removesuffix("_zero_point")), Quantized)
        if name in targets or not (zeros or _CALIBRATED.fullmatch(name.rpartition(".")[2])):
            values[name], stored[name] = value, key
    return values, stored


def _check(
    model: nn.Module, values: dict[str, Value], stacks: experts.Stacks, own: Container[str], error: experts.Error
) -> None:
    """Raise unless each of the values has a place that it fits, and every place is filled.

    `own` names those that were stored in Octavo's format.
    """
    targets = _targets(model)
    for name, stack in stacks.items():
        first = values[stack[0][0]]
        if first.ndim != 2:
            raise error(stack[0][0], f"is one expert's, and must be a matrix, got shape {list(first.shape)}")
        shape = len(stack), len(stack[0]) * first.shape[0], first.shape[1]
        if problem := _misfit(model, name, targets[name], first, shape, True, False):
            raise error(stack[0][0], problem)
        for key in (key for keys in stack for key in keys):
            if problem := _out_of_range(values[key], targets[name].dtype):
                raise error(key, problem)
    pieces = {key for stack in stacks.values() for keys in stack for key in keys}
    # By the id of a tensor, which tied names share: the name that fills it.
    filled = {id(targets[name]): name for name in stacks}
    for name, value in values.items():
        if name in pieces:
            continue
        if name not in targets:
            weight = name.removesuffix(name.rpartition(".")[2]) + "weight"
            hint = f", and {weight!r} is not stored; of quantised formats, Octavo reads FP8, MXFP8, MXFP4 and NVFP4"
            raise error(name, "has no place in the model" + hint * (weight in targets and weight not in values))
        problem = _misfit(model, name, targets[name], value, tuple(value.shape), False, name in own)
        if problem := problem or _out_of_range(value, targets[name].dtype):
            raise error(name, problem)
        if isinstance(value, Tensor):
            other = filled.setdefault(id(targets[name]), name)
            if other != name and not same(value, values.get(other)):
                raise error(name, f"differs from {other!r}, and the model ties the two")
    for name, target in targets.items():
        absent = name not in values and id(target) not in filled
        if absent and not isinstance(model.get_submodule(name.rpartition(".")[0]), DelayedState):
            raise error(name, "is missing")


def _out_of_range(value: Value, dtype: torch.dtype) -> str:
    """Return a problem if `dtype` would do more to a value than round it."""
    if isinstance(value, Quantized):
        # The product of the largest scale and the largest element clears nearly every weight without reading it.
        largest = torch.finfo(value.data.dtype).max if value.data.is_floating_point() else 6
        if not (codes.multipliers(value.scales, value.tensor_scale).abs() > torch.finfo(dtype).max / largest).any():
            return ""
        value = value.dequantize(torch.float32)
    if value.dtype == dtype or dtype.is_complex:
        return ""
    if value.is_complex():
        lost = True
    elif dtype.is_floating_point:
        fits = value.is_floating_point() and torch.finfo(value.dtype).max <= torch.finfo(dtype).max
        lost = not fits and bool((value.to(dtype).float().isinf() & value.isfinite()).any())
    else:
        lost = not torch.equal(value.to(dtype).to(value.dtype), value)
    return f"has values that the model's {dtype} cannot hold; give the model a wider dtype" if lost else ""


def same(first: object, second: object) -> bool:
    """Whether two of a checkpoint's values can be one parameter."""
    return isinstance(first, Tensor) and isinstance(second, Tensor) and torch.equal(first, second.to(first.dtype))


def _misfit(
    model: nn.Module, name: str, target: Tensor, value: Value, shape: tuple[int, ...], joined: bool, own: bool
) -> str:
    """Return why `value`, which has `shape` once joined with its like, cannot take the place of `target`."""
    owner, _, attribute = name.rpartition(".")
    layer: Any = model.get_submodule(owner)
    wanted, transposed = tuple(target.shape), is_experts(layer) and layer.is_transposed
    if joined and (transposed or not getattr(layer, "is_concatenated", True)):
        return "is one expert's, but the model's stack is transposed or interleaved"
    if isinstance(value, Quantized):
        if obstacle := packed.obstacle(layer) or (attribute not in plan.weight_names(layer) and "it is no weight"):
            return f"is quantised, and {owner or 'the model'} cannot hold it packed: {obstacle}"
        # Published tiles do not show which way round a transposed stack is stored.
        if value.axis != -1 or (transposed and value.format.tiled and not own):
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
