"""GEMMs fused with collectives, and parallel layers, on `torch.distributed`."""

from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.gemms import ALGORITHMS, all_gather_gemm, gemm_all_reduce, gemm_reduce_scatter

__all__ = ["ALGORITHMS", "CommContext", "all_gather_gemm", "gemm_all_reduce", "gemm_reduce_scatter"]
