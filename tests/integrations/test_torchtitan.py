"""torchtitan's models, built and parallelised by its own code."""

import contextlib
import dataclasses
import importlib
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.attention.flex_attention import create_block_mask

import octavo.torch as ot
from tests.support.pretrained import error
from tests.support.ranks import World

pytestmark = pytest.mark.slow
LENGTH = 32
FLAVOURS = {"qwen3": "debugmodel_moe", "deepseek_v3": "debugmodel", "gpt_oss": "debugmodel", "llama3": "debugmodel"}


def converter(**options):
    pytest.importorskip("torchtitan")
    from octavo.integrations.torchtitan import OctavoConverter

    return OctavoConverter.Config(**options)


def spec_of(family, flavour, converters):
    module = importlib.import_module(f"torchtitan.models.{family}")
    return module.model_registry(flavour, attn_backend="flex", converters=converters)


def on_meta(*arguments):
    with torch.device("meta"):
        return spec_of(*arguments).model.build()


@pytest.mark.parametrize(("family", "flavour"), [("qwen3", "30B-A3B"), ("deepseek_v3", "16B"), ("gpt_oss", "20b")])
def test_the_converter_takes_nine_tenths_of_a_mixture(family, flavour):
    model, plain = on_meta(family, flavour, [converter(recipe="fp8_row")]), on_meta(family, flavour, None)
    model.verify_module_protocol()
    assert list(model.state_dict()) == list(plain.state_dict())
    layers = {name: each for name, each in model.named_modules() if getattr(each, "recipe", None) == "fp8_row"}
    assert not any("router" in name or "lm_head" in name for name in layers)
    taken = sum(weight.numel() for layer in layers.values() for weight in layer.parameters())
    assert taken > 0.9 * sum(weight.numel() for weight in model.parameters())


def test_names_can_be_left_out():
    model = on_meta("qwen3", "debugmodel_moe", [converter(filter_fqns=["layers.0.", "wo"])])
    taken = {name for name, each in model.named_modules() if hasattr(each, "recipe")}
    parts = "attention.qkv_linear.wqkv", "moe.routed_experts.inner_experts"
    assert taken == {f"layers.{layer}.{part}" for layer in range(1, 8) for part in parts}


def test_what_cannot_work_is_refused_before_anything_changes():
    with pytest.raises(ValueError, match="cannot be delayed"):
        converter(recipe="fp8_delayed").build()
    with pytest.raises(TypeError, match="list of strings"):
        converter(filter_fqns="wo").build()
    model = on_meta("qwen3", "debugmodel_moe", None)
    with pytest.raises(ValueError, match="cannot be delayed.*inner_experts"):
        ot.convert(model, "fp8_delayed")
    assert not any(hasattr(each, "recipe") for each in model.modules())


def causal_attention(q, k, v, *, scale, enable_gqa, return_aux, **_):
    """Stands in for flex attention, which has no backward on a CPU."""
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    scores = (q.float() @ keys.float().mT * (scale or q.shape[-1] ** -0.5)).masked_fill(
        torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1), -torch.inf
    )
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=enable_gqa)
    return out, mock.Mock(lse=scores.logsumexp(-1))


def shrink(model):
    """Keep one block, whose four experts all take every token, so that no rounding changes a route."""
    from torchtitan.config import Configurable

    model.layers[:] = model.layers[-1:]
    for name, config, *_ in model.traverse(Configurable.Config, recurse=True):
        for field in ("out_features",) if name.endswith("router.gate") else ("num_experts", "top_k"):
            if hasattr(config, field):
                setattr(config, field, 4)


def step(family, converters, parallelism):
    """Return the logits and the weights' gradients, after the steps of torchtitan's trainer."""
    from torchtitan.distributed import ParallelDims, utils
    from torchtitan.distributed.activation_checkpoint import SelectiveAC
    from torchtitan.models.common.attention import FlexAttention
    from torchtitan.trainer import Trainer

    spec = spec_of(family, FLAVOURS[family], converters)
    shrink(spec.model)
    job = Trainer.Config(model_spec=spec, activation_checkpoint=SelectiveAC.Config())
    # Its default backend needs a later PyTorch, with or without Octavo.
    job.parallelism = dataclasses.replace(job.parallelism, spmd_backend="partial_dtensor", **parallelism)
    job.training.seq_len = LENGTH
    utils.set_spmd_backend(job.parallelism.spmd_backend)
    dims = ParallelDims.from_config(job.parallelism, 2)
    with mock.patch("torchtitan.distributed.parallel_dims.device_type", "cpu"):
        dims.build_mesh()
    spec.model.update_from_config(config=job)
    with torch.device("meta"):
        model = spec.model.build()
    options = dict(training=job.training, parallelism=job.parallelism, compile_config=job.compile, dump_folder="")
    model = spec.parallelize_fn(model, parallel_dims=dims, ac_config=job.activation_checkpoint, **options)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # The only kind that gloo has.
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    with torch.no_grad():
        model.init_weights(buffer_device=None)
    ids = torch.randint(spec.model.vocab_size, (2, LENGTH), generator=torch.Generator().manual_seed(1))
    mask = create_block_mask(lambda b, h, q, k: q >= k, None, None, LENGTH, LENGTH, device="cpu")
    masks = dict.fromkeys(("basic_mask", "sliding_window_mask"), mask) if family == "gpt_oss" else mask
    with (
        mock.patch.object(FlexAttention, "compiled_flex_attn", causal_attention),
        utils.get_spmd_context(parallel_dims=dims)(),
    ):
        logits = model(ids, torch.arange(LENGTH).expand(2, -1), masks)
        logits = logits.to_local() if isinstance(logits, DTensor) else logits
        logits.float().square().sum().backward()
    gradients = {name: weight.grad.full_tensor() for name, weight in model.named_parameters() if weight.ndim > 1}
    return {"logits": logits.detach()} | gradients


