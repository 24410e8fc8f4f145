"""The norm of all gradients on all ranks, and the count of steps that it has stopped."""

import collections
import datetime
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.torch import _private
from octavo.torch.library import is_eager
from octavo.torch.ops.multi_tensor.api import backend_of, norms
from octavo.torch.optim import state

# Lists of parameters of one device, each with this rank's shards of their gradients.
Gradients = list[tuple[list[Tensor], list[Tensor]]]
# In seconds. A schedule's step needs all its ranks, so it bounds only the making of an optimiser after that step.
_PATIENCE = 30


class Clipper:
    """Holds what clipping leaves behind, since a compiled step cannot set an optimiser's own attributes."""

    def __init__(self, group: Any, clips: bool) -> None:
        self.group = group
        self._announced = clips and _announce()
        self.norm: Tensor | None = None
        self.skipped: Tensor | None = None
        self._seen: Tensor | None = None
        self._told = 0

    def clip(
        self, params: list[Tensor], given: Gradients, most: float, grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return a step's `grad_scale` and `found_inf` with the norm's effect added."""
        device = params[0].device
        if self.skipped is None or self.skipped.device != device:
            state.refuse_capture(device)
            if self.group is None and _may_pipeline():
                self.group = _pipeline_group(params, self._announced)
            self.skipped = torch.zeros((), dtype=torch.int64, device=device)
        norm, scale = _global_norm(params, given, self.group), None if grad_scale is None else grad_scale.to(device)
        self.norm = norm = norm if scale is None else norm / scale
        divisor, skip = (norm / most).clamp_(min=1), ~(norm < torch.inf)
        if found_inf is None:
            self.skipped.add_(skip)
        else:
            # A loss scaler overflows on purpose, and keeps its own count.
            flagged = found_inf.to(device) != 0
            self.skipped.add_(skip & ~flagged)
            skip = skip | flagged
        return divisor if scale is None else divisor * scale, skip.float()

    def warn(self) -> None:
        """Tell of the skipped steps that the host can see without waiting."""
        count = self.skipped
        if count is None or not is_eager(count) or (count.is_cuda and torch.cuda.is_current_stream_capturing()):
            return
        # A copy of an optimiser has lost the pinning.
        if self._seen is None or (count.is_cuda and not self._seen.is_pinned()):
            self._seen = torch.zeros((), dtype=torch.int64, device="cpu", pin_memory=count.is_cuda)
        # This reads whichever copy has arrived, most often the last step's.
        if (seen := int(self._seen.copy_(count, non_blocking=True))) > self._told:
            self._told = seen
            message = f"the optimiser skipped a step whose gradients' norm was not finite ({seen} so far)"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


@torch.compiler.assume_constant_result
def _may_pipeline() -> bool:
    return "torch.distributed.pipelining" in sys.modules


def _announce() -> bool:
    """Note in the ranks' store that this one clips, if it may be part of a pipeline, and return whether it is noted."""
    if not (_may_pipeline() and dist.is_initialized()) or dist.get_backend() == "fake":
        return False
    _store().set(str(dist.get_rank()), "")
    return True


def _store() -> "dist.Store":
    world: Any = dist.group.WORLD
    return dist.PrefixStore("octavo/clips", world.get_group_store())


def _call_roll(group: Any) -> None:
    """A rank with no optimiser runs none of this file, so the norm's all-reduce would wait for it until its timeout."""
    store, ranks = _store(), [*map(str, dist.get_process_group_ranks(group))]
    try:
        store.wait(ranks, datetime.timedelta(seconds=_PATIENCE))
    except RuntimeError as error:
        absent = ", ".join(rank for rank in ranks if not store.check([rank]))
        raise RuntimeError(
            f"under a pipeline, max_grad_norm needs an optimiser that clips on every rank, and rank {absent} has none; "
            "step one there too, even for a frozen stage, or give the ranks that have one as norm_group"
        ) from error


@torch.compiler.disable
def _pipeline_group(params: list[Tensor], announced: bool) -> Any:
    """Return the group of the pipeline, if any, whose stages on this rank these parameters are from."""
    own, stages = set(map(id, params)), [each for each in _private.pipeline_stages() if each.group_size > 1]
    mine = next((each for each in stages if not own.isdisjoint(map(id, each.submod.parameters()))), None)
    if mine is None:
        return None
    held = [param for each in stages if each.group is mine.group for param in each.submod.parameters()]
    # The ranks might have different numbers of optimisers, and would then wait for each other.
    if not all(id(param) in own for param in held if param.requires_grad):
        raise ValueError("under a pipeline, max_grad_norm needs norm_group, or one optimiser for all a rank's stages")
    group = dist.group.WORLD if mine.group is None else mine.group
    # If this optimiser was made too early to be noted, so were the others, whose first steps may be minutes apart.
    if _announce() and announced:
        _call_roll(group)
    return group


def _global_norm(params: list[Tensor], given: Gradients, group: Any) -> Tensor:
    """Every rank makes the same collectives, since those follow from all the `params`, with a gradient or without."""
    device, ranks = params[0].device, dist.is_available() and dist.is_initialized()
    cuts = {id(param): _cut(param, group) for param in params} if ranks else {}
    parts: dict[Any, Any] = {cut: collections.defaultdict(list) for cut in (cuts.values() if ranks else [None])}
    for owners, grads in given:
        if not ranks:
            parts[None][grads[0].device].extend(grads)
        else:
            for owner, grad in zip(owners, grads, strict=True):
                parts[cuts[id(owner)]][grad.device].append(grad)
    found = []
    for cut, lists in parts.items():
        own = [norms(grads, False, backend_of(where)).to(device) for where, grads in lists.items()]
        if cut is not None:
            mesh, dims = cut
            own = [_across(_joined(own, device).to(mesh.device_type), [mesh.get_group(dim) for dim in dims]).to(device)]
        found += own
    return _across(_joined(found, device), [] if group is None else [group])


def _cut(param: Any, group: Any) -> tuple[Any, tuple[int, ...]] | None:
    """Return a parameter's mesh, and the dimensions of it along which ranks hold different parts."""
    if not hasattr(param, "placements"):
        if group is None and _private.is_plain_shard(param) and dist.get_world_size() > 1:
            raise ValueError("max_grad_norm needs norm_group for FSDP1's shards, which do not say where the others are")
        return None
    mesh = param.device_mesh
    dims = tuple(dim for dim, each in enumerate(param.placements) if not each.is_replicate() and mesh.size(dim) > 1)
    return (mesh, dims) if dims and mesh.get_coordinate() is not None else None


def _joined(parts: list[Tensor], device: torch.device) -> Tensor:
    if len(parts) > 1:
        return torch.linalg.vector_norm(torch.stack(parts))
    return parts[0] if parts else torch.zeros((), dtype=torch.float32, device=device)


def _across(norm: Tensor, groups: list[Any]) -> Tensor:
    if not groups:
        return norm
    square = norm.square()
    for group in groups:
        dist.all_reduce(square, group=group)
    return square.sqrt()
