"""A `CustomRecipe`'s quantisers, as one `octavo.Recipe` if they are built in, or else one `octavo.torch.Quantizer`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

import octavo
from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.common.recipe import DelayedScaling, Variant
from octavo.compat.transformer_engine.pytorch.quantization import QuantizerRole
from octavo.compat.transformer_engine.pytorch.quantized_tensor import DelayedScalingRequest
from octavo.compat.transformer_engine.pytorch.tensor import Float8Quantizer, IdentityQuantizer
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatQuantizer

_WAY = "build an octavo.Recipe, and give that to autocast"


class Adapter:
    """Asks the factory once for each of a layer's three tensors, and hands each quantiser its own results back.

    Attributes:
        recipe: what a layer is to be given.
    """

    def __init__(self, factory: Callable[..., Any], module_type: str, name: str) -> None:
        self.factory = factory
        self.quantizers = {
            role: factory(QuantizerRole(module_type, role, name)) for role in ("input", "weight", "grad_output")
        }
        own = all(hasattr(each, "quantize") and hasattr(each, "qgemm") for each in self.quantizers.values())
        self.recipe = self if own else _built_in(*self.quantizers.values())

    def quantize(self, x: Tensor, *, role: Any, transposed: bool) -> tuple[Any, ...]:
        q = self.quantizers[role].quantize((x.mT if transposed else x).contiguous())
        return (q.data_t, q.scale_t, q, role) if transposed else (q.data, q.scale, q, role)

    def qgemm(self, *operands: Any, gemm_type: Any, qresult_x: Any, qresult_w: Any) -> Any:
        (x, role), (weight, _) = qresult_x.extras, qresult_w.extras
        return self.quantizers[role].qgemm(*operands, None, gemm_type=gemm_type, qresult_x=x, qresult_w=weight)


def _built_in(x: Any, weight: Any, dy: Any) -> octavo.Recipe | Variant | None:
    if isinstance(x, DelayedScalingRequest) and x == weight == dy:
        return DelayedScaling(**vars(x)).to_octavo()
    for each in (x, weight, dy):
        given = isinstance(each, FormatQuantizer | IdentityQuantizer) and not isinstance(each, Float8Quantizer)
        # A subclass may quantise otherwise than its format says.
        if not given or not type(each).__module__.removeprefix("octavo.compat.").startswith("transformer_engine."):
            kinds = ", ".join(type(each).__name__ for each in (x, weight, dy))
            way = "give all three tensors built-in quantisers, one DelayedScalingRequest, or quantisers with qgemm"
            refuse(f"a qfactory that gives {kinds} for a layer's input, weight and grad_output", way)
    plain = [isinstance(each, IdentityQuantizer) for each in (x, weight, dy)]
    if all(plain):
        return None
    if any(plain):
        refuse("an IdentityQuantizer for only one operand of a GEMM", _WAY)
    if weight.with_rht or x.with_rht != dy.with_rht or x.stochastic_rounding or weight.stochastic_rounding:
        refuse("with_rht on other than both input and grad_output, or stochastic_rounding on other than the last", _WAY)
    if dy.row_scaled_nvfp4 or dy.four_over_six or weight.row_scaled_nvfp4:
        refuse("row_scaled_nvfp4 on other than the input, or nvfp4_use_4over6 on grad_output,", _WAY)
    pairs = (x.format, weight.format), (dy.format, weight.format), (dy.format, x.format)
    base = octavo.Recipe(*pairs, hadamard=x.with_rht, stochastic_rounding=dy.stochastic_rounding)
    options = x.row_scaled_nvfp4, x.four_over_six, weight.four_over_six
    return Variant(base, False, *options) if any(options) else base
