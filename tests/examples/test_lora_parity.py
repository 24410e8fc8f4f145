"""Experts' adapters that are multiplied in FP8 learn as PEFT's own do in BF16."""

import copy

import pytest

import decoder
import octavo.torch as ot
import text
from cpu import Fp32Products
from model import Config
from training import Schedule, evaluate, steps


def held_out_losses(seed, count):
    """Train on code, then adapt to English. Returns the loss before, after PEFT in BF16, and after it in FP8."""
    from peft import LoraConfig, get_peft_model

    from pretrained import reference

    config = Config(hidden=128, layers=2, heads=4, experts=4, expert_width=128, top_k=2, context=64)
    code, _ = text.split(text.standard_library(), 64, 0)
    english, held_out = text.split(reference().encode(), 64, 128)
    base = decoder.build(config, None, seed)
    with Fp32Products():
        [*steps(base, code, Schedule(2 * count, 8, 4e-3))]
        served = get_peft_model(base, LoraConfig(r=16, lora_alpha=16, target_modules="all-linear"))
        losses, start = [evaluate(served, held_out, 32)], copy.deepcopy(served)
        for model in (copy.deepcopy(start), ot.convert(start)):
            [*steps(model, english, Schedule(count, 8, 4e-3))]
            served.load_state_dict(model.state_dict())
            losses.append(evaluate(served, held_out, 32))
    return losses


@pytest.mark.slow
def test_held_out_loss_is_within_a_quarter_percent():
    before, bf16, fp8 = held_out_losses(0, 20)
    assert bf16 < 0.97 * before
    assert 0 < abs(fp8 / bf16 - 1) < 0.0025
