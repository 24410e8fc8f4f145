"""The GEMMs on the Triton kernel. `reference` documents each function."""

import torch
from torch import Tensor

from octavo.torch.library import Operands
from octavo.torch.ops.gemm.reference import Terms, gemm_op, is_bare
from octavo.torch.quantized import Quantized


def refusal(a: Tensor | Quantized, b: Operands, out: Tensor | list[Tensor], terms: Terms) -> str | None:
    options, group_sizes = terms.options, terms.group_sizes
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or group_sizes is not None or options.max_sms is not None:
        return None
    if options.batch_invariant:
        return None
    # Without tensor cores, a pass for the epilogue costs little beside the product.
    if is_bare(terms) or a.dtype != b.dtype or a.dtype == torch.float32:
        return "PyTorch's own matmuls serve this dense product as well"
    return None


@gemm_op
def gemm(
    a: Tensor | Quantized, b: Operands, out: Tensor | list[Tensor], pre_activation: Tensor | None, terms: Terms
) -> None:
    from octavo.torch.ops.gemm import triton_launch

    saved = terms.gelu_input if pre_activation is None else pre_activation
    if terms.group_sizes is None:
        assert not isinstance(b, list) and not isinstance(out, list)
        triton_launch.dense(a, b, out, saved, terms)
    else:
        triton_launch.grouped(a, b, terms.group_sizes, out, saved, terms)
