"""Causal attention alone: cuDNN, PyTorch's flash, and Octavo's Hopper kernels in any tilings."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from octavo.cli.bench import accuracy
from octavo.cli.bench.case import Case, Contender, normal
from octavo.formats import FP8_BLOCK
from octavo.hopper import attention as kernels
from octavo.hopper import program
from octavo.torch import bridge
from octavo.torch.ops.attention import causal, flash, hopper, reference, reference8, sdpa
from octavo.torch.ops.attention.problem import Problem
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized

_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT = 100, 3000


def case(
    task: str, batch: int, length: int, heads: int, kv_heads: int, size: int, *, tilings: Mapping[str, dict[str, Any]]
) -> Case:
    """`tilings` are further contenders, each with its changes to a `Tiling`."""
    packed, trains = task == "packed", task != "forward"
    lengths, rows = (_documents(batch * length), (1, batch * length)) if packed else ([length] * batch, (batch, length))
    q, k, v = leaves = [normal(*rows, count, size).requires_grad_(trains) for count in (heads, kv_heads, kv_heads)]
    dy, starts = normal(*q.shape), [0, *itertools.accumulate(lengths[:-1])]
    packing = causal.packed(starts, batch * length, q.device).packing if packed else None
    problem = Problem(size**-0.5, -1, 0, 0.0, None, None, packing, None, None, None, None)

    def step(attend: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
        y = attend(*inputs, problem)
        return [y.detach(), *(torch.autograd.grad(y, inputs, dy.to(y.dtype)) if trains else ())]

    @functools.cache
    def want(definition: Any) -> dict[str, Tensor]:
        results = step(definition.attention, [x.detach().float().requires_grad_(trains) for x in leaves])
        return dict(zip(("y", "dq", "dk", "dv"), _matrices(results), strict=False))

    def check(got: list[Tensor], definition: Any) -> dict[str, float]:
        if definition is reference:
            return accuracy.of_layer(got, want(reference), "bf16")
        # In 8 bits, a sound row of dq can be as far from fp32 as a lost one. So rows are judged by the definition.
        accuracy.of_layer(got, want(definition), "e4m3")
        limit, pairs = accuracy.LAYER_LIMITS["e4m3"][0], zip(got, want(reference).items(), strict=True)
        return accuracy.worst(accuracy.compare(name, a, b, limit=limit, row_limit=math.inf) for a, (name, b) in pairs)

    def contender(attend: Callable[..., Tensor], definition: Any = reference) -> Contender:
        run, forward = partial(step, attend, leaves), partial(attend, q, k, v, problem)
        return Contender(run, lambda: check(_matrices(run()), definition), forward)

    def cudnn() -> Contender:
        return replace(contender(sdpa.attention), context=partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION))

    def octavo(**changes: Any) -> Contender:
        if refusal := bridge.refusal(q.device):
            raise RuntimeError(refusal)
        if (key := kernels.widths(size, size)) is None or size % 8:
            raise ValueError(f"HEAD_SIZE must be a multiple of 8 up to 256, got {size}")
        made = contender(hopper.attention)
        tiled = partial(_tiled, key, _changed(kernels.TILINGS[key], changes), made.run)
        return replace(made, context=tiled if changes else partial(_traced, made.run))

    def quantized() -> Contender:
        if refusal := bridge.refusal(q.device):
            raise RuntimeError(refusal)
        if not reference8.takes(q, k, v, problem):
            raise ValueError(f"8-bit attention takes heads of up to 128, got {size}")
        made = contender(lambda q, k, v, _: hopper.attention(q, k, v, problem._replace(quantized=True)), reference8)
        return replace(made, context=partial(_traced, made.run))

    def copying(attend: Callable[..., tuple[Tensor, Quantized]]) -> Contender:
        octavo()  # It refuses what the kernels do not take.
        y, copy = attend(q, k, v, problem)
        rows = y.detach().flatten(2)
        accuracy.of_quantized(copy.dequantize(), quantize(rows, FP8_BLOCK).dequantize(), rows)
        made = contender(lambda *operands: attend(*operands)[0])
        return replace(made, context=partial(_traced, made.run))

    contenders: dict[str, Callable[[], Contender]] = {} if packed or not q.is_cuda else {"cudnn": cudnn}
    if q.is_cuda:
        contenders["flash"] = partial(contender, flash.attention)
    contenders["octavo"] = octavo
    if trains:
        contenders["octavo-ordered"] = partial(octavo, fused=None)
    contenders["octavo-8bit"] = quantized
    if not trains and hopper.copies(v, FP8_BLOCK):
        contenders["octavo-fp8-out"] = partial(copying, hopper.attention_and_copy)
        contenders["octavo-then-fp8"] = partial(copying, _attend_then_quantize)
    # The mask halves each product.
    product = heads * size * sum(each**2 for each in lengths)
    flops = {"forward": 2 * product} | ({"backward": 5 * product} if trains else {})
    asked = {name: partial(octavo, **changes) for name, changes in tilings.items()}
    return Case(contenders, flops, bytes=(6 if trains else 2) * (q.nbytes + k.nbytes), asked=asked)


def _attend_then_quantize(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Quantized]:
    y = hopper.attention(q, k, v, problem)
    return y, quantize(y.flatten(2), FP8_BLOCK)


def _matrices(results: list[Tensor]) -> list[Tensor]:
    """A first query's gradient is zero in every head. Among all rows, its noise is judged by the others' size."""
    return [x.flatten(0, 2) for x in results]


def _documents(tokens: int) -> list[int]:
    chance, lengths = random.Random(0), []
    while tokens:
        lengths.append(min(chance.randint(_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT), tokens))
        tokens -= lengths[-1]
    return lengths


def _changed(tiling: kernels.Tiling, changes: dict[str, Any]) -> kernels.Tiling:
    changes = {name: kernels.Stages(*value) if isinstance(value, tuple) else value for name, value in changes.items()}
    return tiling._replace(**changes)


@contextlib.contextmanager
def _traced(run: Callable[[], object]) -> Iterator[None]:
    """Another contender's tiling may have dropped this one's programs, which must not be traced while it is timed."""
    run()
    yield


@contextlib.contextmanager
def _tiled(key: tuple[int, int], tiling: kernels.Tiling, run: Callable[[], object]) -> Iterator[None]:
    """A program keeps the tiling that it was traced with, so it is traced again here, outside the timing."""
    usual, kernels.TILINGS[key] = kernels.TILINGS[key], tiling
    program.variants.cache_clear()
    try:
        run()
        yield
    finally:
        kernels.TILINGS[key] = usual
        program.variants.cache_clear()
