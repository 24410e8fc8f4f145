"""Grouped GEMM: the forward [T,K] @ [E,N,K].mT, and the weight gradient [T,N].T @ [T,K] -> [E,N,K]."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench import accuracy, deepgemm
from octavo.cli.bench.case import Case, Contender, device, normal, product


def case(task: str, groups: int, mean_rows: int, n: int, k: int) -> Case:
    rows = ((torch.rand(groups) + 0.5) * mean_rows).round().int().clamp_min(1).tolist()
    if task == "forward":
        return _forward(rows, n, k)
    return _wgrad(rows, n, k, accumulate=task == "wgrad-fp32")


def _sizes_and_ends(rows: list[int]) -> tuple[Tensor, Tensor]:
    sizes = torch.tensor(rows, dtype=torch.int32, device=device())
    return sizes, sizes.cumsum(0, dtype=torch.int32)


def _forward(rows: list[int], n: int, k: int) -> Case:
    x, w = normal(sum(rows), k), normal(len(rows), n, k)
    sizes, ends = _sizes_and_ends(rows)
    qx, qw = ot.quantize(x, "fp8_block"), ot.quantize(w, "fp8_tile")

    def exact(x: Tensor, w: Tensor) -> Tensor:
        return torch.cat([part.float() @ weight.float().mT for part, weight in zip(x.split(rows), w, strict=True)])

    want = cache(lambda: exact(qx.dequantize(torch.float32), qw.dequantize(torch.float32)))

    def deep_gemm() -> Contender:
        run, real = deepgemm.grouped(x, qw, rows)
        return Contender(run, lambda: accuracy.of_gemm(run()[real], want()))

    return Case(
        {
            "torch-bf16": lambda: product(partial(torch._grouped_mm, x, w.mT, ends), lambda: exact(x, w)),
            "deepgemm": deep_gemm,
            "octavo": lambda: product(partial(ot.grouped_gemm, qx, qw.mT, sizes), want),
            "octavo-fast": lambda: product(partial(ot.grouped_gemm, qx, qw.mT, sizes, fast_accumulation=True), want),
        },
        flops={"forward": 2 * sum(rows) * n * k},
        bytes=x.numel() + w.numel() + 2 * sum(rows) * n,
    )


def _wgrad(rows: list[int], n: int, k: int, *, accumulate: bool) -> Case:
    dy, x = normal(sum(rows), n), normal(sum(rows), k)
    sizes, ends = _sizes_and_ends(rows)
    qdy = ot.quantize(dy, "fp8_block", axis=0, group_sizes=sizes)
    qx = ot.quantize(x, "fp8_tile", axis=0, group_sizes=sizes)

    def exact(dy: Tensor, x: Tensor) -> Tensor:
        return torch.stack([a.float().mT @ b.float() for a, b in zip(dy.split(rows), x.split(rows), strict=True)])

    want = cache(lambda: exact(qdy.dequantize(torch.float32), qx.dequantize(torch.float32)))

    def adding(add_into: Callable[[Tensor], object], want: Callable[[], Tensor]) -> Contender:
        # As large as the product, so that the check notices a contender that overwrites it.
        total = normal(len(rows), n, k).float() * (sum(rows) / len(rows)) ** 0.5

        def check() -> dict[str, float]:
            before = total.clone()
            add_into(total)
            return accuracy.of_gemm(total - before, want())

        return Contender(partial(add_into, total), check)

    def octavo(*, fast: bool) -> Contender:
        run = partial(ot.grouped_gemm, qdy.mT, qx, sizes, fast_accumulation=fast)
        return adding(lambda total: run(out=total, beta=1.0), want) if accumulate else product(run, want)

    def deep_gemm() -> Contender:
        add_into, operands = deepgemm.wgrad(dy, x, rows)
        return adding(add_into, lambda: exact(*operands()))

    return Case(
        {
            "torch-bf16": lambda: product(partial(torch._grouped_mm, dy.mT, x, ends), lambda: exact(dy, x)),
            **({"deepgemm": deep_gemm} if accumulate else {}),  # It can only add into fp32.
            "octavo": partial(octavo, fast=False),
            "octavo-fast": partial(octavo, fast=True),
        },
        flops={"wgrad": 2 * sum(rows) * n * k},
        bytes=dy.numel() + x.numel() + (8 if accumulate else 2) * len(rows) * n * k,
    )
