import itertools
import json
from dataclasses import replace

import pytest
import torch

from octavo.cli import main
from octavo.cli.bench import configs
from octavo.cli.bench.step import jobs, options
from octavo.cli.bench.suites import SUITES

pytestmark = pytest.mark.slow

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 256,
    "max_position_embeddings": 40,
}
DENSE = json.loads(configs.QWEN3_0_6B) | SMALL
MOE = json.loads(configs.QWEN3_30B_TWELFTH) | SMALL | {"num_experts": 4, "num_experts_per_tok": 2}


def bench(tmp_path, config, *options, suite="step"):
    (tmp_path / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
    quick = "--repeats", "1", "--round-seconds", "0.001", "--json", str(tmp_path / "results.json")
    status = main(["bench", suite, "--config", str(tmp_path), *quick, *options])
    document = json.loads((tmp_path / "results.json").read_text())
    return status, {(result["task"], result["contender"]): result for result in document["results"]}, document


@pytest.mark.parametrize("config", [DENSE, MOE], ids=["dense", "moe"])
def test_every_task_is_checked_and_timed(tmp_path, capsys, config):
    status, results, _ = bench(tmp_path, config)
    assert status == 0
    assert [task for task, contender in results if contender == "baseline"] == ["step", "lora", "fsdp"]
    assert results["step", "baseline"]["metrics"]["error"] < 0.05
    out = capsys.readouterr().out
    for task in SUITES["step"].tasks:
        eager, ours = results[task, "eager"], results[task, "octavo"]
        assert ours["sizes"] == [2, 40, 2]
        assert ours["speedup"]["eager"] == pytest.approx(eager["metrics"]["time_us"] / ours["metrics"]["time_us"])
        assert f"{ours['speedup']['eager']:.3f}" in out
        assert task == "decode" or ours["metrics"]["error"] > 0.02
    for key in (("step", "octavo-8bit"), ("lora", "octavo-8bit"), ("lora", "octavo-packed")):
        assert results[key]["speedup"]["baseline"] > 0


def test_on_a_model_that_fills_the_card_only_the_rivals_recompute(tmp_path, monkeypatch):
    small = replace(SUITES["step"].workloads[4], config=json.dumps(DENSE), sizes=(2, 40, 2))
    monkeypatch.setattr(options, "workloads", lambda *_: [small])
    recomputing, usual = [], jobs.job

    def job(task, model, *others):
        recomputing.append(model.is_gradient_checkpointing)
        return usual(task, model, *others)

    monkeypatch.setattr(jobs, "job", job)
    status, results, _ = bench(tmp_path, DENSE)
    assert (status, list(results)) == (0, [("step", "baseline"), ("step", "octavo-8bit")])
    assert recomputing == [True, True, False]


def lose_a_gradient(model):
    model.model.layers[1].mlp.up_proj.weight.register_hook(torch.zeros_like)


def shift_the_loss(model):
    model.register_forward_hook(lambda module, inputs, output: type(output)(loss=output.loss + 0.1))


def ignore_the_documents(model):
    model.register_forward_pre_hook(lambda module, args, kw: (args, kw | {"position_ids": None}), with_kwargs=True)


def swap_the_logits(model):
    model.lm_head.register_forward_hook(lambda module, inputs, output: output.flip(-1))


@pytest.mark.parametrize(
    ("spoil", "task", "message"),
    [
        (lose_a_gradient, "step", "row 1 of d model.layers.*.mlp.up_proj.weight"),
        (shift_the_loss, "step", "the loss is off"),
        (ignore_the_documents, "packed", "is off by"),
        (swap_the_logits, "decode", "logits is off"),
    ],
)
def test_a_wrong_model_is_not_timed(tmp_path, monkeypatch, spoil, task, message):
    monkeypatch.setattr(jobs.ot, "convert", lambda model: spoil(model) or model)
    status, results, _ = bench(tmp_path, DENSE, "--tasks", task, "--contenders", "octavo")
    assert status == 1
    assert list(results) == [(task, "octavo")]
    assert message in results[task, "octavo"]["failure"]
    assert results[task, "octavo"]["metrics"] == {}


def test_nothing_is_timed_without_the_eager_models_results(tmp_path):
    status, results, _ = bench(tmp_path, DENSE | {"hidden_act": "unheard-of"}, "--tasks", "step")
    assert status == 1
    assert "unheard-of" in results["step", "eager"]["failure"]
    assert "cannot be checked" in results["step", "octavo"]["failure"]


def test_a_slice_runs_other_recipes_and_its_first_step(tmp_path):
    options = "--sizes", "3,24,1", "--tasks", "step", "--recipe", "none", "fp8_delayed", "nvfp4", "--first-step"
    status, results, document = bench(tmp_path, DENSE | {"attention_dropout": 0.5}, *options)
    assert status == 0
    errors = [results["step", name]["metrics"]["error"] for name in ("octavo-none", "octavo", "octavo-nvfp4")]
    assert 2 * errors[0] < errors[1] < errors[2] / 2
    assert document["first_step"]["cold_s"] > 0


def test_the_released_convert_command_runs(tmp_path):
    options = "--tasks", "step", "--contenders", "grouped_mm", "octavo", "octavo-norms"
    status, results, _ = bench(tmp_path, DENSE, *options, suite="convert")
    assert (status, list(results)) == (0, [("step", "eager"), ("step", "octavo")])


def test_the_standard_models_have_the_real_ones_sizes(monkeypatch):
    monkeypatch.setattr(jobs, "device", lambda: torch.device("meta"))
    shares, workloads = (12, 4, 1, 1, 1, 1), SUITES["step"].workloads
    billions = [share * jobs.build(each).num_parameters() / 1e9 for share, each in zip(shares, workloads, strict=True)]
    assert billions == pytest.approx([30.5, 8.03, 1.72, 0.596, 8.03, 30.5], rel=0.002)


def test_short_lengths_do_not_recur_and_average_the_mean():
    lengths = list(itertools.islice(jobs._new_lengths.__wrapped__(420), 100))
    assert len(set(lengths)) == 100
    assert sum(lengths) == 100 * 420


def test_a_config_reads_the_same_as_windows_saves_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(configs.read(tmp_path)) == DENSE


def test_the_language_model_of_a_multimodal_config_is_sliced():
    config = configs.parse(json.dumps({"model_type": "gemma3", "text_config": {"num_hidden_layers": 12}}), 6)
    assert (config.model_type, config.num_hidden_layers, len(config.layer_types)) == ("gemma3_text", 6, 6)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (b"{", [], "not JSON"),
        (b" " * (1 << 21), [], "at most 1,048,576 bytes"),
        ([], [], "model_type must be"),
        ({"model_type": "remote", "auto_map": {}}, [], "got 'remote'"),
        ({"model_type": "vit"}, [], "not a causal language model"),
        (DENSE | {"hidden_size": "wide"}, [], "hidden_size"),
        (DENSE, ["--sizes", "1,8,3"], "at most the model's 2"),
        (DENSE, ["--sizes", "1,41,1"], "from 2 to the model's 40"),
        (DENSE, ["--config", "no/such/folder"], "cannot read no/such/folder"),
    ],
    ids=range(9),
)
def test_a_bad_config_names_its_cause(tmp_path, capsys, config, options, message):
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, config, *options)
    assert message in capsys.readouterr().err
