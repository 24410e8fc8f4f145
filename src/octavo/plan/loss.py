"""The options of `linear_cross_entropy`, and how it cuts the tokens into chunks."""

from typing import NamedTuple

from octavo.formats import BLOCK, cdiv

REDUCTIONS = ("mean", "sum", "none")
# A chunk has a multiple of so many tokens, which fills the GPU in the GEMM for dx; and about so many logits.
_CHUNK_TOKENS, _CHUNK_LOGITS = 2048, 2**27


class Loss(NamedTuple):
    """What the loss makes of the logits. A `cap` of zero is none."""

    ignore_index: int
    smoothing: float
    cap: float
    scale: float
    z_loss: float


def checked(
    reduction: str, ignore_index: int, smoothing: float, cap: float | None, scale: float, z_loss: float
) -> Loss:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {list(REDUCTIONS)}, got {reduction!r}")
    return Loss(
        ignore_index,
        _number("label_smoothing", smoothing, 0, 1),
        0.0 if cap is None else _number("softcap", cap, 1e-30, 1e30),
        _number("logit_scale", scale, 1e-30, 1e30),
        _number("z_loss", z_loss, 0, 1e30),
    )


def _number(name: str, value: float, least: float, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, got {value}")
    return float(value)


def usual_chunk(vocabulary: int) -> int:
    return _CHUNK_TOKENS * max(_CHUNK_LOGITS // (_CHUNK_TOKENS * vocabulary), 1)


def chunk_length(tokens: int, most: int) -> int:
    """Cut the tokens into as few chunks as may be, of whole blocks and about one size."""
    return BLOCK * cdiv(cdiv(tokens, cdiv(tokens, most))) if tokens else BLOCK
