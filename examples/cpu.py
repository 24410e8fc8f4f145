"""BF16 matrix products at a useful speed on any CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten._grouped_mm.default)


class Fp32Products(TorchDispatchMode):
    """Multiplies BF16 matrices in fp32 and rounds the result, as a GPU does.

    On a CPU without BF16 instructions, PyTorch's own BF16 product is over ten times slower.
    """

    def __torch_dispatch__(self, op: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and args[0].dtype == torch.bfloat16:
            return op(args[0].float(), args[1].float(), *args[2:], **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})
