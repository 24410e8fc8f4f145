"""Weights that are held quantised, with no copy in high precision."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

import octavo
from octavo.compat.transformer_engine._unsupported import refuse
from octavo.compat.transformer_engine.common.recipe import DelayedScaling, Recipe, Variant
from octavo.compat.transformer_engine.pytorch import tensor
from octavo.compat.transformer_engine.pytorch.constants import DType

_THREAD = threading.local()


class Holding(NamedTuple):
    quantizer: tensor.Quantizer
    preserve: bool

    def parameter(self, values: Tensor) -> nn.Parameter:
        held = nn.Parameter(self.quantizer(values.detach()), values.requires_grad)
        if self.preserve:
            first = _FirstValues(values.detach().cpu())
            vars(held).update(get_high_precision_init_val=first.get, clear_high_precision_init_val=first.clear)
        return held


class _FirstValues:
    def __init__(self, values: Tensor) -> None:
        self.values: Tensor | None = values

    def get(self) -> Tensor | None:
        return self.values

    def clear(self) -> None:
        self.values = None


def current() -> Holding | None:
    return getattr(_THREAD, "holding", None)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | octavo.Recipe | str | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Iterator[None]:
    """Modules that are made inside hold their GEMMs' weights in the format that `recipe` multiplies them in.

    An update smaller than that format's step is lost, so train them with an optimiser that has master weights.

    Args:
        preserve_high_precision_init_val: keeps each weight's first values on the CPU, for such an optimiser. Its
            methods `get_high_precision_init_val` and `clear_high_precision_init_val` return and free them.
    """
    outer = current()
    _THREAD.holding = Holding(_quantizer(recipe), preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        _THREAD.holding = outer


fp8_model_init = quantized_model_init


def _quantizer(recipe: Any) -> tensor.Quantizer:
    recipe = recipe or DelayedScaling()
    named = recipe._counterpart if isinstance(recipe, Recipe) else octavo.Recipe.named(recipe)
    named, rule = (named.base, named.weight) if isinstance(named, Variant) else (named, None)
    format, element = named and named.fprop and named.fprop[1], DType.kFloat8E4M3
    usage: dict[str, Any] = {"rowwise": True, "columnwise": False}
    known = [
        quantizer
        for tiles in (True, False)
        for pow2 in (True, False)
        for quantizer in (
            tensor.Float8CurrentScalingQuantizer(element, **usage, force_pow_2_scales=pow2),
            tensor.Float8BlockQuantizer(element, **usage, force_pow_2_scales=pow2, block_scaling_dim=1 + tiles),
            tensor.MXFP8Quantizer(element, **usage, with_2d_quantization=tiles),
            tensor.NVFP4Quantizer(**usage, with_2d_quantization=tiles),
        )
        if quantizer.format == format
    ]
    if not known:
        refuse(f"quantized_model_init with {recipe!r}", "octavo.torch.linear takes a frozen Quantized weight")
    known[0].four_over_six = rule
    return known[0]
