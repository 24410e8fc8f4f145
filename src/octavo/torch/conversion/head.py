"""Has a transformers model that is given labels take its loss from `linear_cross_entropy`.

The model's own forward still runs. For as long as it does, its head returns the lazy tensor of `logits.py`, which turns
the cross-entropy into the fused op. So the shift, `num_items_in_batch` and any auxiliary loss remain the model's own.
The same wrapper tells the layers when the model decodes, which is when it is given a cache.
"""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from octavo.decisions import Decision
from octavo.recipes import Recipe
from octavo.torch import _private, checks, host
from octavo.torch.conversion import attention, classes, positions
from octavo.torch.conversion.logits import Source
from octavo.torch.conversion.plan import Filter
from octavo.torch.library import is_eager
from octavo.torch.nn import decoding
from octavo.torch.nn.linear import Linear
from octavo.torch.ops.linear.options import AnyRecipe, resolve

# A model whose loss is fused has the recipe of its backward under this name.
_RECIPE = "_octavo_loss_recipe"
_WATCHED = "_octavo_watched"
_LOSSES = "transformers.loss.loss_utils"
_CACHES = "past_key_values", "cache_params", "cache"
_FP8_CAPABILITY = (8, 9)
_FUSED = "fused where the loss is a cross-entropy"


def convert(model: nn.Module, recipe: AnyRecipe, filter: Filter | None = None, enabled: bool = True) -> list[Decision]:
    """Fuse the loss of each transformers language model in `model`, or if not `enabled`, stop fusing it.

    Call this after the layers are converted. A head that is still plain then has been refused by any `filter`, and so
    its backward is not quantised either. Returns a `Decision` for each head.
    """
    decoding.watch_generate()
    decisions, names = {}, {module: name for name, module in model.named_modules()}
    for owner in _models(model):
        vars(owner).pop(_RECIPE, None)
        if (head := owner.get_output_embeddings()) not in names:
            continue
        if not hasattr(owner, _WATCHED):
            classes.change(owner, _watched(owner.__class__))
        if not enabled:
            continue
        name, reason = names[head], _obstacle(owner, head)
        if reason is None:
            vars(owner)[_RECIPE] = _backward_recipe(recipe) if filter is None else None
        if reason is None or name not in decisions:
            decisions[name] = Decision(f"{name} and the loss", reason is None, reason or _FUSED)
    return list(decisions.values())


def _models(model: nn.Module) -> list[Any]:
    """Return the transformers models that take labels."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [each for each in model.modules() if isinstance(each, base) and "labels" in _parameters(type(each))]


def _parameters(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def _backward_recipe(recipe: AnyRecipe) -> Recipe | None:
    """The loss takes no custom quantiser, and an older GPU would only lose by FP8."""
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < _FP8_CAPABILITY:
        return None
    resolved = resolve(recipe)
    return resolved if isinstance(resolved, Recipe) else None


def _obstacle(model: Any, head: Any) -> str | None:
    """Return why the loss cannot be fused as things stand. Each call asks again."""
    split = classes.split_style(head) == "gathered"
    if (type(head) is not nn.Linear and not _is_converted(head)) or ("forward" in vars(head) and not split):
        return "the head is not a plain nn.Linear"
    if not all(map(classes.is_watch, _private.all_hooks(head))):
        return "the head has a hook"
    # FSDP2 gives a module ordinary parameters while it runs.
    if not _are_ordinary(*_weights(head, split)) and not getattr(head, _private.FSDP_MARK, False):
        return f"the head's weight is a {type(head.weight).__name__} of {head.weight.dtype}"
    # The property itself logs a warning for the many models that have no `loss_type`.
    table = sys.modules[_LOSSES].LOSS_MAPPING
    function = vars(model).get("_loss_function") or table.get(getattr(model, "loss_type", None), table["ForCausalLM"])
    if getattr(function, "__globals__", None) is not vars(sys.modules[_LOSSES]):
        return "the loss function is not transformers' own"
    return None


def _is_converted(head: Any) -> bool:
    """Whether a head follows a recipe, and asks for nothing that the fused loss lacks."""
    if type(head) is not Linear or head.main_grad or head.defer is not None:
        return False
    recipe = resolve(head.recipe)
    return recipe is None or (isinstance(recipe, Recipe) and not recipe.batch_invariant)


def _weights(head: nn.Linear, split: bool) -> list[Tensor]:
    """Return its parameters, or if transformers has `split` it, this rank's rows of them."""
    whole: list[Any] = [head.weight] if head.bias is None else [head.weight, head.bias]
    return [_private.local(each) if split and _is_by_rows(each) else each for each in whole]


