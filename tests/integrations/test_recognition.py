"""What `convert` fuses in a decoder block, and that whatever differs from a fused part keeps its own code."""

import copy
import gc
import pickle
import warnings
import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import octavo.torch as ot
from octavo.recipes import DEFAULT
from octavo.torch.conversion import packed
from tests.support.families import assert_same_step, fused_calls, small_causal_model, step
from tests.support.pretrained import error, everything_but_the_head, tokens
from tests.support.ranks import World

WHOLE = {"attention_input": 2, "feed_forward": 2}


def twins(family="qwen3", **changes):
    """Return a model, and a copy with fused blocks and no quantisation."""
    plain = small_causal_model(family, **changes)
    return plain, ot.convert(copy.deepcopy(plain), None)


def llama():
    from transformers.models.llama import modeling_llama

    return modeling_llama


def test_parameters_keys_identities_and_names_stay_and_copies_are_fused(tmp_path):
    model = small_causal_model("qwen3")
    modules, parameters, keys = list(model.modules()), list(model.parameters()), list(model.state_dict())
    names, want = [type(module).__name__ for module in modules], step(copy.deepcopy(model))
    ot.convert(model, None)
    assert list(model.modules()) == modules
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (list(model.state_dict()), [type(module).__name__ for module in modules]) == (keys, names)
    model.save_pretrained(tmp_path)
    assert_same_step(step(type(model).from_pretrained(tmp_path)), want)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with fused_calls() as calls:
            assert_same_step(step(each), want)
        assert calls.items() >= WHOLE.items()
    assert all(parameter.grad is None for parameter in parameters)


def test_a_model_is_freed_at_once():
    model = twins()[1]
    step(model)
    weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_thread_that_outlives_the_main_one_can_convert(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    plain, model = twins(rms_norm_eps=0.0123)
    assert_same_step(step(model), step(plain))


def double_output(module):
    return module.register_forward_hook(lambda _, __, y: (2 * y[0], *y[1:]) if isinstance(y, tuple) else 2 * y)


def double_gradient(module):
    return module.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0], *grads[1:]))


def patch(module):
    inner = module.forward
    module.forward = lambda *args, **kwargs: inner(*(2 * x for x in args), **kwargs)


class Doubling(nn.Module):
    def forward(self, weight):
        return 2 * weight


def parametrize(module):
    nn.utils.parametrize.register_parametrization(module, "weight", Doubling())


@pytest.mark.parametrize(
    ("path", "change", "lost"),
    [
        ("input_layernorm", double_output, "attention_input"),
        ("self_attn", double_output, "attention_input"),
        ("self_attn.k_proj", double_gradient, "attention_input"),
        ("self_attn.v_proj", parametrize, "attention_input"),
        ("self_attn.q_norm", double_output, "attention_input"),
        ("post_attention_layernorm", parametrize, "feed_forward"),
        ("mlp", patch, "feed_forward"),
        ("mlp.act_fn", double_output, "feed_forward"),
        ("mlp.down_proj", patch, "feed_forward"),
    ],
)
def test_a_later_hook_or_patch_takes_effect_and_costs_only_its_part(path, change, lost):
    plain, model = twins()
    step(model)
    handles = [change(each.model.layers[0].get_submodule(path)) for each in (plain, model)]
    with fused_calls() as calls:
        assert_same_step(step(model), step(plain))
    assert {name: calls[name] for name in WHOLE} == {name: 2 - (name == lost) for name in WHOLE}
    if handles[1] is not None:
        handles[1].remove()
        with fused_calls() as calls:
            step(model)
        assert calls.items() >= WHOLE.items()


def test_a_global_hook_sees_every_module():
    seen = []
    for each in twins():
        seen.append(names := [])
        with nn.modules.module.register_module_forward_hook(lambda m, *_, names=names: names.append(type(m).__name__)):
            each(tokens())
    assert seen[0] == seen[1]


