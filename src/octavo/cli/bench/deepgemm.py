"""DeepGEMM as a contender. Operands get its own padding and layouts beforehand, so only its GEMM is timed."""

from collections.abc import Callable

import torch
from torch import Tensor

import octavo.torch as ot

_ALIGNMENT = 128  # of each group's rows


def _column_major(scales: Tensor) -> Tensor:
    rows, blocks = scales.shape
    return scales.new_empty(blocks, rows + -rows % 4).mT[:rows].copy_(scales)


def _padded(x: Tensor, rows: list[int]) -> tuple[Tensor, list[int], Tensor]:
    """Return x with each group padded with zeros, the padded sizes, and the mask of real rows."""
    sizes = [count + -count % _ALIGNMENT for count in rows]
    real = torch.cat([torch.arange(size) < count for size, count in zip(sizes, rows, strict=True)]).to(x.device)
    padded = x.new_zeros(sum(sizes), x.shape[1])
    padded[real] = x
    return padded, sizes, real


def dense(a: ot.Quantized, b: ot.Quantized) -> Callable[[], Tensor]:
    import deep_gemm

    left, right = (a.data.contiguous(), _column_major(a.scales)), (b.data.contiguous(), b.scales.contiguous())
    out = torch.empty(a.shape[0], b.shape[0], dtype=torch.bfloat16, device=a.data.device)

    def run() -> Tensor:
        deep_gemm.fp8_gemm_nt(left, right, out)
        return out

    return run


def grouped(x: Tensor, w: ot.Quantized, rows: list[int]) -> tuple[Callable[[], Tensor], Tensor]:
    """Return the forward GEMM, and the mask of real rows in its output."""
    import deep_gemm

    padded, sizes, real = _padded(x, rows)
    q = ot.quantize(padded, "fp8_block")
    left, right = (q.data.contiguous(), _column_major(q.scales)), (w.data.contiguous(), w.scales.contiguous())
    group_of_row = torch.repeat_interleave(torch.tensor(sizes)).to(x.device, torch.int32).masked_fill(~real, -1)
    out = x.new_empty(len(padded), w.shape[1])

    def run() -> Tensor:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(left, right, out, group_of_row)
        return out

    return run, real


def wgrad(dy: Tensor, x: Tensor, rows: list[int]) -> tuple[Callable[[Tensor], None], Callable[[], list[Tensor]]]:
    """Return a function that adds the weight gradient into its argument, and one that dequantises dy and x."""
    import deep_gemm

    (dy, sizes, real), (x, _, _) = _padded(dy, rows), _padded(x, rows)
    quantized = [ot.quantize(operand.mT.contiguous(), "fp8_block") for operand in (dy, x)]
    # It wants each group's [channels, rows] matrix whole, one after another.
    left, right = (
        (
            torch.cat([group.flatten() for group in q.data.view(torch.uint8).split(sizes, 1)]).view(q.data.dtype),
            _column_major(q.scales),
        )
        for q in quantized
    )
    device_sizes = torch.tensor(sizes, dtype=torch.int32, device=x.device)

    def add_into(total: Tensor) -> None:
        deep_gemm.k_grouped_fp8_gemm_nt_contiguous(left, right, total, sizes, device_sizes, total)

    return add_into, lambda: [q.dequantize(torch.float32).mT[real] for q in quantized]
