"""Operands of the GEMMs."""

from octavo.compat.transformer_engine.pytorch.tensor.grouped_tensor import GroupedTensor

__all__ = ["GroupedTensor"]
