from unittest import mock

import pytest

import parallel
from model import Config
from tests.support.ranks import World


def train(model_parallel):
    small = Config(hidden=32, layers=1, heads=2, experts=4, expert_width=16, top_k=2, context=16), 2, 3e-2
    with (
        mock.patch.dict(parallel.SETTINGS, cpu=small),
        mock.patch("text.standard_library", lambda: b"one step after another " * 100),
    ):
        return parallel.train("cpu", model_parallel, 3)


@pytest.mark.slow
def test_the_loss_falls_alike_on_any_mesh():
    with World(4) as world:
        sharded, mixed = (world.run(train, size)[0] for size in (1, 2))
    assert mixed[-1] < mixed[0] - 0.5
    assert mixed == pytest.approx(sharded, rel=0.01)


@pytest.mark.parametrize(("ranks", "message"), [(None, "with torchrun"), ("3", "must divide the 3 ranks")])
def test_a_wrong_start_is_explained(ranks, message, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", ranks) if ranks else monkeypatch.delenv("WORLD_SIZE", raising=False)
    with pytest.raises(SystemExit):
        parallel.main(["--model-parallel", "2"])
    assert message in capsys.readouterr().err
