"""Lends XLA's buffers and streams to the Hopper kernels, through `buffer_callback`.

A launch sequence is traced when it is lowered, with its addresses as symbols. Its scratch memory is one more result of
the callback, which at run time only reads addresses and calls the program.

XLA keeps the callback out of its CUDA graphs, and runs it on the thread that feeds the stream. Each kernel waits for
all earlier work on that stream before it touches memory, so it may follow any of XLA's own.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from octavo.hopper import compiler, driver
from octavo.hopper.arrays import contiguous
from octavo.hopper.program import ALLOCATED, Context
from octavo.jax._private import buffer_callback

NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "uint8": "u8", "int32": "i32", "uint32": "i32"}
DTYPES: dict[Any, Any] = {NAMES[name]: jnp.dtype(name) for name in ("bfloat16", "float16", "float32")}
# XLA aligns every buffer at least so, and a sequence's choices depend on no higher bits.
_ALIGNMENT = 16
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

    The sequence gets both pytrees with contiguous raw arrays for leaves. It must do nothing but launch.
    """
    (given, input_tree), (wanted, result_tree) = jax.tree.flatten(inputs), jax.tree.flatten(results)
    gpus, workspace = devices(), []
    context = Context(gpus[0].sm_count)
    read = [contiguous(context.argument(ALLOCATED), leaf.shape, NAMES[leaf.dtype.name]) for leaf in given]
    filled = [context.result(context.argument(), int, leaf.shape, NAMES[leaf.dtype.name]) for leaf in wanted]
    sequence(context, jax.tree.unflatten(input_tree, read), jax.tree.unflatten(result_tree, filled))

    def allocate(size: int) -> Any:
        workspace.append(jax.ShapeDtypeStruct((size // 512, 512), jnp.uint8))
        return context.argument()

    # Making a graph, like loading a kernel, may wait for the GPU.
    context.replayed = False
    program = context.finish(allocate, int, [])
    # Loading may wait for the GPU, which in a running program may be waiting for another's collective.
    for gpu in gpus:
        program.load(gpu)

    def callback(execution: Any, filled: list[Any], *read: Any) -> None:
        pointers = [*map(_address, (*read, *filled))]
        if math.gcd(*pointers) % _ALIGNMENT or program(*locate(execution, read[0]), pointers) is None:
            raise RuntimeError(f"the Hopper kernels need buffers aligned to {_ALIGNMENT} bytes, got {pointers}")

    return jax.tree.unflatten(result_tree, buffer_callback(callback, [*wanted, *workspace])(*given)[: len(wanted)])


def _address(buffer: Any) -> int:
    # Unlike the array interfaces, DLPack takes every dtype on every platform, so no buffer needs a bitcast.
    capsule = buffer.__dlpack__()
    return _capsule_pointer(capsule, b"dltensor")[0]
