"""The transformer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch.attention.masks import Mask, Window
from octavo.compat.transformer_engine.pytorch.attention.multi_head_attention import NORMS, MultiheadAttention, Parallel
from octavo.compat.transformer_engine.pytorch.module.base import Device, Init, child_name
from octavo.compat.transformer_engine.pytorch.module.layernorm_mlp import LayerNormMLP

__all__ = ["TransformerLayer"]


class TransformerLayer(Parallel):
    """Self-attention, a decoder's attention to `encoder_output`, and an MLP, each added to its input."""

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: Window = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Any = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = "cuda",
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        # The other ub_ switches mean nothing without ub_tp_comm_overlap, and some are on by default.
        check({key: value for key, value in locals().items() if not key.startswith(("ub_overlap", "ub_bulk"))})
        one_of("layer_type", layer_type, "encoder", "decoder")
        if parallel_attention_mlp and (
            layer_type == "decoder" or apply_residual_connection_post_layernorm or output_layernorm
        ):
            raise ValueError("parallel_attention_mlp needs an encoder whose norms come before its steps")
        super().__init__()
        self.layer_type, self.layer_number, self.name = layer_type, layer_number, name
        if drop_path_rate and attn_input_format == "thd":
            refuse("drop_path_rate with packed sequences", "use 'bshd' or 'sbhd', which have an axis of samples")
        self.hidden_dropout, self.drop_path_rate, self.attn_input_format = (
            hidden_dropout,
            drop_path_rate,
            attn_input_format,
        )
        self.apply_residual_connection_post_layernorm = apply_residual_connection_post_layernorm
        self.parallel_attention_mlp = parallel_attention_mlp
        made: dict[str, Any] = {"device": device, "params_dtype": params_dtype}
        shared: dict[str, Any] = made | {
            "bias": bias,
            "normalization": normalization,
            "zero_centered_gamma": zero_centered_gamma,
            "return_layernorm_output": apply_residual_connection_post_layernorm,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "set_parallel_mode": set_parallel_mode,
            "sequence_parallel": sequence_parallel,
            "get_rng_state_tracker": get_rng_state_tracker,
        }

        def attend(cross: bool, kind: str, window: Window, corner: bool | None) -> MultiheadAttention:
            return MultiheadAttention(
                hidden_size,
                num_attention_heads,
                kv_channels,
                attention_dropout,
                layernorm_epsilon,
                layer_number=layer_number,
                attn_mask_type=kind,
                window_size=window,
                bottom_right_diagonal=corner,
                num_gqa_groups=num_gqa_groups,
                input_layernorm=cross or not output_layernorm,
                attention_type="cross" if cross else "self",
                fuse_qkv_params=fuse_qkv_params,
                qkv_weight_interleaved=qkv_weight_interleaved,
                rotary_pos_interleaved=rotary_pos_interleaved,
                qkv_format=attn_input_format,
                name=child_name(name, "inter_attention" if cross else "self_attention"),
                qk_norm_type=qk_norm_type,
                qk_norm_eps=qk_norm_eps,
                qk_norm_before_rope=qk_norm_before_rope,
                softmax_type=softmax_type,
                **shared,
            )

        self.self_attention = attend(False, self_attn_mask_type, window_size, bottom_right_diagonal)
        if layer_type == "decoder":
            self.inter_attention = attend(
                True, enc_dec_attn_mask_type, enc_dec_window_size, enc_dec_bottom_right_diagonal
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            name=child_name(name, "layernorm_mlp"),
            **shared,
        )
        made |= {"zero_centered_gamma": zero_centered_gamma, "sequence_parallel": sequence_parallel}
        self.layernorm = NORMS[normalization](hidden_size, layernorm_epsilon, **made) if output_layernorm else None

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: Window = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: Any = None,
        rotary_pos_emb: Any = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
    ) -> Tensor:
        if (encoder_output is not None) != (self.layer_type == "decoder"):
            raise ValueError(f"a decoder, and no other layer, takes encoder_output; layer_type is {self.layer_type!r}")
        x, first = hidden_states, is_first_microbatch
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        shared = {
            "checkpoint_core_attention": checkpoint_core_attention,
            "core_attention_bias_type": core_attention_bias_type,
            "core_attention_bias": core_attention_bias,
            "alibi_slopes": alibi_slopes,
            "inference_params": inference_params,
            "is_first_microbatch": first,
            "rotary_pos_emb": rotary_pos_emb,
            "pad_between_seqs": pad_between_seqs,
        }
        queries = {
            "cu_seqlens_q": cu_seqlens_q,
            "cu_seqlens_q_padded": cu_seqlens_q_padded,
            "max_seqlen_q": max_seqlen_q,
        }
        keys = {
            "cu_seqlens_kv": cu_seqlens_kv,
            "cu_seqlens_kv_padded": cu_seqlens_kv_padded,
            "max_seqlen_kv": max_seqlen_kv,
        }
        own = {key.replace("_q", "_kv"): value for key, value in queries.items()}
        y = self.self_attention(
            x,
            attention_mask=attention_mask,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            **shared | queries | own,
        )
        if self.parallel_attention_mlp:
            return self._added(x, y + self.layernorm_mlp(x, first))
        x = self._added(x, y)
        if encoder_output is not None:
            step = self.inter_attention(
                x,
                encoder_output=encoder_output,
                attention_mask=enc_dec_attn_mask,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                **shared | queries | keys,
            )
            x = self._added(x, step, droppable=False)
        x = self._added(x, self.layernorm_mlp(x, first))
        return x if self.layernorm is None else self.layernorm(x)

    def _added(self, x: Tensor, step: Any, droppable: bool = True) -> Tensor:
        """Add a step's output to its input, or to its norm's output if it has returned that too."""
        y, residual = step if isinstance(step, tuple) else (step, x)
        y = ot.dropout(y, self.hidden_dropout, self.training)
        if droppable and self.drop_path_rate and self.training:
            samples = [size if axis == self.attn_input_format.index("b") else 1 for axis, size in enumerate(y.shape)]
            y = y * ot.dropout(y.new_ones(samples), self.drop_path_rate)
        total: Tensor = residual + y
        return total