def test_later_changes_to_classes_functions_and_settings_take_effect(monkeypatch):
    plain, model = twins("llama")
    changes = [
        lambda: monkeypatch.setattr(llama(), "rotate_half", lambda x: x.flip(-1)),
        lambda: monkeypatch.setattr(llama().LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x))),
        lambda: [setattr(each.model.layers[1].input_layernorm, "variance_epsilon", 0.5) for each in (plain, model)],
        lambda: monkeypatch.setattr(llama().LlamaDecoderLayer, "forward", lambda self, x, **_: self.mlp(x)),
    ]
    before = step(model)["logits"]
    for change in changes:
        change()
        assert_same_step(got := step(model), step(plain))
        assert error(got["logits"], before) > 0.01
        before = got["logits"]


def test_a_config_value_that_is_set_later_takes_effect():
    plain, model = twins("olmoe")
    before = step(model)["logits"]
    plain.config.clip_qkv = model.config.clip_qkv = 0.5
    assert_same_step(got := step(model), step(plain))
    assert error(got["logits"], before) > 0.01


# Most of these are a Llama's MLP on the sizes and values of a small trial.


def clamped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=1e4)) * self.up_proj(x))


def hinged_mlp(self, x):
    up = self.up_proj(x)
    return self.down_proj(self.act_fn(self.gate_proj(x)) * (up - F.relu(up - 1e4)))


def capped_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * 1e4 * torch.tanh(self.up_proj(x) / 1e4))


def detached_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).detach())


def rounded_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).to(torch.bfloat16))


def long_mlp(self, x):
    gate = self.gate_proj(x)
    return self.down_proj(self.act_fn(gate) * self.up_proj(x) * (1 + gate.shape[1] // 8))


def cut_mlp(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)[:, :4096]) * self.up_proj(x))


def branching_mlp(self, x):
    gate = self.gate_proj(x)
    if gate.shape[1] > 8:
        gate = 2 * gate
    return self.down_proj(self.act_fn(gate) * self.up_proj(x))


def returning_mlp(self, x):
    gate = self.gate_proj(x)
    if x.shape[1] > 8:
        return self.down_proj(gate)
    return self.down_proj(self.act_fn(gate) * self.up_proj(x))


