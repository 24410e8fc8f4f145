"""What each recipe costs a pretrained model: its perplexity on English text, and a short fine-tune."""

import argparse
import contextlib
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import octavo.torch as ot
import text
from octavo.recipes import RECIPES

BATCH = 8
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Chapters of the Python language reference that are mostly prose. They come with Python.
TOPICS = ("objects", "naming", "exceptions", "import", "types")


class WideProducts(TorchFunctionMode):
    """Multiplies BF16 in fp32 and rounds the result, as a GPU does. Most CPUs are far slower in BF16 itself."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (F.linear, F.scaled_dot_product_attention) or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        return function(
            *(each.float() if isinstance(each, Tensor) else each for each in args), **kwargs or {}
        ).bfloat16()


def load(name: str, recipe: str, device: str) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, use_safetensors=True).to(device)
    # A model this narrow gains no speed, so on a GPU only a filter converts it.
    return model if recipe == "bf16" else ot.convert(model, recipe, lambda name, _: ".layers." in name)


def loss(model: nn.Module, windows: Tensor) -> Tensor:
    with contextlib.nullcontext() if windows.is_cuda else WideProducts():
        return model(windows, labels=windows, use_cache=False).loss


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor) -> float:
    return math.exp(sum(float(loss(model, batch)) * len(batch) for batch in windows.split(BATCH)) / len(windows))


def fine_tune(model: nn.Module, windows: Tensor) -> None:
    optimizer = ot.AdamW(model.parameters(), lr=5e-5)
    for window in windows.split(1):
        loss(model, window).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder (default: %(default)s)")
    add("--text", type=Path, help="a UTF-8 file (default: part of the Python language reference)")
    add("--recipes", nargs="*", choices=list(RECIPES), default=list(RECIPES), help="to score (default: all)")
    add("--tune", nargs="*", choices=["bf16", *RECIPES], default=["bf16", "fp8_block"], help="to fine-tune in")
    add("--context", type=int, default=256, help="tokens in a window (default: %(default)s)")
    add("--windows", type=int, default=8, help="to score (default: %(default)s)")
    add("--steps", type=int, default=4, help="of fine-tuning, each on one further window (default: %(default)s)")
    args = parser.parse_args()
    if args.context < 2 or min(args.windows, args.steps) < 1:
        parser.error("--context must be at least 2, and --windows and --steps at least 1")
    try:
        words = text.read(args.text).decode() if args.text else "\n".join(topics[name] for name in TOPICS)
    except text.TextError as error:
        parser.error(str(error))

    needed, device = (args.windows + args.steps) * args.context, "cuda" if torch.cuda.is_available() else "cpu"
    ids = AutoTokenizer.from_pretrained(args.model)(words, truncation=True, max_length=needed)["input_ids"]
    if len(ids) < needed:
        parser.error(f"the text has {len(ids):,} tokens, and {needed:,} are needed")
    scored, training = torch.tensor(ids, device=device).view(-1, args.context).split([args.windows, args.steps])

    torch.manual_seed(0)
    scores = {}
    print(f"Perplexity on {scored.numel():,} tokens")
    for recipe in dict.fromkeys(["bf16", *args.recipes]):
        model = load(args.model, recipe, device)
        if recipe == "fp8_delayed":
            loss(model, training[:1]).backward()  # Its scales come from a backward pass.
        scores[recipe] = perplexity(model, scored)
        print(f"{recipe:<12}{scores[recipe]:8.2f}{scores[recipe] / scores['bf16'] - 1:+9.1%}", flush=True)
    for recipe in args.tune:
        model = load(args.model, recipe, device)
        fine_tune(model, training)
        print(f"{recipe:<12}{perplexity(model, scored):8.2f} after {args.steps} steps on other text", flush=True)


if __name__ == "__main__":
    main()
