"""FSDP2's all-gather of weights, in FP8.

The ranks first agree on each tile's scale, so a tile may span shards, and shards may be uneven or empty. The layer's
GEMMs take what arrives as a ready copy. It is also widened to an ordinary parameter, for whatever else reads it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from octavo.formats import BLOCK, FP8_BLOCK, FP8_TILE, cdiv
from octavo.recipes import Recipe
from octavo.torch import _private, checks
from octavo.torch.distributed import collectives
from octavo.torch.distributed.parallel import shards, travel
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.caching import cached_format
from octavo.torch.ops.linear.options import resolve
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.ops.quantize.factors import scale_factor
from octavo.torch.quantized import assemble, buffers


def fp8_all_gather(model: nn.Module) -> list[str]:
    """Make FSDP2 gather in FP8 each weight in `model` that is quantised to `fp8_tile`, and return their names.

    Call it on every rank, after `fully_shard` and before the first forward. Other weights, and those that are
    tied, transposed, offloaded or not sharded along their first axis, travel as before.
    """
    checks.instance("model", model, nn.Module, "a torch.nn.Module")
    managed: list[Any] = list(_private.fsdp_parameters(model))
    if not managed:
        raise ValueError("model must have been through fully_shard")
    # Modules that were sharded together each list their group's parameters.
    chosen = {}
    for each, (owner, *tied), name, _ in managed:
        if not _tiled(owner) or name not in owner._STATES.values():
            continue
        if each.all_gather_outputs:
            raise RuntimeError("call fp8_all_gather before the first forward")
        if not (tied or each.offload_to_cpu or each.fsdp_placement.dim):
            view = owner._weights_to_cache()[name]
            # The tiles of a transposed stack do not follow its rows.
            if view.stride(-1) == 1:
                chosen[each] = _Weight(each, owner, name, view.shape[-2] if view.ndim > 2 else None)
    passes = _Passes(model)
    for weight in chosen.values():
        _hook(passes, weight)
        vars(weight.owner)["_copy_of"] = functools.partial(_copy_of, passes, weight, weight.owner._copy_of)
    ids = {id(each.sharded_param) for each in chosen}
    return [name for name, weight in model.named_parameters() if id(weight) in ids]


def _hook(passes: "_Passes", weight: "_Weight") -> None:
    """Put FSDP's two hooks on a parameter's shard. Unlike a subclass, they leave optimisers an ordinary tensor."""
    managed, reset = weight.managed, weight.managed.reset_sharded_param

    def attach() -> None:
        shard: Any = _private.local(managed.sharded_param)
        shard.fsdp_pre_all_gather = functools.partial(_quantize, passes, weight)
        shard.fsdp_post_all_gather = functools.partial(_widen, passes, weight)

    def reset_and_attach() -> None:
        reset()
        attach()

    attach()
    # FSDP calls this whenever the shard may be a new tensor: after `to`, `to_empty` or a load that assigns.
    managed.reset_sharded_param = reset_and_attach


def _tiled(module: nn.Module) -> bool:
    recipe = resolve(module.recipe) if isinstance(module, QuantizedModule) else None
    return isinstance(recipe, Recipe) and recipe.tiled_weights and recipe.formats_by_tensor()[1][0].key == FP8_TILE.key


class _Weight:
    """One weight's shard. Its tiles restart every `height` rows, if that is given.

    Attributes:
        place: the mesh and the whole shape, which FSDP tells at the first gather.
        amax: each tile's, over all ranks, and the version of the weight that it was found for.
        came: the whole weight's bytes, its tiles' scales and its widened values. FSDP frees and fills the first and
            the last in place, and the scales follow them, so a backward may hold all three.
        fresh: the forward in which they came, and the widened values' version then.
    """

    def __init__(self, managed: Any, owner: Any, name: str, height: int | None) -> None:
        self.managed, self.owner, self.name, self.height = managed, owner, name, height
        self.came: tuple[Tensor, Tensor, Tensor] | None = None
        self.fresh: tuple[object, int] | None = None
        self.place: tuple[DeviceMesh, torch.Size]
        self.amax: tuple[Tensor, int] | None = None

    @property
    def version(self) -> int:
        return _private.version(self.managed.sharded_param)

    def layout(self) -> tuple[Tensor, Tensor, slice, int]:
        """Return the shard in blocks, each row's tile in the whole, the shard's rows, and the count of tiles."""
        shard, (mesh, shape) = _private.local(self.managed.sharded_param), self.place
        inner = math.prod(shape[1:-1])
        rows = torch.arange(shape[0] * inner, device=shard.device)
        height = max(len(rows) if self.height is None else self.height, 1)
        if len(shape) > 2 and height != shape[1] and getattr(self.owner, "interleaved", False):
            rows = rows.view(shape[0], 2, shape[1] // 2).mT.flatten()
        first = mesh.get_local_rank() * cdiv(shape[0], mesh.size()) * inner
        blocks = _blocks(shard.reshape(len(shard) * inner, shape[-1]))
        tiles = rows // height * cdiv(height) + rows % height // BLOCK
        return blocks, tiles, slice(first, first + len(blocks)), len(rows) // height * cdiv(height)

    def own_amax(self) -> Tensor:
        blocks, tiles, mine, count = self.layout()
        largest = torch.linalg.vector_norm(blocks, math.inf, -1).float()
        # On a GPU, a scatter's maximum may drop a NaN, but never an infinity.
        largest.nan_to_num_(math.inf, math.inf)
        amax = largest.new_zeros(count, blocks.shape[1])
        return amax.scatter_reduce_(0, tiles[mine, None].expand_as(largest), largest, "amax")


class _Passes:
    """Finds the amaxes of a model's weights with one all-reduce for each forward, over each group of ranks.

    Nothing says when an optimiser has stepped, so they last only for that forward and for backward. Any other gather,
    and a weight's first, has an all-reduce of its own.
    """

    def __init__(self, model: nn.Module) -> None:
        self.known: dict[Any, list[_Weight]] = {}
        # The groups whose amaxes the latest forward has found.
        self.found: set[Any] = set()
        # What stands for the forward that is running.
        self.running: object = None
        # FSDP's own hook starts the first gather.
        model.register_forward_pre_hook(self._enter, prepend=True)
        model.register_forward_hook(self._exit, always_call=True)

    @shards.eager
    def _enter(self, *_: Any) -> None:
        self.found, self.running = set(), object()

    @shards.eager
    def _exit(self, *_: Any) -> None:
        self.running = None

    def amax(self, weight: _Weight) -> Tensor:
        group = weight.place[0].get_group()
        known, due = self.known.setdefault(group, []), [weight]
        if weight.amax is None:
            known.append(weight)
        elif not self.running:
            due = [] if group in self.found and _private.running_backward() is not None else due
        elif group not in self.found:
            due = known
        elif weight.amax[1] == weight.version:
            due = []
        if due:
            if self.running and len(due) == len(known):
                self.found.add(group)
            own = [each.own_amax() for each in due]
            shared = collectives.share_amax(torch.cat([each.flatten() for each in own]), group)
            for each, mine, part in zip(due, own, shared.split([each.numel() for each in own]), strict=True):
                each.amax = part.view_as(mine), each.version
        assert weight.amax is not None
        return weight.amax[0]


@torch.no_grad()
def _quantize(
    passes: _Passes, weight: _Weight, mesh: DeviceMesh, shape: torch.Size, _: Any, module: nn.Module, __: Any
) -> tuple[tuple[Tensor], tuple[Tensor, Tensor]]:
    """Return the padded shard as bytes, and the scales of each tile and of each row."""
    if not _tiled(module):
        raise RuntimeError(f"after fp8_all_gather, the recipe must keep its weights in fp8_tile, got {module.recipe!r}")
    weight.place = mesh, shape
    amax, (blocks, tiles, mine, _) = passes.amax(weight), weight.layout()
    if amax.is_cuda:
        # FSDP gathers on several streams.
        amax.record_stream(torch.cuda.current_stream(amax.device))
    scales = scale_factor(amax, FP8_TILE).reciprocal()
    by_row = scales[tiles]
    padded, inner, width = cdiv(shape[0], mesh.size()), math.prod(shape[1:-1]), shape[-1]
    data = blocks.new_zeros((padded * inner, width), dtype=torch.float8_e4m3fn)
    data[: len(blocks)] = (blocks / by_row[mine, :, None]).flatten(1)[:, :width]
    return (data.view(torch.uint8).view(padded, *shape[1:]),), (scales, by_row)


@torch.no_grad()
def _widen(
    passes: _Passes, weight: _Weight, outputs: tuple[Tensor], metadata: Any, dtype: torch.dtype, *, out: Any = None
) -> tuple[Tensor, tuple[Tensor]] | None:
    (scales, by_row), shape = metadata, weight.place[1]
    data = outputs[0][: shape[0]].view(torch.float8_e4m3fn)
    for each in metadata if scales.is_cuda else ():
        # FSDP made them on its own stream.
        each.record_stream(torch.cuda.current_stream(each.device))
    whole = data.new_empty(shape, dtype=dtype) if out is None else _private.local(out)
    # Through `data`, autograd does not see a write to what it has saved.
    rows = assemble(data.view(len(by_row), shape[-1]), by_row, None, None, FP8_BLOCK, -1, dtype)
    travel.values(rows, dtype, whole.data.view(rows.shape))
    if out is not None and weight.came is not None:
        weight.came[1].data.copy_(scales)
        scales = weight.came[1]
    weight.came, weight.fresh = (data, scales, whole), _moment(passes, whole)
    return (whole, (whole,)) if out is None else None


def _copy_of(passes: _Passes, weight: _Weight, usual: Callable[[str], Any], name: str) -> Any:
    """A layer's `_copy_of`, which gives the gathered bytes unless `cached_weights` has a copy."""
    if (copy := usual(name)) is not None or name != weight.name or torch.compiler.is_compiling():
        return copy
    if weight.came is None or cached_format(weight.owner.recipe) != FP8_TILE:
        return None
    (data, scales, whole), view = weight.came, _private.local(weight.owner._weights_to_cache()[name])
    # An adapter may have put another tensor in the weight's place.
    if view.untyped_storage() is not whole.untyped_storage() or weight.height not in (None, view.shape[-2]):
        return None
    scales = scales.view(*view.shape[:-2], cdiv(view.shape[-2]), scales.shape[1])
    copy = assemble(data.as_strided(view.shape, view.stride()), scales, None, None, FP8_TILE, -1, view.dtype)
    fresh = passes.running is not None and weight.fresh == _moment(passes, whole)
    if not fresh and _private.running_backward() is None:
        # Anything may have written to it between forwards. A recomputation must find a copy as its forward did.
        for old, new in zip(buffers(copy), buffers(quantize(view.detach(), FP8_TILE)), strict=True):
            old.data.copy_(new)
    return copy


def _moment(passes: _Passes, whole: Tensor) -> tuple[object, int]:
    return passes.running, 0 if whole.is_inference() else _private.version(whole)


def _blocks(rows: Tensor) -> Tensor:
    padding = -rows.shape[1] % BLOCK
    return (F.pad(rows, (0, padding)) if padding else rows).unflatten(1, (cdiv(rows.shape[1]), BLOCK))
