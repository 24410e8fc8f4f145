"""How a backend is chosen, and how the Hopper binding runs."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import octavo.jax as oj
from octavo.hopper import program
from octavo.jax import backends, bridge
from tests.jax.support import BF16, uneven

X = np.ones((4, 8), BF16)


def _lowered(platform, function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,))


def test_a_forced_backend_must_exist_and_serve(monkeypatch):
    monkeypatch.setenv("OCTAVO_BACKEND", "triton")
    with pytest.raises(ValueError, match="OCTAVO_BACKEND must be one of"):
        oj.quantize(X)
    monkeypatch.setenv("OCTAVO_BACKEND", " Hopper")
    with pytest.raises(RuntimeError, match="cannot serve this call: the Hopper kernels need an NVIDIA GPU"):
        _lowered("cpu", oj.quantize, X[1:])


def test_a_fall_to_xlas_products_on_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(bridge, "_gpu_refusal", lambda: "it is too old")
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="in place of its kernels: it is too old") as caught:
        for rows in (2, 3):
            _lowered("cuda", oj.quantize, X[:rows, 1:])
    assert len(caught) == 1


def test_a_call_is_traced_and_loaded_once_however_often_it_runs(hopper_target, monkeypatch):
    load, loaded = program.Program.load, []
    monkeypatch.setattr(program.Program, "load", lambda *arguments: loaded.append(1) or load(*arguments))

    def step(_, x):
        return 2 * oj.quantize(x).dequantize()

    result = jax.jit(lambda x: jax.lax.fori_loop(0, 12, step, x))(np.ones((3, 16), BF16))
    assert (np.asarray(result) == 2**12).all() and len(loaded) == len(bridge.devices())


def test_threads_may_share_a_program(hopper_target):
    x, kernel, layer = uneven(8, 16, 32), uneven(32, 16), jax.jit(lambda *inputs: oj.dense(*inputs))
    device = jax.devices(hopper_target.device)[0]

    def run(x):
        return np.asarray(layer(*jax.device_put((x, kernel), device)))

    in_turn = [*map(run, x)]
    with ThreadPoolExecutor(4) as threads:
        np.testing.assert_array_equal([*threads.map(run, x)], in_turn)


@pytest.mark.gpu
def test_kernels_run_on_the_gpu_of_their_arrays():
    if bridge.refusal(["cuda"]) or len(gpus := jax.local_devices(backend="cuda")) < 2:
        pytest.skip("needs two Hopper GPUs")
    inputs = uneven(64, 256), uneven(256, 64)
    first, second = (oj.dense(*jax.device_put(inputs, gpu)) for gpu in gpus[:2])
    assert second.devices() == {gpus[1]}
    np.testing.assert_array_equal(first, second)
