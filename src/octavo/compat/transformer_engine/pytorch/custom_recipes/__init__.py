"""Users' own quantisers."""

from octavo.compat.transformer_engine.pytorch.custom_recipes import gemm

__all__ = ["gemm"]
