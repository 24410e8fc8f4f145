"""How a backend is chosen, and what the Hopper binding asks of XLA."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo.hopper import replay
from octavo.jax import backends, bridge
from tests.jax.support import BF16, FP32, ints, uneven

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


def test_a_fall_to_the_reference_on_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(bridge, "_gpu_refusal", lambda: "it is too old")
    backends._warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="slow reference backend on a GPU: it is too old") as caught:
        for rows in (2, 3):
            _lowered("cuda", oj.quantize, X[:rows, 1:])
    assert len(caught) == 1


def test_a_call_at_known_addresses_repeats_its_launches(hopper_target, monkeypatch):
    record, recorded = replay.record, []
    monkeypatch.setattr(replay, "record", lambda *arguments: recorded.append(1) or record(*arguments))

    def step(_, x):
        return 2 * oj.quantize(x).dequantize()

    result = jax.jit(lambda x: jax.lax.fori_loop(0, 12, step, x))(np.ones((3, 16), BF16))
    assert (np.asarray(result) == 2**12).all() and 1 <= len(recorded) <= 2


@pytest.mark.parametrize("master", [BF16, pytest.param(FP32, marks=pytest.mark.slow)])
def test_a_step_is_two_callbacks_and_copies_no_kernel(hopper_target, master):
    def step(x, ids, weights, gate_up, down, dy):
        y, pull = jax.vjp(lambda x, *others: oj.moe(x, ids, *others), x, weights, gate_up, down)
        return y, pull(dy)

    x, kernels = uneven(256, 384), (uneven(2, 384, 256, dtype=master), uneven(2, 128, 384, dtype=master))
    program = jax.jit(step).lower(x, ints([[0, 1]] * 256), jnp.ones((256, 2)), *kernels, x).compile().as_text()
    operations = re.findall(r" = \w+\[[\d,]*\b384\b[\d,]*\]\S* ([\w-]+)\(", program)
    assert program.count(" custom-call(") == 2
    assert "parameter" in operations and set(operations) <= {"parameter", "get-tuple-element", "bitcast"}
