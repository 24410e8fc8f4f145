"""What each task does with a model. Every contender gets the same weights, and the same batch to be checked on."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import octavo.torch as ot
from octavo.cli.bench import configs, one_rank
from octavo.cli.bench.case import device, recipe
from octavo.cli.bench.step import evidence
from octavo.cli.bench.suites import Workload

_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT = 100, 3000
_SHORT_LENGTH = 420
_PROMPTS, _PROMPT_LENGTH, _NEW_TOKENS = 8, 128, 16
_IGNORED = -100
_RANK = 16

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Job:
    """`evidence` comes first, since `run` changes the weights."""

    run: Callable[[], object]
    evidence: Callable[[], dict[str, Tensor]]
    tokens: int  # that a run trains on or makes, on average


def build(workload: Workload) -> Any:
    """Return the model with random BF16 weights, which are the same on every call."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = configs.parse(workload.config, workload.sizes[2])
    for name, value in list(vars(config).items()):
        if name.endswith(("dropout", "pdrop")) and isinstance(value, float):
            setattr(config, name, 0.0)  # Contenders would drop different elements, and fail the check.
    # None is transformers' own choice, SDPA and grouped_mm. A file's choice could name code to download.
    implementations = dict(attn_implementation=None, experts_implementation=None)
    with device():
        return AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, trust_remote_code=False, **implementations
        )


def compiled(model: Any) -> Any:
    """The baseline: each decoder layer and the loss under torch.compile."""
    if device().type == "cuda":
        for layer in _layers(model):
            layer.compile(dynamic=False)
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def _layers(model: Any) -> nn.ModuleList:
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    return max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))


def _sharded(model: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    mesh = one_rank.mesh()
    for part in (*_layers(model), model):
        fully_shard(part, mesh=mesh)
    return model


def converted(name: str | None, model: Any) -> Any:
    return ot.convert(model) if name is None else ot.convert(model, recipe(name))


def packed(model: Any) -> Any:
    from octavo.integrations import checkpoints

    return ot.convert(checkpoints.pack(model.requires_grad_(False)))


def job(task: str, model: Any, workload: Workload, small_state: bool = False) -> Job:
    """With `small_state`, the optimiser is Octavo's, in 8 bits, and clips as it steps."""
    rows, length, _ = workload.sizes
    generator = torch.Generator(device()).manual_seed(0)

    def tokens(*shape: int) -> Tensor:
        return torch.randint(model.config.vocab_size, shape, generator=generator, device=generator.device)

    def batch(length: int) -> Batch:
        return dict.fromkeys(("input_ids", "labels"), tokens(rows, length))

    match task:
        case "packed":
            return _training(model, _packed(tokens, rows, length), rows * length)
        case "short":
            mean = min(_SHORT_LENGTH, length - length // 5)
            return _training(model, map(batch, itertools.chain([mean], _new_lengths(mean))), rows * mean)
        case "decode":
            return _decoding(model, tokens(_PROMPTS, max(min(_PROMPT_LENGTH, length - _NEW_TOKENS), 1)))
        case _:
            model = _adapted(model) if task == "lora" else _sharded(model) if task == "fsdp" else model
            return _training(model, map(batch, itertools.repeat(length)), rows * length, small_state)


def _adapted(model: Any) -> Any:
    if not find_spec("peft"):
        raise RuntimeError("this task needs PEFT; install peft, or leave the task out with --tasks")
    from peft import LoraConfig, get_peft_model

    # Both factors are random, since with PEFT's zeros one of them would get no gradient to check.
    config = LoraConfig(r=_RANK, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    with device():
        return get_peft_model(model, config, autocast_adapter_dtype=False)


def _packed(tokens: Callable[..., Tensor], rows: int, length: int) -> Iterator[Batch]:
    """One row of documents. Each step has them in another order, so the bounds change and the work does not."""
    chance, documents, left = random.Random(0), [], rows * length
    while left:
        size = min(chance.randint(min(_SHORTEST_DOCUMENT, length // 4 + 1), min(_LONGEST_DOCUMENT, length)), left)
        documents.append(torch.arange(size, device=device()))
        left -= size
    while True:
        chance.shuffle(documents)
        ids, positions = tokens(1, rows * length), torch.cat(documents)[None]
        yield {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, _IGNORED)}


@cache
def _new_lengths(mean: int) -> Iterator[int]:
    """Lengths whose pairs average `mean`. Contenders share them, so that none finds another's attention plans ready."""
    offsets = random.Random(0).sample(range(1, mean // 5 + 1), mean // 5) or [0]
    return itertools.cycle(mean + sign * offset for offset in offsets for sign in (1, -1))


def _training(model: Any, batches: Iterator[Batch], tokens: int, small_state: bool = False) -> Job:
    parameters = [each for each in model.train().parameters() if each.requires_grad]
    optimizer: torch.optim.Optimizer
    if small_state:
        optimizer = ot.AdamW(parameters, lr=1e-5, weight_decay=0.01, state_bits=8, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(parameters, lr=1e-5, weight_decay=0.01, fused=True)

    def backward() -> Tensor:
        loss = model(**next(batches), use_cache=False).loss
        loss.backward()
        return loss.detach()

    def step() -> None:
        backward()
        if not small_state:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def gradients() -> dict[str, Tensor]:
        found = evidence.of_step(backward, model)
        optimizer.zero_grad()
        return found

    return Job(step, gradients, tokens)


def _decoding(model: Any, prompts: Tensor) -> Job:
    from transformers import GenerationConfig

    # With no token that ends a sequence.
    model.eval().generation_config = GenerationConfig(max_new_tokens=_NEW_TOKENS, do_sample=False, use_cache=True)
    mask = torch.ones_like(prompts)

    def generate(**options: object) -> Any:
        return model.generate(prompts, attention_mask=mask, **options)

    def logits() -> dict[str, Tensor]:
        # Rounding would send the contenders down different texts, so the tokens are dictated.
        def dictate(row: int, so_far: Tensor) -> list[int]:
            return [(row + len(so_far)) % model.config.vocab_size]

        made = generate(prefix_allowed_tokens_fn=dictate, output_logits=True, return_dict_in_generate=True)
        return {"logits": torch.cat(made.logits).float().cpu()}

    return Job(generate, logits, _PROMPTS * _NEW_TOKENS)
