"""Picks the norm kernels' tiles, and launches them."""

import functools

import torch
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.library import Grads
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.norm import triton_kernel as kernels
from octavo.torch.ops.norm.reference import Settings
from octavo.torch.ops.norm.triton_kernel import Backward, Forward, Tile
from octavo.torch.ops.quantize import triton_emitted
from octavo.torch.triton import launcher, rows

# The widest rows that stay in registers. Wider ones are cut into chunks, and read once more.
FORWARD_WIDEST, BACKWARD_WIDEST, CHUNK = 16384, 8192, 4096
# The fewest elements in a tile.
FORWARD_TILE, BACKWARD_TILE = 2048, 4096
ELEMENTS_A_WARP, MOST_WARPS = 512, 16
# Backward's programs all run at once, so that they leave few partial sums. Each prefetches into shared memory.
BACKWARD_WARPS_AN_SM, PREFETCH_BYTES_A_WARP, MOST_STAGES = 16, 6144, 4


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, settings: Settings, results: list[Tensor]
) -> None:
    width, (y, statistics, *others) = x.shape[-1], results
    count, vector = x.numel() // width, _vector(width)
    inputs = [rows.readable(each, vector) for each in (x, residual, weight, bias)]
    total = None if residual is None else others[0]
    tensors, layouts = zip(*[rows.describe(each, vector) for each in (*inputs, y, total)], strict=True)
    copy, blocks = triton_emitted.target(others[-2:], settings.emit, vector)
    tile, warps = _tile(max(width, blocks.length), vector, FORWARD_WIDEST, FORWARD_TILE, settings)
    variant = Forward(tile, blocks, warps, *layouts)
    arguments = *tensors, copy, launcher.address(statistics), count, width // vector, settings.eps, variant
    if not tile.whole:
        launcher.launch(kernels.measure, x.device, count, *arguments)
    launcher.launch(kernels.forward, x.device, cdiv(count, tile.rows) * cdiv(width, tile.columns), *arguments)


def backward(
    dy: Tensor,
    dtotal: Tensor | None,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor,
    settings: Settings,
    grads: Grads,
    results: list[Tensor],
) -> None:
    width, (dx, *sums) = x.shape[-1], spread(results, grads)
    count, vector = x.numel() // width, _vector(width)
    tile, warps = _tile(width, vector, BACKWARD_WIDEST, BACKWARD_TILE, settings)
    chunks = cdiv(width, tile.columns)
    teams = min(cdiv(count, tile.rows), max(_processors(x.device) * BACKWARD_WARPS_AN_SM // (warps * chunks), 1))
    partials = [None if each is None else x.new_empty(teams, width, dtype=torch.float32) for each in sums]
    inputs = [rows.readable(each, vector) for each in (dy, None if dx is None else dtotal, x, weight)]
    tensors, layouts = zip(*[rows.describe(each, vector) for each in (*inputs, dx, *partials)], strict=True)
    step = tile.rows * tile.columns * sum([each.element_size() for each in inputs[:3] if each is not None])
    variant = Backward(tile, warps, min(1 + warps * PREFETCH_BYTES_A_WARP // step, MOST_STAGES), *layouts)
    means = None if tile.whole or dx is None else x.new_empty(2, count, dtype=torch.float32)
    arguments = *tensors, launcher.address(statistics), launcher.address(means), count, width // vector, teams, variant
    if means is not None:
        launcher.launch(kernels.project, x.device, count, *arguments)
    launcher.launch(kernels.backward, x.device, teams * chunks, *arguments)
    for partial, out in zip(partials, sums, strict=True):
        if partial is not None and out is not None:
            rows.add_up(partial, out)


def _vector(width: int) -> int:
    return 1 if width % rows.VECTOR else rows.VECTOR


def _tile(width: int, vector: int, widest: int, least: int, settings: Settings) -> tuple[Tile, int]:
    """Return the tile and its number of warps."""
    # Single elements take a register each while they are in flight.
    whole = width <= (widest if vector > 1 else CHUNK)
    columns = max(1 << (width - 1).bit_length(), 32) if whole else CHUNK
    tile = Tile(max(least // columns, 1), columns, whole, vector, settings.subtract_mean, settings.zero_centered)
    return tile, min(tile.rows * columns // (ELEMENTS_A_WARP if vector > 1 else ELEMENTS_A_WARP // 2), MOST_WARPS)


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
