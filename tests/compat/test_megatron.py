"""Megatron-Core, unmodified, with its TransformerEngine layer spec on CPU ranks, against its local spec by itself.

With OCTAVO_TEST_MEGATRON_STEPS=20 the short cases run as long as the others, and `-s` shows how far each one strays.
"""

import ast
import importlib.util
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch.nn.functional as F

ROOT = Path(__file__).parents[2]
STEPS, SHORT = 20, int(os.environ.get("OCTAVO_TEST_MEGATRON_STEPS", 4))

GPT = dict(num_layers=2, hidden_size=64, ffn_hidden_size=128, num_attention_heads=4)
GPT |= dict(hidden_dropout=0.0, attention_dropout=0.0)
LLAMA = dict(GPT, normalization="RMSNorm", gated_linear_unit=True, activation_func=F.silu, add_bias_linear=False)
MOE = dict(LLAMA, num_query_groups=2, qk_layernorm=True, num_moe_experts=4, moe_ffn_hidden_size=32, moe_router_topk=2)
MOE |= dict(moe_token_dispatcher_type="alltoall", moe_aux_loss_coeff=0.01)
# The fused RoPE of MLA is a Triton kernel of Megatron's own.
MLA = dict(LLAMA, q_lora_rank=32, kv_lora_rank=32, qk_head_dim=16, qk_pos_emb_head_dim=8, v_head_dim=16)
MLA |= dict(qk_layernorm=True, rope_type="rope", apply_rope_fusion=False)
MODELS = {"gpt": GPT, "moe": MOE, "mla": MLA}

TENSOR = dict(tensor_model_parallel_size=2)
SEQUENCE = dict(TENSOR, sequence_parallel=True)
EXPERT = dict(expert_model_parallel_size=2, expert_tensor_parallel_size=1)
PIPELINE = dict(pipeline_model_parallel_size=2)
RECOMPUTE = dict(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
LOSS = dict(cross_entropy_loss_fusion=True, cross_entropy_fusion_impl="te")
UNFUSED = dict(moe_grouped_gemm=False, moe_permute_fusion=False, moe_router_fusion=False)
DROPOUT = dict(hidden_dropout=0.1, attention_dropout=0.1)


def again(*modules):
    return dict(recompute_granularity="selective", recompute_modules=list(modules))


def case(model, ranks, recipe, fields=None, spec="te", steps=SHORT, **options):
    """`sharded` is the distributed optimiser, with overlapped collectives. `resume` is a step to restart at."""
    fields = MODELS[model] | (fields or {})
    return dict(model=model, ranks=ranks, recipe=recipe, fields=fields, spec=spec, steps=steps, **options)


# The local spec's attention takes no MLA.
LOCAL = {model: case(model, 1, "bf16", spec="sdpa" if model == "mla" else "local", steps=STEPS) for model in MODELS}
LOCAL["example"] = case("moe", 1, None, spec="sdpa", command="--model moe --spec sdpa --length 16 --steps 2")
COMPARED = {
    "gpt": case("gpt", 1, "bf16", steps=STEPS),
    "moe": case("moe", 1, "bf16", steps=STEPS),
    "mla": case("mla", 1, "bf16", steps=STEPS),
    "gpt-block": case("gpt", 1, "blockwise", dict(gradient_accumulation_fusion=False), sharded=True),
    "moe-mx": case("moe", 1, "mxfp8", UNFUSED | dict(moe_token_dispatcher_type="allgather") | again("moe")),
    "mla-fp4": case("mla", 1, "nvfp4", again("mla_up_proj", "mlp")),
    "gpt-sequence": case("gpt", 2, "bf16", SEQUENCE),
    "gpt-context": case("gpt", 2, "bf16", dict(context_parallel_size=2)),
    "gpt-tensor": case("gpt", 2, "tensorwise", TENSOR | RECOMPUTE | LOSS | dict(distribute_saved_activations=True)),
    "moe-expert": case("moe", 2, "delayed", EXPERT, sharded=True, resume=SHORT // 2),
    "moe-sequence": case("moe", 2, "blockwise", SEQUENCE | again("moe_act", "layernorm", "core_attn")),
    "moe-all": case("moe", 4, "bf16", SEQUENCE | EXPERT | PIPELINE | RECOMPUTE, sharded=True, resume=SHORT // 2),
    "mla-all": case("mla", 4, "blockwise", SEQUENCE, sharded=True),
}
OTHERS = {
    "dropout": case("gpt", 2, "delayed", SEQUENCE | DROPOUT, steps=2, filled=False),
    "dropout-again": case("gpt", 2, "delayed", SEQUENCE | DROPOUT | RECOMPUTE, steps=2, filled=False),
    **{
        name: case("moe", 2, "blockwise", dict(fp8_param=held), steps=3, filled=False, sharded=True, resume=resume)
        for name, held, resume in (("unheld", False, None), ("held", True, 2))
    },
    "example": case("moe", 1, None, command="--model moe --recipe blockwise --length 16 --steps 2"),
}


def run(cases, folder):
    folder.mkdir()
    (folder / "cases").write_bytes(pickle.dumps(cases))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in ("src", "", "examples"))}
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.megatron_ranks", folder]
    subprocess.run(command, env=environment, check=True)
    errors = [f"{file.stem}: {file.read_text()}" for file in folder.glob("*.error")]
    assert not errors, "\n".join(errors)
    return {name: ast.literal_eval((folder / f"{name}.losses").read_text()) for name in cases}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
def test_it_trains_as_its_local_spec_does(tmp_path):
    """One test, so that no second worker pays for the imports."""
    local, ours, strays = run(LOCAL, tmp_path / "local"), run(COMPARED | OTHERS, tmp_path / "ours"), []
    assert all(local[model][0][-1] < local[model][0][0] - 0.5 for model in MODELS)
    for name, settings in COMPARED.items():
        (losses, norms), (wanted, wanted_norms) = ours[name], local[settings["model"]]
        gaps = [(abs(a - b), abs(a / b - 1)) for a, b in zip(losses, wanted, strict=False)]
        gap, share = map(max, zip(*gaps, strict=True))
        # Adam would hide a gradient of the wrong size.
        norm = abs(norms[0] / wanted_norms[0] - 1)
        print(f"{name}: losses within {gap:.3e}, or {share:.3%}; the first gradient's norm within {norm:.2%}")
        if not (share < 1e-3 and norm < 2e-3 if settings["recipe"] == "bf16" else share < 0.01 and norm < 0.02):
            strays.append(name)
    assert not strays
    assert ours["dropout-again"] == ours["dropout"]
    assert ours["held"][0] == ours["unheld"][0]
    assert "moe, te, blockwise: " in ours["example"]
    assert "moe, sdpa, bf16: " in local["example"]
