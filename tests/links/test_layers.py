import json

import numpy
import pytest

import dynchain
import dynchain.links as L
from tests.operations.harness import assert_close
from tests.oracle.layer_cases import CASES, DATA, run

CHAINER = json.loads(DATA.read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_seed_gives_chainers_parameters_output_reports_and_gradients(name):
    actual, expected = run(dynchain, name), CHAINER[name]
    assert {key: value[:2] for key, value in actual.items()} == {key: value[:2] for key, value in expected.items()}
    for key in expected:
        numpy.testing.assert_allclose(actual[key][2:], expected[key][2:], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", CASES)
def test_under_autocast(name):
    with dynchain.autocast("float16"):
        actual = run(dynchain, name)
    for key, expected in CHAINER[name].items():
        assert key in ("y", "main/accuracy") or actual[key][:2] == expected[:2]
        assert_close([actual[key][2:]], [expected[2:]], 2e-2, key)


@pytest.mark.parametrize("label_key", [2, -3, "t"])
def test_classifier_without_labels(label_key):
    with pytest.raises(ValueError, match=f"label_key {label_key!r}"):
        L.Classifier(L.Linear(2), label_key=label_key)(numpy.ones((1, 2), "f"), numpy.zeros(1, "i"))


@pytest.mark.parametrize("initial", [{"initialW": numpy.ones((2, 3, 5))}, {"initial_bias": numpy.ones(6)}])
def test_maxout_refuses_arrays_that_are_laid_out_otherwise(initial):
    with pytest.raises(ValueError, match=f"Maxout: {next(iter(initial))}"):
        L.Maxout(5, 3, 2, **initial)
