"""Training recipes, as data."""

from dataclasses import dataclass, field, replace

from octavo.formats import FORMATS, FP8_BLOCK, FP8_TILE, Format


@dataclass(frozen=True)
class Recipe:
    """The formats of both operands of a layer's three GEMMs. The defaults are the recipe "fp8_block".

    Attributes:
        fprop: formats of (x, weight) in y = x @ weight.T.
        dgrad: formats of (dy, weight) in dx = dy @ weight.
        wgrad: formats of (dy, x) in dw = dy.T @ x.
        fast_accumulation: lets a backend promote FP8 partial sums to fp32 less often.
        batch_invariant: makes a row's bits independent of the rows around it.
    """

    fprop: tuple[Format, Format] = (FP8_BLOCK, FP8_TILE)
    dgrad: tuple[Format, Format] = (FP8_BLOCK, FP8_TILE)
    wgrad: tuple[Format, Format] = (FP8_BLOCK, FP8_TILE)
    fast_accumulation: bool = False
    batch_invariant: bool = False
    # As `Format.key`: for the six formats, and for the whole value.
    formats_key: str = field(init=False, repr=False, compare=False)
    key: str = field(init=False, repr=False, compare=False)
    # Whether every format is fp8_block or fp8_tile, for which the experts' fused path is defined.
    fused: bool = field(default=True, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("fprop", "dgrad", "wgrad"):
            pair = getattr(self, name)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{name} must be a pair of formats, got {pair!r}")
            object.__setattr__(self, name, (Format.named(pair[0]), Format.named(pair[1])))
        for name in ("fast_accumulation", "batch_invariant"):
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be a bool, got {getattr(self, name)!r}")
        if any(format.tiled and format.block[0] is not None for format in (self.fprop[0], self.dgrad[0])):
            raise ValueError("the first format of fprop and of dgrad must scale each token or the tensor, got tiles")
        keys = [format.key for format in (*self.fprop, *self.dgrad, *self.wgrad)]
        basic = [key in (FP8_BLOCK.key, FP8_TILE.key) for key in keys]
        if self.batch_invariant and not all(basic[:4]):
            raise ValueError(f"batch_invariant needs fprop and dgrad in fp8_block and fp8_tile, got {self}")
        formats = ",".join(keys)
        object.__setattr__(self, "fused", all(basic))
        object.__setattr__(self, "formats_key", formats)
        object.__setattr__(self, "key", f"{formats},{self.fast_accumulation},{self.batch_invariant}")

    @property
    def tiled_weights(self) -> bool:
        """Whether one quantised copy of a weight serves both forward and backward."""
        return self.fprop[1].tiled and self.fprop[1].key == self.dgrad[1].key

    @staticmethod
    def named(recipe: "str | Recipe") -> "Recipe":
        """Return the recipe of that name, ready for `dataclasses.replace`. A `Recipe` is returned as it is."""
        if isinstance(recipe, Recipe):
            return recipe
        if not isinstance(recipe, str):
            raise TypeError(f"recipe must be a name, an octavo.Recipe or None, got {type(recipe).__name__}")
        if recipe not in RECIPES:
            raise ValueError(f"recipe must be one of {list(RECIPES)}, an octavo.Recipe or None, got {recipe!r}")
        return RECIPES[recipe]

    @staticmethod
    def from_key(key: str) -> "Recipe":
        *formats, fast, invariant = key.split(",")
        a, b, c, d, e, f = map(Format.from_key, formats)
        return Recipe((a, b), (c, d), (e, f), fast == "True", invariant == "True")


DEFAULT = Recipe()
_TENSOR, _ROW, _MX = FORMATS["fp8_tensor"], FORMATS["fp8_row"], FORMATS["mxfp8"]
_GRADIENT = replace(_TENSOR, element="e5m2")
RECIPES = {
    "fp8_block": DEFAULT,
    "fp8_tensor": Recipe((_TENSOR, _TENSOR), (_GRADIENT, _TENSOR), (_GRADIENT, _TENSOR)),
    "fp8_row": Recipe((_ROW, _ROW), (_ROW, _ROW), (_ROW, _ROW)),
    "mxfp8": Recipe((_MX, _MX), (_MX, _MX), (_MX, _MX)),
}
