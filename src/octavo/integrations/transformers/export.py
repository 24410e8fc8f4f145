"""Writing a model as a quantised checkpoint."""

import copy
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from octavo import drafts
from octavo.decisions import REFUSED, ROLES, Decision
from octavo.integrations.checkpoints.experts import Value
from octavo.integrations.checkpoints.files import INDEX, PathLike, write, write_json
from octavo.integrations.transformers import gathering, layouts, selection, weights
from octavo.integrations.transformers.layouts import Layout
from octavo.integrations.transformers.selection import bare, stand_in
from octavo.torch import autograd
from octavo.torch.conversion import packed, plan
from octavo.torch.ops.linear.delayed import DelayedState
from octavo.torch.quantized import Quantized, flatten, unflatten

_SHARD_BYTES = 5 << 30


def export_fp8(
    model: Any,
    folder: PathLike,
    filter: plan.Filter | None = None,
    *,
    servers_only: bool = False,
    shard_bytes: int = _SHARD_BYTES,
) -> list[Decision]:
    """Write `model` to a new or empty folder as block FP8, and return what was done with each layer, and why.

    Every rank of a sharded model calls this, and the first writes.

    transformers 5.17 misreads these experts, mostly with only a warning:

    - quantised ones of a family that stores them stacked, such as GraniteMoE and Gemma 4;
    - quantised ones in FP8_BLOCK;
    - in NVFP4A16, any that their family stores one by one;
    - Llama 4's, in any format of compressed-tensors.

    Args:
        filter: chooses the layers to quantise by (name, module); by default all but routers and the output head.
        servers_only: writes experts for vLLM, SGLang and Octavo, even if transformers would misread them.
        shard_bytes: the size at which a new file starts, 5 GiB by default.
    """
    return _export(model, folder, layouts.BLOCK_FP8, filter, servers_only, shard_bytes)


def export_compressed(
    model: Any,
    folder: PathLike,
    format: str = "fp8_row",
    filter: plan.Filter | None = None,
    *,
    servers_only: bool = False,
    shard_bytes: int = _SHARD_BYTES,
) -> list[Decision]:
    """`export_fp8`, as compressed-tensors' FP8_DYNAMIC ("fp8_row"), FP8_BLOCK ("fp8_tile") or NVFP4A16 ("nvfp4").

    Without `servers_only`, it refuses a model whose experts transformers would misread.
    """
    if not isinstance(format, str) or format not in layouts.COMPRESSED:
        raise ValueError(f"format must be one of {list(layouts.COMPRESSED)}, got {format!r}")
    return _export(model, folder, layouts.COMPRESSED[format], filter, servers_only, shard_bytes)


def _export(
    model: Any, folder: PathLike, layout: Layout, filter: plan.Filter | None, servers_only: bool, shard_bytes: int
) -> list[Decision]:
    if not isinstance(model, PreTrainedModel) or any(hasattr(module, "base_layer") for module in model.modules()):
        raise TypeError(f"model must be a transformers model with its adapters merged, got {type(model).__name__}")
    if getattr(model, "is_quantized", False):
        raise ValueError("model was quantised by transformers, whose own save_pretrained writes it")
    if not isinstance(shard_bytes, int):
        raise TypeError(f"shard_bytes must be an int, got {shard_bytes!r}")
    plan.check_filter(filter)
    saver, state = selection.saver_of(model), _state(model)
    stand_ins = {bare(k): stand_in(x.shape) if isinstance(x, Quantized) else _meta(x) for k, x in state.items()}
    reasons, listed = selection.choose(model, saver, filter, stand_ins, layout, servers_only)
    misread = [name for name, reason in reasons.items() if reason == selection.MISREAD]
    if misread and layout is not layouts.BLOCK_FP8:
        raise ValueError(f"cannot export {misread[0]} as {layout.label}: {selection.MISREAD}")
    chosen = {name for name, reason in reasons.items() if reason is None}
    if not chosen:
        why = "".join(f"; {name}: {reason}" for reason, name in {r: n for n, r in reasons.items()}.items())
        raise ValueError(f"no chosen layer is an nn.Linear or experts that can be stored as {layout.label}{why}")
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(saver).__name__], model.dtype
    config.quantization_config = copy.deepcopy(layout.settings) | {layout.unquantised: listed}
    for name, source in model.all_tied_weights_keys.items():
        if name in state and _is_tied(state[name], state.get(source)):
            del state[name]
    ranks, values = gathering.Ranks(autograd.take_tensors(state)[0]), _values(model, state)
    with ranks.together():
        try:
            if ranks.writes:
                _report(reasons, stand_ins)
                with drafts.filling(folder, last="config.json") as draft:
                    config.save_pretrained(draft)
                    if model.can_generate():
                        model.generation_config.save_pretrained(draft)
                    _write_shards(weights.stored(saver, values, chosen, layout), draft, shard_bytes)
        finally:
            # The other ranks wait in each gather, even if the writer has failed.
            for _ in values if ranks.groups else ():
                pass
    return [Decision(name, reason is None, reason or layout.label) for name, reason in reasons.items()]


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, device="meta")


