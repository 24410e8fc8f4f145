"""Load and launch kernels through the CUDA driver."""

import ctypes
import functools
import threading
from typing import Any

from octavo.hopper import compiler
from octavo.hopper.kernel import Kernel

_MAP_TYPES = {"e4m3": ("UINT8", 1), "bf16": ("BFLOAT16", 2), "f16": ("FLOAT16", 2), "f32": ("FLOAT32", 4)}
_MAX_ARGUMENT_BYTES = 4096


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver returned {result[0].name}")
    return result[-1]


class _Launcher(threading.local):
    """One thread's launch structures, which are slower to build than to refill."""

    def __init__(self, cuda: Any) -> None:
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        self.config = cuda.CUlaunchConfig()
        self.config.gridDimY = self.config.gridDimZ = self.config.blockDimY = self.config.blockDimZ = 1
        self.config.attrs, self.config.numAttrs = [overlap], 1
        self.arguments = ctypes.create_string_buffer(_MAX_ARGUMENT_BYTES)
        self.pointer = ctypes.c_void_p(ctypes.addressof(self.arguments))
        self.parts = self.config, self.arguments, ctypes.addressof(self.pointer)


class Device:
    """One GPU. Work runs in its primary context, whichever context the calling thread has, and leaves that as it is."""

    def __init__(self, ordinal: int) -> None:
        from cuda.bindings import driver as cuda  # Machines without CUDA import this module too.

        _checked(cuda.cuInit(0))
        handle = _checked(cuda.cuDeviceGet(ordinal))
        count = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        self.sm_count: int = _checked(cuda.cuDeviceGetAttribute(count, handle))
        self._cuda: Any = cuda
        self._context = _checked(cuda.cuDevicePrimaryCtxRetain(handle))
        self._functions: dict[Kernel, Any] = {}
        self._launcher = _Launcher(cuda)
        self._stream = functools.lru_cache(maxsize=256)(cuda.CUstream)
        # Allocators hand out the same addresses step after step, so most maps are found here.
        self.tensor_map = functools.lru_cache(maxsize=8192)(self._encode)

    def _encode(self, pointer: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> bytes:
        """Describe a [z, y, x] array, given the strides of z and y in elements, in boxes of `rows` by 128 bytes."""
        cuda, (kind, size) = self._cuda, _MAP_TYPES[dtype]
        _checked(cuda.cuCtxPushCurrent(self._context))
        try:
            encoded = cuda.cuTensorMapEncodeTiled(
                getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
                3,
                pointer,
                [cuda.cuuint64_t(extent) for extent in reversed(shape)],
                [cuda.cuuint64_t(stride * size) for stride in reversed(strides)],
                [cuda.cuuint32_t(extent) for extent in (128 // size, rows, 1)],
                [cuda.cuuint32_t(1)] * 3,
                cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        finally:
            cuda.cuCtxPopCurrent()
        return ctypes.string_at(_checked(encoded).getPtr(), 128)

    def _load(self, kernel: Kernel) -> Any:
        cuda = self._cuda
        module = _checked(cuda.cuModuleLoadData(compiler.cubin(kernel)))
        function = _checked(cuda.cuModuleGetFunction(module, kernel.name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
        return self._functions.setdefault(kernel, function)

    def launch(self, kernel: Kernel, ctas: int, stream: int, arguments: bytes) -> None:
        """Start `ctas` CTAs; `arguments` is the kernel's `Arguments` struct, less any padding at its end."""
        if not ctas:
            return
        cuda = self._cuda
        config, buffer, address = self._launcher.parts
        config.gridDimX, config.blockDimX, config.sharedMemBytes = ctas, kernel.threads, kernel.shared_bytes
        config.hStream = self._stream(stream)
        buffer.raw = arguments
        _checked(cuda.cuCtxPushCurrent(self._context))
        try:
            function = self._functions.get(kernel) or self._load(kernel)
            _checked(cuda.cuLaunchKernelEx(config, function, address, 0))
        finally:
            cuda.cuCtxPopCurrent()


@functools.cache
def device(ordinal: int) -> Device:
    return Device(ordinal)
