"""What each recipe costs a pretrained model: its perplexity on English text, and a short fine-tune scored in BF16."""

import argparse
import copy
import math
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import octavo.torch as ot
import text
from cpu import Fp32Products
from octavo.formats import BLOCK
from octavo.recipes import RECIPES
from training import Schedule, evaluate, steps

BATCH = 8
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Chapters of the Python language reference that are mostly prose. They come with Python.
TOPICS = ("objects", "naming", "exceptions", "import", "types")


def load(name: str, recipe: str, device: str, rank: int = 0) -> nn.Module:
    """With a `rank`, the model has PEFT's adapters, which start alike at each call."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, use_safetensors=True)
    if rank:
        from peft import LoraConfig, get_peft_model

        model = widened(model) if model.config.model_type == "llama" else model
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear"))
    model.to(device)
    if recipe == "bf16":
        return model
    # A model this narrow gains no speed, so on a GPU only a filter converts it.
    return ot.convert(
        model, recipe, None if device == "cpu" else lambda name, _: ".layers." in name and "lora_" not in name
    )


def widened(model: Any) -> Any:
    """Return a Llama padded with zeros to widths that are multiples of 128, at which adapters are multiplied in FP8."""
    config = copy.deepcopy(model.config)
    hidden, group = config.hidden_size, config.num_attention_heads // config.num_key_value_heads
    config.num_key_value_heads += -config.num_key_value_heads % (BLOCK // math.gcd(BLOCK, config.head_dim))
    config.num_attention_heads = group * config.num_key_value_heads
    config.hidden_size += -hidden % BLOCK
    config.intermediate_size += -config.intermediate_size % BLOCK
    # The zeros lower each mean square by this factor.
    share = hidden / config.hidden_size
    config.rms_norm_eps *= share
    wide, narrow = AutoModelForCausalLM.from_config(config, dtype=model.dtype), model.state_dict()
    for key, value in wide.state_dict().items():
        old = narrow[key]
        value.zero_()[tuple(map(slice, old.shape))] = old * math.sqrt(share) if old.ndim == 1 else old
    return wide


def perplexity(model: nn.Module, windows: Tensor) -> float:
    return math.exp(evaluate(model, windows, BATCH))


def fine_tune(name: str, recipe: str, windows: Tensor, schedule: Schedule, state_bits: int, rank: int) -> nn.Module:
    """Train in `recipe`, and return the new weights in a model that is not converted, as they would be served."""
    model, served = (load(name, each, windows.device.type, rank) for each in (recipe, "bf16"))
    for _ in steps(model, windows, schedule, state_bits):
        pass
    served.load_state_dict({key: model.get_parameter(key) for key in served.state_dict()})
    return served


def reference() -> str:
    """Return `TOPICS`, and for longer runs the other chapters' paragraphs. Chapters overlap, so each comes once."""
    first = "\n".join(topics[name] for name in TOPICS)
    others = dict.fromkeys(paragraph for chapter in topics.values() for paragraph in chapter.split("\n\n"))
    return "\n\n".join([first, *(paragraph for paragraph in others if paragraph.strip() not in first)])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--text", type=Path, help="a UTF-8 file (default: the Python language reference)")
    add("--recipes", nargs="*", choices=list(RECIPES), default=list(RECIPES), help="to score (default: all)")
    add("--tune", nargs="*", choices=["bf16", *RECIPES], default=["fp8_block"], help="to fine-tune in, beside BF16")
    add("--context", type=int, default=256, help="tokens in a window (default: %(default)s)")
    add("--windows", type=int, default=8, help="to score (default: %(default)s)")
    add("--steps", type=int, default=16, help="of fine-tuning, each on further windows (default: %(default)s)")
    add("--batch", type=int, default=2, help="windows in a step (default: %(default)s)")
    add("--learning-rate", type=float, default=5e-5, help="at its peak (default: %(default)s)")
    add("--state-bits", type=int, choices=[32, 8], default=32, help="of the optimiser, in all runs but the first")
    add("--lora", type=int, default=0, metavar="RANK", help="tunes PEFT's adapters, in place of all the weights")
    args = parser.parse_args(argv)
    if args.lora < 0:
        parser.error(f"--lora must be a rank, got {args.lora}")
    if not 0 < args.learning_rate < 1:
        parser.error(f"--learning-rate must be between 0 and 1, got {args.learning_rate}")
    if args.context < 2 or min(args.windows, args.steps, args.batch) < 1:
        parser.error("--context must be at least 2, and --windows, --steps and --batch at least 1")
    try:
        words = text.read(args.text).decode() if args.text else reference()
    except text.TextError as error:
        parser.error(str(error))

    counts = [args.windows, args.steps * args.batch if args.tune else 1]
    needed, device = sum(counts) * args.context, "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(args.model)(words, truncation=True, max_length=needed)["input_ids"]
    if len(ids) < needed:
        parser.error(f"the text has {len(ids):,} tokens, and {needed:,} are needed")
    scored, training = torch.tensor(ids, device=device).view(-1, args.context).split(counts)

    torch.manual_seed(0)
    with Fp32Products() if device == "cpu" else nullcontext():
        print(f"Perplexity on {scored.numel():,} tokens")
        scores = {}
        for recipe in dict.fromkeys(["bf16", *args.recipes]):
            model = load(args.model, recipe, device)
            if recipe == "fp8_delayed":
                model(training[:1], labels=training[:1]).loss.backward()  # Its scales come from a backward pass.
            scores[recipe] = perplexity(model, scored)
            print(f"{recipe:<12}{scores[recipe]:8.2f}{scores[recipe] / scores['bf16'] - 1:+9.1%}", flush=True)
        if args.tune:
            before = math.log(scores["bf16"])
            print(f"Loss in BF16, from {before:.4f}, after {args.steps} steps on {training.numel():,} other tokens")
        losses, schedule = {}, Schedule(args.steps, args.batch, args.learning_rate)
        runs = [("bf16", 32), *((recipe, args.state_bits) for recipe in args.tune)] if args.tune else []
        for recipe, bits in dict.fromkeys(runs):
            name = recipe if bits == 32 else f"{recipe}_adam8"
            losses[name] = evaluate(fine_tune(args.model, recipe, training, schedule, bits, args.lora), scored, BATCH)
            print(f"{name:<16}{losses[name]:8.4f}{losses[name] / losses['bf16'] - 1:+9.2%}", flush=True)


if __name__ == "__main__":
    main()
