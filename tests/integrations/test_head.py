"""A converted model's loss, and its logits, against the same model's own."""

import copy
import inspect
import io
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import octavo.torch as ot
from octavo import Recipe
from octavo.torch import _private
from octavo.torch.conversion import head, logits
from tests.support import assert_near, assert_same
from tests.support.pretrained import error, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.timeout(120)

_SMALL = {
    "vocab_size": 70,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
FAMILIES = {
    "llama": {},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.3},
    "phi": {},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def build(family="llama"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SMALL | FAMILIES[family])
    return transformers.AutoModelForCausalLM.from_config(config)


def fused(model, recipe=None):
    head.convert(model, recipe)
    return model


def pair(family="llama"):
    return fused(build(family)), build(family)


def call(model, **options):
    ids = tokens(next(model.parameters()).device)
    return model(ids, **{"labels": ids.masked_fill(ids % 5 == 0, -100)} | options)


def gradients(model, loss):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.fixture
def counts(monkeypatch):
    """Count the fused losses, and how often logits are computed."""
    counts = {"losses": 0, "logits": 0}

    def counted(name, function):
        def wrapper(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return wrapper

    monkeypatch.setattr(logits, "linear_cross_entropy", counted("losses", logits.linear_cross_entropy))
    monkeypatch.setattr(logits, "_compute", counted("logits", logits._compute))
    return counts


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_models_own_and_computes_no_logits(family, counts):
    ours, theirs = pair(family)
    actual, expected = call(ours), call(theirs)
    close((actual.loss, gradients(ours, actual.loss)), (expected.loss, gradients(theirs, expected.loss)))
    assert counts == {"losses": 1, "logits": 0}
    assert_same(actual.logits, expected.logits)
    assert counts["logits"] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(50)},
        {"shift_labels": tokens().flip(1), "ignore_index": int(tokens()[0, 3])},
        {"logits_to_keep": 5, "labels": tokens()[:, -5:]},
        {"logits_to_keep": torch.tensor([7, 2]), "shift_labels": tokens()[:, :2].contiguous()},
    ],
)
def test_the_losss_keywords(options, counts):
    ours, theirs = pair()
    actual, expected = call(ours, **options), call(theirs, **options)
    close((actual.loss, gradients(ours, actual.loss)), (expected.loss, gradients(theirs, expected.loss)))
    assert counts == {"losses": 1, "logits": 0}
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_recipe_and_bf16(target, autocast, counts):
    ours, theirs = (build("gemma2").to(target.device, None if autocast else torch.bfloat16) for _ in range(2))
    with torch.autocast(target.device, torch.bfloat16, enabled=autocast):
        actual, expected = call(fused(ours, "fp8_block")), call(theirs)
    torch.testing.assert_close(actual.loss, expected.loss, rtol=3e-3, atol=0)
    (actual.loss + expected.loss).backward()
    assert_near({"head": ours.lm_head.weight.grad}, {"head": theirs.lm_head.weight.grad}, 0.08, 0.3)
    assert counts == {"losses": 1, "logits": 0}
    assert_same(actual.logits, expected.logits)


@pytest.mark.parametrize(
    ("options", "recipes"),
    [
        ({}, [Recipe.named("fp8_block")]),
        ({"loss": False}, []),
        ({"filter": lambda name, _: name != "lm_head"}, [None]),
        ({"filter": lambda name, _: True}, [Recipe.named("fp8_block")]),
        ({"filter": lambda name, _: True, "recipe": "mxfp8"}, [Recipe.named("mxfp8")]),
        ({"filter": lambda name, _: True, "recipe": Recipe.named("fp8_row").replace(batch_invariant=True)}, []),
    ],
)
def test_converts_keywords_choose_the_loss(options, recipes, monkeypatch):
    seen = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(logits, "linear_cross_entropy", lambda x, *_, recipe, **__: seen.append(recipe) or x.sum())
    call(ot.convert(build(), **options))
    assert seen == recipes


@pytest.mark.filterwarnings("error")
def test_a_head_that_the_filter_takes_has_an_exact_loss_and_a_quantised_backward(counts):
    ours, theirs = ot.convert(build(), filter=lambda name, _: name == "lm_head"), build()
    actual, expected = call(ours), call(theirs)
    got, want = gradients(ours, actual.loss)[-1], gradients(theirs, expected.loss)[-1]
    assert counts == {"losses": 1, "logits": 0} and 0.005 < error(got, want) < 0.08
    close((actual.loss, actual.logits), (expected.loss, expected.logits))
    assert error(ours(tokens()).logits, expected.logits) > 0.005


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy * ctx.saved_tensors[0]


