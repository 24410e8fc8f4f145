import itertools

from octavo.hopper import dropping, gates, gemm, heads, norm, parts, tiles

_EITHER = (False, True)


def _dense(tile, epilogue, bias=False):
    return gemm.kernel("Dense", tile, epilogue, "BY_PASS", bias, False)


def variants():
    yield from (parts.COPY, parts.PLACE, dropping.DROP, *parts.TOGETHER.values())
    every_tile = tiles.WIDE, tiles.SQUARE, tiles.NARROW
    yield from (_dense(tile, parts.parts_epilogue("f32", tile)) for tile in every_tile)
    for dtype in ("bf16", "f16"):
        for wide in (dtype, "f32"):
            yield norm.again_kernel(wide, dtype)
            yield heads.forward_kernel(dtype, wide)
            yield from (heads.gradient_kernel(dtype, wide, joined) for joined in _EITHER)
            for threads in norm.THREADS:
                yield norm.gradient_kernel(wide, dtype, threads)
                yield from (norm.forward_kernel(x, wide, dtype, threads) for x in (dtype, wide))
        for tile, bias, make in itertools.product(every_tile, _EITHER, (parts.parts_epilogue, parts.sum_epilogue)):
            yield _dense(tile, make(dtype, tile), bias)
        yield from (_dense(tiles.SQUARE, dropping.kept_epilogue(dtype, adds)) for adds in _EITHER)
        for gate in (gates.SILU, gates.SIGMOID):
            yield from (_dense(tiles.WIDE, gemm.swiglu_epilogue(dtype, gate, True), bias) for bias in _EITHER)
            yield _dense(tiles.SQUARE, gemm.swiglu_gradient_epilogue("u8", gate))
            yield _dense(tiles.SQUARE, dropping.gradient_epilogue(dtype, gate))
