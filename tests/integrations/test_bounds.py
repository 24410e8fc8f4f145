import copy
import json
import pickle

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo.torch as ot
from octavo import Recipe
from octavo.torch.conversion import masks
from octavo.torch.ops.attention import causal
from tests.support.attention import stand_ins
from tests.support.pretrained import error

pytestmark = pytest.mark.slow

LENGTH = 13
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, **_WINDOWS},
    "gemma3_text": {"head_dim": 8, **_WINDOWS},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 2, **_WINDOWS},
    "deepseek_v3": {"num_key_value_heads": 4, "first_k_dense_replace": 2, **_LATENT},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
}


def build(family, implementation=None, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    others = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": None}
    config = AutoConfig.for_model(family, **sizes | others | FAMILIES.get(family, {}) | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=implementation, experts_implementation="eager")


def pair(family, implementation=None, blocks=False, **changes):
    theirs = build(family, implementation, **changes)
    return ot.convert(copy.deepcopy(theirs), None, blocks=blocks, report=lambda _: None), theirs


def padding(*runs, length=LENGTH):
    places = torch.arange(length)
    return {"attention_mask": torch.stack([(places >= start) & (places < stop) for start, stop in runs]).long()}


def positions(*rows):
    return {"position_ids": torch.stack([torch.cat([torch.arange(size) for size in row]) for row in rows])}


BATCHES = {
    "plain": {"use_cache": False},
    "all real": padding((0, 13), (0, 13), (0, 13)),
    "right": padding((0, 13), (0, 3), (0, 1)),
    "left": padding((0, 13), (9, 13), (2, 13)),
    "both": padding((3, 6), (0, 0), (1, 13)),
    "packed": positions((1, 7, 5), (13,), (6, 6, 1)) | {"use_cache": False},
    "packed alike": positions((9, 4)) | {"use_cache": False},
}


def step(model, batch, shape=(3, LENGTH)):
    """Padding has labels too, so that the comparison covers every token."""
    ids = torch.randint(64, shape, generator=torch.Generator().manual_seed(1)).to(model.device)
    model.zero_grad()
    output = model(ids, labels=ids, **batch)
    output.loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": output.loss, "logits": output.logits} | gradients


def assert_alike(ours, theirs, batch, **options):
    torch.testing.assert_close(step(ours, batch, **options), step(theirs, batch, **options), rtol=1e-3, atol=2e-5)


def assert_near(got, want, limit):
    assert got.keys() == want.keys()
    assert error(got["logits"], want["logits"]) < limit
    assert error(*(torch.cat([each[name].flatten() for name in want if "." in name]) for each in (got, want))) < limit


@pytest.fixture
def built(monkeypatch):
    """The lazy masks that were made dense."""
    dense, found = masks.LazyMask.dense, []
    monkeypatch.setattr(masks.LazyMask, "dense", lambda self: found.append(self.shape) or dense(self))
    return found


@pytest.fixture
def served(monkeypatch):
    """Whether each call that reached Octavo's attention ran there."""
    attention, found = causal.attention, []

    def record(*arguments):
        y = attention(*arguments)
        found.append(y is not None)
        return y

    monkeypatch.setattr(causal, "attention", record)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_bounds_give_the_models_own_results_at_every_token(family, built, served):
    ours, theirs = pair(family, blocks=True)
    for name, batch in BATCHES.items():
        served.clear()
        assert_alike(ours, theirs, batch)
        assert not built
        assert served == [True, True] or name in ("plain", "all real"), name


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "deepseek_v3"])
def test_the_flash_kernels_get_what_they_need(family, monkeypatch, built, served):
    ours, theirs = pair(family)
    for name in ("right", "left", "both", "packed"):
        with stand_ins(monkeypatch), torch.autocast("cpu", torch.bfloat16):
            got = step(ours, BATCHES[name])
        assert_near(got, step(theirs, BATCHES[name]), 0.08)
    assert served == [True] * 8 and not built


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_the_keywords_of_flash_attention_keep_documents_apart(family, built):
    ours, theirs = pair(family)
    ids, bounds = torch.randint(64, (1, LENGTH)), torch.tensor([0, 8, 13], dtype=torch.int32)
    keywords = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 8, "max_length_k": 8}
    want = torch.cat([theirs(part).logits for part in ids.split(8, 1)], 1)
    for use_cache in (False, True):
        got = ours(ids, use_cache=use_cache, **positions((8, 5)), **keywords).logits
        torch.testing.assert_close(got, want, rtol=1e-3, atol=2e-5)
    assert not built


