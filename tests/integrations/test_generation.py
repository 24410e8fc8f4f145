"""Which calls of a converted model decode, and so leave out the recipe."""

import pytest
import torch

import octavo.torch as ot
from tests.support import launches
from tests.support.families import small_causal_model
from tests.support.pretrained import error, small_model, step, tokens

pytestmark = pytest.mark.slow


def generated(model):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(tokens(), **options).logits


def by_hand(model):
    from transformers import DynamicCache

    cache = DynamicCache()
    with torch.no_grad():
        return [model(part, past_key_values=cache).logits for part in tokens().split([10, 1, 1], 1)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "llama4_text", "gpt2"])
def test_a_short_reference_pass_is_the_training_pass(family, mode):
    model = ot.convert(small_causal_model(family)).eval()
    generated(model)
    with pytest.raises(ValueError, match="not used"):
        model.generate(tokens(), no_such_option=True)
    with mode():
        reference, loss = model(tokens()).logits, model(tokens(), labels=tokens()).loss
    assert torch.equal(reference, model(tokens()).logits)
    assert torch.equal(loss, model(tokens(), labels=tokens()).loss)


@pytest.mark.parametrize("options", [{}, {"loss": False}, {"filter": lambda *_: True}])
@pytest.mark.parametrize("decode", [generated, by_hand])
def test_decoding_is_as_it_was(decode, options):
    got = decode(ot.convert(small_model("qwen3_moe"), **options))
    torch.testing.assert_close(got, decode(small_model("qwen3_moe")), rtol=1e-4, atol=1e-4)


def test_generate_reaches_layers_that_were_converted_without_their_model():
    import octavo.integrations.transformers  # noqa: F401

    model, want = small_model("qwen3_moe"), generated(small_model("qwen3_moe"))
    ot.convert(model.model.layers)
    torch.testing.assert_close(generated(model), want, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(generated(small_model("qwen3_moe", "octavo")), want, rtol=1e-4, atol=1e-4)


def test_the_first_pass_of_a_reentrant_checkpoint_does_not_decode():
    model = ot.convert(small_model("qwen3_moe"))
    want = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    torch.testing.assert_close(step(model), want)


def test_a_decoding_blocks_norms_are_one_launch_unless_they_change(hopper_target, monkeypatch):
    from transformers import DynamicCache

    def decode(model):
        seen.clear()
        with torch.no_grad():
            return model(tokens()[:, :1].to(model.device), past_key_values=DynamicCache()).logits

    ours, theirs = [small_causal_model("qwen3").to(hopper_target.device, torch.bfloat16).eval() for _ in range(2)]
    norm, seen = type(theirs.model.norm), []
    ot.convert(ours)
    launches.watch(monkeypatch, hopper_target, seen.append)
    assert error(decode(ours), decode(theirs)) < 0.02
    decode(ours)
    assert [each.kernel.name for each in seen] == ["normalize"] * 4 * len(ours.model.layers)
    with monkeypatch.context() as patch:
        patch.setattr(norm, "forward", lambda self, x: 2 * x)
        assert torch.equal(decode(ours), decode(theirs))
    assert torch.equal(decode(ot.convert(ours, blocks=False)), decode(theirs))
