"""Every kernel that the launch code can ask for. The emulator refuses any other, so the list cannot fall behind."""

import functools
import importlib
import itertools
from pathlib import Path

from octavo.hopper import gemm, groups, maxima, quantize, sums, tiles

TILES = {name: tile for name, tile in vars(tiles).items() if isinstance(tile, tiles.Tile)}
_FLOATS = ("bf16", "f16", "f32")
_EITHER = (False, True)
_STORES = [*itertools.product(_FLOATS, ("OVERWRITE", "BLEND")), ("f32", "ADD")]


def _gemms():
    schedulers = ("Dense", "RaggedM", "RaggedK")
    for scheduler, tile, store, bias in itertools.product(schedulers, TILES.values(), _STORES, _EITHER):
        epilogue = gemm.store_epilogue(*store, tile)
        yield from (gemm.kernel(scheduler, tile, epilogue, False, bias, fast) for fast in _EITHER)
        if tile.passes == 1:
            yield gemm.kernel(scheduler, tile, epilogue, True, bias, False)
    for dtype, fast in itertools.product(_FLOATS, _EITHER):
        for bias in _EITHER:
            yield gemm.kernel("RaggedM", tiles.WIDE, gemm.swiglu_epilogue(dtype), False, bias, fast)
        yield gemm.kernel("RaggedM", tiles.SQUARE, gemm.swiglu_gradient_epilogue(dtype), False, False, fast)


def _quantizers():
    for dtype in _FLOATS:
        # A transposed source swaps its two scalings, so each pair comes both ways round.
        for rows, columns in itertools.product(("NONE", "PER_LINE", "PER_TILE"), repeat=2):
            if not rows == columns == "NONE":
                yield quantize.kernel(dtype, rows, columns, False, False)
        for rows, columns in itertools.product(("NONE", "PER_LINE"), repeat=2):
            yield quantize.kernel(dtype, rows, columns, False, True)
        yield from (quantize.kernel(dtype, "PER_LINE", "PER_LINE", True, with_sums) for with_sums in _EITHER)
    for rows, columns in (("UNCHANGED", "NONE"), ("NONE", "UNCHANGED"), ("NONE", "PER_LINE"), ("NONE", "PER_TILE")):
        yield quantize.kernel("e4m3", rows, columns, False, False)
    yield from (quantize.kernel("e4m3", "NONE", columns, False, True) for columns in ("NONE", "PER_LINE"))


def _further():
    for path in sorted(Path(__file__).parent.glob("variants_*.py")):
        yield from importlib.import_module(f"tests.hopper.{path.stem}").variants()


@functools.cache
def variants():
    small = groups.PLAN, groups.COUNT, groups.PLACE, sums.ROW_PARTIALS, sums.BLOCK_PARTIALS, *sums.COMBINE.values()
    return tuple(dict.fromkeys((*_gemms(), *_quantizers(), *small, maxima.CLEAR, *maxima.FIND.values(), *_further())))
