"""The activations of gates.cuh, as template and kernel arguments."""

import struct

from octavo.activations import GELU_CUBIC, GELU_LINEAR, SWIGLU, Activation

SILU, SIGMOID = "SiluGate", "SigmoidGate"


def describe(activation: Activation) -> tuple[str, bytes]:
    """Return the type of a `sigmoid_gate`, and its fields. Plain SwiGLU has a type of its own, with none."""
    if activation.key == SWIGLU.key:
        return SILU, b""
    curve = (GELU_LINEAR, GELU_CUBIC) if activation.function == "gelu" else (activation.alpha, 0)
    return SIGMOID, struct.pack("4f", *curve, activation.limit, activation.offset)
