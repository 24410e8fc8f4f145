"""Llama 4's experts, which transformers gives every token."""

import copy
from unittest import mock

import pytest
import torch

import octavo.torch as ot
from octavo.torch.conversion import foreign
from octavo.torch.nn import decoding
from tests.support.families import assert_same_step, small_causal_model, step
from tests.support.pretrained import error


def pair(recipe, **changes):
    plain = small_causal_model("llama4_text", **changes)
    return ot.convert(copy.deepcopy(plain), recipe), plain


def block(model):
    return model.model.layers[1].feed_forward


def rows_of_a_step(model, plain):
    """Return how many rows the experts multiplied for each token."""
    with mock.patch.object(foreign, "moe", wraps=foreign.moe) as moe:
        got = step(model)
    assert_same_step(got, step(plain))
    return len(moe.call_args.args[0]) / got["logits"][..., 0].numel()


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_an_expert_multiplies_only_its_own_tokens(top_k, activation):
    assert rows_of_a_step(*pair(None, num_experts_per_tok=top_k, hidden_act=activation)) == top_k


@pytest.mark.parametrize(
    ("child", "hook"),
    [("router", lambda _, __, out: (out[1].sigmoid(), out[1])), ("experts", lambda _, __, out: out + 1)],
)
def test_a_hook_added_later_sees_and_changes_what_it_would_have(child, hook):
    model, plain = pair(None)
    for each in (model, plain):
        getattr(block(each), child).register_forward_hook(hook)
    assert rows_of_a_step(model, plain) == plain.config.num_local_experts


@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_delayed"])
def test_the_experts_follow_the_recipe(recipe):
    model, plain = pair(recipe)
    x = torch.randn(2, 24, plain.config.hidden_size)

    def gradient(model):
        return torch.autograd.grad(block(model)(x)[0].square().sum(), block(model).experts.gate_up_proj)[0]

    got = gradient(model)
    assert 0.01 < error(got, gradient(plain)) < 0.15
    if recipe == "fp8_block":
        with ot.cached_weights(model):
            assert block(model).experts._copy_of("down_proj") is not None
            assert torch.equal(gradient(model), got)


def test_decoding_is_not_quantised():
    model, plain = pair("fp8_block")
    x = torch.randn(1, 3, plain.config.hidden_size)
    with torch.no_grad():
        torch.testing.assert_close(decoding.run(block(model), x), block(plain)(x))


@pytest.mark.slow
def test_the_block_compiles_whole():
    model, _ = pair("fp8_block")
    x = torch.randn(2, 24, model.config.hidden_size)
    torch.testing.assert_close(torch.compile(block(model), fullgraph=True, backend="aot_eager")(x), block(model)(x))


def test_a_forced_backend_does_not_fail_the_trial(monkeypatch):
    monkeypatch.setenv("OCTAVO_BACKEND", "triton")
    monkeypatch.setattr(foreign, "_is_as_known", foreign._is_as_known.__wrapped__)
    assert isinstance(block(pair(None)[0]).experts, foreign.Llama4Experts)


def test_a_release_that_computes_something_else_is_left_alone(monkeypatch):
    from transformers.models.llama4.modeling_llama4 import Llama4Router

    plain, usual = small_causal_model("llama4_text"), Llama4Router.forward

    def forward(self, x):
        scores, logits = usual(self, x)
        return scores + 0.1, logits

    forward.__module__, forward.__qualname__ = usual.__module__, usual.__qualname__
    monkeypatch.setattr(Llama4Router, "forward", forward)
    monkeypatch.setattr(foreign, "_is_as_known", foreign._is_as_known.__wrapped__)
    with pytest.warns(UserWarning, match="could not take .* Llama4TextExperts"):
        model = ot.convert(copy.deepcopy(plain), None)
    assert_same_step(step(model), step(plain))
