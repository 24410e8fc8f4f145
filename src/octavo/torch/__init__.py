"""Octavo for PyTorch."""

from octavo.torch.nn.caching import cached_weights
from octavo.torch.nn.linear import GroupedLinear, Linear
from octavo.torch.nn.moe import Experts
from octavo.torch.nn.routed import MoE
from octavo.torch.ops.bias_gradient.api import bias_gradient
from octavo.torch.ops.gemm.api import gemm, grouped_gemm
from octavo.torch.ops.gemm.custom import CustomQuantized, GEMMType, MMParams, QuantizedMatrix, Quantizer
from octavo.torch.ops.linear.api import grouped_linear, linear
from octavo.torch.ops.linear.delayed import DelayedState
from octavo.torch.ops.linear.wgrad import DeferredGradients
from octavo.torch.ops.moe.api import grouped_mlp, moe
from octavo.torch.ops.moe.router import Routing
from octavo.torch.ops.quantize.api import amax, fold, quantize
from octavo.torch.ops.swizzle.api import swizzle_scales, unswizzle_scales
from octavo.torch.quantized import Quantized

__all__ = [
    "CustomQuantized",
    "DeferredGradients",
    "DelayedState",
    "Experts",
    "GEMMType",
    "GroupedLinear",
    "Linear",
    "MMParams",
    "MoE",
    "Quantized",
    "QuantizedMatrix",
    "Quantizer",
    "Routing",
    "amax",
    "bias_gradient",
    "cached_weights",
    "fold",
    "gemm",
    "grouped_gemm",
    "grouped_linear",
    "grouped_mlp",
    "linear",
    "moe",
    "quantize",
    "swizzle_scales",
    "unswizzle_scales",
]
