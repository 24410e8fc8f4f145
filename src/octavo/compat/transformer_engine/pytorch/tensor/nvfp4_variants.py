"""NVFP4 with an outer scale for each row, and with a choice of scale for each block."""

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine.common.recipe import FourOverSix
from octavo.formats import ELEMENTS, Format, cdiv
from octavo.torch import codes, quantized
from octavo.torch.ops.quantize import scaling


def quantize(x: Tensor, format: Format, by_row: bool, rule: FourOverSix | None, stochastic: bool) -> ot.Quantized:
    """Quantise x [..., R, C] along C."""
    if by_row:
        return quantized.restack(quantize(x.unsqueeze(-2), format, False, rule, stochastic), lambda t: t.squeeze(-2))
    if rule is None or not x.numel():
        return ot.quantize(x, format, stochastic=stochastic)
    blocks, largest = scaling.in_blocks(x.detach(), *format.block).float(), ELEMENTS[format.element].largest
    amax = blocks.abs().amax((-3, -1), keepdim=True).nan_to_num_(torch.inf, torch.inf)
    factor = scaling.stretch(amax.amax((-4, -2), keepdim=True), largest * rule.bound)
    outer, candidates = factor.reciprocal(), []
    for top in (6, 4):
        scales = codes.encode((amax / largest * factor * (largest / top)).clamp_(max=ELEMENTS["e4m3"].largest), "e4m3")
        step = codes.multipliers(scales.view(torch.float8_e4m3fn), outer)
        values = (blocks * step.reciprocal().clamp_(max=torch.finfo(torch.float32).max)).clamp_(-largest, largest)
        # Times the factor, so that no square leaves fp32's range.
        errors = ((codes.round_(values.clone(), format.element) * step - blocks) * factor).abs_()
        candidates.append((values, scales, (errors.square_() if rule.squared else errors).sum((-3, -1), keepdim=True)))
    six, four = candidates
    values, scales = (torch.where(four[2] < six[2], four[part], six[part]) for part in (0, 1))
    rows, columns = x.shape[-2:]
    data = codes.pack(codes.encode(values, format.element).flatten(-2).flatten(-3, -2), format)
    parts = data[..., :rows, : cdiv(columns, 2)], scales[..., 0, :, 0].view(torch.float8_e4m3fn)
    return ot.Quantized(*parts, format, -1, x.dtype, tensor_scale=outer[..., 0, 0], odd=bool(columns % 2))
