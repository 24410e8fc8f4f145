import warnings

import pytest
import torch

import octavo.torch as ot
from octavo import Format, Recipe
from octavo.torch import backends, bridge

CUDA = torch.device("cuda", 0)


def test_hopper_serves_the_default_formats_where_it_runs(monkeypatch):
    monkeypatch.setattr(bridge, "refusal", lambda device: None)
    assert backends.explain(Recipe(fast_accumulation=True, batch_invariant=True), CUDA)[0] == "hopper"
    backend, why = backends.explain(Recipe(wgrad=("fp8_block", "fp8_block")), CUDA)
    assert backend == "reference" and "formats" in why
    assert backends.explain(None, CUDA)[0] == "torch"


X = torch.ones(4, 32)
FP32_TILE = Format(block=(128, 128), scale="fp32")


@pytest.mark.parametrize(
    "call",
    [
        lambda: ot.quantize(X, FP32_TILE),
        lambda: ot.gemm(ot.quantize(X, "mxfp8"), ot.quantize(X, "fp8_row").mT),
        lambda: ot.linear(X, X, recipe="fp8_tensor"),
    ],
)
def test_other_formats_go_to_the_reference(monkeypatch, call):
    monkeypatch.setattr(bridge, "refusal", lambda device: None)
    call()
    monkeypatch.setenv("OCTAVO_BACKEND", "hopper")
    with pytest.raises(RuntimeError, match="quantise only"):
        call()


def test_a_fall_to_the_reference_on_a_gpu_warns_once_with_the_reason(monkeypatch):
    monkeypatch.setattr(bridge, "refusal", lambda device: "the card is too old")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert backends.choose(torch.device("cpu"), False) == "reference" and not caught
        assert backends.choose(CUDA, False) == backends.choose(CUDA, False) == "reference"
    assert len(caught) == 1 and "the card is too old" in str(caught[0].message)


def test_the_environment_forces_a_backend(monkeypatch):
    monkeypatch.setattr(bridge, "refusal", lambda device: None if device.type == "cuda" else "it is no GPU")
    monkeypatch.setenv("OCTAVO_BACKEND", "Reference")
    assert backends.choose(CUDA, False) == "reference"
    monkeypatch.setenv("OCTAVO_BACKEND", "hopper")
    with pytest.raises(RuntimeError, match="OCTAVO_BACKEND=hopper.*it is no GPU"):
        ot.quantize(torch.ones(4, 4))
    monkeypatch.setenv("OCTAVO_BACKEND", "cublas")
    with pytest.raises(ValueError, match="hopper.*reference.*got 'cublas'"):
        ot.quantize(torch.ones(4, 4))
