"""Checks a distributed GEMM's arguments, on this rank and against the others', before anything travels."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.torch import checks, host, outputs
from octavo.torch.distributed import algorithms
from octavo.torch.distributed.chunks import Operand
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.schedules import Product
from octavo.torch.ops.gemm import api, operands
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized


class Keywords(NamedTuple):
    """Those of `gemm`."""

    bias: Tensor | None = None
    out: Tensor | None = None
    alpha: float = 1.0
    beta: float = 0.0
    out_dtype: torch.dtype | None = None
    fast_accumulation: bool = False
    gelu: bool = False
    pre_activation: Tensor | None = None
    gelu_gradient: Tensor | None = None
    bias_gradient: Tensor | None = None
    out_format: Any = None
    out_axis: int = -1
    out_factor: Tensor | None = None
    max_sms: int | None = None
    batch_invariant: bool = False


class Call(NamedTuple):
    """A checked call. `product` describes this rank's result."""

    a: Operand
    sizes: list[int]
    algorithm: algorithms.Algorithm
    product: Product
    keywords: Keywords
    reduce_dtype: torch.dtype

    def result(self) -> Any:
        k, out = self.keywords, self.product.out
        return out if k.out_format is None else quantize(out, k.out_format, k.out_axis, factor=k.out_factor)


class Request(NamedTuple):
    """A call as it came."""

    op: str
    ctx: CommContext
    a: Operand
    b: Operand
    algo: str
    sizes: Sequence[int] | None
    comm_sm_count: int
    reduce_dtype: torch.dtype | None
    keywords: Keywords

    def check(self) -> Call:
        ctx, sizes, gathers = self.ctx, self.sizes, self.op == "all_gather_gemm"
        checks.instance("ctx", ctx, CommContext, "a CommContext")
        if ctx.closed:
            raise RuntimeError("ctx has been closed")
        for name, x in (("a", self.a), ("b", self.b)):
            checks.instance(name, x, (Tensor, Quantized), "a tensor or a Quantized")
            checks.dimensions(name, x.shape, "[M, K]" if name == "a" else "[K, N]", 2, 2)
        if sizes is None and gathers:
            told = ctx.exchange([self.a.shape[0], self._operand()])
            host.same([description for _, description in told])
            sizes = [rows for rows, _ in told]
        elif sizes is None:
            sizes = ctx.shard_sizes(self.a.shape[0])
        with ctx.agreement() as words:
            call = self._check_locally(sizes, gathers)
            shared = self._operand() if gathers else f"{self.op} of {self.b.shape[1]} columns in {call.reduce_dtype}"
            # A large group's sizes would not fit a message.
            shards = call.sizes if ctx.size <= 64 else zlib.crc32(str(call.sizes).encode())
            words += [shared, f"shards {shards}", f"algo {self.algo}"]
            if not gathers and self.keywords.bias_gradient is not None:
                words.append("with bias_gradient")
        return call

    def _operand(self) -> str:
        return f"{self.op} of K={self.a.shape[1]} in {getattr(self.a, 'format', self.a.dtype)}"

    def _check_locally(self, sizes: Sequence[int], gathers: bool) -> Call:
        ctx, k, device = self.ctx, self.keywords, self.a.device
        operands.check(self.a, self.b)
        a, b = operands.ungrouped("a", self.a), operands.ungrouped("b", self.b)
        if isinstance(a, Quantized) and a.group_sizes is not None and not a.format.per_line:
            raise ValueError("a must have no scales that restart at groups here; split it")
        listed = isinstance(sizes, Sequence) and len(sizes) == ctx.size
        if not listed or not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ValueError(f"sizes must be a count of rows for each of {ctx.size} ranks, got {sizes!r}")
        if a.shape[0] != (expected := sizes[ctx.rank] if gathers else sum(sizes)):
            raise ValueError(f"a must have {expected} rows, as sizes {list(sizes)} say, got {a.shape[0]}")
        algorithm = algorithms.choose(ctx, self.algo, device, self.comm_sm_count, sum(sizes))
        shape = sizes[ctx.rank] if self.op == "gemm_reduce_scatter" else sum(sizes), b.shape[1]
        options = api.checked_options(
            k.alpha, k.beta, k.fast_accumulation, k.gelu, k.pre_activation, k.gelu_gradient, k.max_sms,
            k.batch_invariant,
        )  # fmt: skip
        options = options._replace(max_sms=min(filter(None, (k.max_sms, algorithm.max_sms)), default=None))
        api.checked_target(k.out_format, k.out_axis, k.out_factor, shape, None, device)
        checks.dtype("out_dtype", k.out_dtype)
        checks.dtype("reduce_dtype", self.reduce_dtype)
        checks.optional("bias", k.bias, shape[1:], device)
        checks.optional("bias_gradient", k.bias_gradient, shape[:1], device)
        for name in ("out", "pre_activation", "gelu_gradient"):
            checks.optional(name, getattr(k, name), shape, device)
        if k.out is None and k.beta != 0:
            raise ValueError(f"beta must be 0 when there is no out, got {k.beta}")
        written = {"out": k.out, "pre_activation": k.pre_activation, "bias_gradient": k.bias_gradient}
        read = {"a": a, "b": b, "bias": k.bias, "gelu_gradient": k.gelu_gradient, "out_factor": k.out_factor}
        outputs.claim_when_run(written, read)
        out = torch.empty(shape, dtype=k.out_dtype or a.dtype, device=device) if k.out is None else k.out
        # A term may pass FP16's range where the sum does not.
        reduce_dtype = self.reduce_dtype or (torch.float32 if out.dtype == torch.float16 else out.dtype)
        if reduce_dtype == torch.float16 and self.algo.endswith("multicast") and not gathers:
            raise TypeError("reduce_dtype must be torch.bfloat16 or torch.float32 with multicast, got torch.float16")
        product = Product(b, out, options, k.bias, k.pre_activation, k.gelu_gradient)
        return Call(a, list(sizes), algorithm, product, k, reduce_dtype)
