"""A pick from each line that has become a comparison, against the same calls on NumPy."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends import faults
from tests.compiler.test_tilings import replayed
from tests.functions.test_attention import uniform
from tests.places import KERNEL_PLACES

pytestmark = pytest.mark.parametrize("at", KERNEL_PLACES[:2])


def with_gradient(function, x, t):
    x = dynchain.Variable(x)
    y = function(x, t)
    return y.array, dynchain.grad([y], [x], [F.cos(y).array])[0].array


def compiled(at, function, x, t):
    with at.active():
        x, t = at.send(x), at.send(t)
        results, program = replayed(at, lambda: with_gradient(function, x, t))
        faults.raise_pending()
    assert not any(name in each.name for each in program.instructions for name in ("gather", "scatter"))
    return results


def cross_entropy(x, t):
    return -F.select_item(F.log_softmax(x), t)


def test_a_cross_entropy_with_masked_classes_and_labels_from_the_end(at):
    x, t = uniform(37, 24, dtype="float32"), numpy.arange(37, dtype="i") % 40 - 20
    x[:, 21] = x[0, 0] = -numpy.inf
    t[t == -3] = 0
    for a, b in zip(compiled(at, cross_entropy, x, t), with_gradient(cross_entropy, x.astype(float), t), strict=True):
        numpy.testing.assert_allclose(a, b, 1e-5, 1e-6)


def test_a_pick_is_exact_whatever_the_other_cells_hold(at):
    def picked(x, t):
        return F.take_along_axis(-x, t, 1)

    x = numpy.resize(numpy.array([0, numpy.nan, numpy.inf, -0.0, -numpy.inf, 2, -3], "f"), (3, 9, 8))
    t = numpy.arange(24).reshape(3, 1, 8) % 9
    with numpy.errstate(invalid="ignore"):
        (y, gx), expected = compiled(at, picked, x, t), with_gradient(picked, x, t)
    numpy.testing.assert_array_equal(y, expected[0])
    assert (numpy.signbit(y) == numpy.signbit(expected[0]))[y == 0].all()
    numpy.testing.assert_allclose(gx, expected[1], 1e-6)


@pytest.mark.parametrize("label", [24, -25])
def test_a_bad_index_raises_as_it_does_eagerly(at, label):
    t = numpy.zeros(37, "i")
    t[5] = label
    with pytest.raises(IndexError, match=rf"select_item: index {label} is outside the range \[0, 24\)"):
        compiled(at, cross_entropy, uniform(37, 24, dtype="float32"), t)
