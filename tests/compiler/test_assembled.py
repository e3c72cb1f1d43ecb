"""Kernels that fetch the pieces of a padded or concatenated array, or the terms of a short sum, against NumPy."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from tests.compiler.test_tilings import replayed
from tests.functions.test_attention import uniform
from tests.places import KERNEL_PLACES


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("function", "dtype", "tolerance"),
    [
        (lambda x: F.tanh(F.pad(1 / x, ((1, 2), (3, 0)), "constant", constant_values=0.5)), "float32", 1e-5),
        (lambda x: F.softmax(F.concat([-x[:, 16:], F.sigmoid(x[:, :16])])), "bfloat16", 2e-2),
        (lambda x: F.log_softmax(F.concat([x[:, 1:] * 2, x[:, :1]])), "float32", 1e-5),
    ],
    ids=["pad", "in vectors", "one column"],
)
def test_values_that_are_not_finite_stay_in_their_cells_or_rows(at, function, dtype, tolerance):
    """An element outside a piece loads its first row or column, and computes on zeros."""
    x = uniform(37, 40, dtype=dtype)
    x[0, 0], x[5, 0], x[9, 16], x[0, 7] = numpy.nan, numpy.inf, numpy.inf, -numpy.inf
    with numpy.errstate(all="ignore"):
        expected = function(dynchain.Variable(x.astype(float))).array
    with at.active(), dynchain.no_backprop_mode():
        sent = dynchain.Variable(at.send(x))
        (actual,), program = replayed(at, lambda: [function(sent).array])
    assert len(program.instructions) == 1
    numpy.testing.assert_allclose(actual.astype(float), expected, tolerance, tolerance / 10)


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_a_short_sum_of_negative_zeros_is_positive_as_a_long_one_is(at):
    with at.active():
        x = at.send(numpy.full((4, 3), -0.0, "f"))
        (actual,), _ = replayed(at, lambda: [F.sum(x, 1).array])
    assert not numpy.signbit(actual).any()
