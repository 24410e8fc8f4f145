"""The attention module."""

from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch import masks
from octavo.compat.transformer_engine.pytorch.masks import Mask, Window
from octavo.compat.transformer_engine.pytorch.module.base import Module

__all__ = ["DotProductAttention"]


class DotProductAttention(Module):
    """`octavo.torch.attention`, whose result has its heads merged."""

    softmax_offset: Tensor | None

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
        check(locals())
        one_of("qkv_format", qkv_format, "sbhd", "bshd", "thd")
        one_of("attention_type", attention_type, "self", "cross")
        one_of("softmax_type", softmax_type, "vanilla", "off-by-one", "learnable")
        if num_attention_heads % (num_gqa_groups or 1):
            raise ValueError(f"num_gqa_groups must divide the {num_attention_heads} heads, got {num_gqa_groups}")
        super().__init__("cuda", None, name)
        self.num_attention_heads, self.num_gqa_groups = num_attention_heads, num_gqa_groups or num_attention_heads
        self.kv_channels = (kv_channels, kv_channels) if isinstance(kv_channels, int) else tuple(kv_channels)
        self.attention_dropout, self.qkv_format = attention_dropout, qkv_format
        self.attn_mask_type = masks.mask_type(attn_mask_type)
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale, self.softmax_type = softmax_scale, softmax_type
        if softmax_type == "learnable":
            self._parameter("softmax_offset", (num_attention_heads,), nn.init.zeros_)
        else:
            self.softmax_offset = None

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
        inference_params: Any = None,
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
        check({"inference_params": inference_params, "pad_between_seqs": pad_between_seqs, "fp8_output": fp8_output})
        check({"num_splits": num_splits, "score_mod": score_mod, "score_mod_tensors": score_mod_tensors})
        check({"score_mod_bprop": score_mod_bprop, "score_mod_bprop_tensors": score_mod_bprop_tensors})
        for bounds, padded in ((cu_seqlens_q, cu_seqlens_q_padded), (cu_seqlens_kv, cu_seqlens_kv_padded)):
            if padded is not None and padded is not bounds and (bounds is None or not torch.equal(padded, bounds)):
                refuse("padding between packed sequences", "pack them with octavo.torch.pack_sequences")
        given = [x for x in (query_layer, key_layer, value_layer) if x is not None]
        operands = [
            *given,
            *[part for x in (qkv_layer, kv_layer) if x is not None for part in x.unbind(qkv_interleave_dim)],
        ]
        heads = self.num_attention_heads, self.num_gqa_groups, self.num_gqa_groups
        expected = list(zip(heads, (self.kv_channels[0], *self.kv_channels), strict=True))
        if (shapes := [tuple(x.shape[-2:]) for x in operands]) != expected:
            raise ValueError(f"the query, key and value must end in the shapes {expected}, got {shapes}")
        q, k, v = operands
        kind, layout = masks.mask_type(attn_mask_type or self.attn_mask_type), qkv_format or self.qkv_format
        one_of("qkv_format", layout, "sbhd", "bshd", "thd")
        options = masks.visible(kind, attention_mask, layout, cu_seqlens_q, cu_seqlens_kv)
        options |= {"layout": layout, **self._bias_options(core_attention_bias_type, core_attention_bias, alibi_slopes)}
        if layout == "thd" and max_seqlen_q is not None and max_seqlen_kv is not None:
            options["max_seqlen"] = int(max(max_seqlen_q, max_seqlen_kv))
        corner = self.bottom_right_diagonal if bottom_right_diagonal is None else bottom_right_diagonal
        options = masks.aligned(options, kind, window_size or self.window_size, corner, q, k)
        sinks = q.new_zeros(heads[0]) if self.softmax_type == "off-by-one" else self.softmax_offset
        dropout = self.attention_dropout if self.training else 0.0
        options |= {"scale": self.softmax_scale, "sinks": sinks, "dropout": dropout}
        if checkpoint_core_attention:
            return torch.utils.checkpoint.checkpoint(ot.attention, q, k, v, use_reentrant=False, **options).flatten(-2)
        return ot.attention(q, k, v, **options).flatten(-2)

    def _bias_options(self, kind: str, bias: Tensor | None, slopes: Tensor | None) -> dict[str, Any]:
        one_of("core_attention_bias_type", kind, "no_bias", "pre_scale_bias", "post_scale_bias", "alibi")
        if (bias is not None) != kind.endswith("scale_bias") or (slopes is not None and kind != "alibi"):
            raise ValueError(f"core_attention_bias and alibi_slopes must fit core_attention_bias_type, got {kind!r}")
        if bias is not None and kind == "pre_scale_bias":
            bias = bias * (self.softmax_scale or self.kv_channels[0] ** -0.5)
        return {"bias": bias, "alibi": kind == "alibi" if slopes is None else slopes}
