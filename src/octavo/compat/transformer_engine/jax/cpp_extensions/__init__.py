"""The GEMMs. As in TransformerEngine, the attribute `gemm` is the function, and imports still find its module."""

from octavo.compat.transformer_engine.jax.cpp_extensions.gemm import gemm, grouped_gemm

__all__ = ["gemm", "grouped_gemm"]
