"""Training recipes, as data."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from octavo.formats import ELEMENTS, FORMATS, FP8_BLOCK, FP8_TILE, Format

MAX_HISTORY = 2**16
AMAX_RULES = ("max", "most_recent")
_GEMMS = ("fprop", "dgrad", "wgrad")
_SWITCHES = ("fast_accumulation", "batch_invariant", "hadamard", "stochastic_rounding", "attention")
_ATTENTION = ",attention"

Pair = tuple[Format, Format] | None


@dataclass(frozen=True)
class Delayed:
    """How delayed scaling picks a tensor's scale from the amaxes of earlier steps.

    Attributes:
        history: how many amaxes are kept.
        margin: how many powers of two are left free above the amax.
        amax: "max", the largest that is kept, or "most_recent".
    """

    history: int = 1024
    margin: int = 0
    amax: str = "max"

    def __post_init__(self) -> None:
        for name, least, most in (("history", 1, MAX_HISTORY), ("margin", 0, 32)):
            value = getattr(self, name)
            if type(value) is not int:
                raise TypeError(f"{name} must be an int, got {type(value).__name__}")
            if not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most}, got {value}")
        if self.amax not in AMAX_RULES:
            raise ValueError(f"amax must be one of {list(AMAX_RULES)}, got {self.amax!r}")


@dataclass(frozen=True)
class Recipe:
    """The formats of both operands of a layer's three GEMMs. The defaults are the recipe "fp8_block".

    Attributes:
        fprop: formats of (x, weight) in y = x @ weight.T. None leaves a GEMM unquantised.
        dgrad: formats of (dy, weight) in dx = dy @ weight.
        wgrad: formats of (dy, x) in dw = dy.T @ x.
        fast_accumulation: permits a backend to leave an FP8 sum in the tensor cores, where that pays.
        batch_invariant: makes a row's bits independent of the rows around it.
        hadamard: mixes each 16 tokens of wgrad's operands before they are quantised, which spreads outliers.
        stochastic_rounding: rounds dy up or down at random, without bias.
        delayed: takes each tensor's scale from earlier steps, not from its own amax.
        attention: also quantises the products of PyTorch's attention, to 8 bits whatever the formats are.
    """

    fprop: Pair = (FP8_BLOCK, FP8_TILE)
    dgrad: Pair = (FP8_BLOCK, FP8_TILE)
    wgrad: Pair = (FP8_BLOCK, FP8_TILE)
    fast_accumulation: bool = False
    batch_invariant: bool = False
    hadamard: bool = False
    stochastic_rounding: bool = False
    delayed: Delayed | None = None
    attention: bool = False
    # As `Format.key`: for all that decides the quantised values, and for the whole value.
    formats_key: str = field(init=False, repr=False, compare=False)
    key: str = field(init=False, repr=False, compare=False)
    # Whether it only rounds to nearest in fp8_block and fp8_tile, for which the experts' fused path is defined.
    fused: bool = field(init=False, repr=False, compare=False)
    # Whether each tensor is rounded to nearest in one FP8 format whose fp32 scales span the reduced axis.
    whole_axis: bool = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in _GEMMS:
            if (pair := getattr(self, name)) is not None:
                if not isinstance(pair, tuple | list) or len(pair) != 2:
                    raise TypeError(f"{name} must be a pair of formats or None, got {pair!r}")
                object.__setattr__(self, name, (Format.named(pair[0]), Format.named(pair[1])))
        for name in _SWITCHES:
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, got {getattr(self, name)!r}")
        if self.delayed is not None:
            self._check_delayed()
        rows = [pair[0] for pair in (self.fprop, self.dgrad) if pair is not None]
        if any(format.tiled and format.block[0] is not None for format in rows):
            raise ValueError("the first format of fprop and of dgrad must scale each token or the tensor, got tiles")
        if self.batch_invariant and (self.stochastic_rounding or not all(format.per_line for format in rows)):
            raise ValueError(f"batch_invariant needs tokens that share no scale and are rounded to nearest, got {self}")
        if self.batch_invariant and self.attention:
            raise ValueError("batch_invariant rules out attention=True, under which neighbouring tokens share a scale")

        keys = [key for name in _GEMMS for key in _keys(getattr(self, name))]
        delayed = "" if self.delayed is None else f"{self.delayed.history}:{self.delayed.margin}:{self.delayed.amax}"
        formats = ",".join([*keys, delayed, str(self.hadamard), str(self.stochastic_rounding)])
        basic = all(key in (FP8_BLOCK.key, FP8_TILE.key) for key in keys)
        nearest = not self.hadamard and not self.stochastic_rounding
        object.__setattr__(self, "fused", basic and nearest)
        object.__setattr__(self, "whole_axis", nearest and all(map(_is_whole_axis, self.formats_by_tensor())))
        object.__setattr__(self, "formats_key", formats)
        key = f"{formats},{self.fast_accumulation},{self.batch_invariant}"
        object.__setattr__(self, "key", key + _ATTENTION if self.attention else key)

    def _check_delayed(self) -> None:
        if not isinstance(self.delayed, Delayed):
            raise TypeError(f"delayed must be an octavo.Delayed or None, got {type(self.delayed).__name__}")
        for formats in self.formats_by_tensor():
            if len({f.key for f in formats}) > 1 or any(f.block[0] or f.scale != "fp32" for f in formats):
                raise ValueError(f"delayed needs one per-tensor format for each of x, weight and dy, got {formats}")
        if self.hadamard:
            raise ValueError("delayed keeps one scale for both copies of a tensor, so it rules out hadamard")
        # Left unmeasured, a factor of 1 rounds small gradients to zero.
        if self.batch_invariant:
            raise ValueError(
                "batch_invariant rules out delayed scaling, which measures the whole batch wherever it has no history: "
                "use a recipe that scales each token, such as 'fp8_row' or 'fp8_block'"
            )

    def formats_by_tensor(self) -> list[list[Format]]:
        """Return the formats, up to two, that each of x, the weight and dy is quantised to."""
        uses = (
            ((self.fprop, 0), (self.wgrad, 1)),
            ((self.fprop, 1), (self.dgrad, 1)),
            ((self.dgrad, 0), (self.wgrad, 0)),
        )
        return [[pair[side] for pair, side in tensor if pair is not None] for tensor in uses]

    @property
    def limits(self) -> list[float]:
        """What delayed scaling takes the amaxes of x, the weight and dy to."""
        assert self.delayed is not None
        elements = [formats[0].element if formats else "e4m3" for formats in self.formats_by_tensor()]
        return [ELEMENTS[element].largest / 2**self.delayed.margin for element in elements]

    @property
    def tiled_weights(self) -> bool:
        """Whether one quantised copy of a weight serves both forward and backward."""
        if self.fprop is None or self.dgrad is None:
            return False
        return self.fprop[1].tiled and self.fprop[1].key == self.dgrad[1].key

    def replace(self, *, tiled_weights: bool | None = None, scale: str | None = None, **fields: Any) -> "Recipe":
        """Return a copy with other `fields`, and with two changes that span several formats.

        Args:
            tiled_weights: gives the weights square tiles of their blocks' length, or one-dimensional blocks.
            scale: the scale rule of every format, such as "e8m0_floor" for the OCP rule.
        """
        recipe, pairs = dataclasses.replace(self, **fields), {}
        for name in _GEMMS:
            if (pair := getattr(recipe, name)) is not None:
                left, right = pair if scale is None else [dataclasses.replace(f, scale=scale) for f in pair]
                if tiled_weights is not None and name != "wgrad":
                    length = right.block[1]
                    right = dataclasses.replace(right, block=(length if tiled_weights else 1, length))
                pairs[name] = left, right
        return dataclasses.replace(recipe, **pairs)  # type: ignore[arg-type]

    @staticmethod
    def named(recipe: "str | Recipe") -> "Recipe":
        """Return the recipe of that name, ready for `replace`. A `Recipe` is returned as it is."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str):
            raise TypeError(f"recipe must be a name, an octavo.Recipe or None, got {type(recipe).__name__}")
        if recipe not in RECIPES:
            raise ValueError(f"recipe must be one of {list(RECIPES)}, an octavo.Recipe or None, got {recipe!r}")
        return RECIPES[recipe]

    @staticmethod
    def from_key(key: str) -> "Recipe":
        *formats, rule, hadamard, stochastic, fast, invariant = key.removesuffix(_ATTENTION).split(",")
        fprop, dgrad, wgrad = (
            (Format.from_key(left), Format.from_key(right)) if left else None
            for left, right in zip(formats[::2], formats[1::2], strict=True)
        )
        delayed = None
        if rule:
            history, margin, amax = rule.split(":")
            delayed = Delayed(int(history), int(margin), amax)
        switches = fast == "True", invariant == "True", hadamard == "True", stochastic == "True"
        return Recipe(fprop, dgrad, wgrad, *switches, delayed, key.endswith(_ATTENTION))


