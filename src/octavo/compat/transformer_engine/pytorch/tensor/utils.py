"""The steps by which a trainer shards parameters that are held in FP8, and gathers them as bytes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatTensor
from octavo.formats import ELEMENTS
from octavo.torch import checks, codes
from octavo.torch.ops.quantize import scaling

__all__ = ["cast_master_weights_to_fp8", "quantize_master_weights", "replace_raw_data"]


def replace_raw_data(tensor: Tensor, new_raw_data: Tensor) -> None:
    """Move a weight's elements into the caller's contiguous bytes."""
    q = _held(tensor)
    checks.shaped("new_raw_data", new_raw_data, tensor.shape, q.device, (torch.uint8,))
    # With a version of its own, since the caller goes on gathering other weights into the same buffer.
    q.data = new_raw_data.data.view(q.data.dtype).view(q.shape).copy_(q.data)


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[Tensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: Any = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Write all the weights' scales, and this rank's flat shard of their elements. The caller gathers the rest."""
    if fsdp_shard_model_weights is not None:
        refuse("fsdp_shard_model_weights", "with FSDP2, octavo.torch.distributed.fp8_all_gather gathers weights in FP8")
    shards = list(zip(map(_held, model_weights), master_weights, start_offsets, strict=True))
    if not shards:
        return
    # A collective's maximum may drop a NaN, but not an infinity.
    maxima = torch.cat([_blocks(*shard).abs().amax((1, 3)).flatten() for shard in shards]).nan_to_num_(*[torch.inf] * 2)
    dist.all_reduce(maxima, dist.ReduceOp.MAX, group)
    for (q, master, start), amax in zip(shards, maxima.split([q.scales.numel() for q, _, _ in shards]), strict=True):
        factors, largest = ot.scale_factor(amax, q.format).view(q.scales.shape), ELEMENTS[q.format.element].largest
        q.scales.copy_(factors.reciprocal())
        if master is not None and start is not None:
            values = (_blocks(q, master, start) * factors[:, None, :, None]).clamp_(-largest, largest)
            values = values.flatten(2).flatten(0, 1)[: q.shape[0], : q.shape[1]]
            whole, own = q.data.view(torch.uint8), slice(start, start + master.numel())
            flat = whole.flatten()
            flat[own] = codes.encode(values.flatten()[own], q.format.element)
            if not whole.is_contiguous():
                whole.copy_(flat.view(whole.shape))


cast_master_weights_to_fp8 = quantize_master_weights


def _held(weight: Tensor) -> ot.Quantized:
    checks.instance("each weight", weight, FormatTensor, "a built-in quantiser's tensor")
    q: ot.Quantized = weight.matrix(False)  # type: ignore[attr-defined]
    if not q.format.tiled or q.scales.dtype != torch.float32:
        refuse(f"sharding a weight that is held in {q.format}", "use FP8 with one scale or in tiles, or no fp8_param")
    return q


def _blocks(q: ot.Quantized, master: Tensor | None, start: Any) -> Tensor:
    """Return the shard among zeros, in the weight's blocks. It is rounded as a weight that is not held would be."""
    whole = torch.zeros(q.shape, dtype=q.dtype, device=q.device)
    if master is not None:
        whole.view(-1).narrow(0, start, master.numel()).copy_(master.flatten())
    return scaling.in_blocks(whole, *q.format.block).float()
