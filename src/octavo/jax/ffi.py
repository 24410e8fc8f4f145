"""A handler of XLA's foreign function interface, made with ctypes so that nothing is compiled.

The structs follow `xla/ffi/api/c_api.h`, which jaxlib ships. Later versions of it only add fields at their ends.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

import jax

DTYPES = {"int32": 4, "uint8": 6, "uint32": 8, "float16": 10, "float32": 11, "bfloat16": 16}
_VERSION = 0, 3
_METADATA, _STRING, _INSTANTIATE, _INVALID_ARGUMENT = 1, 4, 0, 3
# XLA keeps only the addresses of handlers.
_HANDLERS: list[Any] = []


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": [*fields.items()]})


def _sized(**fields: Any) -> Any:
    return _struct(size=c_size_t, extension=c_void_p, **fields)


_Version = _sized(major=c_int, minor=c_int)
_Metadata = _struct(size=c_size_t, version=_Version, traits=c_uint32)
_Extension = _struct(size=c_size_t, type=c_int, next=c_void_p, metadata=POINTER(_Metadata))
_Span = _struct(start=c_void_p, length=c_size_t)
_Buffer = _sized(dtype=c_int, address=c_size_t, rank=c_int64, shape=POINTER(c_int64))
_Buffers = _sized(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _sized(count=c_int64, types=POINTER(c_int), names=c_void_p, items=POINTER(POINTER(_Span)))
_Error = _sized(message=c_char_p, code=c_int)
_Stream, _Ordinal = _sized(context=c_void_p, value=c_size_t), _sized(context=c_void_p, value=c_int)
_Allocation = _sized(context=c_void_p, bytes=c_size_t, alignment=c_size_t, address=c_size_t)
_Release = _sized(context=c_void_p, bytes=c_size_t, address=c_size_t)
# Only those that may wait give up the GIL.
_Function, _Waiting = ctypes.PYFUNCTYPE(c_void_p, c_void_p), ctypes.CFUNCTYPE(c_void_p, c_void_p)
_Api = _sized(
    version=_Version, internal=c_void_p, error=_Function, first_gap=c_void_p * 3, stream=_Function,
    second_gap=c_void_p * 4, allocate=_Waiting, free=_Waiting, third_gap=c_void_p * 6, ordinal=_Function,
)  # fmt: skip
Frame = _sized(api=POINTER(_Api), context=c_void_p, stage=c_int, inputs=_Buffers, results=_Buffers, named=_Attributes)


def register(name: str, platform: str, load: Callable[[bytes, Any], Callable[[Any], None] | None]) -> None:
    """Serve the calls of `name`, whose one attribute is a string. `load` of that and a `Frame` returns what runs it.

    XLA asks once when it compiles or loads a program, where nothing is run, and then at each call.
    """

    @ctypes.CFUNCTYPE(c_void_p, POINTER(Frame))
    def handle(pointer: Any) -> int | None:
        frame = pointer[0]
        try:
            if frame.extension and (extension := _Extension.from_address(frame.extension)).type == _METADATA:
                extension.metadata[0].version = _Version(ctypes.sizeof(_Version), None, *_VERSION)
                extension.metadata[0].traits = 0
                return None
            named = frame.named
            if named.count != 1 or named.types[0] != _STRING:
                raise ValueError(f"a call of {name} must have one attribute, a string")
            text = named.items[0][0]
            run = load(ctypes.string_at(text.start, text.length), frame)
            if frame.stage != _INSTANTIATE:
                assert run is not None
                run(frame)
        # ctypes would print the exception and go on, with the results unwritten.
        except BaseException as error:
            message = f"{type(error).__name__}: {error}".encode(errors="replace")
            return frame.api[0].error(ctypes.byref(_Error(ctypes.sizeof(_Error), None, message, _INVALID_ARGUMENT)))
        return None

    _HANDLERS.append(handle)
    jax.ffi.register_ffi_target(name, dict.fromkeys(("instantiate", "execute"), jax.ffi.pycapsule(handle)), platform)


def buffers(frame: Any) -> tuple[list[int], list[tuple[int, list[int]]]]:
    """Return the addresses of the inputs and then the results, and the code of each one's dtype with its shape."""
    found = [each[0] for side in (frame.inputs, frame.results) for each in side.items[: side.count]]
    return [each.address for each in found], [(each.dtype, each.shape[: each.rank]) for each in found]


def place(frame: Any) -> tuple[int, int]:
    """Return the GPU's ordinal, and XLA's stream on it."""
    api, context = frame.api[0], frame.context
    ordinal, stream = _Ordinal(ctypes.sizeof(_Ordinal), None, context), _Stream(ctypes.sizeof(_Stream), None, context)
    if api.ordinal(ctypes.byref(ordinal)) or api.stream(ctypes.byref(stream)):
        raise RuntimeError("XLA gave no stream for this call")
    return ordinal.value, stream.value


@contextlib.contextmanager
def borrowed(frame: Any, size: int) -> Iterator[int]:
    """Yield the address of GPU memory from XLA's allocator, which reuses it only in the order of the stream."""
    api, asked = frame.api[0], _Allocation(ctypes.sizeof(_Allocation), None, frame.context, size, 16)
    if api.allocate(ctypes.byref(asked)):
        raise MemoryError(f"XLA has no {size} bytes for the kernels' scratch memory")
    try:
        yield asked.address
    finally:
        api.free(ctypes.byref(_Release(ctypes.sizeof(_Release), None, frame.context, size, asked.address)))
