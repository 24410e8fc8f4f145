"""The examples in docs/jax.md."""

import re
from pathlib import Path

import jax
import pytest

PAGE = Path(__file__).parents[2] / "docs" / "jax.md"


def test_the_examples_run():
    pytest.importorskip("flax")
    if jax.device_count() < 4:
        pytest.skip("needs four devices")
    examples, names = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL), {}
    assert examples
    for example in examples:
        exec(example, names)
