"""What a suite hands to the runner."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from octavo.cli.bench import accuracy
from octavo.recipes import Recipe


@dataclass(frozen=True)
class Contender:
    """One implementation, ready to run. Everything happens inside `context`, whose entry is not timed."""

    run: Callable[[], object]
    check: Callable[[], dict[str, float]]
    forward: Callable[[], Tensor] | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Case:
    """One workload's data. Contenders are built on demand, so that one's failure spares the others."""

    contenders: dict[str, Callable[[], Contender]]
    flops: dict[str, int]  # of each GEMM, real rows only
    bytes: int  # the least that must cross the memory bus
    weights: int = 0  # elements, and so the bytes of an FP8 copy


def product(run: Callable[[], Tensor], want: Callable[[], Tensor]) -> Contender:
    return Contender(run, lambda: accuracy.of_gemm(run(), want()))


def layer(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], dy: Tensor, want: Callable[[], Mapping[str, Tensor]]
) -> Contender:
    """A forward and backward step. `want` gives the output, then the gradient of each leaf."""

    def step() -> tuple[Tensor, ...]:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, leaves, dy)

    return Contender(step, lambda: accuracy.of_layer(step(), want()), forward)


def normal(*shape: int) -> Tensor:
    """Random BF16 data. Zeros would draw less power and so run faster."""
    return torch.randn(shape, dtype=torch.bfloat16, device=device())


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def recipe(*, fast: bool) -> Recipe:
    return replace(Recipe.named("fp8_block"), fast_accumulation=fast)
