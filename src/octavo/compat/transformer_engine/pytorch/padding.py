"""Padding each expert's rows, or each sequence. Octavo's GEMMs need none, but callers count on the sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

import octavo
import octavo.torch as ot
from octavo.compat.transformer_engine.pytorch import quantization
from octavo.compat.transformer_engine.pytorch.module.weights import uploaded
from octavo.compat.transformer_engine.pytorch.quantized_tensor import plain
from octavo.torch import checks
from octavo.torch.ops.permute import chunks

__all__ = ["Fp8Padding", "Fp8Unpadding"]


class _Aligned(nn.Module):
    """Without `align_size`, it is that of the recipe around the call: 32 for MXFP8, 128 for NVFP4, or else 16."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        self.num_gemms = num_gemms
        self.align_size = None if align_size is None else checks.count("align_size", align_size, 1)

    def _moved(self, x: Tensor, m_splits: Sequence[int], padding: bool) -> tuple[Tensor, list[int]]:
        """Return the rows with or without their padding, and the padded sizes."""
        sizes = [int(size) for size in m_splits]
        if len(sizes) != self.num_gemms or min(sizes, default=0) < 0:
            raise ValueError(f"m_splits must be {self.num_gemms} sizes, none negative, got {sizes}")
        if self.align_size is None:
            # Kept, so that a recomputation outside the block pads as the first pass did.
            recipe = quantization.FP8GlobalStateManager.get_fp8_recipe()
            self.align_size = (
                16 if isinstance(recipe, octavo.Recipe) else quantization.get_align_size_for_quantization(recipe)
            )
        padded = [size + -size % self.align_size for size in sizes]
        if len(x) != (rows := sum(sizes if padding else padded)):
            raise ValueError(f"inp must have the {rows} rows that m_splits gives it, got {len(x)}")
        if sizes == padded:
            return x, padded
        order = chunks.moves(uploaded(sizes, x), None, self.align_size, sum(sizes), sum(padded))
        y = (ot.permute if padding else ot.unpermute)(plain(x).unsqueeze(-1).flatten(1), order)
        return y.view(len(y), *x.shape[1:]), padded


class Fp8Padding(_Aligned):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Return the rows with zeros after each group, and the new sizes."""
        return self._moved(inp, m_splits, True)


class Fp8Unpadding(_Aligned):
    def forward(self, inp: Tensor, m_splits: Sequence[int]) -> Tensor:
        """Undo `Fp8Padding`, given the sizes from before it."""
        return self._moved(inp, m_splits, False)[0]


def pad_thd_sequences_for_cp(
    input_ids: Tensor,
    labels: Tensor,
    cu_seqlens: Tensor,
    divisibility_factor: int,
    padding_token_id: int = 0,
    padding_label_id: int = -100,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill each packed sequence up to a multiple. Return the flat tokens and labels, and the new bounds."""
    factor, bounds = checks.count("divisibility_factor", divisibility_factor, 1), cu_seqlens.long()
    for name, x in (("input_ids", input_ids), ("labels", labels)):
        if x.shape[:-1] not in ((), (1,)) or bounds[0] < 0 or bounds[-1] > x.numel() or (bounds.diff() < 0).any():
            raise ValueError(f"cu_seqlens must rise within {name}, [T] or [1, T], got {bounds} and {list(x.shape)}")
    sizes = bounds.diff()
    padded = torch.cat([bounds.new_zeros(1), sizes + -sizes % factor]).cumsum(0)
    sources = torch.arange(int(bounds[0]), int(bounds[-1]), device=bounds.device)
    places = sources + (padded - bounds)[:-1].repeat_interleave(sizes)
    tokens, targets = (
        x.new_full((int(padded[-1]),), filler).index_put((places,), x.flatten()[sources])
        for x, filler in ((input_ids, padding_token_id), (labels, padding_label_id))
    )
    return tokens, targets, padded
