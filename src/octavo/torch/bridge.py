"""Lends PyTorch's buffers and streams to the Hopper kernels."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from octavo.hopper import compiler, driver, groups, operands, quantize, replay
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Groups
from octavo.hopper.operands import Operand
from octavo.torch.quantized import Quantized, take_apart

_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "u8": torch.uint8,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
}
_CONSTANTS = (bool, int, float, str)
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


def launch(sequence: Callable[..., None], *arguments: Any) -> None:
    """Do `sequence(context, *arguments)` on the device of the first argument, a tensor or a `Quantized`.

    The arguments are tensors, `Quantized` values, lists of them, None, numbers and strings. The sequence must not make
    tensors of its own, since later calls with like arguments repeat only its launches.
    """
    signature: list[Any] = [sequence]
    pointers: list[int] = []
    _describe(arguments, signature, pointers)
    device = arguments[0].device
    context = Context(*locate(device), functools.partial(_empty, device))
    replay.run(context, tuple(signature), tuple(pointers), lambda context: sequence(context, *arguments))


def _describe(arguments: Iterable[Any], signature: list[Any], pointers: list[int]) -> None:
    for value in arguments:
        # Asking whether something else is a tensor is slow.
        if value is None or type(value) in _CONSTANTS:
            signature.append(value)
        elif type(value) is Quantized:
            _describe((value.format.key, value.axis, value.rows, value.odd, *take_apart(value)[0]), signature, pointers)
        elif type(value) is list:
            _describe((len(value), *value), signature, pointers)
        else:
            signature += value.shape, value.stride(), value.dtype
            pointers.append(value.data_ptr())


def _empty(device: torch.device, shape: tuple[int, ...], dtype: str) -> Array:
    tensor = torch.empty(*shape, dtype=_DTYPES[dtype], device=device)
    return Array(tensor.data_ptr(), shape, tensor.stride(), dtype, tensor)


def array(tensor: Tensor) -> Array:
    return Array(tensor.data_ptr(), tensor.shape, tensor.stride(), _NAMES[tensor.dtype], tensor)


def optional(tensor: Tensor | None) -> Array | None:
    return None if tensor is None else array(tensor)


def stack(tensor: Tensor, ndim: int = 3) -> Array:
    """Return a tensor of `ndim` dimensions, or of one fewer as a stack of one."""
    whole = array(tensor)
    return whole if tensor.ndim == ndim else whole.view((1, *whole.shape), (0, *whole.strides))


def operand(context: Context, q: Quantized, blocked: bool = False) -> Operand:
    """Return q [lines, K] or [G, lines, K] for a reduction along K, in the blocked layout if that is asked for."""
    tiled = q.format.tiled
    if q.rows is not None:
        made = operands.blocked(array(q.data), array(q.scales), tiled)
    elif q.across is not None and q.axis == -2 and q.across.is_contiguous():
        made = Operand(stack(q.across, 4), stack(q.scales), tiled)
    else:
        made = quantize.adopt(context, stack(q.data), stack(q.scales), tiled, blocked)
    return operands.outer(made.data, made.scales) if q.format.block[1] is None else made


def weight(context: Context, w: Tensor | Quantized, transposed: bool = False) -> Array | Operand:
    if isinstance(w, Quantized):
        return operand(context, w.mT if transposed else w)
    return array(w).mT if transposed else array(w)


def plan(context: Context, group_sizes: Tensor, rows: int, *carriers: Quantized | None) -> Groups:
    """Lay out the groups, checking on the device that `carriers` were quantised with these sizes."""
    expected = [array(q.group_sizes) for q in carriers if q is not None and q.group_sizes is not None]
    return groups.plan(context, array(group_sizes), rows, expected)
