"""Number formats, as data."""

from dataclasses import dataclass, field

BLOCK = 128


@dataclass(frozen=True)
class Format:
    """An element type, the block of elements that shares a scale, and the rule that picks the scale.

    `block` is (across, along) the quantised axis. The rule "pow2" picks the smallest fp32 power of two, at least
    2^-126, that brings the block's amax within the element type's range.
    """

    element: str = "e4m3"
    block: tuple[int, int] = (1, BLOCK)
    scale: str = "pow2"
    # The value as a string: quick to compare, and able to cross a compiler's op boundary.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name, allowed in (("element", ["e4m3"]), ("block", [(1, BLOCK), (BLOCK, BLOCK)]), ("scale", ["pow2"])):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, got {getattr(self, name)!r}")
        object.__setattr__(self, "key", f"{self.element}:{self.block[0]}:{self.block[1]}:{self.scale}")

    @property
    def tiled(self) -> bool:
        """Whether blocks are two-dimensional, so that one copy serves a reduction over either axis."""
        return self.block[0] > 1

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
        return Format(element, (int(across), int(along)), scale)


FP8_BLOCK = Format("e4m3", (1, BLOCK), "pow2")
FP8_TILE = Format("e4m3", (BLOCK, BLOCK), "pow2")
FORMATS = {"fp8_block": FP8_BLOCK, "fp8_tile": FP8_TILE}


def cdiv(size: int, step: int = BLOCK) -> int:
    """Return how many steps cover `size`."""
    return (size + step - 1) // step
