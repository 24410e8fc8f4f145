"""TransformerEngine's recipes, each of which stands for an `octavo.Recipe`."""

import copy
import dataclasses
import enum
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, TypeVar

import octavo
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MMParams",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QParams",
    "Recipe",
]

# How the attributes begin that TransformerEngine works out from a recipe's fields, and then reads in their place.
_DERIVED = ("fp4_quant_", "fp8_quant_", "fp8_gemm_")
_Kind = TypeVar("_Kind", bound=type)


class _Largest(NamedTuple):
    max_fwd: float
    max_bwd: float


class Format(enum.Enum):
    """The element types of forward and backward. HYBRID is E4M3, with E5M2 for gradients."""

    E2M1 = _Largest(6, 6)
    E4M3 = _Largest(448, 448)
    E5M2 = _Largest(57344, 57344)
    HYBRID = _Largest(448, 57344)


@dataclass(frozen=True)
class MMParams:
    """Whether a GEMM must promote its partial sums to fp32."""

    use_split_accumulator: bool = True


@dataclass(frozen=True)
class QParams:
    """How one of a layer's tensors is quantised, for the `fp4_quant_*` of `NVFP4BlockScaling`."""

    power_2_scale: bool = False
    amax_epsilon: float = 0.0
    random_hadamard_transform: bool = False
    stochastic_rounding: bool = False
    fp4_2d_quantization: bool = False


class FourOverSix(NamedTuple):
    """Scales each NVFP4 block's amax to 4 or to 6, whichever rounds it better. `bound` is the largest scale for 6."""

    bound: int
    squared: bool

    @classmethod
    def checked(cls, bound: int, error: str) -> "FourOverSix":
        one_of("nvfp4_e4m3_max", bound, 256, 448)
        one_of("nvfp4_4over6_err_mode", error.upper(), "MAE", "MSE")
        return cls(bound, error.upper() == "MSE")


class Variant(NamedTuple):
    """An `octavo.Recipe` with options that it cannot hold, which runs as an `octavo.torch.Quantizer`."""

    base: octavo.Recipe
    dequantized: bool
    row_scaled: bool = False
    input: FourOverSix | None = None
    weight: FourOverSix | None = None