@pytest.mark.parametrize("part", ["model.layers", "model.layers.0", "model.layers.1.self_attn"])
def test_a_part_that_is_converted_again_keeps_documents_apart(part):
    ours, theirs = pair("llama", blocks=True)
    ot.convert(ours.get_submodule(part), None)
    ids, bounds = torch.randint(64, (1, LENGTH)), torch.tensor([0, 8, 13])
    got = ours(ids, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds, **positions((8, 5))).logits
    assert error(got, torch.cat([theirs(each).logits for each in ids.split(8, 1)], 1)) < 1e-5


def test_a_replacement_of_pytorchs_attention_gets_every_batch(monkeypatch):
    usual, models = torch.nn.functional.scaled_dot_product_attention, pair("llama")
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda *a, **k: 2 * usual(*a, **k))
    for name in ("plain", "left", "packed"):
        assert_alike(*models, BATCHES[name])


def test_what_bounds_cannot_stand_for_keeps_the_models_own_path(served):
    ours, theirs = pair("llama")
    holes = torch.ones(3, LENGTH).index_fill(1, torch.tensor([4]), 0)
    square = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH).bool()
    for batch in ({"attention_mask": holes}, {"attention_mask": square}, BATCHES["right"] | {"is_causal": False}):
        assert_alike(ours, theirs, batch)
    assert_alike(ours, theirs, {"is_causal": False})
    assert_alike(*pair("llama", "eager"), BATCHES["left"])
    chunks = {"attention_chunk_size": 4, "head_dim": 8, "moe_layers": [], "intermediate_size_mlp": 32}
    assert_alike(*pair("llama4_text", **chunks), BATCHES["left"])
    for model in (ours, theirs):
        model.set_attn_implementation("eager")
    assert_alike(ours, theirs, BATCHES["left"])
    assert not served


def test_an_overlay_keeps_its_dense_mask():
    from transformers.masking_utils import create_causal_mask

    model, _ = pair("llama")
    arguments = model.config, torch.zeros(3, LENGTH, 32), BATCHES["left"]["attention_mask"], None
    assert isinstance(create_causal_mask(*arguments), masks.LazyMask)
    blocks = torch.tensor([-1] * 5 + [0] * 8).expand(3, -1)
    for overlay in ({"block_sequence_ids": blocks}, {"and_mask_function": lambda b, h, q, k: k != 2}):
        assert type(create_causal_mask(*arguments, **overlay)) is torch.Tensor


def test_eager_attention_still_gives_its_weights_to_whoever_asks():
    (ours, theirs), ids, seen = pair("gpt_oss"), torch.randint(64, (3, LENGTH)), []
    got, want = (model(ids, output_attentions=True, **BATCHES["left"]).attentions for model in (ours, theirs))
    torch.testing.assert_close(got, want)
    ours.model.layers[0].self_attn.register_forward_hook(lambda _, __, output: seen.append(output[1]))
    ours(ids, **BATCHES["left"])
    torch.testing.assert_close(seen, [want[0]])


