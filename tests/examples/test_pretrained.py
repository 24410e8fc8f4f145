import importlib
import re

import pytest
import torch

from tests.support.checkpoint_folder import save_small_model
from tests.support.families import small_causal_model
from tests.support.pretrained import tokens

PROSE = "".join(f"Line {number}: a shop sells {number * 7 % 13} cakes.\n" for number in range(60))


@pytest.mark.slow
def test_a_converted_model_is_scored_and_its_fine_tune_is_scored_in_bf16(tmp_path, capsys, monkeypatch):
    pretrained, scored = importlib.import_module("pretrained"), []
    evaluate = pretrained.evaluate

    def watched(model, *rest):
        scored.append(any(hasattr(module, "recipe") for module in model.modules()))
        return evaluate(model, *rest)

    monkeypatch.setattr(pretrained, "evaluate", watched)
    save_small_model(tmp_path)
    (tmp_path / "book.txt").write_text(PROSE, encoding="utf-8")
    sizes = "--context", "32", "--windows", "4", "--steps", "8", "--state-bits", "8"
    pretrained.main(["--model", str(tmp_path), "--text", str(tmp_path / "book.txt"), "--recipes", "mxfp4", *sizes])
    out = capsys.readouterr().out
    plain, rounded, bf16, fp8 = map(float, re.findall(r"^(?:bf16|mxfp4|fp8_block_adam8) +([\d.]+)", out, re.MULTILINE))
    assert scored == [False, True, False, False]
    assert 0 < abs(rounded / plain - 1) < 0.5
    assert max(bf16, fp8) < float(re.search(r"from ([\d.]+),", out)[1]) - 0.05
    assert fp8 == pytest.approx(bf16, rel=0.01)


@pytest.mark.slow
def test_lora_runs_on_a_wider_model_that_computes_the_same(tmp_path):
    pretrained, model = importlib.import_module("pretrained"), small_causal_model("llama")
    wide = pretrained.widened(model)
    torch.testing.assert_close(wide(tokens()).logits, model(tokens()).logits, rtol=1e-4, atol=1e-4)
    model.save_pretrained(tmp_path)
    tuned = pretrained.fine_tune(str(tmp_path), "fp8_block", tokens(), pretrained.Schedule(2, 2, 1e-2), 32, 4)
    factors = [factor for name, factor in tuned.named_parameters() if "lora_B" in name]
    assert len(factors) == 14 and all(factor.any() and len(factor) % 128 == 0 for factor in factors)
