"""Squares that overflow give the right answer or NaN, and never a zero that would pass for one."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.utils._dtypes import as_dtype

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NORMS = {
    "layer": F.layer_normalization,
    "rms": lambda x, gamma, beta: F.rms_normalization(x, gamma),
    "batch": F.batch_normalization,
    "group": lambda x, gamma, beta: F.group_normalization(x, 1, gamma, beta),
}


def calls(place, function, *arrays):
    """The results of an eager call, and of a replay where there are kernels."""
    arrays, step = [place.send(numpy.asarray(x, "f")) for x in arrays], dynchain.compile(function)
    with dynchain.no_backprop_mode():
        return [place.fetch(each(*arrays)) for each in (function, step, step)]


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_whose_squares_overflow_is_nan(place, name):
    signs = numpy.array([[1, -1], [-1, 1]])
    along = signs * [1e25, 3] if name == "batch" else signs * [[1e25], [3]]
    for y in calls(place, NORMS[name], along, [1, 1], [0, 0]):
        large, small = y.T if name == "batch" else y
        is_right = place.route == "cudnn" and numpy.allclose(large, [1, -1])  # Its sums may be wider.
        assert is_right or numpy.isnan(large).all()
        numpy.testing.assert_allclose(small, [-1, 1], 1e-4)


@pytest.mark.parametrize(("dtype", "wide", "size"), [("bfloat16", "f", 1e25), ("float64", "d", 1e200)])
def test_batch_normalization_overflows_alike_in_other_dtypes(place, dtype, wide, size):
    x = place.send(numpy.array([[size, -3], [-size, 3]]).astype(as_dtype(dtype)))
    y = F.batch_normalization(x, place.send(numpy.ones(2, wide)), place.send(numpy.zeros(2, wide)))
    large, small = place.fetch(y).astype("d").T
    assert (place.route == "cudnn" and numpy.allclose(large, [1, -1])) or numpy.isnan(large).all()
    numpy.testing.assert_allclose(small, [-1, 1], 1e-4)


def test_a_local_response_whose_squares_overflow_is_nan(place):
    for y in calls(place, lambda x: F.local_response_normalization(x, 1, 0, 1, 0.5), [[1e25, -3]]):
        numpy.testing.assert_allclose(y, [[numpy.nan, -1]], 1e-4)


def test_an_infinite_running_variance_is_nan(place):
    with dynchain.using_config("use_cudnn", "never"):
        for y in calls(place, F.fixed_batch_normalization, [[4, 4]], [1, 1], [0, 0], [0, 0], [numpy.inf, 4]):
            numpy.testing.assert_allclose(y, [[numpy.nan, 2]], 1e-4)


def test_softmax_of_infinity_is_nan(place):
    for y in calls(place, F.softmax, [[numpy.inf, 0], [0, 0]]):
        assert numpy.isnan(y[0, 0]) and (y[1] == 0.5).all()


def step_for(place, optimizer, gradient, hook=None):
    link = L.Linear(2, 2, nobias=True, initialW=1.0).to_device(place.device)
    optimizer.setup(link)
    if hook is not None:
        optimizer.add_hook(hook)
    link.W.grad = place.send(numpy.full((2, 2), gradient, "f"))
    optimizer.update()
    return 1 - place.fetch(link.W)


@pytest.mark.parametrize("hook", [lambda: optimizer_hooks.GradientClipping(2), optimizer_hooks.GradientLARS])
def test_a_gradient_whose_norm_overflows_is_not_dropped(place, hook):
    expected = 0.5 if place.route == "numpy" else numpy.nan
    numpy.testing.assert_allclose(step_for(place, optimizers.SGD(0.5), 1e25, hook()), expected, 1e-5)


def test_adafactor_takes_any_gradient_whose_square_fits(place):
    numpy.testing.assert_allclose(step_for(place, optimizers.Adafactor(0.25), 1e12), 0.25, 1e-5)


@pytest.mark.parametrize("optimizer", [optimizers.Adafactor, optimizers.Muon])
def test_a_matrix_rule_does_not_stand_still_when_squares_overflow(place, optimizer):
    assert numpy.isnan(step_for(place, optimizer(), 1e25)).all()


def test_a_padded_query_that_the_mask_hides_may_hold_nan(place):
    x = dynchain.Variable(place.send(numpy.array([[[[1, 2], [numpy.nan, numpy.nan]]]], "f")))
    y = F.scaled_dot_product_attention(x, x, x, place.send(numpy.array([[True, False], [False, False]])))
    F.sum(y).backward()
    numpy.testing.assert_allclose(place.fetch(y)[0, 0], [[1, 2], [0, 0]], 1e-5)
    numpy.testing.assert_allclose(place.fetch(x.grad)[0, 0], [[1, 1], [0, 0]], 1e-5, 1e-6)
