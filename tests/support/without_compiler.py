"""Jobs that need no Triton on Hopper. As a script it runs them on a GPU, with Triton's import blocked."""

import sys
import warnings

if __name__ == "__main__":
    sys.modules["triton"] = None

import torch

import octavo.torch as ot
from octavo.integrations import checkpoints
from tests.support.families import small_causal_model

MODES = "bf16", "autocast", "packed lora"
_WIDTHS = "hidden_size", "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"


def train(family, mode, device, steps=1):
    """Return the losses of some steps, each on a plain, a padded and a packed batch."""
    from peft import LoraConfig, get_peft_model
    from transformers import CONFIG_MAPPING

    usual = CONFIG_MAPPING[family]().to_dict()
    widths = [name for name in _WIDTHS if name in usual] + ["head_dim"] * (family not in ("deepseek_v3", "olmoe"))
    model = small_causal_model(family, initializer_range=0.03, **dict.fromkeys(widths, 128))
    model.to(device, torch.float32 if mode == "autocast" else torch.bfloat16)
    ot.convert(model, filter=lambda name, _: name.endswith(("proj", "experts")))
    if mode == "packed lora":
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        checkpoints.pack(model, "fp8_tile")
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = ot.AdamW(trained, 2e-3, state_bits=8, max_grad_norm=1.0)
    ids, places = torch.randint(2, 64, (2, 16), device=device), torch.arange(16, device=device).expand(2, 16)
    losses = []
    for _ in range(steps):
        for batch in ({}, {"attention_mask": (places < 12).long()}, {"position_ids": places % 10}):
            with torch.autocast(device, torch.bfloat16, mode == "autocast"), ot.cached_weights(model):
                losses.append(model.train()(ids, labels=ids, use_cache=False, **batch).loss)
                losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach().view(steps, -1)


def run_layer(device):
    options = {"activation": "swiglu", "normalization": "RMSNorm", "qk_norm": True, "bias": False}
    layer = ot.TransformerLayer(128, 128, 1, device=device, dtype=torch.bfloat16, **options)
    x, angles = torch.randn(2, 8, 128, device=device).bfloat16(), torch.rand(16, 64, device=device)
    bounds = torch.tensor([0, 8, 16], dtype=torch.int32, device=device)
    results = [
        layer(x, angles=angles),
        layer(x, angles=angles, positions=torch.arange(8, device=device)),
        layer(x.flatten(0, 1), angles=angles, cu_seqlens=bounds).view_as(x),
    ]
    sum(results).sum().backward()
    with torch.no_grad():
        return [*results, layer(x, angles=angles, cache=layer.attention.new_cache(2, 8))]


if __name__ == "__main__":
    from octavo.torch.ops.attention import reference

    warnings.filterwarnings("error", ".*reference")
    usual = reference.attention
    reference.attention = lambda q, *rest: sys.exit("attention fell to the reference") if q.is_cuda else usual(q, *rest)
    first, *others = run_layer("cuda")
    for other in others:
        torch.testing.assert_close(other, first, rtol=0.05, atol=0.1)
    for family in sys.argv[1:]:
        for mode in MODES:
            losses = train(family, mode, "cuda", 4)
            print(family, mode, losses[0].tolist(), losses[-1].tolist(), flush=True)
            assert (losses[-1] < losses[0] - 0.05).all()
