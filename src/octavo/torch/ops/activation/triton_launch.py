"""Launches the activation kernels."""

import torch
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.library import Grads
from octavo.torch.ops.activation import triton_kernel as kernels
from octavo.torch.ops.activation.reference import Settings, parse
from octavo.torch.ops.activation.triton_kernel import Backward, Form, Forward, Parameters
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.quantize import triton_emitted
from octavo.torch.triton import launcher, rows

# A tile of the output. Its columns hold whole blocks of any emitted format.
ROWS, COLUMNS, WARPS = 8, 256, 4
# The rows that a program sums for the bias's gradient, and the stages in which it prefetches them.
SUMMED_ROWS, STAGES = 64, 4


def forward(
    x: Tensor, bias: Tensor | None, row_scale: Tensor | None, settings: Settings, results: list[Tensor]
) -> None:
    y, *buffers = results
    width = y.shape[-1]
    count, (form, parameters, wide) = y.numel() // width, _form(settings, width)
    inputs = rows.readable(x, wide), rows.readable(bias, wide), _column(row_scale)
    vectors = wide, wide, 1, form.vector
    tensors, layouts = zip(*map(rows.describe, (*inputs, y), vectors), strict=True)
    copy, blocks = triton_emitted.target(buffers, settings.emit, form.vector)
    arguments = *tensors, copy, parameters, count, width // form.vector, Forward(form, blocks, WARPS, *layouts)
    launcher.launch(kernels.forward, x.device, cdiv(count, form.rows) * cdiv(width, form.columns), *arguments)


def backward(
    dy: Tensor,
    x: Tensor,
    bias: Tensor | None,
    row_scale: Tensor | None,
    settings: Settings,
    grads: Grads,
    results: list[Tensor],
) -> None:
    width, (dx, dbias, dscale) = dy.shape[-1], spread(results, grads)
    count, (form, parameters, wide) = dy.numel() // width, _form(settings, width, dbias is not None)
    steps = 1 if dbias is None else SUMMED_ROWS // form.rows
    bands, chunks = cdiv(count, steps * form.rows), cdiv(width, form.columns)
    bias_sums = None if dbias is None else x.new_empty(bands, x.shape[-1], dtype=torch.float32)
    scale_sums = None if dscale is None else x.new_empty(chunks, count, dtype=torch.float32)
    inputs = rows.readable(dy, form.vector), rows.readable(x, wide), rows.readable(bias, wide), _column(row_scale)
    vectors = form.vector, wide, wide, 1, wide, wide, 1
    tensors, layouts = zip(*map(rows.describe, (*inputs, dx, bias_sums, scale_sums), vectors), strict=True)
    arguments = (
        *tensors,
        parameters,
        count,
        width // form.vector,
        Backward(form, steps, WARPS, min(steps, STAGES), *layouts),
    )
    launcher.launch(kernels.backward, x.device, bands * chunks, *arguments)
    for partials, out in ((bias_sums, dbias), (scale_sums, dscale)):
        if partials is not None and out is not None:
            rows.add_up(partials, out)


def _form(settings: Settings, width: int, sums: bool = False) -> tuple[Form, Parameters, int]:
    """Also return the vector of x. One of interleaved x gives half a vector of y."""
    f, wide = parse(settings.activation), 1 if width % rows.VECTOR else rows.VECTOR
    height, columns, vector = ROWS, COLUMNS, wide
    if settings.interleaved:
        columns, vector = COLUMNS // 2, cdiv(wide, 2)
    elif sums or wide == 1:
        # Sums, and loads of single elements, take more registers.
        height = ROWS // 2
    form = Form(f.function, f.gated, f.clamped, settings.interleaved, height, columns, vector)
    return form, Parameters(f.alpha, f.limit, f.offset), wide


def _column(row_scale: Tensor | None) -> Tensor | None:
    return None if row_scale is None else row_scale.reshape(-1, 1)