def test_an_eager_function_that_computes_something_else_is_called(monkeypatch, served):
    from transformers.models.gpt_oss import modeling_gpt_oss

    usual = modeling_gpt_oss.eager_attention_forward

    def capped(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
        return usual(module, query.tanh(), key, value, attention_mask, scaling, dropout)

    monkeypatch.setattr(modeling_gpt_oss, "eager_attention_forward", capped)
    assert_alike(*pair("gpt_oss"), BATCHES["left"])
    assert not served


def test_eager_layers_without_sinks_keep_their_own_attention(served):
    sizes = {
        "head_dim": 24,
        "v_head_dim": 8,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
    }
    assert_alike(*pair("mimo_v2_flash", **sizes, **_WINDOWS), BATCHES["left"])
    assert served == [True]


@pytest.mark.parametrize("writes", [False, True])
def test_code_that_looks_inside_the_mask_finds_the_dense_one(writes, served):
    seen = []

    def look(_, args, kwargs):
        if writes:
            kwargs["attention_mask"][:, :, 7:, 5] = False
        seen.append(kwargs["attention_mask"].clone())

    models = pair("llama")
    for model in models:
        model.model.layers[1].register_forward_pre_hook(look, with_kwargs=True)
    assert_alike(*models, BATCHES["right"])
    assert type(seen[0]) is torch.Tensor and torch.equal(*seen) and served == [True] * (2 - writes)


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: torch.tensor(mask.tolist()),
        lambda mask: torch.tensor(mask.data_ptr() != 0),
        lambda mask: pickle.loads(pickle.dumps(mask)),
        lambda mask: torch.from_numpy(mask.numpy()).fill_(True),
        lambda mask: torch.from_dlpack(mask).fill_(True),
        copy.deepcopy,
    ],
)
def test_code_that_reaches_for_the_masks_memory_finds_the_dense_one(read):
    models, seen = pair("mistral"), []
    for model in models:
        model.model.layers[1].register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(read(kwargs["attention_mask"])), with_kwargs=True
        )
    assert_alike(*models, BATCHES["right"])
    assert torch.equal(*seen)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_runs_by_bounds_too(family, reentrant, built, served):
    ours, theirs = pair(family, blocks=True)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(ours, theirs, BATCHES["packed"])
    assert not built and served == [True] * 4


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_generation_from_padded_prompts_is_unchanged(family):
    ids, models = torch.randint(2, 64, (3, LENGTH)), [model.eval() for model in pair(family, pad_token_id=0)]
    for cache in ("dynamic", "static"):
        options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache} | BATCHES["left"]
        with torch.inference_mode():
            assert torch.equal(*(model.generate(ids, **options) for model in models))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_compiled_layers_run_by_bounds(family, fresh_compiler, built):
    ours, theirs = pair(family)
    for layer in ours.model.layers:
        layer.self_attn.compile(fullgraph=True, backend="eager")
    for name in ("packed", "right")[: 1 + (family == "llama")]:
        assert_alike(ours, theirs, BATCHES[name])
    assert not built


def test_a_compiled_layer_with_no_kernel_builds_the_dense_mask(fresh_compiler, monkeypatch):
    ours, theirs = pair("mistral", num_hidden_layers=1)
    monkeypatch.setattr(causal, "attention", lambda *_: None)
    ours.model.layers[0].self_attn.compile(fullgraph=True, backend="eager")
    for name in ("right", "left", "packed"):
        assert_alike(ours, theirs, BATCHES[name])


def test_a_whole_model_compiles(fresh_compiler):
    ours, theirs = pair("llama")
    ours.model.compile(fullgraph=True, backend="eager")
    assert_alike(ours, theirs, BATCHES["packed"])


def test_the_config_is_untouched_and_copies_keep_their_bounds(tmp_path, served):
    ours, theirs = pair("llama")
    assert ours.config._attn_implementation == "sdpa" and vars(ours.config) == vars(theirs.config)
    for name, model in (("ours", ours), ("theirs", theirs)):
        model.save_pretrained(tmp_path / name)
    assert len({str(json.loads(path.read_text())) for path in tmp_path.glob("*/config.json")}) == 1
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_alike(other, theirs, BATCHES["right"])
    assert served == [True] * 4
    sharing = type(ours)(ours.config)
    sharing.load_state_dict(theirs.state_dict())
    assert_alike(sharing, theirs, BATCHES["right"])
    ot.convert(ours, None, bounds=False)
    assert_alike(ours, theirs, BATCHES["right"])
    assert served == [True] * 4


