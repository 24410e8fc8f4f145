"""The three distributed GEMMs. No gradient flows through them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.hopper.arrays import round_up
from octavo.torch.distributed import chunks
from octavo.torch.distributed.calls import Call, Keywords, Request
from octavo.torch.distributed.chunks import Operand, Packet
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.schedules import Product
from octavo.torch.ops.bias_gradient.api import bias_gradient
from octavo.torch.ops.gemm import reference
from octavo.torch.quantized import Quantized


def all_gather_gemm(
    ctx: CommContext,
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    algo: str = "default",
    *,
    sizes: Sequence[int] | None = None,
    comm_sm_count: int = 0,
    stream: torch.cuda.Stream | None = None,
    **keywords: Any,
) -> Any:
    """Return `gemm` of all ranks' rows of `a` by this rank's `b`: [M/P, K] @ [K, N/P] -> [M, N/P].

    Args:
        a: a `Quantized` travels as it is, and each rank's keeps its own scales.
        algo: one of `ALGORITHMS`.
        sizes: each rank's rows, such as `ctx.shard_sizes(M)`. Without them, the ranks tell each other on the host.
        comm_sm_count: the SMs that the GEMM leaves free; 0 lets the algorithm choose.
        stream: on which all the work is ordered; by default, the current one.
        keywords: those of `gemm`, in the shapes of this rank's result.
    """
    request = Request("all_gather_gemm", ctx, a, b, algo, sizes, comm_sm_count, None, Keywords(**keywords))
    with _running(request, stream) as call:
        packet, slots = _gather(ctx, call)
        if call.keywords.bias_gradient is not None:
            for slot, size, rows in zip(slots, call.sizes, chunks.spans(call.sizes), strict=True):
                bias_gradient(packet.view(slot, size).mT, out=call.keywords.bias_gradient[rows])
        return call.result()


def gather_and_multiply(ctx: CommContext, a: Operand, b: Operand, algo: str, **keywords: Any) -> tuple[Tensor, Operand]:
    """Return `all_gather_gemm` of equal shards, and all ranks' rows of `a`, as `Packet.join` gives them."""
    request = Request("all_gather_gemm", ctx, a, b, algo, [a.shape[0]] * ctx.size, 0, None, Keywords(**keywords))
    with _running(request, None) as call:
        packet, slots = _gather(ctx, call)
        return call.result(), packet.join(slots)


def gemm_reduce_scatter(
    ctx: CommContext,
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    algo: str = "default",
    *,
    sizes: Sequence[int] | None = None,
    reduce_dtype: torch.dtype | None = None,
    comm_sm_count: int = 0,
    stream: torch.cuda.Stream | None = None,
    **keywords: Any,
) -> Any:
    """Return this rank's rows of the sum of all ranks' products: [M, K/P] @ [K/P, N] -> [M/P, N].

    The bias, which all ranks give alike, is added once, and the rest of the epilogue follows the sum.

    Args:
        sizes: the rows that each rank receives; by default `ctx.shard_sizes(M)`.
        reduce_dtype: in which the ranks' products travel; by default the result's, or FP32 for FP16.

    `all_gather_gemm` describes the others.
    """
    request = Request("gemm_reduce_scatter", ctx, a, b, algo, sizes, comm_sm_count, reduce_dtype, Keywords(**keywords))
    with _running(request, stream) as call:
        _finish(_terms(ctx, call), call.product)
        _sum_rows(ctx, call, chunks.spans(call.sizes)[ctx.rank])
        return call.result()


def gemm_all_reduce(
    ctx: CommContext,
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    algo: str = "default",
    *,
    reduce_dtype: torch.dtype | None = None,
    comm_sm_count: int = 0,
    stream: torch.cuda.Stream | None = None,
    **keywords: Any,
) -> Any:
    """`gemm_reduce_scatter`, but each rank receives all rows, in the same bits: [M, K/P] @ [K/P, N] -> [M, N]."""
    request = Request("gemm_all_reduce", ctx, a, b, algo, None, comm_sm_count, reduce_dtype, Keywords(**keywords))
    with _running(request, stream) as call:
        packet = Packet(_terms(ctx, call).sum(0), call.sizes[0])
        transport = call.algorithm.transport(ctx, a.device)
        slots = transport.slots(packet.size)
        packet.write(slots[ctx.rank])
        transport.gather(slots)
        transport.finish()
        stack = packet.view(slots, call.sizes[0])
        assert isinstance(stack, Tensor)
        _finish(stack.flatten(0, 1)[None, : sum(call.sizes)], call.product)
        _sum_rows(ctx, call, slice(None))
        return call.result()


@contextlib.contextmanager
def _running(request: Request, stream: torch.cuda.Stream | None) -> Iterator[Call]:
    device = getattr(request.a, "device", None)
    with contextlib.ExitStack() as stack:
        if device is not None and device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if stream is not None:
            if not isinstance(stream, torch.cuda.Stream) or stream.device != device:
                raise ValueError(f"stream must be a CUDA stream on a's device, {device}, got {stream!r}")
            stack.enter_context(torch.cuda.stream(stream))
        call = request.check()
        # Autocast would widen the sums.
        with torch.no_grad(), torch.autocast(call.a.device.type, enabled=False):
            yield call


def _gather(ctx: CommContext, call: Call) -> tuple[Packet, Tensor]:
    """Multiply every rank's rows. Return their packets' layout and bytes, which last until the context's next call."""
    transport, packet = call.algorithm.transport(ctx, call.a.device), Packet(chunks.along_k(call.a), max(call.sizes))
    slots = transport.slots(packet.size)
    packet.write(slots[ctx.rank])
    call.algorithm.gather(transport, packet, slots, call.sizes, call.product)
    return packet, slots


def _terms(ctx: CommContext, call: Call) -> Tensor:
    """Return [terms, this rank's rows, N], whose sum is alpha * a @ b + bias."""
    whole, columns = call.product, call.product.b.shape[1]
    transport = call.algorithm.transport(ctx, call.a.device)
    # Rows in whole vectors suit both TMA and the switch.
    partials = transport.partials(call.sizes, round_up(max(columns, 1), 8), call.reduce_dtype)
    options = whole.options._replace(beta=0.0, gelu="none")
    product = Product(whole.b, partials[:, :columns], options, whole.bias if ctx.rank == 0 else None)
    call.algorithm.scatter(transport, call.a, call.sizes, product)
    return transport.terms()[..., :columns]


def _finish(terms: Tensor, product: Product) -> None:
    out, options = product.out, product.options._replace(alpha=1.0)
    epilogue = reference.Terms(options, gelu_input=product.gelu_gradient)
    if reference.is_bare(epilogue) and terms.dtype == out.dtype:
        # PyTorch adds in fp32, and rounds once.
        torch.sum(terms, 0, out=out)
    else:
        total = terms.sum(0, dtype=torch.float32)
        reference.finish(total, out, product.pre_activation, epilogue)


def _sum_rows(ctx: CommContext, call: Call, rows: slice) -> None:
    if call.keywords.bias_gradient is not None:
        sums = bias_gradient(call.a.mT, out_dtype=torch.float32)
        dist.all_reduce(sums, group=ctx.group)
        call.keywords.bias_gradient.copy_(sums[rows])
