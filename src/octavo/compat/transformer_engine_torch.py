"""The few names of TransformerEngine's extension module that have no public counterpart, or that callers take here."""

from typing import Any

from octavo.compat.transformer_engine._unsupported import absent
from octavo.compat.transformer_engine.pytorch.constants import DType
from octavo.compat.transformer_engine.pytorch.optimizers.multi_tensor_apply import (
    multi_tensor_adam,
    multi_tensor_compute_scale_and_scale_inv,
    multi_tensor_compute_scale_inv_e8m0,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_scale_tensor,
    multi_tensor_unscale_l2norm,
)
from octavo.compat.transformer_engine.pytorch.tensor.grouped_tensor import (
    bgrad_group_quantize,
    group_dequantize,
    group_quantize,
    splits_to_offsets,
    splits_to_offsets_multi,
)

__all__ = [
    "DType",
    "bgrad_group_quantize",
    "group_dequantize",
    "group_quantize",
    "multi_tensor_adam",
    "multi_tensor_compute_scale_and_scale_inv",
    "multi_tensor_compute_scale_inv_e8m0",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_scale_tensor",
    "multi_tensor_unscale_l2norm",
    "splits_to_offsets",
    "splits_to_offsets_multi",
]


def __getattr__(name: str) -> Any:
    absent(f"transformer_engine_torch.{name}", "docs/transformer-engine.md gives the Octavo op for each of its kernels")
