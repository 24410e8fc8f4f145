"""The examples in the JAX pages."""

import re
from pathlib import Path

import jax
import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["jax.md", "jax-api.md"])
def test_the_examples_run(page):
    pytest.importorskip("flax")
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    examples, names = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, names)