def counting_mlp(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def with_mlp(forward):
    plain = small_causal_model("llama")
    kind = type("Own", (llama().LlamaMLP,), {"forward": forward})
    for layer in plain.model.layers:
        layer.mlp.__class__ = kind
    return plain, ot.convert(copy.deepcopy(plain), None)


@pytest.mark.parametrize(
    "forward",
    [
        *(clamped_mlp, hinged_mlp, capped_mlp, detached_mlp, rounded_mlp),
        *(long_mlp, cut_mlp, branching_mlp, returning_mlp, counting_mlp),
    ],
)
def test_what_only_looks_like_an_mlp_keeps_its_code(forward):
    plain, model = with_mlp(forward)
    with fused_calls() as calls:
        assert_same_step(step(model), step(plain), 1e-2 if forward is rounded_mlp else 1e-4)
    assert (calls["attention_input"], calls["feed_forward"]) == (2, 0)


def respelt_mlp(self, hidden):
    first, second = self.gate_proj(hidden), self.up_proj(hidden)
    product = first * second * torch.sigmoid(second)
    if self.training:
        product = F.dropout(product, 0.5)
    return self.down_proj(product)


def test_an_mlp_is_known_by_what_it_computes_in_the_mode_that_it_is_in():
    plain, model = with_mlp(respelt_mlp)
    for training in (False, True, False):
        with fused_calls() as calls:
            assert_same_step(step(model.train(training)), step(plain.train(training)))
        assert calls["feed_forward"] == (0 if training else 2)


def in_place_layer(self, hidden_states, **kwargs):
    stream = hidden_states.clone()
    stream += self.self_attn(self.input_layernorm(stream), **kwargs)[0]
    stream += self.mlp(self.post_attention_layernorm(stream))
    return stream


def test_a_stream_that_is_written_in_place_is_not_held_for_backward(monkeypatch):
    monkeypatch.setattr(llama().LlamaDecoderLayer, "forward", in_place_layer)
    plain, model = (each.bfloat16() for each in twins("llama"))
    assert_same_step(step(model), step(plain), 0.05)


def test_a_hook_may_write_a_blocks_output_in_place():
    model, twin = (ot.convert(small_causal_model("llama")) for _ in range(2))
    model.model.layers[0].register_forward_hook(lambda _, __, y: y.mul_(2))
    double_output(twin.model.layers[0])
    assert_same_step(step(model), step(twin), 0)


def test_tables_that_are_trained_get_their_gradient():
    plain, model = twins("llama")
    for each in (plain, model):
        each.gain = gain = nn.Parameter(torch.ones(()))
        each.model.rotary_emb.register_forward_hook(lambda _, __, tables, gain=gain: [gain * x for x in tables])
    assert_same_step(step(model), step(plain))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_recorded_outputs_and_caches(family):
    results = []
    options = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": family != "qwen3"}
    for each in twins(family):
        each.set_attn_implementation("eager")
        with fused_calls() as calls:
            first = each(tokens()[:, :8], use_cache=True, **options)
            second = each(tokens()[:, 8:], past_key_values=first.past_key_values)
        results.append([first.hidden_states, first.attentions, first.get("router_logits", ()), second.logits])
    assert calls["attention_input"] == 4
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


def test_decoding_runs_the_models_code_and_a_long_prompt_is_fused():
    from transformers import DynamicCache

    def prefill(ids):
        return model(ids, past_key_values=DynamicCache()).logits

    plain, model = (each.eval() for each in twins())
    with torch.no_grad():
        with fused_calls() as calls:
            torch.testing.assert_close(prefill(tokens()), plain(tokens()).logits, rtol=1e-4, atol=1e-5)
        assert not calls
        with fused_calls() as calls:
            many = tokens().repeat(24, 1)
            torch.testing.assert_close(prefill(many), plain(many).logits, rtol=1e-4, atol=1e-5)
        assert calls.items() >= WHOLE.items()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute_and_cached_weights_change_no_bit(reentrant):
    model = ot.convert(small_causal_model("qwen3"))
    want = step(model)
    with ot.cached_weights(model):
        assert_same_step(step(model), want, 0)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with fused_calls() as calls:
        assert_same_step(step(model), want, 0)
    assert calls["attention_input"] == 4


@pytest.mark.parametrize("format", ["fp8_tile", "nvfp4"])
def test_a_packed_weight_runs_in_its_block(format):
    plain, model = twins("llama")
    for each in (plain, model):
        layer = each.model.layers[0].mlp.up_proj
        packed.pack(layer, "weight", ot.quantize(layer.weight.detach(), format), layer.weight.device)
    with fused_calls() as calls:
        assert_same_step(step(model), step(plain))
    assert calls.items() >= WHOLE.items()


def test_a_transform_runs_the_models_code():
    plain, model = twins("llama")
    with fused_calls() as calls:
        got, want = (
            torch.func.grad(lambda x, each=each: each.model(inputs_embeds=x)[0].square().sum())(torch.eye(64)[None, :5])
            for each in (model, plain)
        )
    assert not calls
    assert error(got, want) < 1e-4


@pytest.mark.parametrize("left", ["k_proj", "down_proj", "o_proj"])
def test_a_layer_that_the_filter_leaves_out_is_not_quantised(left):
    def only(name, module):
        return name.endswith("_proj") and not name.endswith(left)

    model = ot.convert(small_causal_model("llama"), filter=only)
    twin = ot.convert(small_causal_model("llama"), filter=only, blocks=False)
    everything = ot.convert(small_causal_model("llama"), filter=everything_but_the_head, blocks=False)
    got, want = step(model)["logits"], step(twin)["logits"]
    assert error(got, want) < 0.3 * error(step(everything)["logits"], want)


def test_main_grad_still_gets_the_gradient():
    model = ot.convert(small_causal_model("llama"))
    layer = model.model.layers[0].mlp.up_proj
    want = step(model)["model.layers.0.mlp.up_proj.weight"]
    layer.main_grad, layer.weight.main_grad = True, torch.zeros_like(want)
    assert step(model)["model.layers.0.mlp.up_proj.weight"] is None
    assert error(layer.weight.main_grad, want) < 0.1


def test_keywords_turn_blocks_and_the_loss_off_again():
    model = twins()[1]
    assert type(step(model)["logits"]) is not torch.Tensor
    with fused_calls() as calls:
        assert type(step(ot.convert(model, None, blocks=False, loss=False))["logits"]) is torch.Tensor
    assert not calls
    with fused_calls() as calls:
        step(ot.convert(twins()[1], replace(DEFAULT, batch_invariant=True)))
    assert not calls
    with pytest.raises(TypeError, match="blocks must be a bool"):
        ot.convert(model, blocks="no")


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))


