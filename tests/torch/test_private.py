import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import octavo
from octavo.torch import _private
from tests.support.memory import Meter

ROOT = Path(octavo.__file__).parent
HOME = ROOT / "torch" / "_private.py"
SOURCES = {path: ast.parse(path.read_text()) for path in sorted(ROOT.rglob("*.py")) if "jax" not in path.parts}

PYTHONS = {"_replace", "_make", "_fields", "_asdict", "_getframe"}
# Those of transformers, accelerate, PEFT and TransformerEngine.
LIBRARIES = {
    "_experts_implementation",
    *("_apply_gate", "_decode_special_floats", "_from_config", "_get_dtype_plan", "_hf_hook", "_hf_peft_config_loaded"),
    *("_init_weights", "_keep_in_fp32_modules", "_keys_to_ignore_on_load_unexpected", "_old_forward", "_quantizer"),
    *("_attn_implementation", "_cast_input_dtype", "_did_swap_in_out_features", "_supports_sdpa"),
}
# The benchmark's baselines are there to measure these.
MEASURED = {"_grouped_mm", "_scaled_mm"}
# A subclass of `nn.Module` may use its own.
TABLES = {"_parameters", "_buffers", "_modules"}


def uses(tree):
    """Yield each private name that the code reads or imports, and whether it is an attribute of the object itself."""
    for node in ast.walk(tree):
        names, own = [], False
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            names, own = [node.attr], ast.unparse(node.value) in ("self", "cls", "super()")
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
            names = [part for path in paths if not path.startswith("octavo") for part in path.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "operator.attrgetter"):
            names = [each.value for each in node.args[:2] if isinstance(getattr(each, "value", None), str)]
        yield from ((name, own) for name in names if name.startswith("_") and not name.startswith("__"))


def definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield getattr(node, "attr", None) or node.id


def strangers(tree, ours, pytorchs):
    known = ours | PYTHONS | LIBRARIES
    return {name for name, own in uses(tree) if (name not in known | TABLES if own else name not in known - pytorchs)}


@pytest.fixture(scope="module")
def names():
    ours = {name for path, tree in SOURCES.items() if path != HOME for name in definitions(tree)}
    return ours, {name for name, _ in uses(SOURCES[HOME])}


def test_only_one_file_uses_what_pytorch_keeps_private(names):
    found = {
        (str(path.relative_to(ROOT)), name)
        for path, tree in SOURCES.items()
        for name in strangers(tree, *names)
        if path != HOME and not ("bench" in path.parts and name in MEASURED)
    }
    assert not found


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.anything()",
        "weight._version",
        "from torch.utils import _pytree",
        "import torch.distributed._functional_collectives",
        "getattr(x, '_local_tensor', x)",
        "self._forward_hooks",
        "child._parameters",
    ],
)
def test_the_search_finds_each_kind_of_use(code, names):
    assert strangers(ast.parse(code), *names)


def test_no_private_name_is_looked_up_on_import():
    for statement in SOURCES[HOME].body:
        lazy = isinstance(statement, ast.FunctionDef | ast.ClassDef) or "operator." in ast.unparse(statement)
        assert lazy or not list(uses(statement)), ast.unparse(statement)


@pytest.mark.slow
def test_layers_train_without_the_private_apis_of_other_features():
    program = """
import sys, torch, torch._dynamo
del torch._C._dynamo.eval_frame.set_code_exec_strategy, torch.utils._pytree.register_pytree_node, torch._lazy_clone
sys.modules["torch.distributed._symmetric_memory"] = None
import octavo.torch as ot, octavo.torch.distributed
layer = ot.Linear(8, 8)
layer(torch.ones(4, 8)).sum().backward()
assert torch.equal(layer.weight.grad, torch.full((8, 8), 4.0))
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_the_quick_allocator_serves_only_where_nothing_would_notice(monkeypatch, request):
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    assert _private.allocates_plainly(0) and not _private.allocates_plainly(1)
    with Meter():
        assert not _private.allocates_plainly(0)
    request.getfixturevalue("dirty")
    assert not _private.allocates_plainly(0)
