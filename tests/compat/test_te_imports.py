import subprocess
import sys
from pathlib import Path

import pytest

PREFIX = "octavo.compat.transformer_engine"
JAX = f"""
import octavo.jax
from {PREFIX}.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet, gemm, grouped_gemm
assert all(x is getattr(octavo.jax, x.__name__) for x in (CollectiveOp, CollectiveOpSet, gemm, grouped_gemm))
"""
TORCH = f"import {PREFIX} as te; te.pytorch.Linear(2, 2, device='cpu'), te.common.recipe.Format.HYBRID"


@pytest.mark.slow
@pytest.mark.parametrize(("absent", "program"), [("torch", JAX), ("jax", TORCH)], ids=["jax", "pytorch"])
def test_neither_part_needs_the_others_framework(absent, program):
    program = f"import sys; sys.modules[{absent!r}] = None\n{program}"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2] / "src", check=True)
