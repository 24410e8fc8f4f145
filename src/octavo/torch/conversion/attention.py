"""The attention of a converted transformers model, by sequence bounds.

A model asks two registries for its mask and its attention, by the name in its config. Much code tests that name, so it
stays, and the registries are wrapped instead. The wrappers pass on every call of a model that is not converted.
"""

import functools
import math
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.recipes import Recipe
from octavo.torch import _private, checks
from octavo.torch.conversion import classes, masks, positions
from octavo.torch.ops import arguments
from octavo.torch.ops.attention import api, causal
from octavo.torch.ops.linear.options import AnyRecipe

_MARK, _QUANTIZED = "_octavo_bounds", "_octavo_quantized_attention"
_8_BITS = Recipe(attention=True)
_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
# By the id of each config, which is all that a mask function learns of its model.
_MARKS: "weakref.WeakValueDictionary[int, _Mark]" = weakref.WeakValueDictionary()


class _Mark:
    """Held by the attention modules that share a config, so that it is copied with them and never saved with that."""

    def __init__(self, config: Any, implementation: str) -> None:
        self.config, self.implementation = config, implementation

    def __reduce__(self) -> tuple[Any, ...]:
        return _mark, (self.config, self.implementation)


def _mark(config: Any, implementation: str) -> _Mark:
    _wrap_registries()
    return _MARKS.setdefault(id(config), _Mark(config, implementation))


def use_bounds(model: nn.Module, on: bool = True, recipe: AnyRecipe = None) -> list[str]:
    """Have the causal attention of the transformers models in `model` run by sequence bounds, or stop it.

    Returns the names of the attention modules that now do. Each call that bounds cannot stand for runs as before.
    """
    library, names = sys.modules.get("transformers.modeling_utils"), []
    if library is None:
        return []
    owners = [module for module in model.modules() if isinstance(module, library.PreTrainedModel)]
    defaults = {id(owner.config): "sdpa" if owner._supports_sdpa else "eager" for owner in owners}
    for name, module in model.named_modules():
        own = vars(module)
        before = own.pop(_MARK, None)
        own.pop(_QUANTIZED, None)
        # A part of a converted model may be converted again, without the model that knows its default.
        default = defaults.get(id(own.get("config")), before and before.implementation)
        if not on or default is None or default != own["config"]._attn_implementation or not own.get("is_causal"):
            continue
        eager = _eager_function(module)
        if eager and (default == "sdpa" or (getattr(module, "sinks", None) is not None and _has_sinks_alone(eager))):
            own[_MARK], own[_QUANTIZED] = _mark(module.config, default), api.asks_for_8_bits(recipe)
            names.append(name)
    return names


def makes_masks(config: Any) -> bool:
    """Whether the model of this config gets its masks from `masks`."""
    mark = _MARKS.get(id(config))
    return mark is not None and mark.implementation == config._attn_implementation


def _eager_function(module: nn.Module) -> Any:
    """Return the function that a module which asks the registry has as its default."""
    homes = [sys.modules.get(kind.__module__) for kind in type(module).__mro__]
    return next(filter(None, [getattr(home, "eager_attention_forward", None) for home in homes]), None)


@functools.cache
def _wrap_registries() -> None:
    from transformers import masking_utils
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    registry = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    for name, theirs in (("sdpa", masking_utils.sdpa_mask), ("eager", masking_utils.eager_mask)):
        if registry[name] is theirs:
            registry.register(name, functools.partial(_mask, name, theirs))
    looks = masking_utils.find_packed_sequence_indices
    masking_utils.find_packed_sequence_indices = functools.partial(positions.find_documents, looks)
    # Each model has its own eager function, which no entry of the registry would be told.
    ALL_ATTENTION_FUNCTIONS.get_interface = functools.partial(_interface, ALL_ATTENTION_FUNCTIONS.get_interface)


