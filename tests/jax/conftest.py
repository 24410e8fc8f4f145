"""JAX's settings for all its tests, and the targets that its conformance tests run on."""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import pytest

from octavo.hopper import descriptors, program
from octavo.jax import bridge, ffi
from octavo.jax.ops.gemm import reference
from octavo.symbols import traced
from octavo.torch import bridge as torch_bridge
from tests.jax.emulated import Emulated, stand_in
from tests.jax.support import Target

# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
# Compiling takes most of these tests' time.
if not os.environ.get("OCTAVO_TEST_OPTIMIZED"):
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # The second flag halves it on a CPU, and later versions have no such flag.
    flags = "--xla_gpu_autotune_level=0" + " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
    os.environ.setdefault("XLA_FLAGS", flags)

REFERENCE = pytest.param(Target("reference", "cpu"), id="reference-cpu")
EMULATED = pytest.param(Target("hopper", "cpu"), id="hopper-emulated")
REFERENCE_GPU = pytest.param(Target("reference", "cuda"), id="reference-cuda", marks=pytest.mark.gpu)
XLA = pytest.param(Target("xla", "cpu"), id="xla-cpu")
XLA_GPU = pytest.param(Target("xla", "cuda"), id="xla-cuda", marks=pytest.mark.gpu)
HOPPER = pytest.param(Target("hopper", "cuda"), id="hopper-cuda", marks=pytest.mark.gpu)


def _select(target, monkeypatch):
    if target == ("hopper", "cuda") and bridge.refusal(["cuda"]):
        pytest.skip(bridge.refusal(["cuda"]))
    if target == ("hopper", "cpu"):
        stand_in(Emulated(), monkeypatch.setattr)
    # A program is traced for the SMs of the device that loads it.
    bridge.load.cache_clear()
    monkeypatch.setenv("OCTAVO_BACKEND", target.backend)
    with jax.default_device(jax.devices(target.device)[0]):
        yield target


@pytest.fixture(params=[REFERENCE, EMULATED, REFERENCE_GPU, HOPPER])
def target(request, monkeypatch):
    """Each backend, forced, with a default device that it runs on."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=[XLA, XLA_GPU])
def xla_target(request, monkeypatch):
    """`target`, for the products that GPUs other than Hopper get. Their other ops are the reference's."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=[EMULATED, HOPPER])
def hopper_target(request, monkeypatch):
    """`target`, for tests of the Hopper backend alone."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture(params=[pytest.param(*EMULATED.values, id=EMULATED.id, marks=pytest.mark.slow), HOPPER])
def slow_hopper_target(request, monkeypatch):
    """`hopper_target`, for tests that are slow only on the emulator."""
    yield from _select(request.param, monkeypatch)


@pytest.fixture
def no_fp32_products(monkeypatch):
    product = reference._product
    monkeypatch.setattr(reference, "_product", lambda *operands: product(*operands) * jnp.nan)


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def dirty(monkeypatch):
    """Gives the kernels buffers of NaN, with a band behind each. A write to any band spoils all their results."""
    ffi_call, real, band = jax.ffi.ffi_call, ffi.buffers, 4096

    def junk(size, dtype):
        return jnp.full(size, 255 if dtype == jnp.uint8 else jnp.nan, dtype)

    def call(name, results, *given, plan):
        buffers = [junk(result.size + band, result.dtype) for result in results]
        aliases = {len(given) + i: i for i in range(len(buffers))}
        shapes = [jnp.zeros((0, *result.shape), result.dtype) for result in results]
        filled = ffi_call(name, buffers, input_output_aliases=aliases)(*given, *buffers, *shapes, plan=plan)
        intact = jnp.stack([jnp.array_equal(x[-band:], junk(band, x.dtype), equal_nan=True) for x in filled]).all()
        spoilt = [jnp.where(intact, x[:-band], junk((), x.dtype)) for x in filled]
        return [x.reshape(result.shape) for x, result in zip(spoilt, results, strict=True)]

    def as_planned(frame):
        (pointers, types), count = real(frame), frame.results.count
        results = [(dtype, shape[1:]) for dtype, shape in types[-2 * count : -count]]
        return pointers[: -2 * count], types[: -3 * count] + results

    monkeypatch.setattr(jax.ffi, "ffi_call", lambda *arguments: functools.partial(call, *arguments))
    monkeypatch.setattr(ffi, "buffers", as_planned)


class Recorder(contextlib.nullcontext):
    """An H100 that runs nothing, so that the benchmark's shapes cost no time and touch no memory."""

    sm_count, spare_sms = 132, 0

    def __init__(self):
        super().__init__()
        self.launches, self.operands = [], []

    def launcher(self, *_):
        return lambda *_: None

    encoder = launcher

    def of(self, run):
        """Return the kernels and grids of a run, and how its GEMMs' operands and their scales lie in memory."""
        self.launches, self.operands = [], []
        program.variants.cache_clear()
        run()
        return self.launches, self.operands


def _layout(array):
    return [(*map(traced, axis),) for axis in zip(array.shape, array.strides, strict=True) if traced(axis[0]) > 1]


@pytest.fixture
def recorder(monkeypatch):
    device, describe = Recorder(), descriptors.operand
    launch = program.Context.launch

    def noted(operand, *others):
        device.operands.append((_layout(operand.data), _layout(operand.scales), [*map(traced, others)]))
        return describe(operand, *others)

    def launched(context, kernel, ctas, *others, **options):
        device.launches.append((kernel.type, traced(ctas)))
        launch(context, kernel, ctas, *others, **options)

    monkeypatch.setattr(program.Context, "launch", launched)
    monkeypatch.setattr(descriptors, "operand", noted)
    stand_in(device, monkeypatch.setattr)
    monkeypatch.setattr(torch_bridge, "refusal", lambda where: None)
    monkeypatch.setattr(torch_bridge, "locate", lambda where: (device, 0))
    monkeypatch.setenv("OCTAVO_BACKEND", "hopper")
    with jax.default_device(jax.devices("cpu")[0]):
        yield device
    program.variants.cache_clear()
