"""The transformer layer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octavo.activations import Activation
from octavo.torch.nn import calls, fusing
from octavo.torch.nn.attention import Attention
from octavo.torch.nn.composite import Composite
from octavo.torch.nn.norm import LayerNorm, RMSNorm, add_and_norm, make_norm
from octavo.torch.nn.normed import LayerNormMLP
from octavo.torch.nn.routed import MoE
from octavo.torch.ops.attention.api import check_dropout
from octavo.torch.ops.blocks import api as blocks
from octavo.torch.ops.dropout.api import dropout
from octavo.torch.ops.linear.options import AnyRecipe

_SHARED_WITH_CROSS = ("num_kv_heads", "head_dim", "scale", "qk_norm", "layout")


class TransformerLayer(Composite):
    """A pre-norm block: `attention`, optionally `cross_attention`, then `mlp` or `moe`, each added to its input.

    Args:
        ffn_hidden_size: the width of the MLP, or of each expert.
        num_experts, top_k, moe_options: make the layer a mixture of experts. The last holds more keywords of `MoE`.
        activation: by default "gelu", and "swiglu" for experts.
        bias: that of every linear layer.
        cross_attention, context_size: add a step that attends to a context, as in a decoder, and give its width.
        dropout, attention_dropout: of each step's output, and of attention's weights.
        attention_options: more keywords of `Attention`, such as num_kv_heads, head_dim, causal, window and qk_norm.
    """

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_heads: int,
        *,
        num_experts: int | None = None,
        top_k: int | None = None,
        moe_options: Mapping[str, Any] | None = None,
        activation: str | Activation | None = None,
        normalization: str = "LayerNorm",
        eps: float = 1e-5,
        zero_centered: bool = False,
        bias: bool = True,
        cross_attention: bool = False,
        context_size: int | None = None,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        recipe: AnyRecipe = "fp8_block",
        **attention_options: Any,
    ) -> None:
        super().__init__()
        check_dropout("dropout", dropout)
        check_dropout("attention_dropout", attention_dropout)
        if (num_experts is None) != (top_k is None) or (moe_options and num_experts is None):
            raise ValueError(f"experts need both num_experts and top_k, got {num_experts} and {top_k}")
        if context_size is not None and not cross_attention:
            raise ValueError("context_size needs cross_attention=True")
        self.dropout = dropout
        made: dict[str, Any] = {"device": device, "dtype": dtype}
        layers: dict[str, Any] = {"bias": bias, "recipe": recipe, **made}
        norms: dict[str, Any] = {"normalization": normalization, "eps": eps, "zero_centered": zero_centered}

        def attend(**options: Any) -> Attention:
            return Attention(hidden_size, num_heads, eps=eps, dropout=attention_dropout, **layers, **options)

        self.attention_norm = make_norm(hidden_size=hidden_size, **norms, **made)
        self.attention = attend(cross=False, **attention_options)
        self.cross_attention_norm = self.cross_attention = self.mlp = self.moe_norm = self.moe = None
        if cross_attention:
            shared = {name: value for name, value in attention_options.items() if name in _SHARED_WITH_CROSS}
            self.cross_attention_norm = make_norm(hidden_size=hidden_size, **norms, **made)
            self.cross_attention = attend(cross=True, context_size=context_size, **shared)
        if activation is not None:
            layers["activation"] = activation
        if num_experts is None or top_k is None:
            self.mlp = LayerNormMLP(hidden_size, ffn_hidden_size, **norms, **layers)
        else:
            self.moe_norm = make_norm(hidden_size=hidden_size, **norms, **made)
            self.moe = MoE(num_experts, hidden_size, ffn_hidden_size, top_k, **layers | dict(moe_options or {}))

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        context_options: Mapping[str, Any] | None = None,
        return_routing: bool = False,
        **options: Any,
    ) -> Any:
        """Return a tensor of x's shape and, if asked, the experts' `Routing`.

        `options` go to `attention`, and `context_options` to `cross_attention`.
        """
        if self.cross_attention is None and (context is not None or context_options):
            raise ValueError("a context needs cross_attention=True")
        if self.cross_attention is not None and context is None:
            raise ValueError("cross-attention needs a context")
        if return_routing and self.moe is None:
            raise ValueError("return_routing needs a layer with experts")
        if (made := self._fused(x, options)) is not None:
            return made if return_routing else made[0]
        # Each norm adds the step before it to the stream, and in backward adds the stream's gradient to its own.
        format = self.attention._format() if isinstance(self.attention, Attention) else None
        if format is not None and calls.takes_options(self.attention_norm, LayerNorm, RMSNorm):
            y, x, options["_rows"] = self.attention_norm(x, return_input=True, quantize=format)
        else:
            y, x = add_and_norm(self.attention_norm, x, None)
        y = self._dropped(self.attention(y, **options))
        if self.cross_attention is not None and self.cross_attention_norm is not None:
            y, x = add_and_norm(self.cross_attention_norm, y, x)
            y = self._dropped(self.cross_attention(y, context, **context_options or {}))
        if self.mlp is not None:
            y, x = self.mlp(y, x)
            return x + self._dropped(y)
        assert self.moe is not None and self.moe_norm is not None
        y, x = add_and_norm(self.moe_norm, y, x)
        y, routing = self.moe(y, return_routing=True)
        x = x + self._dropped(y)
        return (x, routing) if return_routing else x

    def _fused(self, x: Tensor, options: dict[str, Any]) -> tuple[Tensor, Any] | None:
        """Return the result and any routing by way of `ops.blocks`, or None if that cannot do the parts' work."""
        mlp: Any = self.mlp
        first, layers = fusing.norm(self.attention_norm), None
        if first is None or self.cross_attention is not None or (self.training and self.dropout):
            return None
        # Other MLPs, and experts with a callable, have a second derivative that fused attention would take away.
        if mlp is not None:
            if not calls.is_plain(mlp, LayerNormMLP) or not mlp._is_one_expert():
                return None
            layers = fusing.projections(mlp.fc1, mlp.fc2)
        elif callable(getattr(getattr(self.moe, "experts", None), "activation", None)):
            return None
        second = fusing.norm(self.moe_norm if mlp is None else mlp.norm)
        if second is None or not calls.is_plain(self.attention, Attention):
            return None
        stream = self.attention._add_fused(x, first, **options)
        if stream is None:
            return None
        if layers is not None:
            recipe = mlp.fc1.recipe
            return blocks.feed_forward(stream, None, second, layers, activation=mlp.activation, recipe=recipe), None
        assert self.moe is not None
        y, stream, _ = blocks.add_norm(stream, None, second)
        y, routing = self.moe(y, return_routing=True)
        return stream + y, routing

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout, self.training)

    def extra_repr(self) -> str:
        return f"dropout={self.dropout}"
