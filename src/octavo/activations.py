"""Activation functions, as data."""

import math
from dataclasses import dataclass, field

FUNCTIONS = ("silu", "gelu", "relu", "srelu", "sigmoid")
# The tanh form of GELU is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)), which keeps its precision in the tail.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
_FP32_MAX = 3.4028234663852886e38


@dataclass(frozen=True)
class Activation:
    """f(x), or if gated, f(min(gate, limit)) * (clamp(up, -limit, limit) + offset).

    Attributes:
        function: f. "silu" is x * sigmoid(alpha * x), "gelu" has the tanh form, and "srelu" is the square of "relu".
        gated: whether the input is a gate and an up half, so that the output is half as wide.
        alpha: for "silu" alone.
        limit: for gated forms alone. Infinity clamps nothing.
        offset: for gated forms alone.
    """

    function: str = "silu"
    gated: bool = True
    alpha: float = 1.0
    limit: float = math.inf
    offset: float = 0.0
    # As `Format.key`.
    key: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.function not in FUNCTIONS:
            raise ValueError(f"function must be one of {list(FUNCTIONS)}, got {self.function!r}")
        if not isinstance(self.gated, bool):
            raise TypeError(f"gated must be a bool, got {self.gated!r}")
        for name in ("alpha", "limit", "offset"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or isinstance(value, bool):
                raise TypeError(f"{name} must be a number, got {type(value).__name__}")
            if not abs(value) <= _FP32_MAX and (name, value) != ("limit", math.inf):
                raise ValueError(f"{name} must be finite in fp32, got {value}")
            object.__setattr__(self, name, float(value))
        if self.alpha <= 0 or self.limit <= 0:
            raise ValueError(f"alpha and limit must be positive, got {self}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha needs the function 'silu', got {self.function!r}")
        if self.clamped and not self.gated:
            raise ValueError(f"limit and offset need a gated activation, got {self}")
        key = f"{self.function}:{self.gated}:{self.alpha}:{self.limit}:{self.offset}"
        object.__setattr__(self, "key", key)

    @property
    def clamped(self) -> bool:
        """Whether it has a limit or an offset."""
        return self.limit != math.inf or self.offset != 0

    @property
    def sigmoid_gate(self) -> bool:
        """Whether it is gated by x times a sigmoid, the kind that the experts' GEMMs fuse."""
        return self.gated and self.function in ("silu", "gelu")

    @property
    def inputs(self) -> int:
        """How many columns it reads for each that it writes."""
        return 2 if self.gated else 1

    @staticmethod
    def named(activation: "str | Activation") -> "Activation":
        """Return the activation of that name. An `Activation` is returned as it is."""
        if isinstance(activation, Activation):
            return activation
        if not isinstance(activation, str):
            raise TypeError(f"activation must be a name or an octavo.Activation, got {type(activation).__name__}")
        if activation not in ACTIVATIONS:
            raise ValueError(
                f"activation must be one of {list(ACTIVATIONS)} or an octavo.Activation, got {activation!r}"
            )
        return ACTIVATIONS[activation]

    @staticmethod
    def from_key(key: str) -> "Activation":
        function, gated, *parameters = key.split(":")
        return Activation(function, gated == "True", *map(float, parameters))


_QUICK = 1.702
SWIGLU = Activation()
ACTIVATIONS = {
    "gelu": Activation("gelu", False),
    "qgelu": Activation("silu", False, _QUICK),
    "relu": Activation("relu", False),
    "srelu": Activation("srelu", False),
    "silu": Activation("silu", False),
    "glu": Activation("sigmoid"),
    "geglu": Activation("gelu"),
    "qgeglu": Activation("silu", True, _QUICK),
    "reglu": Activation("relu"),
    "sreglu": Activation("srelu"),
    "swiglu": SWIGLU,
    "clamped_swiglu": Activation("silu", True, _QUICK, 7.0, 1.0),
}
