"""What the noise functions draw: Chainer's values under a seed on the CPU, and the right distribution everywhere."""

import numpy
import pytest
from scipy import stats

import dynchain
import dynchain.functions as F

SIZE = 8000


def floats(*values):
    return numpy.array(values, "f")


X = floats([1, 10, 100], [1, 10, 100])
ONES = numpy.ones((2, 3), "f")


@pytest.mark.parametrize(
    ("draw", "chainer"),
    [
        (lambda: F.rrelu(floats(-1, -1, 0, 2)), [-0.23933615, -0.27399778, 0, 2]),
        (lambda: F.gaussian(floats(0, 0), floats(0, 2)), [1.7640524, 1.0877402]),
        (lambda: F.gumbel_softmax(floats([0, 0, 0]), 1.0), [[0.40068054, 0.25390843, 0.345411]]),
        (lambda: F.zoneout(floats(*[1] * 5), floats(*[2] * 5), 0.6), [1, 2, 2, 1, 1]),
        (lambda: F.simplified_dropconnect(X, ONES, ratio=0.6), [[275, 250], [275, 25]]),
        (lambda: F.simplified_dropconnect(X, ONES, ratio=0.6, use_batchwise_mask=False), [[275, 250]] * 2),
    ],
)
def test_a_seed_gives_chainers_values(draw, chainer):
    numpy.testing.assert_allclose(draw().array, chainer, rtol=1e-6)


def filled(place, value, *shape, dtype="f"):
    return dynchain.Variable(place.send(numpy.full(shape or SIZE, value, dtype)))


def test_gaussian(place):
    mean, ln_var = filled(place, 3), filled(place, numpy.log(4))
    y, eps = F.gaussian(mean, ln_var, return_eps=True)
    assert stats.kstest(place.fetch(y), stats.norm(3, 2).cdf).pvalue > 1e-3
    assert (place.fetch(F.gaussian(mean, ln_var, eps=eps)) == place.fetch(y)).all()
    F.sum(y).backward()
    numpy.testing.assert_allclose(place.fetch(ln_var.grad), place.fetch(eps), rtol=1e-6)


def test_rrelu(place):
    x = filled(place, -1)
    y, r = F.rrelu(x, 0.2, 0.7, return_r=True)
    assert stats.kstest(place.fetch(r), stats.uniform(0.2, 0.5).cdf).pvalue > 1e-3
    F.sum(y).backward()
    assert (place.fetch(x.grad) == place.fetch(r)).all() and (place.fetch(y) == -place.fetch(r)).all()
    with dynchain.using_config("train", False):
        assert [set(place.fetch(v)) for v in F.rrelu(x, 0.25, 0.75, r=r, return_r=True)] == [{-0.5}, {0.5}]


@pytest.mark.parametrize("dtype", ["e", "f"])
def test_gumbel_softmax_peaks_at_each_class_with_its_probability(place, dtype):
    shares = numpy.array([0.1, 0.6, 0.3])
    y = place.fetch(F.gumbel_softmax(filled(place, numpy.log(shares), SIZE, 3, dtype=dtype)))
    assert y.dtype == dtype and numpy.isfinite(y).all()
    assert stats.chisquare(numpy.bincount(y.argmax(1)), shares * SIZE).pvalue > 1e-3


def test_gumbel_softmax_is_differentiable_in_scores_and_temperature():
    def relaxed(log_pi, tau):
        dynchain.seed(1)
        return F.gumbel_softmax(log_pi, tau)

    inputs = numpy.random.randn(3, 4), numpy.array(0.7)
    dynchain.gradient_check.check_backward(relaxed, inputs, numpy.random.randn(3, 4), eps=1e-5)


def test_zoneout(place):
    h, x = filled(place, 0), filled(place, numpy.inf)
    y = F.zoneout(h, x, 0.3)
    kept = place.fetch(y) == 0
    assert stats.binomtest(kept.sum(), SIZE, 0.3).pvalue > 1e-3
    F.sum(y).backward()
    assert (place.fetch(h.grad) == kept).all() and (place.fetch(x.grad) == ~kept).all()
    with dynchain.using_config("train", False):
        assert F.zoneout(h, x, 0.3) is x


@pytest.mark.parametrize("batchwise", [True, False])
def test_dropconnect(place, batchwise):
    y = F.simplified_dropconnect(filled(place, 1, 2, 1), filled(place, 1, SIZE, 1), None, 0.75, True, None, batchwise)
    y = place.fetch(y)
    assert set(y.flat) == {0, 4} and (y[0] != y[1]).any() == batchwise
    assert stats.binomtest((y[0] == 0).sum(), SIZE, 0.75).pvalue > 1e-3


def test_gradients_at_zero(place):
    slope = place.send(floats([0.25]))
    for function, expected in [(F.crelu, 0), (lambda x: F.prelu(x, slope[0]), 1), (lambda x: F.rrelu(x, r=slope), 1)]:
        x = filled(place, 0, 1, 1)
        F.sum(function(x)).backward()
        assert place.fetch(x.grad).item() == expected
