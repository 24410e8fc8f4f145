"""TransformerEngine's PyTorch names."""

from octavo.compat.transformer_engine.pytorch import cpp_extensions, custom_recipes
from octavo.compat.transformer_engine.pytorch.attention import DotProductAttention
from octavo.compat.transformer_engine.pytorch.distributed import checkpoint
from octavo.compat.transformer_engine.pytorch.module.grouped_linear import GroupedLinear
from octavo.compat.transformer_engine.pytorch.module.layernorm_mlp import LayerNormMLP
from octavo.compat.transformer_engine.pytorch.module.linear import LayerNormLinear, Linear
from octavo.compat.transformer_engine.pytorch.module.norms import LayerNorm, RMSNorm
from octavo.compat.transformer_engine.pytorch.permutation import moe_permute, moe_unpermute
from octavo.compat.transformer_engine.pytorch.quantization import QuantizerRole, autocast, fp8_autocast
from octavo.compat.transformer_engine.pytorch.tensor.grouped_tensor import GroupedTensor
from octavo.compat.transformer_engine.pytorch.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "GroupedLinear",
    "GroupedTensor",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "QuantizerRole",
    "RMSNorm",
    "TransformerLayer",
    "autocast",
    "checkpoint",
    "cpp_extensions",
    "custom_recipes",
    "fp8_autocast",
    "moe_permute",
    "moe_unpermute",
]
