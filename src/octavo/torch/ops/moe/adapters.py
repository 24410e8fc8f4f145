"""Low-rank adapters on the experts' weights, as arguments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.recipes import UNQUANTIZED, Recipe
from octavo.torch import checks
from octavo.torch.ops.dense import api
from octavo.torch.ops.linear.options import NONE
from octavo.torch.ops.moe.gates import as_halves

Adapters = Sequence[tuple[Tensor, Tensor, float] | None]
INVARIANT = UNQUANTIZED.replace(batch_invariant=True)
# The 16-bit elements in a vector.
_VECTOR = 8


class Adapter(NamedTuple):
    """A stack W [E, out, in] acts as W + scale * b @ a."""

    a: Tensor
    b: Tensor
    scale: float

    def term(self, x: Tensor, sizes: Tensor, recipe: object) -> Tensor:
        """Return what it adds to a layer of a `recipe`, as nodes of autograd's graph, with nothing quantised."""
        plain = INVARIANT if isinstance(recipe, Recipe) and recipe.batch_invariant else None
        low = self.scale * api.layer(x, None, self.a, self.a, None, sizes, plain, NONE)
        return api.layer(low, None, self.b, self.b, None, sizes, plain, NONE)


def check_adapters(
    adapters: Adapters, experts: int, shapes: Sequence[tuple[int, int]], device: torch.device
) -> list[Adapter | None]:
    if not isinstance(adapters, tuple | list) or len(adapters) != 2:
        raise TypeError(f"adapters must be a pair, for gate_up and down, got {type(adapters).__name__}")
    found: list[Adapter | None] = [None, None]
    for index, name in enumerate(("gate_up's adapter", "down's adapter")):
        if (adapter := adapters[index]) is None:
            continue
        if not isinstance(adapter, tuple | list) or len(adapter) != 3 or not isinstance(adapter[2], int | float):
            raise TypeError(f"{name} must be None or (a, b, scale), with a number as its scale")
        (a, b, scale), (outputs, inputs) = adapter, shapes[index]
        checks.ranked(f"a of {name}", a, "[E, r, in]", 3, 3)
        checks.tensor(f"b of {name}", b)
        checks.like(f"a of {name}", a, (experts, a.shape[1], inputs), device)
        checks.like(f"b of {name}", b, (experts, outputs, a.shape[1]), device)
        found[index] = Adapter(a, b, scale) if a.shape[1] else None
    return found


def for_plan(up: Adapter | None, down: Adapter | None, dtype: torch.dtype | None, halved: bool) -> tuple[Any, ...]:
    """Return the factors, the scales and the ranks that a plan takes, and its `Signature.adapters`.

    Factors that are not quantised need a `dtype`.
    """
    if up is None and down is None:
        return (), (), (), ()
    factors: list[Tensor | None] = [None] * 4
    scales: list[Tensor | None] = [None, None]
    ranks = [1, 1]
    experts_last: list[int] = []
    for index, adapter in enumerate((up, down)):
        if adapter is not None:
            a, b, scale = adapter
            if dtype is not None:
                a, b = a.to(dtype), b.to(dtype)
                if padding := -a.shape[1] % _VECTOR:
                    a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
            if halved and index == 0:
                b = as_halves(b, True)
            elif dtype is None and b.stride(0) == 1:
                # PyTorch's copy of this layout, and of its gradient, takes several times as long as a transpose.
                b, experts_last = b.permute(1, 2, 0), [*experts_last, index]
            factors[2 * index : 2 * index + 2] = a, b
            # As a tensor, a scale is no part of the plan, so a new one costs no trace.
            scales[index], ranks[index] = a.new_full((1,), scale, dtype=torch.float32), a.shape[1]
    return factors, scales, ranks, tuple(experts_last)
