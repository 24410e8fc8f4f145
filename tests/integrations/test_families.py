"""`convert` on every causal language model of transformers."""

import copy

import pytest
import torch

import octavo.torch as ot
from tests.support.families import assert_same_step, causal_families, fused_calls, small_causal_model, step
from tests.support.pretrained import error, tokens

pytestmark = pytest.mark.filterwarnings("ignore:convert (could not take|quantises no layer|changed nothing)")

_DENSE = {"attention_input": 2, "feed_forward": 2, "turn_heads": 0}
_SPARSE = {"attention_input": 2, "add_norm": 2, "turn_heads": 0}
_HYBRID = {"attention_input": 1, "turn_heads": 1}
# The fused calls of a model of two layers.
NAMED = {
    "llama": _DENSE,
    "mistral": _DENSE,
    "qwen2": _DENSE,
    "qwen3": _DENSE,
    "gemma3_text": _DENSE,
    "gemma4_text": _DENSE,
    "qwen2_moe": _SPARSE,
    "qwen3_moe": _SPARSE,
    "mixtral": _SPARSE,
    "gpt_oss": _SPARSE,
    "olmoe": _SPARSE | {"turn_heads": 2},
    "deepseek_v3": {"feed_forward": 1, "add_norm": 1, "rms_norm": 7},
    "qwen3_next": _HYBRID | {"add_norm": 3},
    "qwen3_5_text": _HYBRID | {"feed_forward": 2},
    "qwen3_5_moe_text": _HYBRID | {"add_norm": 3},
    "llama4_text": {"attention_input": 2, "feed_forward": 1, "add_norm": 1},
}
_QUICK = "llama", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3_text", "qwen3_next"
FAMILIES = [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in NAMED]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_named_family_is_fused_and_unchanged(family):
    plain = small_causal_model(family)
    model = ot.convert(copy.deepcopy(plain), None)
    with fused_calls() as calls:
        assert_same_step(step(model), step(plain))
    assert {name: calls[name] for name in NAMED[family]} == NAMED[family]


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_16_bits_it_is_as_near_to_fp32_as_the_models_own_code(family, autocast):
    # Every expert takes every token, so that no rounding changes a route.
    exact = small_causal_model(family, everywhere=True)
    plain = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    with fused_calls() as calls:
        got = step(ot.convert(copy.deepcopy(plain), None), autocast)
    assert {name: calls[name] for name in NAMED[family]} == NAMED[family]
    own, want = step(plain, autocast), step(exact)
    assert [x.dtype for x in got.values()] == [x.dtype for x in own.values()]
    assert distance(got, want) < 1.5 * distance(own, want)


def distance(got, want):
    """Return the largest of the errors in the logits and in all the gradients together."""
    names = [name for name in want if name not in ("loss", "logits")]
    gradients = [torch.cat([each[name].float().flatten() for name in names]) for each in (got, want)]
    return max(error(got["logits"], want["logits"]), error(*gradients))


def assert_fusing_costs_no_accuracy(exact, device="cpu"):
    def quantised(blocks):
        model = copy.deepcopy(exact).to(device, torch.bfloat16)
        return step(ot.convert(model, filter=lambda name, _: name.endswith(("proj", "experts")), blocks=blocks))

    with fused_calls() as calls:
        got = quantised(True)
    want = step(copy.deepcopy(exact).to(device))
    assert 0.02 < distance(got, want) < 1.3 * distance(quantised(False), want)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_the_default_recipe_is_as_accurate_fused_as_layer_by_layer(family):
    assert assert_fusing_costs_no_accuracy(small_causal_model(family, everywhere=True))


@pytest.mark.broad
@pytest.mark.timeout(240)
def test_the_default_recipe_on_the_kernels(hopper_target):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 1}
    model = small_causal_model("qwen3", num_attention_heads=2, num_key_value_heads=1, initializer_range=0.05, **sizes)
    calls = assert_fusing_costs_no_accuracy(model, hopper_target.device)
    assert calls.items() >= {"attention_input": 1, "attention_output": 1, "feed_forward": 1}.items()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_delayed"])
@pytest.mark.parametrize("family", ["aria_text", "dbrx", "falcon", "jetmoe", "longcat_flash"])
def test_layers_with_a_forward_of_their_own_follow_the_recipe(family, recipe):
    plain = small_causal_model(family)
    chosen = [name for name, taken, why in ot.conversion_plan(plain) if taken and ("mlp" in name or why == "experts")]
    taken = [name for name in chosen if type(plain.get_submodule(name)) is not torch.nn.Linear]
    # In the last layer, rounding changes no route.
    model = ot.convert(copy.deepcopy(plain), recipe, lambda name, _: name == taken[-1])
    assert 1e-3 < distance(step(model), step(plain)) < 0.1
    options = {"max_new_tokens": 2, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (each.eval().generate(tokens(), **options).logits for each in (model, plain))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    with ot.cached_weights(model.bfloat16()):
        assert distance(step(model), step(plain.bfloat16())) < 0.1


@pytest.mark.slow
def test_every_other_family_is_unchanged():
    unbuilt, wrong = [], {}
    for family in sorted({*causal_families()} - {*NAMED}):
        try:
            model = small_causal_model(family)
            want = step(copy.deepcopy(model))
        except Exception:
            unbuilt.append(family)
            continue
        try:
            assert_same_step(step(ot.convert(model, None)), want, 1e-3)
        except Exception as failure:
            wrong[family] = repr(failure)
    assert not wrong
    assert len(unbuilt) < 0.06 * len(causal_families()), unbuilt
