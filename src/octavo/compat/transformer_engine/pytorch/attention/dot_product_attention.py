"""The attention module."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import Tensor, nn

import octavo
import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch.attention import masks
from octavo.compat.transformer_engine.pytorch.attention.inference import InferenceParams
from octavo.compat.transformer_engine.pytorch.attention.masks import Mask, Window
from octavo.compat.transformer_engine.pytorch.module.base import Module
from octavo.torch import groups
from octavo.torch.ops.attention import sequences
from octavo.torch.ops.permute.reference import LOST

__all__ = ["DotProductAttention"]


class DotProductAttention(Module):
    """`octavo.torch.attention`, whose result has its heads merged. Each of `tp_size` ranks has its share of them."""

    softmax_offset: Tensor | None
    # The ranks among which each sequence is split, if there are several.
    _split: Any = None

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Any = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Any = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
    ) -> None:
        check({"return_max_logit": return_max_logit})
        one_of("qkv_format", qkv_format, "sbhd", "bshd", "thd")
        one_of("attention_type", attention_type, "self", "cross")
        one_of("softmax_type", softmax_type, "vanilla", "off-by-one", "learnable")
        if num_attention_heads % (num_gqa_groups or 1):
            raise ValueError(f"num_gqa_groups must divide the {num_attention_heads} heads, got {num_gqa_groups}")
        super().__init__("cuda", None, name)
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.tp_size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        if self.num_gqa_groups % self.tp_size:
            raise ValueError(f"tp_size must divide the {self.num_gqa_groups} heads of k and v, got {self.tp_size}")
        self.num_gqa_groups_per_partition = self.num_gqa_groups // self.tp_size
        self.tp_group, self.layer_number, self.attention_type = tp_group, layer_number or 1, attention_type
        # With sequence parallelism, each rank's default generator is its own already.
        self.get_rng_state_tracker = None if sequence_parallel else get_rng_state_tracker
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self.kv_channels = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        self.attention_dropout, self.qkv_format = attention_dropout, qkv_format
        self.attn_mask_type = masks.mask_type(attn_mask_type)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale, self.softmax_type = softmax_scale, softmax_type
        if softmax_type == "learnable":
            self._parameter("softmax_offset", (num_attention_heads // self.tp_size,), nn.init.zeros_)
        else:
            self.softmax_offset = None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = tp_group

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """Every `cp_comm_type` runs as an all-to-all by heads, on the current stream."""
        given = cp_group if isinstance(cp_group, list) else [cp_group]
        shared = [group for group in given if group is not None and dist.get_world_size(group) > 1]
        if len(shared) > 1:
            refuse("a cp_group of two levels", "give the one group of all their ranks")
        self.cp_group, self.cp_comm_type, self._split = cp_group, cp_comm_type, shared[0] if shared else None

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int = 1,
        score_mod: Any = None,
        score_mod_bprop: Any = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
    ) -> Tensor:
        # `locals()` would break a compiled graph.
        check({"fp8_output": fp8_output})
        check({"num_splits": num_splits, "score_mod": score_mod, "score_mod_tensors": score_mod_tensors})
        check({"score_mod_bprop": score_mod_bprop, "score_mod_bprop_tensors": score_mod_bprop_tensors})
        given = [x for x in (query_layer, key_layer, value_layer) if x is not None]
        operands = [
            *given,
            *[part for x in (qkv_layer, kv_layer) if x is not None for part in x.unbind(qkv_interleave_dim)],
        ]
        expected = [(self.num_gqa_groups_per_partition, size) for size in self.kv_channels]
        if (shapes := [tuple(x.shape[-2:]) for x in operands])[1:] != expected:
            raise ValueError(f"the query must be followed by a key and a value that end in {expected}, got {shapes}")
        q, k, v = operands
        kind, layout = masks.mask_type(attn_mask_type or self.attn_mask_type), qkv_format or self.qkv_format
        one_of("qkv_format", layout, "sbhd", "bshd", "thd")
        sinks = q.new_zeros(q.shape[-2]) if self.softmax_type == "off-by-one" else self.softmax_offset
        dropout = self.attention_dropout if self.training else 0.0
        options = self._bias_options(core_attention_bias_type, core_attention_bias, alibi_slopes)
        options |= {"layout": layout, "scale": self.softmax_scale, "sinks": sinks, "dropout": dropout}
        window = window_size or self.window_size
        corner = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        if inference_params is not None:
            if self._split is not None:
                refuse("inference_params with a cp_group", "decode with each sequence whole on one rank")
            if "padding" not in kind or (corner is False and "causal" not in kind):
                refuse(f"inference_params with attn_mask_type {kind!r}", "use a padding type, aligned bottom right")
            options = masks.aligned(options, "causal_bottom_right" if "causal" in kind else kind, window, True, q, k)
            return inference_params.attend(self.layer_number, q, k, v, **options).flatten(-2)
        if self._split is not None:
            if core_attention_bias is not None:
                refuse(
                    "core_attention_bias with a cp_group", "give context_attention of octavo.torch.distributed a bias"
                )
            masks.check_split(kind, attention_mask, cu_seqlens_q, self._split.size(), self._split.rank())
            attention_mask = None
        options |= masks.visible(kind, attention_mask, layout, cu_seqlens_q, cu_seqlens_kv)
        if layout == "thd" and max_seqlen_q is not None and max_seqlen_kv is not None:
            options["max_seqlen"] = int(max(max_seqlen_q, max_seqlen_kv))
        if isinstance(recipe := self._setting().recipe, octavo.Recipe) and recipe.attention and not bf16_backward:
            options["recipe"] = recipe
        same = cu_seqlens_kv is None and cu_seqlens_kv_padded is None

        def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
            queries = None
            if layout == "thd":
                queries = _without_gaps(q, cu_seqlens_q, cu_seqlens_q_padded)
                keys = queries if same else _without_gaps(k, cu_seqlens_kv, cu_seqlens_kv_padded)
                q, k, v = _moved(q, queries), _moved(k, keys), _moved(v, keys)
            options = masks.aligned(options, kind, window, corner, q, k)
            if checkpoint_core_attention:
                y: Tensor = torch.utils.checkpoint.checkpoint(ot.attention, q, k, v, use_reentrant=False, **options)
            else:
                y = ot.attention(q, k, v, **options)
            return y if queries is None else ot.unpermute(y.flatten(-2), queries).view(y.shape)

        tracker = self.get_rng_state_tracker if dropout else None
        with contextlib.nullcontext() if tracker is None else tracker().fork():
            if self._split is None:
                return attend(q, k, v, **options).flatten(-2)
            # Importing the parallel layers takes a while.
            from octavo.torch.distributed.parallel.attention import by_heads

            of_q = cu_seqlens_q if cu_seqlens_q_padded is None else cu_seqlens_q_padded
            of_kv = of_q if same else cu_seqlens_kv if cu_seqlens_kv_padded is None else cu_seqlens_kv_padded
            y: Tensor = by_heads(
                attend, q, k, v, self._split, (of_q, of_kv) if layout == "thd" else (None, None), options
            )
            return y.flatten(-2)

    def _bias_options(self, kind: str, bias: Tensor | None, slopes: Tensor | None) -> dict[str, Any]:
        one_of("core_attention_bias_type", kind, "no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
        if (bias is not None) != kind.endswith("scale_bias") or (slopes is not None and kind != "alibi"):
            raise ValueError(f"core_attention_bias and alibi_slopes must fit core_attention_bias_type, got {kind!r}")
        if bias is not None and kind == "pre_scale_bias":
            bias = bias * (self.softmax_scale or self.kv_channels[0] ** -0.5)
        return {"bias": bias, "alibi": kind == "alibi" if slopes is None else slopes}


def _without_gaps(x: Tensor, bounds: Tensor | None, padded: Tensor | None) -> ot.Permutation | None:
    """Return the move of packed tokens from their `padded` bounds to `bounds`, or None if they are there already."""
    if bounds is None or padded is None or padded is bounds:
        return None
    if padded.shape != bounds.shape:
        raise ValueError(f"padded cu_seqlens must have the shape {list(bounds.shape)}, got {list(padded.shape)}")
    (bounds, first), (padded, second) = (
        sequences.bounds_of(name, each, len(x), None, x.device)
        for name, each in (("cu_seqlens", bounds), ("the padded cu_seqlens", padded))
    )
    fits = (bounds.diff() <= padded.diff()).all()
    if groups.checked_now(fits):
        if not fits:
            raise ValueError(f"each sequence of cu_seqlens {bounds} must fit in its padded place, got {padded}")
        if torch.equal(padded[:-1], bounds[:-1]):
            return None
    tokens, lengths = torch.arange(len(x), device=x.device), torch.nn.functional.pad(bounds.diff(), (0, 1))

    def places(old: Tensor, new: Tensor) -> Tensor:
        sequence = torch.searchsorted(old[1:].long(), tokens, right=True)
        return torch.where(tokens - old[sequence] < lengths[sequence], tokens - old[sequence] + new[sequence], -1)

    sound = fits if first is None or second is None else fits & first & second
    # A token that is marked as lost comes back as NaN.
    return ot.Permutation(
        lengths[:-1],
        torch.where(sound, places(padded, bounds), LOST)[:, None],
        torch.where(sound, places(bounds, padded), -1),
    )


def _moved(x: Tensor, order: ot.Permutation | None) -> Tensor:
    return x if order is None else ot.permute(x.flatten(1), order).view(x.shape)
