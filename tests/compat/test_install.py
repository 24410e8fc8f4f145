"""`install` changes its process for good, so each case has its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"
NO_TORCH = "import sys; sys.modules['torch'] = None\n"


def python(*arguments, cwd=None):
    environment = os.environ | {"PYTHONPATH": str(SOURCE)}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def output(*arguments, cwd=None):
    result = python(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_name_and_the_metadata_appear_only_on_request():
    program = """
import importlib.metadata as metadata, importlib.util, octavo.compat
before = {found.name for found in metadata.distributions()}
assert "transformer_engine" in before or importlib.util.find_spec("transformer_engine") is None
octavo.compat.install(), octavo.compat.install()
assert importlib.util.find_spec("transformer_engine")
import transformer_engine.common.recipe, octavo.compat.transformer_engine.common.recipe as ours
assert transformer_engine.common.recipe is ours and importlib.util.find_spec("transformer_engine.absent") is None
octavo.compat.install()
assert {found.name for found in metadata.distributions()} == before
print(transformer_engine.__version__, *map(metadata.version, ["transformer-engine", "Transformer_Engine"]))
"""
    assert output("-c", NO_TORCH + program).split() == ["2.20.0"] * 3


def test_it_refuses_once_the_real_one_is_imported(tmp_path):
    (tmp_path / "transformer_engine.py").touch()
    result = python("-c", "import transformer_engine, octavo.compat; octavo.compat.install()", cwd=tmp_path)
    assert "RuntimeError: transformer_engine is already imported" in result.stderr


@pytest.mark.parametrize("program", [["job/train.py"], ["-m", "job.train"]], ids=["script", "module"])
def test_a_program_runs_as_python_would_run_it_and_so_do_its_workers(program, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "transformer_engine.py").write_text("raise ImportError('the real one')")
    (tmp_path / "job" / "train.py").write_text(f"""{NO_TORCH}
import multiprocessing, transformer_engine
def work():
    print(transformer_engine.__name__)
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start(), worker.join()
    print(sys.argv[1:], sys.path[0])
    sys.exit(3)
""")
    arguments = ["-m", "--help", "--", "a b"]
    result = python("-m", "octavo.compat", *program, *arguments, cwd=tmp_path)
    first = tmp_path.resolve() / ("" if "-m" in program else "job")
    assert result.stdout == f"octavo.compat.transformer_engine\n{arguments} {first}\n", result.stderr
    assert result.returncode == 3


def test_a_missing_script_is_named():
    assert "there is no file absent.py" in python("-m", "octavo.compat", "absent.py").stderr


@pytest.mark.slow
def test_classes_are_one_under_both_names_and_show_the_name_that_clients_test():
    program = """
import inspect, pickle, sys, octavo.compat
octavo.compat.install()
assert "torch" not in sys.modules
import transformer_engine as te, octavo.compat.transformer_engine.pytorch as ours
from transformer_engine.pytorch.module.linear import Linear
assert te.pytorch is ours and Linear is ours.Linear and "class Linear" in inspect.getsource(Linear)
layer = pickle.loads(pickle.dumps(ours.TransformerLayer(16, 16, 2, device="cpu")))
print(*{type(module).__module__ for module in layer.modules()})
"""
    assert all(name.startswith("transformer_engine.pytorch.") for name in output("-c", program).split())


@pytest.mark.slow
def test_internal_names_import_but_promise_no_feature():
    program = """
import copy, importlib.util, pytest, torch, transformer_engine.pytorch as te
from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends, utils
from transformer_engine.pytorch.attention.dot_product_attention.context_parallel import pad_thd_sequences_for_cp
from transformer_engine.pytorch.cpp_extensions.fused_attn import FusedAttnBackend
from transformer_engine.pytorch.module.grouped_linear import _GroupedLinear, is_module_grouped_tensor_path_supported
from transformer_engine.common.recipe import DelayedScaling, NVFP4BlockScaling
for use in (
    "utils.get_attention_backend(None)", "FusedAttnBackend['FP8']", "_attention_backends['a'] = 1",
    "isinstance(1, _GroupedLinear)", "class Own(_GroupedLinear): pass", "_GroupedLinear.apply", "[*FusedAttnBackend]",
):
    with pytest.raises((ValueError, AttributeError), match="layer: .*octavo.torch"):
        exec(use)
assert not hasattr(copy.deepcopy(_GroupedLinear), "forward")
assert utils.check_set_window_size("causal", (5, 7)) == (5, 0) and utils.check_set_window_size("padding") == (-1, -1)
recipes = None, DelayedScaling(), NVFP4BlockScaling(nvfp4_4over6="all")
assert [is_module_grouped_tensor_path_supported(each, torch.bfloat16) for each in recipes] == [True, True, False]
# Megatron and Model Optimizer would capture graphs, or patch functions that are never called.
for name in ("graph", "module.layernorm", "module.layernorm_linear"):
    assert importlib.util.find_spec(f"transformer_engine.pytorch.{name}") is None
"""
    assert output("-c", "import octavo.compat; octavo.compat.install()" + program) == ""