class Recipe:
    """The base of the six recipes."""

    fp8_format: Format
    backward_override: str | None

    # What the present fields stand for, so that a block that is open follows an assignment.
    _counterpart: octavo.Recipe | Variant | None

    def __post_init__(self) -> None:
        self._counterpart = self._resolved()

    def __setattr__(self, name: str, value: Any) -> None:
        """A field takes effect at once. Any other name is refused, unless it can only be a subclass's own."""
        fields, built_in = getattr(self, "__dataclass_fields__", {}), type(self).__module__ == __name__
        if name in fields and "_counterpart" in vars(self):
            trial = copy.copy(self)
            vars(trial)[name] = value
            self._counterpart = trial._resolved()
        elif name not in fields and (name.startswith(_DERIVED) or (built_in and not name.startswith("_"))):
            self._refuse(name)
        super().__setattr__(name, value)

    def _refuse(self, name: str) -> NoReturn:
        fields = ", ".join(getattr(self, "__dataclass_fields__", ()))
        refuse(f"setting {name} of {type(self).__name__}", f"set one of {fields}, or change what to_octavo() returns")

    def _unusual(self) -> dict[str, Any]:
        """Return the default of each field that makes this a `Variant`."""
        usual = {"row_scaled_activation": False, "nvfp4_4over6": "none"}
        found = {name: value for name, value in usual.items() if getattr(self, name, value) != value}
        dequantized = self.backward_override == "dequantized" and not (self.delayed() or self.custom())
        return found | ({"backward_override": None} if dequantized else {})

    def _resolved(self) -> octavo.Recipe | Variant | None:
        unusual, plain = self._unusual(), copy.copy(self)
        if unusual and getattr(self, "fp8_dpa", False):
            refuse(f"fp8_dpa with {' and '.join(unusual)}", "leave it False")
        vars(plain).update(unusual)
        base = plain.to_octavo()
        return self._varied(Variant(base, "backward_override" in unusual)) if unusual and base else base

    def _varied(self, variant: Variant) -> Variant:
        return variant

    def to_octavo(self) -> octavo.Recipe | None:
        """Return the recipe that `octavo.torch` takes in this one's place, or None for a `CustomRecipe`."""
        check(vars(self))
        for name in self._unusual():
            refuse(f"{name}={getattr(self, name)!r} as an octavo.Recipe", "give it to the PyTorch layer's autocast")
        for name in (name for kind in type(self).__mro__ for name in vars(kind) if name.startswith(_DERIVED)):
            if name not in getattr(self, "__dataclass_fields__", ()):
                self._refuse(name)
        one_of("fp8_format", self.fp8_format, Format.E4M3, Format.HYBRID)
        one_of("backward_override", self.backward_override, None, "high_precision", "dequantized")
        recipe = self._recipe()
        if getattr(self, "fp8_dpa", False):
            if recipe is None or self.backward_override is not None:
                refuse("fp8_dpa with a CustomRecipe or a backward_override", "leave it False")
            recipe = recipe.replace(attention=True)
        if self.backward_override is not None:
            if recipe is None or recipe.delayed is not None:
                way = "octavo.Recipe(dgrad=None, wgrad=None) runs backward on the original operands"
                refuse(f"backward_override={self.backward_override!r} in {type(self).__name__}", way)
            return recipe.replace(dgrad=None, wgrad=None)
        if recipe is None:
            return None
        element, pairs = "e5m2" if self.fp8_format is Format.HYBRID else "e4m3", {}
        for gemm, pair in {"dgrad": recipe.dgrad, "wgrad": recipe.wgrad}.items():
            if pair is not None and not pair[0].packed:
                pairs[gemm] = dataclasses.replace(pair[0], element=element), pair[1]
        return dataclasses.replace(recipe, **pairs)  # type: ignore[arg-type]

    def _recipe(self) -> octavo.Recipe | None:
        return None

    @classmethod
    def delayed(cls) -> bool:
        return issubclass(cls, DelayedScaling)

    @classmethod
    def float8_current_scaling(cls) -> bool:
        return issubclass(cls, Float8CurrentScaling)

    @classmethod
    def float8_per_tensor_scaling(cls) -> bool:
        return issubclass(cls, (DelayedScaling, Float8CurrentScaling))

    @classmethod
    def float8_block_scaling(cls) -> bool:
        return issubclass(cls, Float8BlockScaling)

    @classmethod
    def mxfp8(cls) -> bool:
        return issubclass(cls, MXFP8BlockScaling)

    @classmethod
    def nvfp4(cls) -> bool:
        return issubclass(cls, NVFP4BlockScaling)

    @classmethod
    def custom(cls) -> bool:
        return issubclass(cls, CustomRecipe)


def _tolerant(kind: _Kind) -> _Kind:
    """Drop keywords that are no fields, as TransformerEngine does. Clients pass some, and any other may be a slip."""
    init = kind.__init__  # type: ignore[misc]

    @functools.wraps(init)
    def __init__(self: Any, *args: Any, **keywords: Any) -> None:
        for name in [name for name in keywords if name not in self.__dataclass_fields__]:
            value = keywords.pop(name)
            if name not in ("device", "params_dtype") and (name, value) != ("interval", 1):
                warnings.warn(f"{kind.__name__} has no argument {name}, so it changes nothing", stacklevel=2)
        init(self, *args, **keywords)

    kind.__init__ = __init__  # type: ignore[misc]
    return kind


def _is_fast(*gemms: MMParams) -> bool:
    """Octavo has one switch for all three GEMMs, so one that needs promoted sums gets them for all."""
    return not any(gemm.use_split_accumulator for gemm in gemms)


@_tolerant
@dataclass
class DelayedScaling(Recipe):
    """Octavo's "fp8_delayed"."""

    margin: int = 0
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"
    scaling_factor_compute_algo: Callable[..., Any] | None = None
    reduce_amax: bool = True
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    # Which of fprop, dgrad and wgrad stay unquantised.
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)

    def _recipe(self) -> octavo.Recipe:
        if callable(self.amax_compute_algo):
            refuse("a function as amax_compute_algo", "octavo.Delayed takes 'max' or 'most_recent'")
        delayed = octavo.Delayed(self.amax_history_len, self.margin, self.amax_compute_algo)
        plain = zip(("fprop", "dgrad", "wgrad"), self.override_linear_precision, strict=True)
        return octavo.Recipe.named("fp8_delayed").replace(delayed=delayed, **{gemm: None for gemm, on in plain if on})


