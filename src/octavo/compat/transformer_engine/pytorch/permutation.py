"""Moving tokens into their experts' order and back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import one_of
from octavo.compat.transformer_engine.pytorch.quantized_tensor import plain
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatTensor
from octavo.limits import MAX_GROUPS
from octavo.torch import checks, quantized
from octavo.torch.ops.permute import chunks, reference

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, ot.Permutation]:
    """Return the rows of `inp` [T, H] by expert, and their order, which is for `moe_unpermute`.

    Args:
        routing_map: a mask [T, E], or with `map_type="index"`, ids [T, k].
        num_out_tokens: how many rows there are; with ids, any beyond are dropped. -1 keeps all, and reads a mask's
            count on the host.
    """
    one_of("map_type", map_type, "mask", "index")
    num_out_tokens = -1 if num_out_tokens is None else num_out_tokens
    if map_type == "mask":
        mask = routing_map.bool()
        order = ot.sort_tokens(mask, rows=int(mask.sum() if num_out_tokens < 0 else num_out_tokens))
    else:
        order = ot.sort_tokens(routing_map, MAX_GROUPS)
        if num_out_tokens > 0:
            kept = order.destinations.masked_fill(order.destinations >= num_out_tokens, -1)
            order = ot.Permutation(order.group_sizes, kept, order.sources[:num_out_tokens])
    return _permuted(inp, order), order


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1
) -> tuple[Tensor, Tensor, ot.Permutation]:
    """`moe_permute` by a mask, with each row's weight from `probs` [T, E] between its two results."""
    rows, order = moe_permute(inp, routing_map, num_out_tokens)
    return rows, order.row_weights(probs), order


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, ot.Permutation, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with each expert's rows padded to a multiple of `align_size`. It reads the sizes.

    The further results are the padding before each expert, or None if there is none at all, and the padded sizes.
    """
    padding = -tokens_per_expert.long() % checks.count("align_size", align_size, 1)
    rows, padded = torch.stack([tokens_per_expert.long().sum(), padding.sum()]).tolist()
    order = ot.sort_tokens(routing_map.bool(), align=align_size, rows=rows + padded)
    offsets = (padding.cumsum(0) - padding).to(inp.device) if padded else None
    return _permuted(inp, order), order.row_weights(probs), order, offsets, order.group_sizes


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Reorder the chunks of `inp` [T, H], so that the i-th is the one that was `sorted_index[i]`."""
    return ot.sort_chunks(plain(inp), split_sizes.to(inp.device), sorted_index.to(inp.device))[0]


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of the rows, and of their weights [T]."""
    checks.like("probs", probs, inp.shape[:1], inp.device)
    order = chunks.reordering(plain(inp), split_sizes.to(inp.device), sorted_index.to(inp.device))
    return ot.permute(plain(inp), order), ot.permute(probs.unsqueeze(1), order).squeeze(1)


def moe_unpermute(
    inp: Tensor,
    row_id_map: ot.Permutation,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sum each token's rows, weighted by `merging_probs` (formerly `probs`), which have the routing map's shape.

    `row_id_map` knows of any padding, so `pad_offsets` is not read.
    """
    one_of("map_type", map_type, "mask", "index")
    if probs is not None and merging_probs is not None:
        raise ValueError("probs is another name for merging_probs, got both")
    y = ot.unpermute(plain(inp), row_id_map, merging_probs if probs is None else probs)
    if restore_shape is not None and tuple(restore_shape) != y.shape:
        raise ValueError(f"restore_shape must be {list(y.shape)}, which was permuted, got {list(restore_shape)}")
    return y


def _permuted(x: Tensor, order: ot.Permutation) -> Tensor:
    """Quantised rows keep their bytes, unless some of them share an outer scale or a tile with others."""
    q = x.rowwise if isinstance(x, FormatTensor) else None
    if q is None or not (q.format.per_line or q.format.per_tensor) or q.tensor_scale is not None:
        return ot.permute(plain(x), order)
    checks.like("inp", x, (len(order.destinations), x.shape[-1]), order.sources.device)
    rows: Tensor = _PermuteBytes.apply(x, order)  # type: ignore[no-untyped-call]
    return rows


class _PermuteBytes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, order: ot.Permutation) -> Tensor:
        ctx.order, tokens, q = order, order.sources // order.destinations.shape[1], x.rowwise
        data = reference.take(q.data.view(torch.uint8), tokens).view(q.data.dtype)
        scales = q.scales if q.format.per_tensor else reference.take(q.scales, tokens)
        moved = quantized.assemble(data, scales, None, None, q.format, -1, q.dtype, None, q.odd)
        rows: Tensor = type(x)(moved.shape, x.dtype, x._quantizer, moved, None)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ot.unpermute(plain(gradient), ctx.order), None
