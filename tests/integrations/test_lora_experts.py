"""PEFT's adapters on expert stacks, against the model that was not converted."""

import copy
import functools
import importlib
import itertools

import pytest
import torch
from torch.nn.utils import parametrize

import octavo.torch as ot
from octavo.integrations import checkpoints
from octavo.torch.conversion import packed
from tests.integrations.test_transformers import ungated_experts
from tests.support import assert_same, launches, reference_backend
from tests.support.pretrained import error, only_experts, small_model, step, tokens

pytestmark = pytest.mark.slow
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def config(**options):
    from peft import LoraConfig

    usual = {"r": 5, "lora_alpha": 7, "target_modules": [], "target_parameters": STACKS, "init_lora_weights": False}
    return LoraConfig(**usual | options)


def adapted(model, **options):
    from peft import get_peft_model

    torch.manual_seed(3)
    return get_peft_model(model, config(**options))


def converted(model, recipe=None):
    return ot.convert(model, recipe, lambda name, module: only_experts(name.split(".base_layer")[0], module))


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)


@pytest.fixture
def unmerged(monkeypatch):
    """Fails a test in which PEFT adds an adapter to a converted stack."""
    register = parametrize.register_parametrization

    def refusing(module, name, *others):
        ours = (
            hasattr(module, "recipe") or getattr(getattr(module, "config", 0), "_experts_implementation", 0) == "octavo"
        )
        assert not (ours and name.endswith("_proj"))
        return register(module, name, *others)

    monkeypatch.setattr(parametrize, "register_parametrization", refusing)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"target_modules": "all-linear", "target_parameters": None}),
        ("mixtral", {"target_parameters": STACKS[:1], "use_rslora": True}),
        ("gpt_oss", {"target_parameters": [*STACKS, "experts.down_proj_bias"]}),
    ],
)
def test_results_are_pefts(unmerged, family, options, first):
    want = step(adapted(small_model(family), **options))
    model = small_model(family)
    model = adapted(converted(model), **options) if first else converted(adapted(model, **options))
    assert_close(step(model), want)
    with torch.no_grad():
        assert_close(model(tokens()).logits, want["logits"])
    model.gradient_checkpointing_enable({"use_reentrant": first})
    assert_close(step(model.train()), want)
    quantised = step(converted(model, "fp8_block"))
    assert all(1e-3 < error(quantised[name], want[name]) < 0.3 for name in want if "experts" in name)


@pytest.mark.parametrize("stacks", [STACKS[1:], STACKS], ids=["square", "both"])
def test_the_factors_of_an_older_peft_lie_the_other_way(unmerged, stacks):
    """PEFT 0.18 lays them out as later releases do for transposed stacks."""

    def older(model):
        experts = model.model.layers[0].mlp.experts
        experts.is_transposed = True
        model = adapted(model, target_parameters=stacks)
        experts.is_transposed = False
        return model

    assert_close(step(converted(older(small_model("olmoe")))), step(older(small_model("olmoe"))))


def test_several_disabled_and_merged_adapters(unmerged):
    def results(model):
        model.add_adapter("other", config(r=8, lora_alpha=32))
        model.base_model.set_adapter(["default", "other"])
        yield step(model)
        model.set_adapter("other")
        yield step(model)
        with model.disable_adapter():
            yield model(tokens()).logits
        model.merge_adapter()
        yield model(tokens()).logits
        model.unmerge_adapter()
        yield step(model)
        with pytest.raises(ValueError, match="mixed"):
            model.eval()(tokens(), adapter_names=["default", "other"])

    want = list(results(adapted(small_model("olmoe"))))
    assert_close(list(results(adapted(converted(small_model("olmoe"))))), want)


@pytest.mark.parametrize("activation", ["relu2", "mish"])
def test_experts_with_no_gate(unmerged, activation):
    plain = adapted(torch.nn.Sequential(ungated_experts(activation, 128)), target_parameters=["up_proj", "down_proj"])
    model = ot.convert(copy.deepcopy(plain), None, lambda name, _: name.endswith("base_layer"))
    inputs, results = (torch.randn(9, 128), torch.randint(3, (9, 2)), torch.rand(9, 2)), []
    for each in (model, plain):
        y = each.base_model.model[0](*inputs)
        results.append([y, *torch.autograd.grad(y.square().mean(), [p for p in each.parameters() if p.requires_grad])])
    assert_close(*results)


def test_converting_packing_and_adapting_in_any_order():
    changes = ot.convert, checkpoints.pack, lambda m: adapted(m, target_modules=["q_proj", "o_proj"])
    results = []
    for order in itertools.permutations(changes):
        model = small_model("qwen3_moe").bfloat16().requires_grad_(False)
        results.append(step(functools.reduce(lambda model, change: change(model), order, model)))
        assert_same(results[-1], results[0])