@pytest.mark.parametrize("family", ["phi", "gemma2"])
@pytest.mark.parametrize(
    "use",
    [
        lambda out: out.loss + out[1].square().mean(),
        lambda out: out.to_tuple()[1][:, :-1].float().logsumexp(-1).mean(),
        lambda out: _Square.apply(out["logits"]).mean(),
        lambda out: F.cross_entropy(out.logits.view(-1, 70), tokens().flatten()),
        lambda out: out.logits.mul_(2).sin().mean(),
    ],
)
def test_logits_are_differentiable(family, use):
    ours, theirs = pair(family)
    close(gradients(ours, use(call(ours))), gradients(theirs, use(call(theirs))))


def test_the_losss_gradient_reaches_logits_that_are_watched():
    def watch(model):
        seen, out = [], call(model)
        out.logits.retain_grad()
        out.loss.backward()
        hooked = call(model)
        hooked.logits.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
        asked = call(model)
        return out.logits.grad, gradients(model, hooked.loss), seen, torch.autograd.grad(asked.loss, asked.logits)

    close(*map(watch, pair("gemma2")))


def _saved(x):
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def _written(x):
    view, copied = x[:, 1:], x * 2
    x.mT[0] = 0
    view[1, 1] = 5
    return x, view, copied


def _written_through_a_view(x):
    first, second = x.view(-1, 70), x[1:]
    first.zero_()
    return second + 1, x.float()


def _given_other_data(x):
    old = torch.empty(0)
    old.data = x.data
    x.data = 3 * old
    return x, old


@pytest.mark.parametrize(
    "read",
    [
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.tensor(x.tolist()),
        lambda x: torch.from_dlpack(x),
        lambda x: (x.data_ptr() != 0, len(repr(x)), x.stride(), x[:, 2:].storage_offset()),
        lambda x: (torch.cat([x, x.half().float()]), x.double(), x[..., 3:9], x.squeeze_().transpose_(0, 1)),
        copy.deepcopy,
        _saved,
        _written,
        _written_through_a_view,
        _given_other_data,
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_logits_read_as_any_tensor(read, mode, counts):
    with mode():
        actual, expected = (read(call(model).logits.detach()) for model in pair())
    assert_same(actual, expected)
    assert counts["losses"] == 1


def test_logits_cross_inference_mode():
    ours, theirs = pair()
    outside = call(ours).logits
    with torch.inference_mode():
        inside, read = call(ours).logits, outside[:, 1:].float().contiguous().argmax(-1)
    expected = call(theirs).logits
    assert_same((inside[:, 1:] + 0, read, outside), (expected[:, 1:], expected[:, 1:].argmax(-1), expected))


def test_logits_stay_those_of_their_step(counts):
    ours, theirs = pair()
    out = call(ours, output_hidden_states=True, return_dict=False)
    out[0].backward()
    torch.optim.AdamW(ours.parameters(), 0.1, fused=True).step()
    ours.lm_head.weight.data.zero_()
    out[-1][-1].data.zero_()
    assert counts == {"losses": 1, "logits": 0}
    assert_same(out[1], call(theirs).logits)


@pytest.mark.parametrize(
    ("length", "keep", "copies"),
    [(12, lambda x: x.detach(), 2), (40, lambda x: x[:, -1:].detach().clone(), 2), (40, lambda x: x.detach(), 5)],
)
def test_collected_logits_take_the_lesser_of_their_memory_and_the_weights(length, keep, copies, monkeypatch):
    (ours, theirs), ids, usual, sources = pair(), torch.randint(70, (5, 2, length)), logits.Source.close, []
    monkeypatch.setattr(logits.Source, "close", lambda self: sources.append(weakref.ref(self)) or usual(self))
    kept = [keep(ours(each, labels=each).logits) for each in ids]
    assert sum(source() is not None for source in sources) == copies
    assert_same(kept, [keep(theirs(each).logits) for each in ids])


def test_a_loop_that_holds_its_last_outputs_computes_no_logits(counts):
    ours = fused(build())
    for _ in range(4):
        outputs = call(ours)
        outputs.loss.backward()
    assert counts == {"losses": 4, "logits": 0}


def _hook(model):
    model.lm_head.register_forward_hook(lambda module, x, y: y + 1)


def _patch(model):
    model.lm_head.forward = lambda x: 2 * F.linear(x, model.lm_head.weight)


def _replace_loss(model):
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(logits.view(-1, 70), labels.flatten())


def _parametrize(model):
    nn.utils.parametrizations.weight_norm(model.lm_head)


def _wrap(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Softplus())


@pytest.mark.parametrize("change", [_hook, _patch, _replace_loss, _parametrize, _wrap])
def test_a_changed_head_or_loss_keeps_its_own_code(change, counts):
    ours, theirs = pair()
    change(ours), change(theirs)
    actual = call(ours)
    assert_same(actual.loss, call(theirs).loss)
    assert type(actual.logits) is torch.Tensor and not counts["losses"]
    assert [decision.converted for decision in head.convert(theirs, None)] == [False]


@pytest.mark.parametrize(
    ("shape", "losses"),
    [
        (lambda z: 2 * torch.tanh(z * 0.5) / 3, 1),
        (lambda z: z.tanh().tanh(), 0),
        (lambda z: z * -1, 0),
        (lambda z: z + z.mean(), 0),
        (lambda z: z.mul_(2), 0),
    ],
)
def test_the_loss_is_fused_by_what_the_model_computes(shape, losses, counts):
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, ids, labels=None):
            z = shape(self.lm_head(self.model(ids).last_hidden_state))[..., :-1, :].contiguous()
            return nn.CrossEntropyLoss(label_smoothing=0.2)(z.view(-1, 70), labels[:, 1:].flatten())

    theirs = Custom(build().config)
    ours = fused(copy.deepcopy(theirs))
    actual, expected = ours(tokens(), tokens()), theirs(tokens(), tokens())
    close((actual, gradients(ours, actual)), (expected, gradients(theirs, expected)))
    assert counts == {"losses": losses, "logits": 1 - losses}


def test_the_model_keeps_its_looks_and_can_be_copied_or_turned_back(counts):
    ours, theirs = pair()
    assert str(type(ours)) == str(type(theirs)) and repr(ours) == repr(theirs) and isinstance(ours, type(theirs))
    assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert type(ours(tokens()).logits) is torch.Tensor
    for other in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        close(call(other).loss, call(theirs).loss)
    with pytest.raises(ValueError, match="labels must be"):
        call(ours, labels=tokens() + 70)
    assert "forward" not in vars(ours.lm_head)
    head.convert(ours, None, enabled=False)
    assert_same(call(ours).loss, call(theirs).loss)
    assert counts["losses"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "losses"), [("all-linear", 1), (["lm_head"], 0)])