def _state(model: Any) -> dict[str, Value]:
    """Return what is to be stored, with each packed weight as one value. Raise if any has no values."""
    state = packed.regroup(model.state_dict(keep_vars=True))
    scaling = tuple(f"{bare(name)}." for name, module in model.named_modules() if isinstance(module, DelayedState))
    state = {name: value for name, value in state.items() if not bare(name).startswith(scaling)}
    for name, value in state.items():
        if value.device.type == "meta":
            gathering.store_of(model, name)
    return state


def _is_tied(value: Value, source: Value | None) -> bool:
    """Offloading puts a meta tensor of its own in the place of each."""
    return value is source or (source is not None and "meta" in (value.device.type, source.device.type))


def _values(model: Any, state: dict[str, Value]) -> Iterator[tuple[str, Value]]:
    """Yield the whole values one at a time, in the order of the model's blocks."""
    for name in sorted(state, key=weights.block_of):
        if isinstance(value := state[name], Tensor):
            yield bare(name), gathering.whole(model, name, value)
        else:
            parts, context = flatten(value)
            keys = packed.buffer_names(name)
            whole = [gathering.whole(model, key, packed.raw(part)) for key, part in zip(keys, parts, strict=False)]
            yield bare(name), unflatten([x.view(part.dtype) for x, part in zip(whole, parts, strict=True)], context)


def _report(reasons: dict[str, str | None], stand_ins: dict[str, Tensor]) -> None:
    """Say which layers are unexpectedly left alone."""
    sizes = dict.fromkeys(reasons, 0)
    for name, tensor in stand_ins.items():
        if (owner := name.rpartition(".")[0]) in sizes:
            sizes[owner] += tensor.numel()
    total, usual = sum(tensor.numel() for tensor in stand_ins.values()), (None, *ROLES, REFUSED)
    for reason in dict.fromkeys(reason for reason in reasons.values() if reason not in usual):
        names = [name for name in reasons if reasons[name] == reason]
        share = sum(sizes[name] for name in names) / total
        others = f" and {len(names) - 1} more" if names[1:] else ""
        message = f"the export leaves {names[0]}{others} unquantised, {share:.0%} of the model: {reason}"
        logging.getLogger("octavo").warning(message)


def _write_shards(values: Iterable[dict[str, Tensor]], folder: Path, shard_bytes: int) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        write(held, folder / str(len(shards)), {"format": "pt"})
        shards.append(list(held))
        held.clear()

    # A weight and its scales stay in one file.
    for parts in values:
        more = sum(tensor.nbytes for tensor in parts.values())
        if held and size + more > shard_bytes:
            flush()
            size = 0
        held |= {key: x.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, x in parts.items()}
        size, total = size + more, total + more
    flush()
    places: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / str(index)).rename(folder / file)
        places |= dict.fromkeys(names, file)
    write_json({"metadata": {"total_size": total}, "weight_map": places}, folder / INDEX)
