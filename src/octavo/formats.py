"""Number formats, as data."""

from dataclasses import dataclass, field
from typing import NamedTuple

BLOCK = 128


class Element(NamedTuple):
    """A small floating-point type: its largest value, its mantissa's width, and its smallest normal value."""

    largest: float
    mantissa_bits: int
    smallest_normal: float


ELEMENTS = {"e4m3": Element(448.0, 3, 2.0**-6), "e5m2": Element(57344.0, 2, 2.0**-14), "e2m1": Element(6.0, 1, 1.0)}
SCALES = ("pow2", "fp32", "e8m0", "e8m0_floor", "two_level")
# Each length divides BLOCK, to which groups of rows are padded.
_BLOCKS = [block for length in (16, 32, 64, BLOCK, None) for block in ((1, length), (length, length))]


@dataclass(frozen=True)
class Format:
    """An element type, the block of elements that shares a scale, and the rule that picks the scale.

    Attributes:
        element: "e4m3", "e5m2" or "e2m1".
        block: (across, along) the quantised axis: (1, n) or (n, n), with n 16, 32, 64, 128 or None for a whole axis.
        scale: "pow2" or "fp32", stored in fp32; "e8m0", which rounds up, or "e8m0_floor", stored in a byte; or
            "two_level", an E4M3 scale for the block under an fp32 scale for the matrix.
    """

    element: str = "e4m3"
    block: tuple[int | None, int | None] = (1, BLOCK)
    scale: str = "pow2"
    # The value as a string: quick to compare, and able to cross a compiler's op boundary.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, allowed in (("element", list(ELEMENTS)), ("block", _BLOCKS), ("scale", SCALES)):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {list(allowed)}, got {getattr(self, name)!r}")
        # An equal block may be spelt with floats, as in a JSON file.
        object.__setattr__(self, "block", _BLOCKS[_BLOCKS.index(self.block)])
        object.__setattr__(self, "key", f"{self.element}:{self.block[0] or 0}:{self.block[1] or 0}:{self.scale}")

    @property
    def tiled(self) -> bool:
        """Whether blocks are two-dimensional, so that one copy serves a reduction over either axis."""
        return self.block[0] != 1

    @property
    def per_line(self) -> bool:
        """Whether each line along the quantised axis is scaled with no regard to the others."""
        return self.block[0] == 1 and self.scale != "two_level"

    @property
    def per_tensor(self) -> bool:
        """Whether one block is a whole matrix, or a whole group of rows."""
        return self.block[0] is None

    @property
    def packed(self) -> bool:
        """Whether a byte holds two elements."""
        return self.element == "e2m1"

    @staticmethod
    def named(format: "str | Format") -> "Format":
        """Return the format of that name. A `Format` is returned as it is."""
        if isinstance(format, Format):
            return format
        if not isinstance(format, str):
            raise TypeError(f"format must be a name or an octavo.Format, got {type(format).__name__}")
        if format not in FORMATS:
            raise ValueError(f"format must be one of {list(FORMATS)} or an octavo.Format, got {format!r}")
        return FORMATS[format]

    @staticmethod
    def from_key(key: str) -> "Format":
        element, across, along, scale = key.split(":")
        return Format(element, (int(across) or None, int(along) or None), scale)


FP8_BLOCK = Format("e4m3", (1, BLOCK), "pow2")
FP8_TILE = Format("e4m3", (BLOCK, BLOCK), "pow2")
FORMATS = {
    "fp8_block": FP8_BLOCK,
    "fp8_tile": FP8_TILE,
    "fp8_tensor": Format("e4m3", (None, None), "fp32"),
    "fp8_row": Format("e4m3", (1, None), "fp32"),
    "mxfp8": Format("e4m3", (1, 32), "e8m0"),
    "mxfp4": Format("e2m1", (1, 32), "e8m0"),
    "nvfp4": Format("e2m1", (1, 16), "two_level"),
}


def cdiv(size: int, step: int | None = BLOCK) -> int:
    """Return how many steps cover `size`. A step of None covers any size."""
    return 1 if step is None else (size + step - 1) // step