@_tolerant
@dataclass
class Float8CurrentScaling(Recipe):
    """Octavo's "fp8_tensor"."""

    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_gemm_fprop: MMParams = MMParams(use_split_accumulator=False)
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _recipe(self) -> octavo.Recipe:
        return octavo.Recipe.named("fp8_tensor").replace(
            scale="pow2" if self.use_power_2_scales else "fp32",
            fast_accumulation=_is_fast(self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad),
        )


@_tolerant
@dataclass
class Float8BlockScaling(Recipe):
    """Octavo's "fp8_block"."""

    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_gemm_fprop: MMParams = MMParams()
    fp8_gemm_dgrad: MMParams = MMParams()
    fp8_gemm_wgrad: MMParams = MMParams()
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def _recipe(self) -> octavo.Recipe:
        one_of("w_block_scaling_dim", self.w_block_scaling_dim, 1, 2)
        for name in ("x_block_scaling_dim", "grad_block_scaling_dim"):
            if getattr(self, name) != 1:
                refuse(f"{name}={getattr(self, name)!r}", "an octavo.Recipe scales tokens in blocks of 1x128")
        recipe = octavo.Recipe(
            fast_accumulation=_is_fast(self.fp8_gemm_fprop, self.fp8_gemm_dgrad, self.fp8_gemm_wgrad)
        ).replace(tiled_weights=self.w_block_scaling_dim == 2)
        # Tiling x in wgrad, as the default does, rounds alike only while scales are powers of two.
        return recipe.replace(wgrad=("fp8_block", "fp8_block"), scale="fp32") if self.use_f32_scales else recipe


@_tolerant
@dataclass
class MXFP8BlockScaling(Recipe):
    """Octavo's "mxfp8"."""

    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False

    def _recipe(self) -> octavo.Recipe:
        if self.margin:
            refuse(f"margin={self.margin!r} in MXFP8BlockScaling", "only octavo.Delayed has a margin")
        return octavo.Recipe.named("mxfp8").replace(tiled_weights=self.enable_2d_quantization)


@_tolerant
@dataclass
class NVFP4BlockScaling(Recipe):
    """Octavo's "nvfp4"."""

    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None

    def __getattr__(self, name: str) -> QParams:
        if name == "fp4_quant_fwd_weight":
            return QParams(fp4_2d_quantization=not self.disable_2d_quantization)
        if name not in ("fp4_quant_fwd_inp", "fp4_quant_bwd_grad"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        stochastic = name == "fp4_quant_bwd_grad" and not self.disable_stochastic_rounding
        return QParams(random_hadamard_transform=not self.disable_rht, stochastic_rounding=stochastic)

    def __setattr__(self, name: str, value: Any) -> None:
        """`QParams` set the fields that they stand for. Two tensors share `disable_rht`, so neither may change it."""
        if not isinstance(value, QParams):
            super().__setattr__(name, value)
            return
        trial = copy.copy(self)
        if name == "fp4_quant_fwd_weight":
            trial.disable_2d_quantization = not value.fp4_2d_quantization
        if name == "fp4_quant_bwd_grad":
            trial.disable_stochastic_rounding = not value.stochastic_rounding
        if getattr(trial, name, None) != value:
            self._refuse(name)
        vars(self).update(vars(trial))

    def _recipe(self) -> octavo.Recipe:
        one_of("fp4_format", self.fp4_format, Format.E2M1)
        one_of("fp8_format", self.fp8_format, Format.E4M3)
        return octavo.Recipe.named("nvfp4").replace(
            hadamard=not self.disable_rht,
            stochastic_rounding=not self.disable_stochastic_rounding,
            tiled_weights=not self.disable_2d_quantization,
        )

    def _varied(self, variant: Variant) -> Variant:
        scopes = self.nvfp4_4over6, self.nvfp4_4over6_e4m3_use_256
        for name, scope in zip(("nvfp4_4over6", "nvfp4_4over6_e4m3_use_256"), scopes, strict=True):
            one_of(name, scope, "none", "weights", "activations", "all")
        x, weight = (
            FourOverSix.checked(256 if scopes[1] in (kind, "all") else 448, self.nvfp4_4over6_err_mode)
            if scopes[0] in (kind, "all")
            else None
            for kind in ("activations", "weights")
        )
        return variant._replace(row_scaled=self.row_scaled_activation, input=x, weight=weight)


@_tolerant
@dataclass
class CustomRecipe(Recipe):
    """`qfactory(role)` gives the quantiser of each of a layer's tensors, which has `quantize` and `qgemm`."""

    qfactory: Callable[..., Any]
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    quantization_alignment: int = 128
