"""Runs the Triton kernels on the CPU, in Triton's interpreter.

TRITON_INTERPRET would turn every kernel in the process into an interpreted one, so the interpreter is entered for one
launch at a time. It truncates conversions and takes BF16 for integers, so PyTorch does that arithmetic here. Unlike a
GPU, it also fails on an access outside the buffers that a call has named, and on a false claim of alignment.
"""

import contextlib
import threading
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as base
from triton.runtime.jit import JITFunction

from octavo.torch.ops.gemm import triton_launch as gemm_launch
from octavo.torch.ops.gemm import triton_operands
from octavo.torch.ops.quantize import triton_launch as quantize_launch
from octavo.torch.triton import devices, groups, launcher
from tests.support.formats import TABLES

_FLOATS = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float8e5: torch.float8_e5m2,
}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# The interpreter builds this table for each operation.
_NUMPY_TYPES = {
    name: base._get_np_dtype(tl.dtype(name)) for name in tl.dtype.SINT_TYPES + tl.dtype.UINT_TYPES + tl.dtype.FP_TYPES
}
_E2M1 = np.concatenate([TABLES["e2m1"], -TABLES["e2m1"]]).astype(np.float32)
_ONE_LAUNCH = threading.Lock()
_builder = base.interpreter_builder


def install(monkeypatch):
    """Let the Triton backend serve CPU tensors, as it would those on an sm_90 GPU."""
    refusal, buffers = devices.refusal, {}

    def address(tensor):
        if tensor is None:
            return 0
        storage = tensor.untyped_storage()
        buffers[storage.data_ptr()] = storage.data_ptr() + storage.nbytes()
        return tensor.data_ptr()

    monkeypatch.setattr(devices, "refusal", lambda device: None if device.type == "cpu" else refusal(device))
    monkeypatch.setattr(devices, "capability", lambda device: 90)
    monkeypatch.setattr(launcher, "launch", lambda kernel, _, *arguments: _launch(buffers, kernel, *arguments))
    for module in (launcher, groups, gemm_launch, triton_operands, quantize_launch):
        monkeypatch.setattr(module, "address", address)


def _launch(buffers, kernel, programs, *arguments):
    assert 0 < programs < 2**31
    spans = np.array(sorted(buffers.items()), np.uint64)
    starts, ends = spans[:, 0], np.maximum.accumulate(spans[:, 1])

    def checked(access, mask_at):
        def call(pointers, *rest):
            # The interpreter splats a scalar condition as integers, which Triton 3.9's own accesses refuse.
            mask = rest[mask_at].data = rest[mask_at].data.astype(bool)
            used = pointers.data[np.broadcast_to(mask, pointers.data.shape)]
            if used.size:
                index, size = np.searchsorted(starts, used.min(), "right") - 1, pointers.get_element_ty().itemsize
                assert index >= 0 and used.max() + size <= ends[index], "an access is out of bounds"
            return access(pointers, *rest)

        return call

    patches = {
        "create_masked_load": checked(_builder.create_masked_load, 0),
        "create_masked_store": checked(_builder.create_masked_store, 1),
        # The overflow checks triple the time, and assert nothing outside debug mode.
        "options": base.InterpreterOptions(sanitize_overflow=False),
        "cast_impl": _cast,
        "create_fp_to_fp": _cast,
        "create_dot": _dot,
        "get_bf16": lambda value: _cast(_builder.get_fp32(value), tl.bfloat16),
    }
    with _ONE_LAUNCH, contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for function in (kernel, tl.max):
            stack.callback(base._patch_lang(function.fn).restore)
        stack.enter_context(mock.patch.multiple(_builder, create=True, **patches))
        stack.enter_context(mock.patch.multiple(tl, multiple_of=_multiple_of, range=_range, dot_scaled=_dot_scaled))
        stack.enter_context(mock.patch.object(JITFunction, "__call__", lambda self, *a, **k: self.fn(*a, **k)))
        stack.enter_context(mock.patch.object(tl.tensor, "__index__", lambda self: self.handle.data.item()))
        stack.enter_context(mock.patch.object(base, "_get_np_dtype", _numpy_type))
        _builder.set_grid_dim(programs, 1, 1)
        values = [*map(_argument, arguments[:-1]), arguments[-1]]
        for program in range(programs):
            _builder.set_grid_idx(program, 0, 0)
            kernel.fn(*values)


def _numpy_type(type):
    return np.dtype(np.uint64) if type.scalar.is_ptr() else _NUMPY_TYPES[type.scalar.name]


def _argument(value):
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_argument, value))
    dtype = tl.float32 if isinstance(value, float) else tl.int64
    return tl.tensor(base.TensorHandle(np.array([value], base._get_np_dtype(dtype)), dtype), dtype)


def _range(*bounds, **_):
    return map(_argument, range(*bounds))


def _multiple_of(value, step):
    assert not (value.handle.data % int(step)).any(), "a pointer is not aligned as the kernel claims"
    return value


def _values(handle):
    dtype = handle.dtype.scalar
    if dtype not in _FLOATS or dtype == tl.float32:
        return handle.data
    return (
        torch.frombuffer(bytearray(handle.data.tobytes()), dtype=_FLOATS[dtype])
        .float()
        .numpy()
        .reshape(handle.data.shape)
    )


def _cast(handle, type, rounding=None):
    dtype, values = type.scalar, _values(handle)
    if dtype not in _FLOATS or dtype == tl.float32:
        return base.TensorHandle(values.astype(base._get_np_dtype(dtype)), dtype)
    values, to = torch.from_numpy(values.astype(np.float32)), _FLOATS[dtype]
    if to.itemsize == 1:
        values = values.clamp(-torch.finfo(to).max, torch.finfo(to).max).masked_fill(values.isnan(), torch.nan)
    return base.TensorHandle(values.to(to).view(_WORDS[to.itemsize]).numpy().view(base._get_np_dtype(dtype)), dtype)


def _dot(a, b, total, *_):
    # In fp32, BLAS would round a row differently in different places of a tile, as no MMA does.
    return base.TensorHandle((_values(a).astype(np.float64) @ _values(b) + total.data).astype(np.float32), tl.float32)


def _dot_scaled(a, a_scales, a_element, b, b_scales, b_element, total):
    def dequantize(values, scales, element):
        if element == "e2m1":
            values = _E2M1[np.stack([values & 15, values >> 4], -1)].reshape(len(values), -1)
        factors, length = _values(scales.handle), 16
        if scales.dtype == tl.uint8:
            factors, length = np.where(factors == 255, np.nan, 2.0 ** (factors - 127.0)).astype(np.float32), 32
        return values * factors.repeat(length, 1)

    left, right = (
        dequantize(_values(a.handle), a_scales, a_element),
        dequantize(_values(b.handle).T, b_scales, b_element),
    )
    return tl.tensor(base.TensorHandle(left @ right.T + total.handle.data, tl.float32), total.type)
