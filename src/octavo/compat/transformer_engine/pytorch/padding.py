"""Padding each expert's rows. Octavo's GEMMs need none, so this is for callers that count on the sizes."""

from collections.abc import Sequence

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