def _keys(pair: Pair) -> tuple[str, str]:
    return ("", "") if pair is None else (pair[0].key, pair[1].key)


def _is_whole_axis(formats: list[Format]) -> bool:
    if len(formats) != 2 or formats[0].key != formats[1].key:
        return False
    return not formats[0].packed and formats[0].scale == "fp32" and formats[0].block[1] is None


def _uniform(name: str) -> Recipe:
    pair = FORMATS[name], FORMATS[name]
    return Recipe(pair, pair, pair)


DEFAULT = Recipe()
UNQUANTIZED = Recipe(None, None, None)
_BACKWARD = Format("e5m2", (None, None), "fp32"), FORMATS["fp8_tensor"]
_TENSOR = _uniform("fp8_tensor").replace(dgrad=_BACKWARD, wgrad=_BACKWARD)
RECIPES = {
    "fp8_block": DEFAULT,
    "fp8_tensor": _TENSOR,
    "fp8_delayed": _TENSOR.replace(delayed=Delayed()),
    "fp8_row": _uniform("fp8_row"),
    "mxfp8": _uniform("mxfp8"),
    "mxfp4": _uniform("mxfp4"),
    "nvfp4": _uniform("nvfp4").replace(tiled_weights=True, hadamard=True, stochastic_rounding=True),
}
