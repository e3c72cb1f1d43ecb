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


def test_gradients_at_the_corners_of_margins(place):
    def gradient(function, *rows):
        x = dynchain.Variable(place.send(numpy.array([rows[0]], "f")))
        function(x, *[place.send(numpy.array([row], "f")) for row in rows[1:]]).backward()
        return place.fetch(x.grad)[0].tolist()

    zero = place.send(numpy.zeros(1, "i"))
    assert gradient(lambda x: F.hinge(x, zero), [1, 0, -1]) == [0, 1, 0]
    assert gradient(lambda x0, x1: F.contrastive(x0, x1, zero), [1, 1], [1, 1]) == [0, 0]
    assert gradient(lambda *xs: F.triplet(*xs, margin=3), [0, 0], [1, 0], [2, 0]) == [0, 0]


def test_large_offsets_cost_no_accuracy(place):
    h = place.send(numpy.array([[0, 0], [1, 2], [2, 4], [3, 6]], "f") + 1e4)
    assert place.fetch(F.decov(h)) == 2.5**2
    assert place.fetch(F.r2_score(h + 0.5, h, multioutput="raw_values")) == pytest.approx([0.8, 0.95])
    near, far = (place.send(numpy.array([[value]], "f")) for value in (1e4, 1e4 + 2**-10))
    assert place.fetch(F.triplet(near * 0, far, near, 1)) == pytest.approx(2e4 / 2**10 + 1)


def test_clustering_loss_of_one_pixel_instances_has_a_finite_gradient():
    x = dynchain.Variable(numpy.random.randn(1, 2, 1, 3))
    losses = F.discriminative_margin_based_clustering_loss(x, numpy.array([[[0, 1, 2]]]), 0.5, 1.5, 4, 2)
    F.add(*losses).backward()
    assert numpy.isfinite(x.grad).all() and not x.grad[..., 0].any()


@pytest.mark.parametrize(
    "loss",
    [
        F.mean_squared_error,
        F.gaussian_kl_divergence,
        F.cross_covariance,
        lambda y, t: F.bernoulli_nll(t, y),
        lambda y, t: F.huber_loss(y, t, 0.5),
        lambda y, t: F.sigmoid_cross_entropy(y, (t > 0).astype("i")),
    ],
)
def test_losses_are_float32_under_autocast(loss):
    y, t = numpy.random.randn(4, 3).astype("e"), numpy.random.randn(4, 3).astype("f")
    with dynchain.autocast("float16"):
        actual = loss(dynchain.Variable(y), t)
    assert actual.dtype == "f"
    numpy.testing.assert_allclose(actual.array, loss(dynchain.Variable(y.astype("f")), t).array, rtol=1e-6)