def largest_errors(family, parallelism):
    want = step(family, None, parallelism)
    errors = []
    for recipe in (None, "fp8_block"):
        got = step(family, [converter(recipe=recipe)], parallelism)
        assert list(got) == list(want)
        errors.append(max(error(got[name], want[name]) for name in want if "router" not in name))
    return errors


@pytest.fixture(scope="module")
def world():
    pytest.importorskip("torchtitan")
    with World(2, 40) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("family", "parallelism"),
    [
        ("qwen3", {}),
        ("deepseek_v3", {"expert_parallel_degree": 2}),
        ("gpt_oss", {"expert_parallel_degree": 2}),
        ("llama3", {"tensor_parallel_degree": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value) or "fsdp",
)
def test_a_parallel_step_with_recompute_matches_torchtitans_own(world, family, parallelism):
    for plain, quantized in world.run(largest_errors, family, parallelism):
        assert plain < 0.01
        assert plain < quantized < 0.15


class Batches:
    """Each token follows from the one before, so that there is something to learn."""

    def __init__(self):
        self.taken = 0

    def __iter__(self):
        while True:
            self.taken += 1
            generator = torch.Generator().manual_seed(2 * self.taken + torch.distributed.get_rank())
            ids = torch.randint(1, 3, (2, LENGTH + 1), generator=generator).cumsum(1)
            yield {"input": ids[:, :-1].clone(), "positions": torch.arange(LENGTH).repeat(2, 1)}, ids[:, 1:].clone()

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@contextlib.contextmanager
def without_a_gpu():
    """Stand in for the trainer's device, its memory figures, flex attention, and a reduction that gloo lacks."""
    from torchtitan.models.common.attention import FlexAttention

    device, shard = mock.Mock(device_count=lambda: 1, current_device=lambda: 0), FSDPModule.set_gradient_divide_factor
    device.configure_mock(get_device_name=lambda _: "CPU", memory_stats=lambda _: {})
    device.get_device_properties().total_memory = 1

    def summed(module, factor):
        shard(module, factor), module.set_force_sum_reduction_for_comms(True)

    with contextlib.ExitStack() as patches:
        for name in ("tools.utils", "components.metrics", "distributed.utils", "distributed.parallel_dims"):
            place = vars(importlib.import_module(f"torchtitan.{name}"))
            patches.enter_context(mock.patch.dict(place, device_type="cpu", device_module=device))
        patches.enter_context(mock.patch.object(FlexAttention, "compiled_flex_attn", causal_attention))
        patches.enter_context(mock.patch.object(FSDPModule, "set_gradient_divide_factor", summed))
        patches.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def train(recipe, folder, first=0, steps=4):
    """Return the losses of torchtitan's own `Trainer`. It saves in `folder`, and resumes from step `first`."""
    from torchtitan.models.qwen3.config_registry import qwen3_moe_debug

    job, losses = qwen3_moe_debug(), []
    job.model_spec = spec_of("qwen3", "debugmodel_moe", recipe and [converter(recipe=recipe)])
    shrink(job.model_spec.model)
    job.tokenizer, job.dataloader = mock.Mock(), mock.Mock(build=lambda **_: Batches())
    job.dump_folder, job.debug.seed, job.parallelism.spmd_backend = str(folder), 0, "partial_dtensor"
    job.training = dataclasses.replace(job.training, local_batch_size=2, seq_len=LENGTH, steps=steps)
    job.checkpoint = dataclasses.replace(job.checkpoint, enable=True, interval=2, load_step=first or -1)
    # After its first step it calls a function of a later PyTorch, with or without Octavo.
    with mock.patch.dict(os.environ, LOCAL_RANK="0"), mock.patch("torch.distributed.set_timeout", create=True):
        trainer = job.build()
        trainer.metrics_processor.log = lambda _, loss, *__, **___: losses.append(loss)
        trainer.train()
        trainer.close()
    return losses


def three_runs(folder):
    with without_a_gpu():
        return train(None, folder / "own"), train("fp8_block", folder / "ours"), train("fp8_block", folder / "ours", 2)


def test_its_trainer_learns_and_resumes(world, tmp_path):
    own, ours, resumed = world.run(three_runs, tmp_path)[0]
    assert own[-1] < own[0] - 0.5
    assert ours == pytest.approx(own, rel=0.01)
    assert ours != own
    assert resumed == ours[2:]
