"""The GEMMs. As in TransformerEngine, the attribute `gemm` is the function, and imports still find its module."""

from octavo.compat.transformer_engine.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet, gemm, grouped_gemm

__all__ = ["CollectiveOp", "CollectiveOpSet", "gemm", "grouped_gemm"]
