"""Runs a distributed GEMM on this rank's shard of seeded operands, and compares it with one process's result."""

import torch
import torch.nn.functional as F

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo.torch.distributed.gemms import gather_and_multiply

OPS = ("all_gather_gemm", "gemm_reduce_scatter", "gemm_all_reduce")


def operand(x, format, axis, transposed=False):
    """Returns x in `format`. A transposed one is a view, and if it is tiled, was quantised along the other axis."""
    if not transposed:
        return x if format is None else ot.quantize(x, format, axis)
    stored = x.mT.contiguous()
    if format is None:
        return stored.mT
    return ot.quantize(stored, format, axis if ot.quantize(x[:0], format).format.tiled else -3 - axis).mT


def exact(x):
    return (x.dequantize(torch.float32) if isinstance(x, ot.Quantized) else x).double()


def check(ctx, op, algo, m, n, k, formats=(None, None), *, epilogue=None, device="cpu", dtype=torch.bfloat16,
          transposed=False, **keywords):  # fmt: skip
    """Every rank draws the same whole problem. `epilogue` is "gelu", "gradient" or "bias"."""

    def draw(*shape):
        return torch.randn(shape, device=device).to(dtype)

    # Rows of very different size show a scale that has lost its row.
    x, w = draw(m, k) * 2.0 ** torch.randint(-3, 4, (m, 1), device=device).to(dtype), draw(k, n) / max(k, 1) ** 0.5
    sizes = keywords.get("sizes") or ctx.shard_sizes(m)
    if op == "all_gather_gemm":
        lefts = [operand(part, formats[0], -1, transposed) for part in x.split(sizes)]
        a, b = lefts[ctx.rank], operand(w.split(ctx.shard_sizes(n), 1)[ctx.rank], formats[1], -2, not transposed)
        whole = torch.cat([exact(left) for left in lefts])
        terms, sums, bound = (whole @ exact(b))[None], whole.sum(1), whole.abs() @ exact(b).abs()
    else:
        lefts = [operand(part, formats[0], -1, transposed) for part in x.split(ctx.shard_sizes(k), 1)]
        rights = [operand(part, formats[1], -2, not transposed) for part in w.split(ctx.shard_sizes(k))]
        a, b = lefts[ctx.rank], rights[ctx.rank]
        pairs = [(exact(left), exact(right)) for left, right in zip(lefts, rights, strict=True)]
        terms, sums = torch.stack([p @ q for p, q in pairs]), sum(p.sum(1) for p, _ in pairs)
        bound = sum(p.abs() @ q.abs() for p, q in pairs)
    # Drawn whole, so that the ranks' generators stay in step.
    bias, old, saved = draw(n)[: b.shape[1]], draw(m, n)[:, : b.shape[1]], draw(m, n)[:, : b.shape[1]]
    if op == "gemm_reduce_scatter":
        rows = slice(sum(sizes[: ctx.rank]), sum(sizes[: ctx.rank + 1]))
        terms, sums, bound, old, saved = terms[:, rows], sums[rows], bound[rows], old[rows], saved[rows]
    expected = z = terms.sum(0) + (0 if epilogue is None else bias.double())
    if epilogue is not None:
        keywords["bias"] = bias
    if epilogue == "gelu":
        keywords |= {"gelu": True, "pre_activation": saved, "out": old.clone(), "beta": 0.5}
        expected = F.gelu(z, approximate="tanh") + 0.5 * old.double()
    elif epilogue == "gradient":
        keywords |= {"gelu_gradient": saved, "alpha": 0.5, "bias_gradient": torch.empty(len(z), device=device)}
        expected = torch.ops.aten.gelu_backward(0.5 * terms.sum(0) + bias.double(), saved.double(), approximate="tanh")

    result = getattr(od, op)(ctx, a, b, algo=algo, **keywords)

    if "stream" in keywords:
        torch.cuda.current_stream().wait_stream(keywords["stream"])
    # Each term is rounded, then perhaps their sum, then the result; FP8 tensor cores keep 13 bits within a step.
    rounding = torch.finfo(dtype).eps / 2
    size = terms.abs().sum(0) + (0 if epilogue is None else bias.abs())
    limit = rounding * (2.3 * size + expected.abs()) + bound * 2.0 ** (-12 if formats[0] else -19) + 1e-6
    assert (result.shape, result.dtype) == (expected.shape, dtype)
    assert ((result - expected).abs() <= limit).all(), (op, algo, m, n, k, formats, epilogue)
    if epilogue == "gelu":
        assert result is keywords["out"]
        assert ((saved - z).abs() <= limit + rounding * z.abs()).all()
    elif epilogue == "gradient":
        torch.testing.assert_close(keywords["bias_gradient"].double(), sums, rtol=1e-4, atol=1e-3)
    return result


def check_kept_rows(ctx, algo, device="cpu"):
    """The rows that a gather hands back are every rank's, even after the next call has used the buffers."""
    x, w = [torch.randn(shape, device=device).bfloat16() for shape in ((ctx.size, 40, 256), (72, 256))]
    a, b = ot.quantize(x[ctx.rank]), ot.quantize(w, "fp8_tile").mT
    y, whole = gather_and_multiply(ctx, a, b, algo)
    gather_and_multiply(ctx, ot.quantize(-x[ctx.rank]), b, algo)
    assert torch.equal(whole.dequantize(), ot.quantize(x.flatten(0, 1)).dequantize())
    assert torch.equal(y, od.all_gather_gemm(ctx, a, b, algo))
