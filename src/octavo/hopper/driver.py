"""Load and launch kernels through the CUDA driver."""

import contextlib
import copy
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from octavo.hopper import compiler
from octavo.hopper.kernel import Kernel

_MAP_TYPES = {"bf16": ("BFLOAT16", 2), "f16": ("FLOAT16", 2), "f32": ("FLOAT32", 4)}
# A tensor map's extents, strides, box and steps within the box, each from the innermost axis out.
_GEOMETRY = struct.Struct("3Q 2Q 3I 3I")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


def version() -> tuple[int, int]:
    """Return the newest release of CUDA that the driver supports."""
    from cuda.bindings import driver as cuda  # Machines without CUDA import this module too.

    number = _checked(cuda.cuDriverGetVersion())
    return number // 1000, number % 1000 // 10


def conflict() -> str | None:
    """Return why the driver cannot load what NVRTC compiles, or None. Machine code loads across minor releases."""
    nvrtc, (major, minor) = compiler.version(), version()
    if nvrtc[0] <= major:
        return None
    return (
        f"NVRTC {nvrtc[0]}.{nvrtc[1]} compiles kernels that this driver, for CUDA {major}.{minor}, cannot load; "
        f"update the NVIDIA driver, or pip install 'cuda-bindings[all]=={major}.*'"
    )


class Device:
    """One GPU. Work runs in its primary context, whichever context the calling thread has, and leaves that as it is."""

    spare_sms = 0
    """Those that GEMMs leave to other streams."""

    def __init__(self, ordinal: int) -> None:
        from cuda.bindings import driver as cuda  # Machines without CUDA import this module too.

        if reason := conflict():
            raise RuntimeError(reason)
        _checked(cuda.cuInit(0))
        handle = _checked(cuda.cuDeviceGet(ordinal))
        count = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.sm_count: int = _checked(cuda.cuDeviceGetAttribute(count, handle))
        self._cuda: Any = cuda
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[Kernel, Any] = {}
        # The collector may drop a graph during a user's capture, which destroying it would spoil.
        self._dropped: list[Any] = []
        # The bindings take ten times as long to convert this function's arguments as the driver does to run it.
        encode = _checked(cuda.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)[:2])
        self._encode = ctypes.PYFUNCTYPE(ctypes.c_int)(int(encode))

    def __enter__(self) -> None:
        _checked(self._cuda.cuCtxPushCurrent(self._context))

    def __exit__(self, *_: object) -> None:
        self._cuda.cuCtxPopCurrent()

    def encoder(self, dtype: str, memory: memoryview) -> Callable[..., None]:
        """Return a function that writes a `TensorMap`, given its numbers, at the start of `memory`."""
        cuda, encode, (name, size) = self._cuda, self._encode, _MAP_TYPES.get(dtype, ("UINT8", 1))
        geometry, base, pack, width = (ctypes.c_uint64 * 8)(), ctypes.c_void_p(), _GEOMETRY.pack_into, 128 // size
        arguments = (
            ctypes.byref(ctypes.c_char.from_buffer(memory)),
            int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")),
            3,
            base,
            *[ctypes.byref(geometry, offset) for offset in (0, 24, 40, 52)],
            int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )

        def write(pointer: int, z: int, y: int, x: int, z_stride: int, y_stride: int, rows: int) -> None:
            pack(geometry, 0, x, y, z, y_stride, z_stride, width, rows, 1, 1, 1, 1)
            base.value = pointer
            if error := encode(*arguments):
                _checked((cuda.CUresult(error),))

        return write

    def _load(self, kernel: Kernel) -> Any:
        cuda, cubin = self._cuda, compiler.cubin(kernel)
        with self:
            module = _checked(cuda.cuModuleLoadData(cubin))
            function = _checked(cuda.cuModuleGetFunction(module, kernel.name.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
        return self._functions.setdefault(kernel, function)

    def launcher(self, kernel: Kernel, arguments: memoryview) -> Callable[[int, int], None]:
        """Return a function of a count of CTAs and a stream, which launches with what `arguments` then holds."""
        cuda, function = self._cuda, self._functions.get(kernel) or self._load(kernel)
        # Each kernel may start while the one before it drains: see `follow_previous_kernel`.
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = cuda.CUlaunchConfig()
        config.blockDimX, config.sharedMemBytes = kernel.threads, kernel.shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.attrs, config.numAttrs = [overlap], 1
        # The driver reads the struct through an array of pointers.
        pointers = ctypes.pointer(ctypes.c_char.from_buffer(arguments))
        start, current = cuda.cuLaunchKernelEx, None

        def launch(ctas: int, stream: int) -> None:
            nonlocal current
            if stream != current:
                config.hStream, current = cuda.CUstream(stream), stream
            config.gridDimX = ctas
            if (result := start(config, function, ctypes.addressof(pointers), 0))[0]:
                _checked(result)

        return launch

    def captures(self, stream: int) -> bool:
        return bool(_checked(self._cuda.cuStreamIsCapturing(_stream(self._cuda.CUstream, stream))))

    def graph(self, launches: Sequence[tuple[Kernel, memoryview, int]]) -> Callable[[int], bool] | None:
        """Return a function that makes these launches on a stream, with the arguments that they hold now.

        It returns False, having done nothing, on a stream that is being captured. There is none if memory is short.
        """
        cuda, starts = self._cuda, [(self.launcher(kernel, arguments), ctas) for kernel, arguments, ctas in launches]
        with contextlib.suppress(IndexError):  # Another thread may take the last.
            while True:
                cuda.cuGraphExecDestroy(self._dropped.pop())
        side = _checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        _checked(cuda.cuStreamBeginCapture(side, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for start, ctas in starts:
                start(ctas, int(side))
        finally:
            ended = cuda.cuStreamEndCapture(side)
            cuda.cuStreamDestroy(side)
        error, ready = cuda.cuGraphInstantiate(_checked(ended), 0)
        cuda.cuGraphDestroy(ended[1])
        if error:
            return None

        def replay(stream: int) -> bool:
            if self.captures(stream):
                return False
            _checked(cuda.cuGraphLaunch(ready, _stream(cuda.CUstream, stream)))
            return True

        weakref.finalize(replay, self._dropped.append, ready).atexit = False
        return replay


@functools.lru_cache(maxsize=64)
def _stream(kind: Any, handle: int) -> Any:
    return kind(handle)


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal)


@functools.cache
def leaving(whole: Device, spare_sms: int) -> Device:
    """Return the same GPU, with the same kernels loaded, for GEMMs that leave some SMs free."""
    shared = copy.copy(whole)
    shared.spare_sms = spare_sms
    return shared
