"""Octavo for JAX. Kernels are [in, out], and nothing here needs PyTorch."""

from octavo.decisions import Decision
from octavo.jax.conversion.api import convert
from octavo.jax.mesh.collective import CollectiveOp, CollectiveOpSet
from octavo.jax.ops.attention.api import attention
from octavo.jax.ops.cross_entropy.api import linear_cross_entropy
from octavo.jax.ops.dense.api import dense, grouped_dense
from octavo.jax.ops.dense.delayed import DelayedState
from octavo.jax.ops.dot.api import dot_general, einsum, ragged_dot
from octavo.jax.ops.gemm.api import gemm, grouped_gemm
from octavo.jax.ops.layernorm.api import layernorm_dense, layernorm_mlp
from octavo.jax.ops.moe.api import moe
from octavo.jax.ops.quantize.api import quantize
from octavo.jax.quantized import Quantized

ScaledTensor = Quantized

__all__ = [
    "CollectiveOp",
    "CollectiveOpSet",
    "Decision",
    "DelayedState",
    "Quantized",
    "ScaledTensor",
    "attention",
    "convert",
    "dense",
    "dot_general",
    "einsum",
    "gemm",
    "grouped_dense",
    "grouped_gemm",
    "layernorm_dense",
    "layernorm_mlp",
    "linear_cross_entropy",
    "moe",
    "quantize",
    "ragged_dot",
]
