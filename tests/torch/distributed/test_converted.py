"""Converted transformers models under `ExpertParallel`."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
from octavo.torch.distributed import ExpertParallel, fp8_all_gather
from octavo.torch.nn import decoding
from tests.support.families import small_causal_model
from tests.support.parallel import close, gradients, mesh, mine
from tests.support.pretrained import only_experts, small_model, tokens

pytestmark = pytest.mark.slow


def spread(model, **options):
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            parallelize_module(module, mesh(), ExpertParallel(**options))
    return model


def same_step(model, plain, tolerance):
    """Each rank takes one sequence. Gradients that are not the experts' are averaged, as DDP would."""
    ids = tokens()
    expected, got = plain(ids, labels=ids), model(mine(ids, 0), labels=mine(ids, 0))
    expected.loss.backward()
    got.loss.backward()
    close(got.logits.float(), mine(expected.logits.float(), 0), tolerance, "logits")
    for parameter in model.parameters():
        if parameter.grad is not None and not isinstance(parameter, DTensor):
            dist.all_reduce(parameter.grad.div_(2))
    found, wanted = gradients(model), gradients(plain)
    assert found.keys() == wanted.keys() and any("experts" in name for name in found)
    for name, gradient in wanted.items():
        close(found[name], gradient, tolerance, name)


def families():
    # gpt-oss has transposed, interleaved stacks with biases, and Nemotron-H's experts have no gate.
    for family, recipe in [
        ("qwen3_moe", "fp8_block"),
        ("qwen3_moe", "fp8_delayed"),
        ("gpt_oss", "fp8_block"),
        ("nemotron_h", "mxfp8"),
    ]:
        plain = ot.convert(small_causal_model(family), recipe, only_experts)
        model = spread(copy.deepcopy(plain))
        same_step(model, plain, 2e-3)
        with torch.no_grad():
            got, want = decoding.run(model, mine(tokens(), 0)), decoding.run(plain, tokens())
            close(got.logits, mine(want.logits, 0), 1e-5, "decoding")
        assert model.state_dict().keys() == plain.state_dict().keys()


def test_spread_experts_match_one_process(worlds):
    worlds(2).run(families)


def transposed():
    plain = ot.convert(small_model("gpt_oss"), filter=only_experts)
    model = fully_shard(copy.deepcopy(plain), mesh=mesh())
    assert fp8_all_gather(model) == []
    assert torch.equal(model(tokens()).logits, plain(tokens()).logits)


def test_transposed_stacks_are_gathered_as_they_are(worlds):
    worlds(2).run(transposed)


def adapted():
    from peft import LoraConfig, get_peft_model

    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = LoraConfig(r=4, target_modules=[], target_parameters=targets, init_lora_weights=False)
    plain = get_peft_model(ot.convert(small_model("qwen3_moe"), filter=only_experts), config)
    same_step(spread(copy.deepcopy(plain)), plain, 2e-3)


def test_each_rank_trains_the_adapters_of_its_experts(worlds):
    worlds(2).run(adapted)


def refusals():
    from octavo.integrations import checkpoints

    model = small_model("qwen3_moe")
    with pytest.raises(TypeError, match="call ot.convert on the model first"):
        spread(model)
    checkpoints.pack(model.requires_grad_(False), "fp8_tile")
    with pytest.raises(TypeError, match="packed weights"):
        spread(model)


def test_experts_that_cannot_be_spread_say_why(worlds):
    worlds(2).run(refusals)
