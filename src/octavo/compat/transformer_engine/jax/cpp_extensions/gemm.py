"""The GEMMs of `octavo.jax`, whose signatures are an earlier TransformerEngine's."""

from octavo.jax import CollectiveOp, CollectiveOpSet, gemm, grouped_gemm

__all__ = ["CollectiveOp", "CollectiveOpSet", "gemm", "grouped_gemm"]
