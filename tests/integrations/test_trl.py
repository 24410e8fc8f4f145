"""TRL's trainers on a converted model."""

import importlib.util
import math

import pytest
import torch

import octavo.torch as ot
from octavo.torch.nn import caching
from tests.support.checkpoint_folder import save_small_model
from tests.support.families import fused_calls

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs TRL")]
TEXT = [f"A shop sells {number} cakes" + " and pies" * (number % 3) for number in range(8)]


def train(kind, folder, recipe, lora):
    """Return the log of each of two steps. With a recipe of False, the model is not converted."""
    import trl
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM

    from octavo.integrations.transformers import CachedWeightsCallback

    save_small_model(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()  # A file's memory gets no cached copy.
    columns, settings, options = {
        "SFT": ({"text": TEXT}, {"packing": True, "max_length": 48}, {}),
        "DPO": ({"prompt": TEXT, "chosen": [" yes it does"] * 8, "rejected": [" no"] * 8}, {}, {}),
        "GRPO": (
            {"prompt": TEXT},
            {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
            {"reward_funcs": lambda completions, **_: [float(sum(map(ord, each)) % 7) for each in completions]},
        ),
    }[kind]
    settings |= {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": False}
    settings |= {"use_cpu": True, "logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no"}
    torch.manual_seed(0)
    trainer = getattr(trl, f"{kind}Trainer")(
        model if recipe is False else ot.convert(model, recipe),
        args=getattr(trl, f"{kind}Config")(folder, **settings),
        train_dataset=Dataset.from_dict(columns),
        callbacks=[CachedWeightsCallback()],
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
        **options,
    )
    if recipe is not False and getattr(trainer, "ref_model", None) is not None:
        ot.convert(trainer.ref_model, recipe)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("lora", [False, True])
def test_sft_without_a_recipe_is_unchanged(tmp_path, lora):
    got, want = ([step["loss"] for step in train("SFT", tmp_path, each, lora)] for each in (None, False))
    assert got == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(("kind", "gap"), [("DPO", "rewards/chosen"), ("GRPO", "kl")])
def test_the_reference_starts_equal_to_the_policy(tmp_path, monkeypatch, kind, gap, lora):
    made, quantize = [], caching.quantize
    monkeypatch.setattr(caching, "quantize", lambda *args, **options: made.append(1) or quantize(*args, **options))
    with fused_calls() as calls:
        first, second = train(kind, tmp_path, "fp8_block", lora)
    assert abs(first[gap]) < 1e-6 < abs(second[gap]) and math.isfinite(second["loss"])
    assert calls["attention_input"] and len(made) == 2 * 6  # four projections and two stacks of experts
