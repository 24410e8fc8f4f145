"""The same work on the same values in `octavo.torch`, not compiled, and with weights [out, in]."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench.jax.cases import Case, Contender


def contender(suite: str, task: str, case: Case) -> Contender:
    inputs = [torch.from_dlpack(x) for x in jax.block_until_ready(case.inputs)]
    call = _step(*inputs) if suite == "moe" else _product(task, *inputs)

    def run() -> Any:
        for _ in range(case.calls - 1):
            call()
        return call()

    def wait(results: Any) -> Any:
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        return results

    def arrays(results: Any) -> list[Array]:
        return [jnp.from_dlpack(each) for each in wait([t.detach().contiguous() for t in jax.tree.leaves(results)])]

    return Contender(run, wait, arrays)


def release() -> None:
    """Leave XLA the memory that PyTorch has cached."""
    torch.cuda.empty_cache()


def _product(task: str, a: Tensor, b: Tensor, sizes: Tensor | None = None) -> Callable[[], Any]:
    if task == "wgrad":
        left, right = ot.quantize(a, "fp8_block", 0, sizes).mT, ot.quantize(b, "fp8_tile", 0, sizes)
    else:
        left, right = ot.quantize(a), ot.quantize(b.mT, "fp8_tile").mT
    return (
        functools.partial(ot.gemm, left, right)
        if sizes is None
        else functools.partial(ot.grouped_gemm, left, right, sizes)
    )


def _step(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, dy: Tensor) -> Callable[[], Any]:
    leaves = x, weights, gate_up, down = [t.contiguous().requires_grad_() for t in (x, weights, gate_up.mT, down.mT)]

    def step() -> tuple[Tensor, ...]:
        y = ot.moe(x, ids, weights, gate_up, down)
        dx, dweights, dgate_up, ddown = torch.autograd.grad(y, leaves, dy)
        return y, dx, dweights, dgate_up.mT, ddown.mT

    return step
