import itertools

from octavo.hopper import gates, gemm, tiles, transpose


def _two_sums(tile, epilogue, bias=False):
    return gemm.kernel("RaggedM", tile, epilogue, "BY_PASS", bias, False, two_sums=True)


def variants():
    yield from transpose.KERNELS.values()
    for dtype, bias in itertools.product(("bf16", "f16", "f32"), (False, True)):
        for writing in ("OVERWRITE", "BLEND"):
            yield _two_sums(tiles.WIDE, gemm.store_epilogue(dtype, writing, tiles.WIDE), bias)
        for gate in (gates.SILU, gates.SIGMOID):
            yield _two_sums(tiles.WIDE, gemm.swiglu_epilogue(dtype, gate), bias)
            yield _two_sums(tiles.SQUARE, gemm.swiglu_gradient_epilogue(dtype, gate))