@pytest.mark.timeout(240)
def test_a_packed_models_step_on_the_kernels(hopper_target, monkeypatch):
    def model():
        plain = checkpoints.pack(small_model("qwen3_moe").bfloat16().requires_grad_(False))
        return ot.convert(adapted(plain, target_modules="all-linear", target_parameters=None))

    with reference_backend():
        ours, want, kernels = model().to(hopper_target.device), step(model()), []
    launches.watch(monkeypatch, hopper_target, lambda launch: kernels.append(launch.kernel.type))
    got = step(ours)
    # The experts' four main GEMMs.
    assert sum("TwoSums" in kernel for kernel in kernels) == 4
    assert all(error(got[name].cpu(), want[name]) < 0.2 for name in want)


def test_decoding_reads_only_the_chosen_experts_adapters(unmerged):
    plain = adapted(small_model("olmoe", num_experts=16))
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (
        m.generate(tokens()[:1], **options).logits for m in (converted(copy.deepcopy(plain), "fp8_block"), plain)
    )
    assert_close(got, want)


def test_fp32_adapters_on_a_16_bit_model_and_the_registered_implementation(unmerged):
    importlib.import_module("octavo.integrations.transformers")
    want = step(adapted(small_model("olmoe").bfloat16()))
    for model, limit in ((converted(small_model("olmoe")), 0.05), (small_model("olmoe", "octavo"), 0.3)):
        got = step(adapted(model.bfloat16()))
        assert all(got[name].dtype == want[name].dtype and error(got[name], want[name]) < limit for name in want)
        assert {got[name].dtype for name in got if "lora" in name} == {torch.float32}


def test_a_wrapped_layer_compiles_whole(unmerged, fresh_compiler):
    experts = adapted(converted(small_model("olmoe"), "fp8_block")).base_model.model.model.layers[0].mlp.experts
    inputs = torch.randn(6, 128), torch.randint(4, (6, 2)), torch.rand(6, 2)
    assert torch.equal(torch.compile(experts, fullgraph=True, backend="eager")(*inputs), experts(*inputs))


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(("family", "format"), [("qwen3_moe", "fp8_tile"), ("gpt_oss", "fp8_tile"), ("olmoe", "nvfp4")])
def test_packed_experts_take_adapters(unmerged, tmp_path, family, format, first):
    from peft import PeftModel

    base = checkpoints.pack(small_model(family).requires_grad_(False), format)
    model = adapted(copy.deepcopy(base)) if first else checkpoints.pack(adapted(small_model(family)), format)
    assert len(list(packed.packed_weights(model))) == 6 and not any(p.isnan().any() for p in model.parameters())
    model.save_pretrained(tmp_path)
    quantised = step(model)
    assert torch.equal(PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)(tokens()).logits, quantised["logits"])
    checkpoints.unpack(base)
    plain = small_model(family)
    plain.load_state_dict(base.state_dict())
    want = step(adapted(plain))
    assert_close(step(ot.convert(model, None)), want)
    assert all(error(quantised[name], want[name]) < 0.4 for name in want)


@pytest.mark.parametrize("recipe", ["fp8_block", None])
@pytest.mark.parametrize(("format", "width"), [("fp8_tile", 128), ("fp8_tile", 136), ("nvfp4", 128)])
def test_backward_holds_no_copy_of_a_packed_weight(format, width, recipe):
    model = adapted(small_model("olmoe", intermediate_size=width), target_modules=["q_proj"], r=8)
    model, saved = ot.convert(checkpoints.pack(model, format), recipe), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        model(tokens()[:1, :4])
    own = {x.untyped_storage().data_ptr() for x in model.state_dict().values()}
    assert max(x.numel() for x in saved if x.untyped_storage().data_ptr() not in own) < 128 * 128 // 2


@pytest.mark.parametrize("unpacked", [False, True])
def test_merging_keeps_an_adapter_that_is_smaller_than_the_formats_step(tmp_path, caplog, unpacked):
    integration = importlib.import_module("octavo.integrations.transformers")

    def weights(model):
        checkpoints.unpack(model := copy.deepcopy(model))
        return torch.cat([p.flatten() for name, p in sorted(model.named_parameters()) if "proj" in name]).detach()

    base = checkpoints.pack(small_model("qwen3_moe").requires_grad_(False))
    before = weights(base)
    if unpacked:
        checkpoints.unpack(base)
    model = adapted(base, target_modules="all-linear", target_parameters=None, lora_alpha=0.2)
    want = ot.convert(copy.deepcopy(model), None)(tokens()).logits
    merged = model.merge_and_unload()
    assert "5 layers that were packed" in caplog.text
    assert_close(merged(tokens()).logits, want)
    with pytest.warns(UserWarning, match="would undo the adapter"):
        assert_close(ot.convert(merged)(tokens()).logits, want)
    change = weights(merged) - before
    assert 0 < change.std() < 0.02 * before.std()
    merged.save_pretrained(tmp_path / "plain")
    integration.export_fp8(merged, tmp_path / "fp8")
    for again in (integration.from_pretrained(tmp_path / "fp8", dtype=torch.float32), checkpoints.pack(merged)):
        assert float((weights(again) - before) @ change / (change @ change)) == pytest.approx(1, abs=0.1)
    assert merged.model.layers[0].mlp.experts.recipe == "fp8_block"