def _is_by_rows(weight: Any) -> bool:
    return [each.is_shard(0) for each in getattr(weight, "placements", ())] == [True]


def _are_ordinary(*tensors: Tensor) -> bool:
    return all(type(each) in (nn.Parameter, Tensor) and each.dtype in checks.FLOATS for each in tensors)


@functools.cache
def _watched(theirs: Any) -> type:
    """Return a model's class with a `forward` that notices labels and caches. PEFT calls `forward` past any hook."""
    place = _parameters(theirs).index("labels")

    @functools.wraps(theirs.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[place] if len(args) > place else kwargs.get("labels")
        if labels is None and any(kwargs.get(name) is not None for name in _CACHES):
            return decoding.run(theirs.forward, self, *args, **kwargs)
        if torch.compiler.is_compiling():
            return theirs.forward(self, *args, **kwargs)
        run = functools.partial(theirs.forward, self, *args, **kwargs)
        inputs = [*args[:place], *[x for name, x in kwargs.items() if name != "labels"]]
        with positions.watched(self, inputs) if attention.makes_masks(self.config) else contextlib.nullcontext():
            return run() if labels is None or _RECIPE not in vars(self) else _with_lazy_head(self, run)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs,), self.__getstate__()

    # transformers looks a model's abilities up by its class's name and module.
    names = {"__module__": theirs.__module__, "__qualname__": theirs.__qualname__, "__doc__": theirs.__doc__}
    members = {"forward": forward, "__reduce_ex__": reduce, "config_class": theirs.config_class}
    return type(theirs.__name__, (theirs,), names | members | {_WATCHED: True})


def _blank(theirs: type) -> Any:
    """Pickled models name this function, since their class cannot be imported."""
    return object.__new__(_watched(theirs))


def _with_lazy_head(model: Any, run: Callable[[], Any]) -> Any:
    head = model.get_output_embeddings()
    able = _obstacle(model, head) is None
    # The ranks of a split head must all make the same collectives.
    if not (able if (group := classes.split_group(head)) is None else all(host.exchange(group, able))):
        return run()
    thread, sources, usual = threading.get_ident(), weakref.WeakSet[Source](), head.forward
    split = group is not None
    recipe: Any = vars(model)[_RECIPE] if type(head) is nn.Linear else resolve(head.recipe)

    def forward(input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or threading.get_ident() != thread or not _can_wait(input, head, split):
            return usual(input)
        sources.add(source := Source(input, head.weight, head.bias, recipe))
        return source.logits()

    vars(head)["forward"] = forward
    try:
        return run()
    finally:
        vars(head).pop("forward", None)
        if split:
            vars(head)["forward"] = usual
        for source in sources:
            source.close()


def _can_wait(x: Tensor, head: nn.Linear, split: bool) -> bool:
    """Whether the logits can be put off. A tracer or a captured graph would never see them computed."""
    weights = _weights(head, split)
    if not _are_ordinary(x, *weights) or not is_eager(x, *weights) or not x.numel():
        return False
    if torch.jit.is_tracing() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    # What `nn.Linear` would refuse, it still does.
    mixed = torch.is_autocast_enabled(x.device.type)
    return all(each.device == x.device and (mixed or each.dtype == x.dtype) for each in weights)
