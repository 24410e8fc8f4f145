"""The GEMMs of `octavo.jax`, whose signatures are an earlier TransformerEngine's."""

from octavo.jax import gemm, grouped_gemm

__all__ = ["gemm", "grouped_gemm"]
