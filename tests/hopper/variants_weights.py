import functools
import itertools

from octavo.hopper import gates, gemm, tiles


def variants():
    for dtype, bias, where in itertools.product(("bf16", "f16", "f32"), (False, True), ("ahead", "staged")):
        kernel = functools.partial(gemm.kernel, "RaggedM", scales="BY_PASS", fast=False, quantizing=where)
        for writing in ("OVERWRITE", "BLEND"):
            yield kernel(tiles.WIDE, gemm.store_epilogue(dtype, writing, tiles.WIDE), bias=bias)
        for gate in (gates.SILU, gates.SIGMOID):
            yield kernel(tiles.WIDE, gemm.swiglu_epilogue(dtype, gate), bias=bias)
            yield kernel(tiles.SQUARE, gemm.swiglu_gradient_epilogue(dtype, gate), bias=False)
