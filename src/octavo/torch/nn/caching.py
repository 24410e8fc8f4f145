"""Quantised copies of weights, kept for as long as the user asks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from octavo.formats import FP8_TILE, Format
from octavo.recipes import Recipe
from octavo.torch.library import opaque
from octavo.torch.ops.linear.options import AnyRecipe, resolve
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized, put_together, take_apart


@dataclass
class _Source:
    """The weight that a copy was made from, and its state at that time."""

    weight: Tensor
    state: tuple[int, int] | None


# By the id of each live copy's scales. It is not on the modules because a compiled graph can hand an op only tensors.
_SOURCES: dict[int, _Source] = {}


class CachingModule(nn.Module):
    """A module with a `recipe`, whose weights `cached_weights` can quantise ahead."""

    recipe: AnyRecipe
    _copies: dict[str, Quantized] | None = None

    def _weights_to_cache(self) -> dict[str, Tensor]:
        """Return each weight by name, viewed as it is to be tiled."""
        return {"weight": cast(Tensor, self.weight)}

    def _copy_of(self, name: str) -> Quantized | None:
        format = None if self._copies is None else _cached_format(self.recipe)
        if self._copies is None or format is None or format.key != self._copies[name].format.key:
            return None
        q, weight = self._copies[name], getattr(self, name)
        if not torch.compiler.is_compiling():
            _check_fresh(q.scales, weight)
            return q
        (data, _, *others), rest = take_apart(q)
        return cast(Quantized, put_together((data, _fresh(q.scales, weight.detach()), *others), rest))

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_copies"}


@contextlib.contextmanager
def cached_weights(model: nn.Module) -> Iterator[None]:
    """Quantise the weights of every Octavo module in `model` on entry, use those copies inside, and free them on exit.

    Put it around the microbatches of one optimiser step. The copies take up to two bytes a weight. Using a module after
    its weight has changed inside the block raises. In a nested block, modules keep the outer block's copies.
    Weights that FSDP2 has sharded, or will shard again after a forward or a backward, are refused.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    groups = fsdp_groups(model)
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(register_optimizer_step_post_hook(_after_step))
        for module in model.modules():
            if (
                isinstance(module, CachingModule)
                and module._copies is None
                and (format := _cached_format(module.recipe))
            ):
                _refuse_resharded(module, groups)
                copies = {}
                for name, view in module._weights_to_cache().items():
                    copies[name] = q = quantize(_local(view), format, both_axes=format == FP8_TILE)
                    weight = getattr(module, name)
                    _SOURCES[id(q.scales)] = _Source(weight, _state(weight))
                    cleanup.callback(_SOURCES.pop, id(q.scales))
                module._copies = copies
                cleanup.callback(delattr, module, "_copies")
        yield


def fsdp_groups(model: nn.Module) -> dict[nn.Module, Any]:
    """Return FSDP2's group of parameters for each module whose weights an FSDP2 module inside `model` manages."""
    found: dict[nn.Module, Any] = {}
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = cast(Any, module)._get_fsdp_state()
            # PyTorch 2.11 has at most one.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                for each in group.fsdp_params:
                    found |= dict.fromkeys([each._module_info.module, *each._module_info.shared_modules], group)
    return found


def _refuse_resharded(module: nn.Module, groups: dict[nn.Module, Any]) -> None:
    """A whole copy that outlives its layer would undo the sharding."""
    if not getattr(module, "_is_fsdp_managed_module", False):
        return
    group = groups.get(module)
    if group is None or not group.is_unsharded or group._reshard_after_forward or group.reshard_after_backward:
        raise ValueError(
            f"cached_weights refuses a {type(module).__name__} whose weights FSDP reshards; pass the FSDP module, with "
            "reshard_after_forward=False, after its set_reshard_after_backward(False) and unshard()"
        )


def _local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def _cached_format(recipe: AnyRecipe) -> Format | None:
    """Return the format of the one copy that serves forward and backward, if there is one."""
    named = resolve(recipe)
    if not isinstance(named, Recipe) or named.fprop is None or named.delayed is not None:
        return None
    return named.fprop[1] if named.tiled_weights else None


def _state(weight: Tensor) -> tuple[int, int]:
    return _local(weight).data_ptr(), 0 if weight.is_inference() else weight._version


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Mark stepped weights as changed: fused optimisers do not count their writes in a tensor's version."""
    stepped = {id(p) for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    for source in list(_SOURCES.values()):
        if id(source.weight) in stepped:
            source.state = None


def _check_fresh(scales: Tensor, weight: Tensor) -> None:
    source = _SOURCES.get(id(scales))
    if source is None:
        return
    state = _state(source.weight)
    if source.state != state or _local(weight).data_ptr() != state[0]:
        raise RuntimeError("a weight changed inside cached_weights, so its copy is stale; leave the block first")


@opaque(lambda scales, _: torch.empty_like(scales))
def _fresh(scales: Tensor, weight: Tensor) -> Tensor:
    """`_check_fresh` for compiled graphs. The caller goes on with the copy, which keeps the check in the graph."""
    _check_fresh(scales, weight)
    return scales.clone()