@pytest.mark.gpu
@pytest.mark.timeout(120)
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_bounds_on_a_gpu(family, built, served):
    theirs = build(family, head_dim=64, sliding_window=140, initializer_range=0.05).cuda()
    ours = ot.convert(copy.deepcopy(theirs), None, lambda *_: False, blocks=False, loss=False)
    batches = [
        padding((0, 300), (0, 131), (0, 1), length=300),
        padding((0, 300), (170, 300), (299, 300), length=300),
        padding((3, 60), (0, 0), (129, 300), length=300),
        positions((1, 170, 129), (300,), (150, 149, 1)) | {"use_cache": False},
        {},
    ]
    for batch in batches:
        batch = {name: x.cuda() if isinstance(x, torch.Tensor) else x for name, x in batch.items()}
        with torch.autocast("cuda", torch.bfloat16):
            got = step(ours, batch, (3, 300))
        with sdpa_kernel(SDPBackend.MATH):
            assert_near(got, step(theirs, batch, (3, 300)), 0.05)
    assert served == [True] * 10 and not built


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_positions_that_the_model_counted_are_not_read_back(family):
    ours, theirs = pair(family)
    ids = torch.randint(64, (2, LENGTH))
    with torch.profiler.profile() as ops:
        loss = ours(ids, labels=ids, use_cache=False).loss
    assert "aten::diff" not in {op.name for op in ops.events()}
    assert torch.overrides._get_current_function_mode() is None
    assert error(loss, theirs(ids, labels=ids, use_cache=False).loss) < 1e-5


def restarted_in_place(counted):
    counted[:, 5:] -= 5
    return counted


@pytest.mark.parametrize(
    "change",
    [
        lambda counted: counted % 5,
        lambda counted: counted + torch.where(counted < 5, 0, -5),
        lambda counted: torch.arange(0, 2 * LENGTH, 2).unsqueeze(0),
        lambda counted: torch.arange(1).expand(1, LENGTH),
        restarted_in_place,
    ],
)
def test_documents_in_positions_that_a_model_works_out_are_still_found(change):
    def place(module, args, kwargs):
        return args, kwargs | {"position_ids": change(torch.arange(LENGTH).unsqueeze(0))}

    ids, models = torch.randint(64, (2, LENGTH)), pair("llama")
    for model in models:
        model.model.register_forward_pre_hook(place, with_kwargs=True)
    assert error(*[model(ids, use_cache=False).logits for model in models]) < 1e-5


def test_a_call_that_fails_early_leaves_no_mode_behind():
    with pytest.raises(IndexError):
        pair("llama")[0](torch.full((1, LENGTH), 64))
    assert torch.overrides._get_current_function_mode() is None


def test_a_recipe_quantises_attention_until_the_next_one():
    theirs = build("llama").bfloat16()
    ours, recipe = copy.deepcopy(theirs), Recipe(None, None, None, attention=True)
    batches = [BATCHES[name] for name in ("plain", "both", "packed")]
    wanted = [step(ot.convert(ours, None, blocks=False, report=lambda _: None), batch) for batch in batches]
    for quantized in (True, False):
        ot.convert(ours, recipe if quantized else None, blocks=False, report=lambda _: None)
        for batch, want in zip(batches, wanted, strict=True):
            got = step(ours, batch)
            assert_near(got, want, 0.15)
            assert torch.equal(got["logits"], want["logits"]) != quantized


def test_a_model_that_makes_its_own_masks_is_not_watched():
    model, modes = ot.convert(build("llama"), None, bounds=False), []
    model.model.norm.register_forward_hook(lambda *_: modes.append(torch.overrides._get_current_function_mode()))
    model(torch.randint(64, (1, LENGTH)), use_cache=False)
    assert modes == [None]
