"""NVFP4."""

from typing import Any

from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, refuse
from octavo.compat.transformer_engine.common.recipe import FourOverSix
from octavo.compat.transformer_engine.pytorch.constants import DType
from octavo.compat.transformer_engine.pytorch.tensor import nvfp4_variants
from octavo.compat.transformer_engine.pytorch.tensor.base import ELEMENTS, FormatQuantizer, FormatTensor
from octavo.formats import Format
from octavo.torch.ops.linear import hadamard

__all__ = ["NVFP4Quantizer", "NVFP4Tensor"]


class NVFP4Tensor(FormatTensor):
    pass


class NVFP4Quantizer(FormatQuantizer):
    """`with_rht` mixes each 16 rows of the columnwise copy, which cancels in a GEMM whose operands both have it."""

    tensor_class = NVFP4Tensor

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: Any = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
    ) -> None:
        check(locals())
        if with_rht and not (with_post_rht_amax and with_random_sign_mask):
            refuse("with_rht without with_post_rht_amax and with_random_sign_mask", "set both, as the recipe does")
        if (row_scaled_nvfp4 and with_2d_quantization) or (nvfp4_use_4over6 and stochastic_rounding):
            refuse("row_scaled_nvfp4 in tiles, or nvfp4_use_4over6 with stochastic_rounding,", "turn one of them off")
        super().__init__(fp4_dtype, rowwise, columnwise, DType.kFloat4E2M1)
        self.with_rht, self.with_2d_quantization = with_rht, with_2d_quantization
        self.stochastic_rounding, self.row_scaled_nvfp4 = stochastic_rounding, row_scaled_nvfp4
        self.four_over_six = FourOverSix.checked(nvfp4_e4m3_max, nvfp4_4over6_err_mode) if nvfp4_use_4over6 else None

    @property
    def format(self) -> Format:
        return Format(ELEMENTS[self.dtype], (16 if self.with_2d_quantization else 1, 16), "two_level")

    def along(self, x: Tensor, axis: int, group_sizes: Tensor | None = None) -> ot.Quantized:
        mixed, varied = self.with_rht and axis != -1, self.row_scaled_nvfp4 or self.four_over_six
        if not (mixed or varied):
            return super().along(x, axis, group_sizes)
        if x.ndim > 2 or group_sizes is not None:
            refuse("with_rht, row_scaled_nvfp4 or nvfp4_use_4over6 on groups", "give a GroupedLinear the recipe")
        values = hadamard.transform(x.detach(), None) if mixed else x
        options = self.format, self.row_scaled_nvfp4, self.four_over_six, self.stochastic_rounding
        q = nvfp4_variants.quantize(values, *options) if axis == -1 else nvfp4_variants.quantize(values.mT, *options).mT
        q.dtype = x.dtype
        return q
