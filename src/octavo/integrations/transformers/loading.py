"""Building a transformers model around a quantised checkpoint."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from octavo.integrations.checkpoints import experts, files, models
from octavo.integrations.checkpoints.files import CheckpointError, PathLike, read_json
from octavo.recipes import Recipe
from octavo.torch.conversion.packed import packed_weights

# Buffers that older releases of transformers saved.
_RECOMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


def from_pretrained(
    folder: PathLike,
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.bfloat16,
    recipe: str | Recipe | None = "fp8_block",
    auto_class: Any = AutoModelForCausalLM,
    **options: Any,
) -> Any:
    """Return the model in a local folder, in evaluation mode, with its quantised weights packed and frozen.

    Args:
        dtype: that of the other parameters.
        recipe: how the packed layers quantise activations and gradients.
        options: for `auto_class.from_config`, such as `attn_implementation`.
    """
    folder = Path(folder)
    if not folder.is_dir() or not (found := files.find(folder, "config.json")):
        raise FileNotFoundError(f"{folder} has no config.json; huggingface_hub.snapshot_download fetches a model")
    contents = files.read(folder)
    config = _config(found[0], len(contents.tensors))
    try:
        with init_empty_weights(include_buffers=False):
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    except KeyError as error:  # How transformers refuses the name of an activation, say.
        raise CheckpointError(f"{found[0]}: transformers does not know {error}") from error
    for path in files.find(folder, "generation_config.json")[:1]:
        model.generation_config = _parsed(path, GenerationConfig.from_dict, read_json(path))
    model.tie_weights()
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    models.fill(model, contents, recipe, torch.device(device), _renamer(model, folder), partial(_untie, model))
    model.save_pretrained = partial(_save_unless_packed, model)
    return model.to(device).eval()


def _config(path: Path, tensors: int) -> Any:
    """Return it without `quantization_config`, by which transformers would know a model that it will not train."""
    settings = PreTrainedConfig._decode_special_floats(read_json(path))
    scheme = settings.pop("quantization_config", None) or {}
    # A rotation changes what a stored weight means, and need leave no tensor to show it.
    if not isinstance(scheme, dict) or scheme.get("transform_config"):
        raise CheckpointError(f"{path}: quantization_config must be an object with no transforms")
    if not isinstance(family := settings.get("model_type"), str) or family not in CONFIG_MAPPING:
        raise CheckpointError(f"{path} has model_type {family!r}, which this transformers does not know")
    # Building a layer takes time, even on the meta device.
    if isinstance(layers := settings.get("num_hidden_layers"), int) and layers > tensors:
        raise CheckpointError(f"{path} has {layers:,} layers, and the checkpoint only {tensors:,} tensors")
    config = _parsed(path, CONFIG_MAPPING[family].from_dict, settings)
    config.name_or_path = str(path.parent)
    return config


def _parsed(path: Path, parse: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> Any:
    try:
        return parse(settings)
    except (StrictDataclassError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: {error}") from error


def _untie(model: Any, values: dict[str, experts.Value]) -> None:
    """As in transformers, two weights that are stored with different values overrule the configuration."""
    for name, source in list(model.all_tied_weights_keys.items()):
        if name in values and source in values and not models.same(values[name], values[source]):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(model.get_parameter(name))))
            del model.all_tied_weights_keys[name]


def _renamer(model: Any, folder: Path) -> models.Rename:
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    ignored, names = (*_RECOMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())), model.state_dict()

    def rename(key: str) -> str | None:
        name: str = rename_source_key(key, renamings, [], model.base_model_prefix, names)[0]
        name = key if name not in names and key in names else name
        if name not in names and any(re.search(pattern, name) for pattern in ignored):
            return None
        if not experts.MATRIX.fullmatch(name) and rename_source_key(name, [], converters)[1] is not None:
            raise CheckpointError(f"{folder}: transformers rearranges tensor {key!r} on loading, and Octavo cannot")
        return name

    return rename


def _save_unless_packed(model: Any, *arguments: Any, **options: Any) -> Any:
    if any(packed_weights(model)):
        raise ValueError("transformers could not load packed weights back; use export_fp8, or checkpoints.unpack first")
    return type(model).save_pretrained(model, *arguments, **options)
