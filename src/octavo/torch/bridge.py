"""Lends PyTorch's buffers and streams to the Hopper kernels."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo import symbols
from octavo.hopper import compiler, driver, program
from octavo.hopper.arrays import Array, contiguous
from octavo.hopper.program import Context, Program
from octavo.hopper.scaled import Scaled
from octavo.symbols import Symbol, apply
from octavo.torch import _private
from octavo.torch.quantized import Quantized, take_apart

DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "u8": torch.uint8,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "i32": torch.int32,
    "i64": torch.int64,
}
_SHAPE = operator.attrgetter("shape")
NAMES = {dtype: name for name, dtype in DTYPES.items()}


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
    """Return the driver's device, less PyTorch's carve-out of SMs, and PyTorch's current stream on it."""
    whole, spare = driver.device(device.index), _private.sm_carveout()
    return driver.leaving(whole, spare) if spare else whole, _private.raw_stream(device.index)


def launch(sequence: Callable[..., None], *arguments: Any) -> None:
    """Do `sequence(context, *arguments)` on the device of the first argument, a tensor or a `Quantized`.

    The sequence gets an `Array` for each tensor, a `Scaled` for each `Quantized`, and symbols for ints and floats, in
    lists too. It runs only when no program that was traced from it fits, so it must do nothing but launch.
    """
    device, leaves = arguments[0].device, list[Any]()
    key = [sequence, device]
    _flatten(arguments, key, leaves)

    def trace(context: Context) -> Program:
        sequence(context, *[_lend(context, argument) for argument in arguments])
        return finish(context, device, [])

    program.run(*locate(device), tuple(key), leaves, trace)


def _flatten(arguments: Iterable[Any], key: list[Any], leaves: list[Any]) -> None:
    for value in arguments:
        # Asking whether something else is a tensor is slow.
        if issubclass(kind := type(value), Quantized):
            key += value.format.key, value.axis, value.rows is None, value.odd
            _flatten(take_apart(value)[0], key, leaves)
        elif kind is list:
            key.append(len(value))
            _flatten(value, key, leaves)
        elif value is None or kind is bool or kind is str:
            key.append(value)
        else:
            key.append(kind if kind is int or kind is float else (value.dtype, value.ndim))
            leaves.append(value)


def _lend(context: Context, value: Any) -> Any:
    if type(value) is list:
        return [_lend(context, member) for member in value]
    if isinstance(value, Quantized):
        parts, rest = take_apart(value)
        return scaled(_lend(context, list(parts)), rest)
    if isinstance(value, Tensor):
        return lend(context.argument(), value)
    return context.argument(value) if type(value) in (int, float) else value


def scaled(parts: Sequence[Any], rest: Any) -> Scaled:
    """`put_together`, for arrays."""
    format, axis, _, rows, odd = rest
    return Scaled._make([*parts, format, axis, rows is not None, odd])


def lend(argument: Symbol, tensor: Tensor, shape: tuple[int, ...] | None = None, packed: bool = False) -> Array:
    """Return a program's argument, which is `tensor` in this call. Its `shape` may be known, and `packed`."""

    def read(function: Callable[[Tensor], Any]) -> tuple[int, ...]:
        numbers = argument.then(function, tuple(function(tensor)))
        return tuple([apply(operator.getitem, numbers, axis) for axis in range(tensor.ndim)])

    array = contiguous(argument.then(Tensor.data_ptr, tensor.data_ptr()), shape or read(_SHAPE), NAMES[tensor.dtype])
    return array if packed else array._replace(strides=read(Tensor.stride))


def empty(context: Context, device: torch.device, shape: Sequence[int], dtype: str) -> Any:
    """Return a tensor that the program allocates."""
    if device.type == "cuda" and context.now(_private.allocates_plainly, device.index):
        strides = contiguous(0, tuple(shape), dtype).strides
        return context.later(
            _private.empty_here(), apply(symbols.row, *shape), apply(symbols.row, *strides), DTYPES[dtype]
        )
    return context.later(functools.partial(torch.empty, dtype=DTYPES[dtype], device=device), *shape)


def finish(context: Context, device: torch.device, returned: Sequence[Any]) -> Program:
    return context.finish(lambda size: empty(context, device, (size,), "e4m3"), Tensor.data_ptr, returned)


def array(tensor: Tensor) -> Array:
    """Return a tensor as it is now, to ask about its layout."""
    return Array(tensor.data_ptr(), tensor.shape, tensor.stride(), NAMES[tensor.dtype])
