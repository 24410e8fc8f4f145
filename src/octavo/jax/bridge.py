"""Lends XLA's buffers and streams to the Hopper kernels, through `buffer_callback`.

A dry run of the launch sequence, when it is lowered, gives the size of its scratch memory, which is one more result of
the callback. At run time the callback only reads addresses, and repeats the launches that it recorded for them.

XLA keeps the callback out of its CUDA graphs, and runs it on the thread that feeds the stream. Each kernel waits for
all earlier work on that stream before it touches memory, so it may follow any of XLA's own.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental.buffer_callback import buffer_callback

from octavo.hopper import compiler, driver, replay
from octavo.hopper.arrays import Array, Context, contiguous
from octavo.hopper.driver import Launch

_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "uint8": "u8", "int32": "i32", "uint32": "i32"}
# XLA aligns every buffer at least so, and a sequence's choices depend on no higher bits.
_ALIGNMENT = 16
_SOME_ADDRESS = 1 << 40
# Allocators repeat their addresses, but one call may serve each layer of a model and each turn of a loop.
_RECORDINGS = 1024
# A prototype of our own, since other libraries change the types of the shared one.
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def refusal(platforms: Sequence[str]) -> str | None:
    """Return why the Hopper kernels cannot run on these platforms, or None if they can."""
    if list(platforms) != ["cuda"]:
        return f"the Hopper kernels need an NVIDIA GPU, and this is compiled for {' and '.join(platforms)}"
    return _gpu_refusal()


@functools.cache
def _gpu_refusal() -> str | None:
    try:
        gpus = jax.local_devices(backend="cuda")
    except RuntimeError as error:
        return f"the Hopper kernels need a GPU in this process: {error}"
    for gpu in gpus:
        if gpu.compute_capability != "9.0":
            return f"the Hopper kernels need compute capability 9.0, and {gpu.device_kind} has another"
    try:
        compiler.version()
    except (ImportError, RuntimeError) as error:
        return f"the Hopper kernels need the packages cuda-bindings and nvidia-cuda-nvrtc: {error}"
    return None


def devices() -> list[driver.Device]:
    """Return the driver's device for each GPU of this process."""
    return [driver.device(gpu.local_hardware_id) for gpu in jax.local_devices(backend="cuda")]


def locate(execution: Any, buffer: Any) -> tuple[driver.Device, int]:
    """Return the driver's device and XLA's stream, from a callback's context and one of its buffers."""
    return driver.device(buffer.__dlpack_device__()[1]), execution.stream


def launch(sequence: Callable[[Context, Any, Any], None], inputs: Any, results: Any) -> Any:
    """Return arrays like the pytree `results`, filled by `sequence(context, inputs, results)`.

    The sequence gets both pytrees with contiguous raw arrays for leaves. It must do nothing but allocate and launch.
    """
    (given, input_tree), (wanted, result_tree) = jax.tree.flatten(inputs), jax.tree.flatten(results)
    types = [(leaf.shape, _NAMES[leaf.dtype.name]) for leaf in (*given, *wanted)]
    count = len(given)

    def at(pointers: Sequence[int]) -> Callable[[Context], None]:
        arrays = [contiguous(pointer, *each) for pointer, each in zip(pointers, types, strict=False)]
        return lambda context: sequence(
            context, jax.tree.unflatten(input_tree, arrays[:count]), jax.tree.unflatten(result_tree, arrays[count:])
        )

    scratch, size = _rehearse(at([_SOME_ADDRESS] * len(types)))

    @functools.lru_cache(maxsize=_RECORDINGS)
    def recording(device: driver.Device, stream: int, pointers: tuple[int, ...]) -> Callable[[], None]:
        if any(pointer % _ALIGNMENT for pointer in pointers):
            raise RuntimeError(f"the Hopper kernels need buffers aligned to {_ALIGNMENT} bytes, got {pointers}")
        launches = replay.record(Context(device, stream, _nowhere), at(pointers), scratch, pointers[-1])
        return device.bind(launches, stream)

    def callback(execution: Any, filled: list[Any], *read: Any) -> None:
        recording(*locate(execution, read[0]), tuple(map(_address, (*read, *filled))))()

    workspace = [empty((size // 512, 512), jnp.uint8)] if size else []
    return jax.tree.unflatten(result_tree, buffer_callback(callback, [*wanted, *workspace])(*given)[: len(wanted)])


def empty(shape: Sequence[int], dtype: Any) -> Any:
    """Describe one of `launch`'s results. Without a dtype there is none."""
    return None if dtype is None else jax.ShapeDtypeStruct(tuple(shape), dtype)


def stack(array: Array, ndim: int = 3) -> Array:
    """Return an array of `ndim` dimensions, or of one fewer as a stack of one."""
    return array if len(array.shape) == ndim else array.view((1, *array.shape), (0, *array.strides))


def _address(buffer: Any) -> int:
    # Unlike the array interfaces, DLPack takes every dtype on every platform, so no buffer needs a bitcast.
    capsule = buffer.__dlpack__()
    return _capsule_pointer(capsule, b"dltensor")[0]


def _nowhere(shape: tuple[int, ...], dtype: str) -> Array:
    return contiguous(_SOME_ADDRESS, shape, dtype)


class _Understudy:
    """Stands in for a device in a dry run, whose addresses the driver must not see."""

    def __init__(self, device: driver.Device) -> None:
        self.sm_count = device.sm_count

    def tensor_map(self, *_: Any) -> bytes:
        return b""


def _rehearse(sequence: Callable[[Context], None]) -> tuple[list[replay.Buffer], int]:
    """Return the sequence's scratch buffers and the size of their workspace, and load its kernels."""
    launches: list[Launch] = []
    gpus = devices()
    layout = replay.survey(Context(cast(driver.Device, _Understudy(gpus[0])), 0, _nowhere, launches), sequence)
    # Loading may wait for the GPU, which in a running program may be waiting for another's collective.
    for gpu in gpus:
        gpu.bind(launches, 0)
    return layout
