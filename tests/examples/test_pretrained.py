import importlib

import pytest

from tests.support.pretrained import small_model, tokens


@pytest.mark.slow
def test_a_converted_model_is_scored_and_learns(tmp_path):
    pretrained = importlib.import_module("pretrained")
    small_model("olmoe").save_pretrained(tmp_path)
    plain, model = (pretrained.load(tmp_path, recipe, "cpu") for recipe in ("bf16", "fp8_block"))
    before = pretrained.perplexity(model, tokens())
    assert 0 < abs(before / pretrained.perplexity(plain, tokens()) - 1) < 0.2
    pretrained.fine_tune(model, tokens().repeat(2, 1))
    assert pretrained.perplexity(model, tokens()) < before
