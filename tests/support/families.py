"""Any causal language model of transformers, made small."""

import collections
import contextlib
import statistics
from unittest import mock

import torch

from octavo.torch.conversion.blocks import parts
from octavo.torch.ops.blocks import api
from tests.support.pretrained import tokens

# Whichever of these a family's config has.
_SIZES = {
    "vocab_size": 64,
    "vocab_size_per_layer_input": 64,
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embed_dim", "word_embed_proj_dim", "embedding_size"], 64),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_dim", "ffn_hidden_size", "d_ff", "dff"], 96),
    **dict.fromkeys(["decoder_ffn_dim", "encoder_ffn_dim", "dense_intermediate_size", "n_inner"], 96),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"], 32),
    **dict.fromkeys(["expert_ffn_hidden_size", "moe_shared_expert_intermediate_size"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads", "attention_heads"], 4),
    **dict.fromkeys(["decoder_attention_heads", "encoder_attention_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads"], 2),
    **dict.fromkeys(["head_dim", "global_head_dim", "v_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 16),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "hidden_size_per_layer_input"], 8),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "chunk_size", "mamba_chunk_size"], 8),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads"], 8),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim"], 16),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "state_size"], 8),
    "mamba_d_ssm": 128,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
    "is_decoder": True,
}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID | {"num_experts_per_token": 2, "linear_num_heads": 2, "linear_head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": _HYBRID | {f"indexer_{key}": value for key, value in _INDEXER.items()},
    # It seeds its dropout afresh at each call.
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"], "local_attn_chunk_length": 4}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64},
    "xlm": {"emb_dim": 64},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_head_dim": 32},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "llama4_text": {"no_rope_layers": [1, 0], "moe_layers": [1]},
}
_MOST_WEIGHTS = 20_000_000
_FUSED = "rms_norm", "add_norm", "turn_heads", "attention_input", "attention_output", "feed_forward"


def causal_families():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def small_causal_model(family, everywhere=False, **changes):
    """Return a model whose norms and biases are random too, since ones and zeros would hide a mistake.

    With `everywhere`, each token goes to every expert.
    """
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    sizes = _shrink(CONFIG_MAPPING[family]().to_dict())
    if everywhere and "num_experts_per_tok" in sizes:
        sizes["num_experts_per_tok"] = _SIZES["num_experts"]
    config = CONFIG_MAPPING[family](**sizes | changes)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_WEIGHTS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").float()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and ("norm" in name or name.endswith("bias")):
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def _shrink(usual):
    sizes = {key: value for key, value in _SIZES.items() if key in usual and not isinstance(usual[key], list)}
    if "kv_lora_rank" in sizes:
        sizes = {key: value for key, value in sizes.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    inner = {key: _shrink(value) for key, value in usual.items() if key.endswith("_config") and isinstance(value, dict)}
    return sizes | inner | _CHANGES.get(usual.get("model_type"), {})


def step(model, autocast=False):
    """Return the loss, the logits and every gradient, by name. Dropout draws the same at each call."""
    ids = tokens(model.device)
    model.zero_grad()
    torch.manual_seed(1)
    with torch.autocast(ids.device.type, torch.bfloat16, autocast):
        output = model(ids, labels=ids)
    output.loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"loss": output.loss, "logits": output.logits} | gradients


def assert_same_step(got, want, tolerance=1e-4):
    """A gradient that is zero but for rounding, such as that of k's bias, is held to the others' scale."""
    assert {name: x is None for name, x in got.items()} == {name: x is None for name, x in want.items()}
    norms = {name: float(x.detach().float().norm()) for name, x in want.items() if x is not None}
    floor = 1e-2 * statistics.median(norms.values())
    for name, norm in norms.items():
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert (got[name].detach().float() - want[name].detach().float()).norm() <= tolerance * max(norm, floor), name


@contextlib.contextmanager
def fused_calls():
    """Count the calls that converted blocks make of each fused function."""

    class Counting:
        def __getattr__(self, name):
            calls[name] += name in _FUSED
            return getattr(api, name)

    def run(self, sources, settings, part, *operands):
        """A call that repeats an earlier one does not reach its part."""
        reached = []
        results = usual(self, sources, settings, lambda *given: reached.append(True) or part(*given), *operands)
        calls[part.__name__] += not reached
        return results

    calls, usual = collections.Counter(), parts.Repeats.run
    with mock.patch.object(parts, "blocks", Counting()), mock.patch.object(parts.Repeats, "run", run):
        yield calls
    calls += collections.Counter()  # Drops the zeros.
