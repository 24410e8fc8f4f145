import pytest
import torch

from octavo.cli.bench import accuracy
from octavo.cli.bench.sweep import WrongResult


@pytest.fixture
def want():
    return torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_one_lost_row_among_thousands_fails(want, value):
    got = want.clone()
    got[1234] = value
    with pytest.raises(WrongResult, match="of y is off"):
        accuracy.of_layer([got], {"y": want})


def test_an_idle_experts_gradient_must_be_zero(want):
    stack = torch.stack([want, torch.zeros_like(want)])
    assert accuracy.of_layer([stack], {"dw": stack})["error"] == 0
    with pytest.raises(WrongResult):
        accuracy.of_layer([stack + 1e-6], {"dw": stack})


@pytest.mark.parametrize("noise", [2e-4, 2e-3])
def test_accumulation_error_shows_through_bf16_rounding(want, noise):
    got = (want + noise * want.flip(0)).bfloat16()
    assert accuracy.of_gemm(got, want)["accumulation_error"] == pytest.approx(noise, rel=0.1)
