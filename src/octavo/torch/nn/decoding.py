"""When a converted layer multiplies by its weights as they are, because quantising them costs more than it saves.

A layer cannot tell decoding from a short pass that scores text, which must agree with training. So its caller says.
"""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.recipes import Recipe
from octavo.torch import _private
from octavo.torch.ops.dense import api

# Quantising reads every weight. A wide layer earns that back near 1,000 tokens, and others later.
MAX_TOKENS = 512
_UNDER_WAY = contextvars.ContextVar("decoding", default=False)


def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that decodes."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    token = _UNDER_WAY.set(True)
    try:
        return function(*args, **kwargs)
    finally:
        _UNDER_WAY.reset(token)


def watch_generate() -> None:
    """Have transformers' `generate` say that it decodes. It is on no part of a model that `convert` may be given."""
    if "transformers.modeling_utils" in sys.modules:
        _wrap_generate()


@functools.cache
def _wrap_generate() -> None:
    from transformers import GenerationMixin

    theirs = GenerationMixin.generate

    @functools.wraps(theirs)
    def generate(*args: Any, **kwargs: Any) -> Any:
        return run(theirs, *args, **kwargs)

    GenerationMixin.generate = generate  # type: ignore[method-assign]


def few(x: Any) -> bool:
    """Whether this call decodes few tokens, and no backward can follow it or repeat it."""
    # A compiled graph cannot tell when it is the first pass of a reentrant checkpoint.
    if torch.is_grad_enabled() or torch.compiler.is_dynamo_compiling() or type(x) is not Tensor or not _UNDER_WAY.get():
        return False
    shape = x.shape
    # The two passes of a checkpoint must agree, and either may run without gradients.
    return len(shape) > 0 and x.numel() <= MAX_TOKENS * shape[-1] and not _private.in_checkpoint()


def applies(layer: Any, x: Any) -> bool:
    """Whether this call of a `QuantizedModule` leaves out its recipe."""
    if not layer.fast_decoding or not few(x) or layer._copies is not None:
        return False
    recipe = layer.recipe
    return recipe is None or type(recipe) is str or (isinstance(recipe, Recipe) and not recipe.batch_invariant)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`nn.Linear`'s own product. Ours serves the mixed dtypes that it refuses, and names the fault in bad input."""
    try:
        return F.linear(x, weight, bias)
    except RuntimeError:
        pass
    return api.linear(x, weight, bias, recipe=None)
