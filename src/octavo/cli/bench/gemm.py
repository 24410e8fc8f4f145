"""Dense GEMM: [M,K] @ [N,K].T, with 1x128 scales on the left and 128x128 on the right."""

from functools import cache, partial

import torch
import torch.nn.functional as F

import octavo.torch as ot
from octavo.cli.bench import deepgemm
from octavo.cli.bench.case import Case, Contender, normal, product


def case(m: int, n: int, k: int) -> Case:
    a, b = normal(m, k), normal(n, k)
    qa, qb = ot.quantize(a, "fp8_block"), ot.quantize(b, "fp8_tile")
    want = cache(lambda: qa.dequantize(torch.float32) @ qb.dequantize(torch.float32).mT)

    def cublas_fp8() -> Contender:
        # cuBLAS reads the left scales column by column, and the right ones in rows padded to 16 bytes.
        scale_a = qa.scales.new_empty(qa.scales.mT.shape).mT.copy_(qa.scales)
        scale_b = F.pad(qb.scales, (0, -qb.scales.shape[1] % 4)).contiguous().mT
        left, right, blocks = qa.data.contiguous(), qb.data.contiguous().mT, F.ScalingType
        run = partial(F.scaled_mm, left, right, scale_a, blocks.BlockWise1x128, scale_b, blocks.BlockWise128x128)
        return product(run, want)

    return Case(
        {
            "cublas-bf16": lambda: product(partial(torch.mm, a, b.mT), lambda: a.float() @ b.float().mT),
            "cublas-fp8": cublas_fp8,
            "deepgemm": lambda: product(deepgemm.dense(qa, qb), want),
            "octavo": lambda: product(partial(ot.gemm, qa, qb.mT), want),
            "octavo-fast": lambda: product(partial(ot.gemm, qa, qb.mT, fast_accumulation=True), want),
        },
        flops={"gemm": 2 * m * n * k},
        bytes=m * k + n * k + 2 * m * n,
    )
