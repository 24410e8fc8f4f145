"""Building a transformers model around a quantised checkpoint."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from octavo.integrations.checkpoints import experts
from octavo.integrations.checkpoints.files import CheckpointError, PathLike, read_json
from octavo.integrations.checkpoints.models import load_into
from octavo.recipes import Recipe
from octavo.torch.conversion.packed import packed_weights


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
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{folder} has no config.json; huggingface_hub.snapshot_download fetches a model")
    settings = read_json(folder / "config.json")
    # Otherwise transformers would take the model for one of its own quantised ones, which it will not train.
    _check_scheme(folder, settings.pop("quantization_config", None) or {})
    if not isinstance(settings.get("model_type"), str):
        raise CheckpointError(f"{folder / 'config.json'} has no model_type")
    config = AutoConfig.for_model(**settings)
    config.name_or_path = str(folder)
    with init_empty_weights(include_buffers=False):
        model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    model.tie_weights()
    for pattern, kept in model._get_dtype_plan(dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(kept)
    load_into(model, folder, recipe=recipe, device=device, rename=_renamer(model, folder))
    if (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    model.save_pretrained = partial(_save_unless_packed, model)
    return model.to(device).eval()


def _check_scheme(folder: Path, settings: Any) -> None:
    """Refuse rotations, which change what a stored weight means and need leave no tensor to show it."""
    if not isinstance(settings, dict) or settings.get("transform_config"):
        raise CheckpointError(f"{folder / 'config.json'}: quantization_config must be an object with no transforms")


def _renamer(model: Any, folder: Path) -> Callable[[str], str | None]:
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    ignored, names = model._keys_to_ignore_on_load_unexpected or (), model.state_dict()

    def rename(key: str) -> str | None:
        name: str = rename_source_key(key, renamings, [])[0]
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
