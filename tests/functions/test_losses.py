"""Losses at the edges of their dtypes, and the route of sigmoid cross entropy's gradient."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import testing


def test_sigmoid_cross_entropy_of_extreme_scores(place):
    x = dynchain.Variable(place.send(numpy.array([30, -30, numpy.inf, -numpy.inf, 1e30, numpy.nan], "f")))
    losses = F.sigmoid_cross_entropy(x, place.send(numpy.array([1, 0, 1, 0, 0, -1], "i")), reduce="no")
    F.sum(losses).backward()
    numpy.testing.assert_allclose(place.fetch(losses), [numpy.exp(-30)] * 2 + [0, 0, 1e30, 0], rtol=1e-5)
    numpy.testing.assert_allclose(place.fetch(x.grad), [0, 0, 0, 0, 1, 0], atol=1e-12)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, t: F.mean_squared_error(x, t.astype("e")), 300**2 / 70000 + 1),
        (lambda x, t: F.mean_absolute_error(x, t.astype("e")), 300 / 70000 + 1),
        (F.sigmoid_cross_entropy, 300 / 70000 + 1.3133),
        (lambda x, t: F.bernoulli_nll(t, x, "mean"), 300 / 70000 + 1.3133),
    ],
)
def test_half_precision_does_not_overflow_on_the_way(place, function, expected):
    x = numpy.ones(70000, "e")
    x[0] = 300
    loss = place.fetch(function(place.send(x), place.send(numpy.zeros(70000, "i"))))
    assert loss.dtype == "e" and loss == pytest.approx(expected, 2e-3)


def test_gradients_at_kinks(place):
    x = dynchain.Variable(place.send(numpy.array([1, 2], "f")))
    F.mean_absolute_error(x, place.send(numpy.array([1, 3], "f"))).backward()
    assert place.fetch(x.grad).tolist() == [0, -0.5]


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("setting", ["always", "auto", "never"])
def test_sigmoid_cross_entropy_takes_cudnn_in_backward_only(setting, deterministic):
    x, t = dynchain.get_device(0).send((numpy.zeros(3, "f"), numpy.array([1, 0, -1], "i")))
    x = dynchain.Variable(x)
    with (
        dynchain.using_config("cudnn_deterministic", deterministic),
        testing.patch("cupy.cudnn.activation_forward") as entry,
    ):
        with dynchain.using_config("use_cudnn", setting):
            loss = F.sigmoid_cross_entropy(x, t)
        assert not entry.called
        with dynchain.using_config("use_cudnn", "never" if setting == "always" else "always"):
            loss.backward()
    assert entry.call_count == (setting == "always")
    assert x.grad.tolist() == [-0.25, 0.25, 0]