def test_peft(targets, losses, counts):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(1)
        options = {"target_modules": targets, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(**options))
        return gradients(model, call(model).loss)

    close(*map(adapted, pair()))
    assert counts == {"losses": losses, "logits": 0}


@pytest.mark.slow
def test_compilers(fresh_compiler):
    ours, theirs = pair()
    expected = call(theirs)
    actual = call(torch.compile(ours, backend="eager", fullgraph=True))
    close((actual.loss, actual.logits), (expected.loss, expected.logits))
    penalty = torch.compile(lambda z: (z * 2).logsumexp(-1).mean(), backend="aot_eager")
    close(gradients(ours, penalty(call(ours).logits)), gradients(theirs, penalty(expected.logits)))


@pytest.mark.slow
def test_trainer_computes_logits_only_to_evaluate(tmp_path, counts):
    def run(model):
        data = [{"input_ids": row, "labels": row} for row in tokens().repeat(2, 1)]
        options = {"max_steps": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, bf16=True, save_strategy="no", **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        loss, trained = trainer.train().training_loss, dict(counts)
        return loss, trained, trainer.predict(data).predictions

    ours, theirs = pair()
    (loss, trained, predictions), (own_loss, _, own_predictions) = run(ours), run(theirs)
    assert trained == {"losses": 4, "logits": 0} and loss == pytest.approx(own_loss, rel=3e-3)
    torch.testing.assert_close(predictions, own_predictions, rtol=0.02, atol=0.1)


def _ddp(**options):
    return lambda model: nn.parallel.DistributedDataParallel(model, **options)


def _fsdp(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.init_device_mesh("cpu", (1,))
    fully_shard(model.model.layers[0], mesh=mesh)
    policy = MixedPrecisionPolicy(output_dtype=torch.float32)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [_ddp(), _ddp(find_unused_parameters=True), _ddp(static_graph=True), _fsdp])
@pytest.mark.parametrize("first", [False, True])
def test_data_parallel_wrappers(one_rank, wrap, first, counts):
    ours, theirs = wrap(fused(build("qwen3"))) if first else fused(wrap(build("qwen3"))), wrap(build("qwen3"))
    for step, use in enumerate((lambda out: out.loss, lambda out: out.loss, lambda out: out.logits.sin().mean())):
        outputs = call(ours), call(theirs)
        for out in outputs:
            use(out).backward()
        assert counts == {"losses": step + 1, "logits": step + (step == 2)}
        close(*([_private.local(p.grad) for p in model.parameters()] for model in (ours, theirs)))
        assert_same(outputs[0].logits, outputs[1].logits)
