"""JAX's settings for all its tests, and the targets that its conformance tests run on."""

import os

import jax
import pytest

from tests.jax.support import Target

# Test processes share a GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_num_cpu_devices", 8)
# Compiling takes most of these tests' time.
jax.config.update("jax_disable_most_optimizations", not os.environ.get("OCTAVO_TEST_OPTIMIZED"))

REFERENCE = pytest.param(Target("reference", "cpu"), id="reference-cpu")
REFERENCE_GPU = pytest.param(Target("reference", "cuda"), id="reference-cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[REFERENCE])
def target(request, monkeypatch):
    """Each backend, forced, with a default device that it runs on."""
    target = request.param
    monkeypatch.setenv("OCTAVO_BACKEND", target.backend)
    with jax.default_device(jax.devices(target.device)[0]):
        yield target
