"""The dropout of adapters, in their GEMMs and before them. dropping.cuh describes the kernels."""

import functools
from typing import Any

from octavo.activations import Activation
from octavo.formats import BLOCK, cdiv
from octavo.hopper import descriptors, gates, gemm, parts, tiles
from octavo.hopper.arrays import Array
from octavo.hopper.gemm import Epilogue
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.operands import Operand
from octavo.hopper.program import Context

DROP = Kernel("drop_bytes", "dropping.cuh", "DropBytes", 128, 4)


@functools.cache
def kept_epilogue(dtype: str, adds: bool) -> Epilogue:
    inner = parts.sum_epilogue(dtype, tiles.SQUARE)
    return Epilogue("kept", template("StoreKept", dtype, inner.type, adds), inner.slabs, header="dropping.cuh")


@functools.cache
def gradient_epilogue(dtype: str, gate: str) -> Epilogue:
    inner = gemm.swiglu_gradient_epilogue("u8", gate)
    return Epilogue("term_gradient", template("WithTerm", dtype, inner.type), 4, header="dropping.cuh")


def mask(seeds: Array, index: int, threshold: int) -> dict[str, Any]:
    return dict(seed=seeds.at(index), threshold=threshold)


def drop(context: Context, x: Operand, mask: dict[str, Any]) -> Operand:
    """Return FP8 tokens without the dropped elements. They come as rows of whole blocks, or as blocked columns."""
    rows, strides = x.data.ndim == 3, x.data.strides
    out = context.empty((1, x.k_blocks, x.lines, BLOCK), x.data.dtype)
    arguments = {
        "mask": mask, "from": x.data, "to": out, "blocks": x.k_blocks, "lines": x.lines, "of_tokens": rows,
        "block_stride": BLOCK if rows else strides[1], "line_stride": strides[-2],
    }  # fmt: skip
    context.launch(DROP, x.k_blocks * cdiv(x.lines), arguments)
    return x._replace(data=out)


def multiply(context: Context, a: Operand, b: Operand, mask: dict[str, Any], addend: Array | None, out: Array) -> None:
    """Set out to the kept elements of a b^T, plus any addend. Both have 16-bit rows in whole vectors."""
    arguments = dict(sum=dict(out=descriptors.output(out), residual=descriptors.output(addend)), mask=mask)
    epilogue = kept_epilogue(out.dtype, addend is not None)
    gemm.launch(context, gemm.dense(a.lines), a, b, None, tiles.SQUARE, epilogue, arguments, False)


def swiglu_gradient(
    context: Context,
    dy: Operand,
    down: Operand,
    term: Array,
    h: gemm.Levels,
    activation: Operand,
    gradient: Operand,
    form: Activation,
) -> None:
    """`gemm.swiglu_gradient`, from dy down^T + term."""
    gate, parameters = gates.describe(form)
    inner = gemm._swiglu_arguments(h, activation, None, gradient) | parameters
    arguments, epilogue = dict(inner=inner, term=descriptors.output(term)), gradient_epilogue(term.dtype, gate)
    gemm.launch(context, gemm.dense(dy.lines), dy, down, None, tiles.SQUARE, epilogue, arguments, False)
