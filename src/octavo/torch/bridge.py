"""Lends PyTorch's buffers and streams to the Hopper kernels."""

import functools

import torch
from torch import Tensor

from octavo.hopper import compiler, driver, groups, operands, quantize
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand
from octavo.torch.quantized import Quantized

_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def refusal(device: torch.device) -> str | None:
    """Return why the Hopper kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda":
        return f"the Hopper kernels need an NVIDIA GPU, and this is a {device.type} device"
    return _gpu_refusal(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_refusal(index: int) -> str | None:
    major, minor = torch.cuda.get_device_capability(index)
    if torch.version.hip or (major, minor) != (9, 0):
        return f"the Hopper kernels need compute capability 9.0, and {torch.cuda.get_device_name(index)} has another"
    try:
        compiler.version()
    except (ImportError, RuntimeError) as error:
        return f"NVRTC, which comes with PyTorch's CUDA wheels, did not load: {error}"
    return None


def locate(device: torch.device) -> tuple[driver.Device, int]:
    """Return the driver's device and PyTorch's current stream on it."""
    # The public way to the stream builds an object, which takes as long as a launch.
    return driver.device(device.index), torch._C._cuda_getCurrentRawStream(device.index)


def context(like: Tensor) -> Context:
    device = like.device

    def empty(shape: tuple[int, ...], dtype: str) -> Array:
        tensor = torch.empty(shape, dtype=_DTYPES[dtype], device=device)
        return Array(tensor.data_ptr(), shape, tensor.stride(), dtype, tensor)

    return Context(*locate(device), empty)


def array(tensor: Tensor) -> Array:
    return Array(tensor.data_ptr(), tensor.shape, tensor.stride(), _NAMES[tensor.dtype], tensor)


def optional(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else array(tensor)


def stack(tensor: Tensor, trailing: int = 2) -> Array:
    """Return the array with exactly one axis before its `trailing` ones, copying only if no strides can say that."""
    if tensor.ndim > trailing:
        return array(tensor if tensor.ndim == trailing + 1 else tensor.flatten(0, -trailing - 1))
    return Array(tensor.data_ptr(), (1, *tensor.shape), (0, *tensor.stride()), _NAMES[tensor.dtype], tensor)


def operand(context: Context, q: Quantized, blocked: bool = False) -> Operand:
    """Return q [..., lines, K] for a reduction along its last axis, in the blocked layout if that is asked for."""
    tiled = q.format.tiled
    if q.rows is not None:
        return operands.blocked(array(q.data.contiguous()), array(q.scales), tiled)
    if q.across is not None and q.axis == -2:
        return Operand(stack(q.across.contiguous(), 3), stack(q.scales), tiled)
    return quantize.adopt(context, stack(q.data), stack(q.scales), tiled, blocked)


def weight(context: Context, w: Tensor | Quantized, transposed: bool = False) -> Array | Operand:
    if isinstance(w, Quantized):
        return operand(context, w.mT if transposed else w)
    return array(w).mT if transposed else array(w)


def plan(context: Context, group_sizes: Tensor, rows: int, *carriers: Quantized | None) -> Groups:
    """Lay out the groups, checking on the device that `carriers` were quantised with these sizes."""
    expected = [array(q.group_sizes) for q in carriers if q is not None and q.group_sizes is not None]
    return groups.plan(context, array(group_sizes), rows, expected)
