import functools
import itertools

from octavo.hopper import gates, gemm, tiles


def variants():
    for bias, (where, two) in itertools.product((False, True), (("ahead", False), ("ahead", True), ("staged", False))):
        kernel = functools.partial(gemm.kernel, "RaggedM", scales="BY_PASS", fast=False, two_sums=two, quantizing=where)
        yield kernel(tiles.WIDE, gemm.store_epilogue("bf16", "OVERWRITE", tiles.WIDE), bias=bias)
        for gate in (gates.SILU, gates.SIGMOID):
            yield kernel(tiles.WIDE, gemm.swiglu_epilogue("bf16", gate), bias=bias)
            yield kernel(tiles.SQUARE, gemm.swiglu_gradient_epilogue("bf16", gate), bias=False)
