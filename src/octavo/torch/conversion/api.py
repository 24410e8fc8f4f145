"""`convert`."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from octavo.decisions import NOTABLE, Decision
from octavo.recipes import Recipe
from octavo.torch import checks
from octavo.torch.conversion import classes, foreign, head, plan
from octavo.torch.conversion.attention import use_bounds
from octavo.torch.conversion.blocks.module import switch
from octavo.torch.conversion.norms import ConvertedNorm, find
from octavo.torch.conversion.packed import Packed
from octavo.torch.conversion.plan import Filter, Summary
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.ops.linear.options import AnyRecipe, resolve

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    recipe: AnyRecipe = "fp8_block",
    filter: Filter | None = None,
    *,
    blocks: bool = True,
    loss: bool = True,
    bounds: bool = True,
    norms: bool = False,
    report: Callable[[Decision], object] | None = None,
) -> Model:
    """Make the linear layers and transformers experts of `model` follow `recipe`, in place, and return it.

    Modules and parameters keep their identity. A layer that is Octavo's already takes the new recipe.

    Args:
        filter: chooses layers by (name, module). Without one, routers, adapters, the output head and layers too small
            to gain on the GPU are left alone.
        blocks: runs the parts of a transformers model's decoder blocks fused, where they are proved equal.
        loss: has a transformers model that is given labels use `linear_cross_entropy`.
        bounds: runs a transformers model's packed and padded batches by sequence bounds, with no dense mask.
        norms: also runs each RMS norm of a transformers model as one pass where `blocks` does not, as in decoding.
        report: is called with each `Decision`; `print` will do.
    """
    resolved = resolve(recipe)
    if report is not None and not callable(report):
        raise TypeError(f"report must be a function, such as print, or None, got {type(report).__name__}")
    for name, value in (("blocks", blocks), ("loss", loss), ("bounds", bounds)):
        checks.instance(name, value, bool, "a bool")
    # A fused part rounds differently from the model's own code, which decoding runs.
    invariant = isinstance(resolved, Recipe) and resolved.batch_invariant
    decisions, chosen, fused, missed = plan.make(model, filter, blocks and not invariant)
    _check_recipe(chosen, resolved)

    for layer in chosen.values():
        if not isinstance(layer, QuantizedModule):
            classes.become(layer, plan.class_for(layer))
            classes.watch(layer)
        layer.recipe = recipe
    foreign.route(model)
    found_norms = dict(find(model)) if norms else {}
    for norm in found_norms.values():
        classes.become(norm, ConvertedNorm)
    switch(model, {*fused.values()})
    notes = [f"{each.name}: {each.reason}" for each in head.convert(model, recipe, filter, loss)]
    notes += ["attention runs by sequence bounds"] if use_bounds(model, bounds, recipe) else []

    wholes = [decisions.pop()] if decisions and isinstance(decisions[-1], Summary) else []
    decisions += [Decision(name, True, "RMS norm") for name in found_norms]
    decisions += [whole._replace(reason="; ".join([whole.reason, *notes])) for whole in wholes]
    if report is not None:
        for decision in decisions:
            report(decision)
    elif not chosen and not found_norms:
        why = f"{decisions[0]}; report=print lists all" if decisions else "it has no linear layers or experts"
        what = "quantises no layer of" if fused or notes else "changed nothing in"
        if resolved is not None or not (fused or notes):
            warnings.warn(f"convert {what} the model: {why}", stacklevel=2)
    elif filter is None and missed is not None and missed[0] >= NOTABLE:
        message = f"convert could not take {missed[0]:.0%} of the model's weights: {missed[1]}; report=print lists all"
        warnings.warn(message, stacklevel=2)
    return model


def _check_recipe(layers: dict[str, nn.Module], recipe: object) -> None:
    """Raise before anything changes, if a layer cannot follow the recipe."""
    delayed = isinstance(recipe, Recipe) and recipe.delayed is not None
    custom = recipe is not None and not isinstance(recipe, Recipe)
    for name, layer in layers.items():
        if isinstance(layer, Packed) and (delayed or custom):
            raise ValueError(f"recipe cannot be delayed or custom, since the weights of {name!r} are packed")
        if delayed and foreign.class_for(layer) is foreign.TitanExperts:
            raise ValueError(f"recipe cannot be delayed, since torchtitan's {name!r} keep no state; use fp8_tensor")