def _mask(name: str, theirs: Callable[..., Any], /, *others: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling():
        return theirs(*others, **options)
    positions.stop()
    mark = None if others else _MARKS.get(id(options.get("config")))
    if mark is None or mark.implementation != name:
        return theirs(*others, **options)
    return masks.create(theirs, name == "eager", options)


def _interface(lookup: Callable[..., Any], /, attn_implementation: str, default: Any) -> Any:
    theirs = lookup(attn_implementation, default)
    return functools.partial(_attend, theirs) if attn_implementation in ("sdpa", "eager") else theirs


def _attend(theirs: Any, module: nn.Module, /, *inputs: Any, **options: Any) -> Any:
    """`inputs` are q, k and v as [B, heads, S, D], and the mask."""
    mark = getattr(module, "__dict__", {}).get(_MARK)
    # Lengths are compared first, since that sends each step of decoding on its way.
    if mark is not None and len(inputs) == 4 and inputs[0].shape[2] == inputs[1].shape[2] > 1:
        if mark.implementation == "sdpa":
            y = _as_sdpa(theirs, module, inputs, options)
        else:
            y = _as_eager(theirs, module, inputs, options)
        if y is not None:
            return y.contiguous(), None
    if torch.compiler.is_compiling():
        # Its graphs take only ordinary tensors.
        inputs, options = tuple(map(_plain, inputs)), {name: _plain(x) for name, x in options.items()}
    return theirs(module, *inputs, **options)


def _plain(x: Any) -> Any:
    return x.dense() if isinstance(x, masks.LazyMask) else x


def _as_sdpa(theirs: Any, module: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """transformers' SDPA takes a window from the mask alone, and applies no sinks and no soft cap."""
    if not _is_sdpa(theirs) or options.get("position_bias") is not None or options.get("output_attentions"):
        return None
    # Whoever replaces PyTorch's function, as context parallelism does, counts on its being called.
    if not _sdpa_is_pytorchs():
        return None
    if inputs[3] is None and not (module.is_causal and options.get("is_causal") in (None, True)):
        return None
    return _by_bounds(inputs, None, options, module.__dict__.get(_QUANTIZED, False))


def _as_eager(theirs: Any, module: Any, inputs: tuple[Any, ...], options: dict[str, Any]) -> Tensor | None:
    """Eager attention also returns its weights, which a hook may read."""
    if inputs[3] is None or options.get("output_attentions") or module.config.output_attentions:
        return None
    if not all(getattr(hook, "__module__", "").startswith("transformers.") for hook in _private.forward_hooks(module)):
        return None
    # With no sink, a query that sees nothing would get the mean of all the values.
    if module.sinks is None or not _has_sinks_alone(theirs):
        return None
    return _by_bounds(inputs, module.sinks, options, False)


def _by_bounds(
    inputs: tuple[Any, ...], sinks: Tensor | None, options: dict[str, Any], quantized: bool
) -> Tensor | None:
    q, k, v, mask = inputs
    bounds, left = None, -1
    if isinstance(mask, masks.LazyMask) and mask.sizes == (q.shape[0], q.shape[2]) and mask.intact():
        bounds, left = mask.bounds, mask.left
    elif mask is not None:
        return None
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if not _fit(q, k, v, sinks) or not isinstance(scale, int | float) or not (0 < scale < math.inf and dropout < 1):
        return None
    if not q.dtype == k.dtype == v.dtype == arguments.output_dtype(q):
        q, k, v = [x.to(arguments.output_dtype(x)) for x in (q, k, v)]
        if not q.dtype == k.dtype == v.dtype:
            return None
    if bounds is None and options.get("cu_seq_lens_q") is not None and options.get("cu_seq_lens_k") is not None:
        recipe = _8_BITS if quantized else None
        return _by_keywords(
            q, k, v, options, window=(left, 0), scale=scale, dropout=dropout, sinks=sinks, recipe=recipe
        )
    return causal.attention(q, k, v, bounds, left, float(scale), float(dropout), sinks, quantized)


def _fit(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    """Whether these are ordinary tensors, in shapes that need no broadcasting."""
    for x in (q, k, v):
        if type(x) is not Tensor or x.dtype not in checks.FLOATS or x.numel() == 0:
            return False
    if sinks is not None and (type(sinks) not in (Tensor, nn.Parameter) or sinks.shape != q.shape[1:2]):
        return False
    alike = k.shape[:3] == v.shape[:3] and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
    return alike and q.shape[1] % k.shape[1] == 0 and not _private.transformed() and not torch.jit.is_tracing()


def _by_keywords(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], **settings: Any) -> Tensor:
    """Attend within the bounds that a collator gives for flash attention. They stay on the device."""
    queries, keys = [options[f"cu_seq_lens_{side}"].to(q.device, non_blocking=True) for side in "qk"]
    lengths = [options.get(f"max_length_{side}") for side in "qk"]
    longest = max(lengths) if all(isinstance(length, int) for length in lengths) else None  # type: ignore[type-var]
    flat = [x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)]
    y = api.attention(*flat, layout="thd", cu_seqlens=queries, kv_cu_seqlens=keys, max_seqlen=longest, **settings)
    return y.unflatten(0, (q.shape[0], q.shape[2]))


@torch.compiler.assume_constant_result
def _is_sdpa(function: Any) -> bool:
    return classes.origin(function) == _SDPA


@torch.compiler.assume_constant_result
def _sdpa_is_pytorchs() -> bool:
    return isinstance(F.scaled_dot_product_attention, types.BuiltinFunctionType)


@torch.compiler.assume_constant_result
def _has_sinks_alone(function: Any) -> bool:
    return _tried(function)


@functools.cache
def _tried(function: Any) -> bool:
    """Whether a model's eager function is a softmax with sinks, by a trial whose scores would meet any soft cap."""
    code = getattr(function, "__code__", None)
    # A further argument, or a keyword that it looks up, could change what it computes.
    if code is None or {*code.co_varnames[5 : code.co_argcount + code.co_kwonlyargcount]} != {"scaling", "dropout"}:
        return False
    if "kwargs" in code.co_varnames and {"get", "pop"} & {*code.co_names}:
        return False
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator, shapes = torch.Generator().manual_seed(0), ((1, 4, 8, 8), (1, 2, 8, 8), (1, 2, 8, 8), (4,))
        q, k, v, sinks = [3 * torch.randn(shape, generator=generator, dtype=torch.float32) for shape in shapes]
        module = types.SimpleNamespace(sinks=sinks, num_key_value_groups=2, training=False)
        hidden = torch.ones(1, 1, 8, 8, dtype=torch.bool).triu(1) | (torch.arange(8) == 0)
        mask = hidden.float() * torch.finfo(q.dtype).min
        try:
            got = function(module, q, k, v, mask, scaling=0.5, dropout=0.0)[0]
        except (AttributeError, KeyError):  # It reads more of its module, or a keyword.
            return False
        want = api.attention(*[x.transpose(1, 2) for x in (q, k, v)], mask=hidden, scale=0.5, sinks=sinks)
        return got.shape == want.shape and torch.allclose(got, want, atol=1e-4)