def on_meta(hidden, wide, heads):
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"hidden_size": hidden, "intermediate_size": wide, "num_attention_heads": heads, "num_key_value_heads": 8}
    with torch.device("meta"):
        return Qwen3ForCausalLM(Qwen3Config(num_hidden_layers=1, vocab_size=1024, **sizes))


def test_layers_are_judged_by_their_joined_gemm(hopper):
    def names(plan):
        return {name.rpartition(".")[2] for name, converted, _ in plan if converted and name.endswith("proj")}

    model, report = on_meta(1024, 3072, 16), []
    assert names(ot.conversion_plan(model, blocks=False)) == {"gate_proj", "up_proj", "down_proj"}
    plan = ot.conversion_plan(model)
    assert names(plan) == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert "o_proj" not in names(ot.conversion_plan(on_meta(1024, 3072, 8)))
    ot.convert(model, report=report.append)
    assert report[:-1] == plan[:-1]
    assert names((name, isinstance(m, ot.Linear), "") for name, m in model.named_modules()) == names(plan)
    with pytest.warns(UserWarning, match="quantises no layer.*joined GEMM of 512 -> 3072 is too small"):
        ot.convert(on_meta(512, 1024, 8))


def test_the_report_gives_the_parts_the_share_and_what_was_passed_over():
    model, report = small_causal_model("llama4_text"), []
    other = small_causal_model("llama")
    other.model.memory = nn.ParameterDict({"slots": torch.zeros(8, 64, 64)})
    with pytest.warns(UserWarning, match=r"could not take \d+% .*slots \[8, 64, 64\] .* ParameterDict"):
        ot.convert(other)
    with warnings.catch_warnings(action="error"):
        ot.convert(model, report=report.append)
    lines = [str(decision) for decision in report]
    assert "model.layers.1: fused as norm + q, k, v; output + sum; norm" in lines
    assert "model.embed_tokens: left alone, its weight [64, 64] is looked up, not multiplied" in lines
    converted, total = sum(m.weight.numel() for m in model.modules() if type(m) is ot.Linear), model.num_parameters()
    converted += sum(weight.numel() for weight in model.model.layers[1].feed_forward.experts.parameters())
    assert lines[-1].startswith(f"(the model): {converted / total:.1%} of its {total:,} weights are converted")


@pytest.mark.slow
def test_a_block_compiles_whole(fresh_compiler):
    plain, model = twins()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(step(model), step(plain))


def sharded_step(wrapper):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain, model = twins()
    if wrapper == "fsdp":
        for each in (*model.model.layers, model):
            fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    wrapped = model if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(model)
    with fused_calls() as calls:
        for _ in range(2):
            model.zero_grad()
            wrapped(tokens(), labels=tokens()).loss.backward()
    got = {name: p.grad.full_tensor() if wrapper == "fsdp" else p.grad for name, p in model.named_parameters()}
    assert_same_step(got, {name: want for name, want in step(plain).items() if name in got})
    return calls["attention_input"], calls["feed_forward"]


@pytest.mark.slow
def test_blocks_are_fused_under_fsdp_and_ddp():
    with World(2) as world:
        for wrapper in ("fsdp", "ddp"):
            assert world.run(sharded_step, wrapper) == [(4, 4)] * 2
