"""`convert` after transformers' own tensor and expert parallelism."""

import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import octavo.torch as ot
from octavo.torch.ops.plans import gradient
from tests.support.parallel import close, same_gradients, shaken
from tests.support.pretrained import error, small_model, tokens

pytestmark = pytest.mark.slow


def split(plain, by_experts=False):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    with tempfile.TemporaryDirectory() as folder:
        torch.save(plain.state_dict(), f"{folder}/pytorch_model.bin")
        plain.config.to_json_file(f"{folder}/config.json")
        config = DistributedConfig(tp_size=2, enable_expert_parallel=by_experts)
        return AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def split_by_transformers(by_experts):
    # Each rank's part of every weight is whole tiles, so the ranks quantise what one process does.
    plain = small_model("qwen3_moe", head_dim=128, moe_intermediate_size=256, num_experts_per_tok=4)
    model = split(plain, by_experts)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, DTensor)
    ids = tokens()
    unquantised = plain(ids).logits
    chosen = [[each.name for each in ot.conversion_plan(each) if each.converted] for each in (model, plain)]
    assert chosen[0] == chosen[1] and len(chosen[0]) == 5
    results = []
    for each in (model, plain):
        ot.convert(each)
        output = each(ids, labels=ids)
        output.loss.backward()
        with torch.no_grad():
            decoded = each(ids).logits
            with ot.cached_weights(each):
                cached = each(ids).logits
        whole = {
            name: p.grad.full_tensor() if isinstance(p, DTensor) else p.grad for name, p in each.named_parameters()
        }
        results.append(whole | {"logits": output.logits, "decoded": decoded, "cached": cached})
    assert error(results[0]["logits"], unquantised) > 1e-2
    for name, expected in results[1].items():
        assert error(results[0][name], expected) < 2e-3, name
    if by_experts:
        with pytest.raises(ValueError, match="state.history"):
            ot.convert(model, "fp8_delayed")(ids)


@pytest.mark.parametrize("by_experts", [False, True])
def test_convert_follows_transformers_own_parallelism(worlds, by_experts):
    worlds(2).run(split_by_transformers, by_experts)


def fused_blocks():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 256, "num_attention_heads": 2}
    plain = shaken(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attention_bias=True, mlp_bias=True, **sizes)))
    model, ids, outputs = ot.convert(split(plain)), tokens(), []
    with mock.patch.object(gradient, "run", wraps=gradient.run) as run:
        for each in (model, ot.convert(plain)):
            outputs.append(each(ids, labels=ids))
            outputs[-1].loss.backward()
    assert [call.args[1] for call in run.call_args_list] == ["attention_input", "attention_output", "feed_forward"] * 2
    close(outputs[0].loss, outputs[1].loss, 1e-5)
    same_gradients(model, plain, 2e-3)
    # One rank alone may read the logits, which the loss did not need.
    assert outputs[0].logits._unread()
    if dist.get_rank():
        close(outputs[0].logits, outputs[1].logits, 1e-3)

    for each in (model, plain):
        each.zero_grad()
        each(ids, labels=ids).logits.square().mean().backward()
    same_gradients(model, plain, 2e-3)

    for layer in (model.model.layers[0].mlp.up_proj, model.lm_head) if dist.get_rank() else ():
        layer.register_forward_hook(lambda *_: None)
    for each in (model, ot.convert(plain, blocks=False, loss=False)):
        each.zero_grad()
        each(ids, labels=ids).loss.backward()
    same_gradients(model, plain, 2e-3)


def test_split_layers_run_in_fused_blocks_and_a_split_head_in_the_fused_loss(worlds):
    worlds(2).run(fused_blocks)
