"""Runs the Hopper kernels from XLA, as calls of one target whose attribute spells a launch sequence and its arrays.

So a program holds nothing of the process that made it. Whichever process loads it traces the sequence, with its
addresses as symbols. A call then only reads the addresses and launches. Scratch memory is one more result.
Where that falls short, as under symbolic shapes or in a later release, it comes from XLA's allocator.

XLA keeps the call out of its CUDA graphs, and makes it on the thread that feeds the stream. Each kernel waits for all
earlier work on that stream before it touches memory, so it may follow any of XLA's own.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from octavo.hopper import compiler, driver
from octavo.hopper.arrays import contiguous
from octavo.hopper.program import ALLOCATED, Context, Program
from octavo.jax import _private, ffi, spelling
from octavo.limits import MAX_DIMENSION

TARGET = "octavo_launch"
NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "uint8": "u8", "int32": "i32", "uint32": "i32"}
DTYPES: dict[Any, Any] = {NAMES[name]: jnp.dtype(name) for name in ("bfloat16", "float16", "float32")}
# XLA aligns every buffer at least so, and a sequence's choices depend on no higher bits.
_ALIGNMENT = 16
# No Hopper has more, so scratch memory that suffices for these does for any.
_MOST_SMS = 132
_SCRATCH_ROW = 512
_KERNEL = re.compile(r"\w+ [\w<>, :]+", re.ASCII)


def refusal(platforms: Sequence[str], here: bool = True) -> str | None:
    """Return why the Hopper kernels cannot run on these platforms, `here` or in any process, or None if they can."""
    if list(platforms) != ["cuda"]:
        return f"the Hopper kernels need an NVIDIA GPU, and this is compiled for {' and '.join(platforms)}"
    return _gpu_refusal() if here else None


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
    if reason := _gpu_refusal():
        raise RuntimeError(reason)
    return [driver.device(gpu.local_hardware_id) for gpu in jax.local_devices(backend="cuda")]


def locate(frame: Any) -> tuple[driver.Device, int]:
    """Return the driver's device and XLA's stream for a call."""
    ordinal, stream = ffi.place(frame)
    return driver.device(ordinal), stream


def launch(sequence: Callable[[Context, Any, Any], None], inputs: Any, results: Any) -> Any:
    """Return arrays like the pytree `results`, filled by `sequence(context, inputs, results)`.

    The sequence is a `spelling.known` function, or a partial one. It gets both pytrees with contiguous raw arrays for
    leaves, and must do nothing but launch.
    """
    described, (wanted, tree) = (sequence, *spelling.types((inputs, results))), jax.tree.flatten(results)
    given, sizes = jax.tree.leaves(inputs), list[Any]()
    text = spelling.write(described, sizes)
    if sizes:
        # The shape of an empty operand tells their values.
        given.append(jnp.zeros((0, *sizes), jnp.uint8))
    rows = 0 if sizes else _trace(_MOST_SMS, *described)[1]
    scratch = [jax.ShapeDtypeStruct((rows, _SCRATCH_ROW), jnp.uint8)] if rows else []
    _private.allow_export(TARGET)
    filled = jax.ffi.ffi_call(TARGET, wanted + scratch)(*given, plan=text)
    return jax.tree.unflatten(tree, filled[: len(wanted)])


def _trace(sm_count: int, sequence: Any, inputs: Any, results: Any) -> tuple[Program, int]:
    """Return the program, whose arguments are the addresses of the leaves and any scratch, and the rows of that."""
    context, sizes = Context(sm_count), [0]
    read = jax.tree.map(lambda x: contiguous(context.argument(ALLOCATED), x.shape, NAMES[x.dtype.name]), inputs)
    filled = jax.tree.map(lambda x: context.result(context.argument(), int, x.shape, NAMES[x.dtype.name]), results)
    sequence(context, read, filled)
    for each in context.launches:
        # These go into source code, and may hold words from a user's file.
        if not _KERNEL.fullmatch(f"{each.kernel.name} {each.kernel.type}"):
            raise ValueError(f"Octavo has no kernel {each.kernel.type!r}")

    def allocate(size: int) -> Any:
        sizes.append(size)
        return context.argument()

    # Making a graph, like loading a kernel, may wait for the GPU.
    context.replayed = False
    return context.finish(allocate, int, []), sizes[-1] // _SCRATCH_ROW


def serve(text: bytes, frame: Any) -> Callable[[Any], None] | None:
    """Return the function that runs a call, or None if it has symbolic sizes whose values XLA has yet to tell."""
    if not spelling.has_sizes(text):
        return load(text, ())
    count = frame.inputs.count
    return load(text, tuple(ffi.buffers(frame)[1][count - 1][1][1:])) if count else None


@functools.cache
def load(text: bytes, sizes: tuple[int, ...]) -> Callable[[Any], None]:
    if max(sizes, default=0) > MAX_DIMENSION:
        raise ValueError(f"each symbolic size must be at most {MAX_DIMENSION}, got {max(sizes)}")
    (sequence, *sides), gpus = spelling.read(text, sizes), devices()
    program, rows = _trace(gpus[0].sm_count, sequence, *sides)
    expected = [(ffi.DTYPES[x.dtype.name], list(x.shape)) for x in jax.tree.leaves(sides)]
    # That of the sizes is no argument of the program.
    spare = len(jax.tree.leaves(sides[0])) if sizes else None
    # Loading may wait for the GPU, which in a running program may be waiting for another's collective.
    for gpu in gpus:
        program.load(gpu)

    def start(frame: Any, pointers: list[int]) -> None:
        if math.gcd(*pointers) % _ALIGNMENT or program(*locate(frame), pointers) is None:
            raise RuntimeError(f"the Hopper kernels need buffers aligned to {_ALIGNMENT} bytes, got {pointers}")

    def run(frame: Any) -> None:
        (pointers, types), count = ffi.buffers(frame), len(expected)
        if spare is not None:
            del pointers[spare], types[spare]
        if types[:count] != expected:
            raise ValueError("the arrays of a call in this program are not those of Octavo's plan for it")
        if not rows or (len(types) > count and math.prod(types[count][1]) >= rows * _SCRATCH_ROW):
            return start(frame, pointers[: count + bool(rows)])
        with ffi.borrowed(frame, rows * _SCRATCH_ROW) as scratch:
            return start(frame, [*pointers[:count], scratch])

    return run


ffi.register(TARGET, "CUDA", serve)
