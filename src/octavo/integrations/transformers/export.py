"""Writing a model as a block FP8 checkpoint."""

import copy
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.quantizers.quantizers_utils import should_convert_module

from octavo import drafts
from octavo.formats import BLOCK, FP8_TILE
from octavo.integrations.checkpoints.experts import MATRIX, ROLES
from octavo.integrations.checkpoints.files import INDEX, PathLike, write
from octavo.torch.conversion import classes, packed, plan
from octavo.torch.conversion.experts import is_experts
from octavo.torch.ops.linear.delayed import DelayedState
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized

Named = Iterator[tuple[str, Tensor]]


def export_fp8(model: Any, folder: PathLike, filter: plan.Filter | None = None, *, shard_bytes: int = 5 << 30) -> None:
    """Write `model` to a new folder as block FP8, which transformers loads. The folder appears whole or not at all.

    `filter(name, module)` chooses the layers to quantise, by default all but routers and the output head.
    """
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise TypeError(f"model must be a transformers model with its adapters merged, got {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        raise ValueError("model was quantised by transformers, whose own save_pretrained writes it")
    if not isinstance(shard_bytes, int):
        raise TypeError(f"shard_bytes must be an int, got {shard_bytes!r}")
    target = Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{folder} exists; give a new or empty folder")
    saver, roles = _saver(model), plan.sensitive(model)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    tied = {name.removesuffix(".weight") for name in (*ties, *ties.values())}
    chosen = {
        name: layer
        for name, layer in plan.layers(model)
        if (name not in roles if filter is None else filter(name, layer))
        and name not in tied
        and _fits(saver, name, layer)
    }
    if not chosen:
        raise ValueError(f"no chosen layer is an nn.Linear or experts whose sizes are multiples of {BLOCK}")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": _left_alone(model, chosen),
    }
    target.parent.mkdir(parents=True, exist_ok=True)
    with drafts.replacing(target) as draft:
        config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.save_pretrained(draft)
        _write_shards(_tensors(saver, chosen), draft, shard_bytes)


def _saver(model: Any) -> Any:
    """Return a view of the model that is saved under its family's published names, whatever it was loaded from."""
    saver, transforms = copy.copy(model), get_model_conversion_mapping(model, add_legacy=False)
    saver._weight_conversions = [each for each in transforms if not isinstance(each, PrefixChange)]
    return saver


def _left_alone(model: nn.Module, chosen: dict[str, Any]) -> list[str]:
    """Return a pattern for each module that transformers would otherwise expect in FP8."""
    layers = dict(plan.layers(model))
    names = [name for name, _ in model.named_modules() if name in layers or name.endswith(".experts")]
    # A bare name also matches as a prefix or a suffix, which would take `gate_proj` for `gate`.
    return [
        f"{name}$" if any(other.startswith(name) or other.endswith(name) for other in chosen) else name
        for name in names
        if name not in chosen
    ]


def _stored_names(saver: Any, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
    shape = (shape[0], 2 * shape[2], shape[3]) if len(shape) == 4 else shape
    return revert_weight_conversion(saver, {name: torch.empty(shape, device="meta")})


def _fits(saver: Any, prefix: str, layer: Any) -> bool:
    """Whether transformers reads it back. Its dequantiser infers the block's size, so no block may be cut."""
    if is_experts(layer):
        swapped = prefix.endswith(".experts") and not (layer.has_bias or layer.is_transposed)
    else:
        swapped = classes.original(layer) is nn.Linear
    if not swapped or plan.obstacle(layer) or not should_convert_module(prefix, saver._keep_in_fp32_modules):
        return False
    for name in plan.weight_names(layer):
        stored = _stored_names(saver, f"{prefix}.{name}", getattr(layer, name).shape)
        if not all(map(MATRIX.fullmatch, stored)) if is_experts(layer) else len(stored) != 1:
            return False
        if any(size % BLOCK for matrix in stored.values() for size in matrix.shape):
            return False
    return True


def _tensors(saver: Any, chosen: dict[str, Any]) -> Named:
    state = saver.state_dict(keep_vars=True)
    for prefix, module in saver.named_modules():
        if isinstance(module, DelayedState):
            for name in module.state_dict():
                del state[f"{prefix}.{name}"]
    for prefix, layer, name in packed.packed_weights(saver):
        for buffer in packed.buffer_names(name):
            state.pop(f"{prefix}.{buffer}", None)
        if prefix not in chosen:
            yield from revert_weight_conversion(saver, {f"{prefix}.{name}": packed.values(layer, name)}).items()
    for prefix, layer in chosen.items():
        for name in plan.weight_names(layer):
            state.pop(f"{prefix}.{name}", None)
            yield from _quantised(saver, f"{prefix}.{name}", getattr(layer, name))
    tied = {name for name, source in saver.all_tied_weights_keys.items() if state.get(name) is state.get(source)}
    yield from revert_weight_conversion(saver, {k: v.detach() for k, v in state.items() if k not in tied}).items()


def _quantised(saver: Any, name: str, weight: Tensor | Quantized) -> Named:
    stored = _stored_names(saver, name, weight.shape)
    if isinstance(weight, Tensor):
        weight = quantize(weight, FP8_TILE)
    elif (weight.format.element, weight.format.block, weight.scales.dtype) != ("e4m3", FP8_TILE.block, torch.float32):
        weight = quantize(weight.dequantize(torch.float32), FP8_TILE)
    for key in stored:
        for suffix, part in (("", weight.data), ("_scale_inv", weight.scales)):
            if part.ndim > 2 and (match := MATRIX.fullmatch(key)):
                part = part[int(match["expert"])].flatten(0, -2)
                if name.endswith("gate_up_proj"):
                    part = part.chunk(2)[ROLES.get(match["role"], match["role"]) == "up_proj"]
            yield key + suffix, part


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        write(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        # A weight and its scales stay in one file.
        if held and size + tensor.nbytes > shard_bytes and not name.endswith("_scale_inv"):
            flush()
            size = 0
        held[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    document = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
