import cProfile
import json
from dataclasses import replace

import pytest

import parity
import text

PROSE = "".join(f"Line {number}: a shop sells {number * 7 % 13} cakes.\n" for number in range(40))


@pytest.fixture
def run(tmp_path, monkeypatch):
    configs, *rest = parity.SETTINGS["cpu"]
    small = {name: replace(config, layers=1, context=16, vocabulary=272) for name, config in configs.items()}
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(parity.SETTINGS, device, (small, *rest))
    (tmp_path / "book.txt").write_text(PROSE, encoding="utf-8")
    return lambda *options: parity.main([str(tmp_path / "runs"), "--text", str(tmp_path / "book.txt"), *options])


@pytest.mark.slow
def test_both_models_learn_from_text_that_they_see_once(run, tmp_path, capsys):
    run("--steps", "5")
    records = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "runs").glob("*.json")}
    assert len(records) == 12
    for record in records.values():
        assert record["held_out_loss"]["5"] < record["held_out_loss"]["1"] - 0.5
        assert 5 * record["setting"]["batch"] * 16 < len(text.tokenize(PROSE.encode(), 272))
    assert len({record["held_out_loss"]["5"] for record in records.values()}) == 12
    assert capsys.readouterr().out.count("fp8_block against bf16") == 2
    assert (tmp_path / "runs" / "parity-moe.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(("model", "part"), [("dense", "feed_forward"), ("moe", "add_norm")])
def test_a_converted_run_takes_the_fused_blocks_and_loss(run, model, part, monkeypatch):
    monkeypatch.setitem(parity.VARIANTS, "fp8_block", ("fp8_block", 1))
    with cProfile.Profile() as profile:
        run("--steps", "2", "--models", model, "--variants", "fp8_block")
    called = {getattr(entry.code, "co_name", None) for entry in profile.getstats()}
    assert {"attention_input", part, "linear_cross_entropy"} <= called


@pytest.mark.slow
def test_every_variant_trains(run, tmp_path):
    others = [name for name in parity.VARIANTS if name not in ("bf16", "fp8_block", *parity.ADAM8)]
    run("--steps", "3", "--models", "moe", "--variants", *others)
    curves = [json.loads(path.read_text())["held_out_loss"] for path in (tmp_path / "runs").glob("*.json")]
    assert len(curves) == 12
    assert all(curve["3"] < curve["1"] for curve in curves)


@pytest.mark.slow
def test_the_8_bit_state_is_set_against_bf16(run, tmp_path, capsys):
    run("--steps", "3", "--models", "dense", "--variants", "bf16", "bf16_adam8")
    wide, narrow = (
        json.loads((tmp_path / "runs" / f"dense-{name}-0.json").read_text()) for name in ("bf16", "bf16_adam8")
    )
    assert 0 < abs(narrow["held_out_loss"]["3"] / wide["held_out_loss"]["3"] - 1) < 0.0025
    assert "bf16_adam8 against bf16" in capsys.readouterr().out


@pytest.mark.slow
def test_runs_side_by_side_end_where_they_do_alone(run, tmp_path):
    records = []
    for jobs in "12":
        run("--steps", "2", "--variants", "fp8_row", "--jobs", jobs)
        paths = sorted((tmp_path / "runs").glob("*.json"))
        records.append([json.loads(path.read_text())["held_out_loss"]["2"] for path in paths])
        for path in paths:
            path.unlink()
    assert len(records[0]) == 2
    assert records[1] == pytest.approx(records[0], rel=1e-3)


@pytest.mark.slow
def test_stored_runs_are_reused_only_in_their_own_setting(run, tmp_path, monkeypatch, capsys):
    run("--steps", "2", "--variants", "fp8_row")
    table = capsys.readouterr().out.splitlines()[-1]
    monkeypatch.setattr(parity, "train", pytest.fail)
    run("--steps", "2", "--variants", "fp8_row")
    assert capsys.readouterr().out.splitlines()[-1] == table
    with pytest.raises(SystemExit, match="dense-fp8_row-0.json was trained with"):
        run("--steps", "3")
    (tmp_path / "runs" / "dense-fp8_row-0.json").write_text("{")
    with pytest.raises(SystemExit, match="fp8_row-0.json is not a run's record"):
        run("--steps", "2")


def test_a_text_that_would_repeat_is_refused(run):
    with pytest.raises(SystemExit, match="too few for 500 steps"):
        run()


@pytest.mark.parametrize(
    ("bf16", "fp8", "verdict"),
    [
        ([1.0, 1.0, 1.0], 1.002, "+0.20%, within 0.25%"),
        ([1.0, 1.0, 1.0], 1.003, "+0.30%, OUTSIDE 0.25%"),
        ([0.998, 1.0, 1.002], 1.003, "+0.30%, within 0.40%"),
        ([1.0, 1.0, 1.0], float("nan"), "OUTSIDE"),
    ],
)
def test_the_margin_is_a_quarter_percent_or_the_seeds_spread(bf16, fp8, verdict):
    assert verdict in parity.summary({"bf16": bf16, "fp8_block": [fp8] * 3})[-1]


def test_a_variant_is_set_against_bf16_at_its_own_seeds():
    assert "| `mxfp8` | 1.0100 | 1.0100 | +1.00% |" in parity.summary({"bf16": [1.0, 2.0, 3.0], "mxfp8": [1.01]})
    assert "| `mxfp8` | 1.0000, 1.0000 | 1.0000 |  |" in parity.summary({"bf16": [1.0], "mxfp8": [1.0, 1.0]})
