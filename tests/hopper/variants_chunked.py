"""The GEMM whose chunks travel while it runs."""

import itertools

from octavo.hopper import flags, gemm, tiles
from tests.hopper.variants import _FLOATS, _operands


def variants():
    yield flags.AWAIT
    for tile, dtype, writing in itertools.product((tiles.WIDE, tiles.SQUARE), _FLOATS, ("OVERWRITE", "BLEND")):
        for operands in _operands("Dense", tile):
            if tile == gemm.chunked_tile(operands[0]):
                yield gemm.kernel("Chunked", tile, gemm.store_epilogue(dtype, writing, tile), *operands)
