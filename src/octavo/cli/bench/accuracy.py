"""The check that a result passes before it is timed."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from octavo.cli.bench.sweep import WrongResult

# The limits on a layer's error and on its worst row's, by its coarsest element type. E4M3 costs a GEMM about 4%, E5M2
# 6% and E2M1 20%, and an MoE gradient passes through three. A lost row scores about 1, which E2M1's noise can hide.
LAYER_LIMITS = {"bf16": (0.03, 0.15), "e4m3": (0.12, 0.5), "e5m2": (0.18, 0.75), "e2m1": (0.55, 2.5)}
# A block's gradients pass through seven GEMMs, where those limits allow for three, and their squared errors add.
BLOCK_DEPTH = (7 / 3) ** 0.5


def compare(name: str, got: Tensor, want: Tensor, *, limit: float, row_limit: float) -> tuple[float, float]:
    """Return the relative error of the whole and of its worst row, or raise if either is past its limit."""
    if got.shape != want.shape:
        raise WrongResult(f"{name} has shape {tuple(got.shape)}, not {tuple(want.shape)}")
    misses, norms = torch.atleast_2d(got - want).norm(dim=-1), torch.atleast_2d(want).norm(dim=-1)
    # A row that cancels to nearly zero keeps its neighbours' noise, so it is judged by their size.
    # A matrix of zeros, such as an idle expert's gradient, has to be matched exactly.
    typical = norms.square().mean(-1, keepdim=True).sqrt()
    rows = (misses / norms.maximum(typical).clamp_min(1e-30)).flatten()
    error, (largest, row) = float(misses.norm() / norms.norm().clamp_min(1e-30)), rows.max(0)
    if not float(largest) <= row_limit:
        raise WrongResult(f"row {int(row)} of {name} is off by {float(largest):.3g}; the limit is {row_limit}")
    if not error <= limit:
        raise WrongResult(f"{name} is off by {error:.3g}; the limit is {limit}")
    return error, float(largest)


def worst(found: Iterable[tuple[float, float]]) -> dict[str, float]:
    """Return as metrics the largest of the errors that `compare` has returned."""
    errors, rows = zip(*found, strict=True)
    return {"error": max(errors), "row_error": max(rows)}


def of_gemm(got: Tensor, want: Tensor, name: str = "the product") -> dict[str, float]:
    """Judge a GEMM by `want`, the fp32 product of the very values that it multiplied."""
    error, row_error = compare(name, got, want, limit=0.01, row_limit=0.02)
    # Rounding to BF16 would hide the accumulator's error. The two are independent, so their squares add.
    rounding = float((want.to(got.dtype) - want).norm() / want.norm().clamp_min(1e-30))
    return {"error": error, "row_error": row_error, "accumulation_error": max(error**2 - rounding**2, 0) ** 0.5}


def of_quantized(got: Tensor, want: Tensor, source: Tensor) -> dict[str, float]:
    """Require dequantised values to be the reference's, `want`, and return their error from `source`."""
    compare("the quantised matrix", got, want, limit=0, row_limit=0)
    return worst([compare("the quantised matrix", got.float(), source.float(), limit=1, row_limit=1)])


def of_layer(
    got: Sequence[Tensor], want: Mapping[str, Tensor], element: str = "e4m3", depth: float = 1.0
) -> dict[str, float]:
    """Judge a layer's output and gradients by the unquantised fp32 layer's. `depth` multiplies the whole's limit."""
    limit, row_limit = LAYER_LIMITS[element]
    pairs = zip(got, want.items(), strict=True)
    return worst(compare(name, a, b, limit=depth * limit, row_limit=row_limit) for a, (name, b) in pairs)
