import json
import pathlib

import pytest

import dynchain
from tests.training import scenarios

DATA = pathlib.Path(__file__).parents[1] / "data" / "training"
RECORDED = json.loads((DATA / "chainer.json").read_text())


def assert_same(actual, expected, where="result"):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected)):
            assert_same(*pair, f"{where}[{number}]")
    else:
        assert actual == (pytest.approx(expected, rel=1e-5, abs=1e-6) if isinstance(expected, float) else expected), (
            where
        )


@pytest.mark.parametrize("scenario", scenarios.ALL, ids=lambda scenario: scenario.__name__)
def test_gives_what_chainer_gave(scenario, tmp_path):
    assert_same(scenarios.plain(scenario(dynchain, tmp_path)), RECORDED[scenario.__name__])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["snapshot_chainer.npz", "snapshot_format_1.npz"])
def test_stored_snapshots_resume(name, tmp_path):
    trainer = scenarios.full_trainer(dynchain, tmp_path)
    dynchain.serializers.load_npz(DATA / name, trainer)
    assert trainer.updater.iteration == 5
    trainer.run()
    log, expected = scenarios.log_of(trainer), RECORDED["log"]
    if name == "snapshot_chainer.npz":
        # It has no random state, which decides the last batch, and so only what came before can be compared.
        assert (log[-1]["iteration"], log[-1]["lr"]) == (8, pytest.approx(expected[-1]["lr"]))
        log, expected = log[:-1], expected[:-1]
    assert_same(log, expected)
