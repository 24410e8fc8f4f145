"""On Hopper the main job needs no Triton, and so no C compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from octavo.torch import backends
from octavo.torch.ops.attention import api
from tests.support import launches, without_compiler


@pytest.fixture
def hopper_alone(monkeypatch):
    """An H100 that runs nothing, on which a fall to the reference raises."""
    launches.pretend(monkeypatch, "hopper")
    monkeypatch.setattr(backends, "fused", lambda device, empty=False: pytest.fail("this step needs Triton"))


def test_a_fused_layer_asks_for_no_triton(hopper_alone):
    without_compiler.run_layer("cpu")


def test_pytorchs_attention_needs_no_triton(hopper_alone, monkeypatch):
    monkeypatch.setattr(api, "_is_ampere_or_later", lambda device: True)
    assert api.has_kernels(torch.device("cuda", 0))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the optimiser skipped")
@pytest.mark.parametrize("mode", without_compiler.MODES)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3_text", "qwen3_next"])
def test_a_converted_model_asks_for_no_triton(hopper_alone, family, mode):
    without_compiler.train(family, mode, "cpu")


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.timeout(400)
def test_training_with_no_compiler_and_no_triton(tmp_path):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX")}
    command = sys.executable, "-m", "tests.support.without_compiler", "qwen3", "qwen3_moe"
    root = Path(__file__).parents[2]
    subprocess.run(command, env=environment | {"PATH": str(tmp_path)}, cwd=root, check=True, timeout=380)
