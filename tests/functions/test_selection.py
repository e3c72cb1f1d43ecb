"""Sorting, segments and norms where the records do not reach: long rows, ties, special values and extremes."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F

NAN, INF = numpy.nan, numpy.inf


def stable_order(x, descending):
    ranks = numpy.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaN is one value, and the largest.
    return numpy.argsort(-ranks if descending else ranks, kind="stable")


def with_ties(shape, dtype):
    x = numpy.random.randint(-300, 300, shape).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[numpy.random.randint(x.size, size=12)] = [NAN, -NAN, INF, -INF, 0.0, -0.0] * 2
    return x


@pytest.mark.parametrize(
    ("shape", "k"),
    [((300, 5), 2), ((2, 1024), 1024), ((2, 1025), 3), ((1, 9300), 1500), ((9, 200), 20), ((1, 2100), 80)],
)
def test_long_and_many_rows(place, shape, k):
    x = with_ties(shape, "f")
    assert (place.fetch(F.argsort(place.send(x))) == stable_order(x, False)).all()
    values, indices = map(place.fetch, F.topk(place.send(x), k))
    assert (indices == stable_order(x, True)[:, :k]).all()
    numpy.testing.assert_array_equal(values, numpy.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("dtype", ["float64", "int64", "uint8"])
def test_keys_of_other_types(place, dtype):
    x = with_ties((1100,), dtype) * (2**40 if dtype == "int64" else 1)
    assert (place.fetch(F.argsort(place.send(x), descending=True)) == stable_order(x, True)).all()
    for largest in False, True:
        assert (place.fetch(F.topk(place.send(x), 9, largest=largest).indices) == stable_order(x, largest)[:9]).all()


def test_the_few_smallest_may_be_nan(place):
    x = numpy.where(numpy.arange(300) == 77, 1, NAN).astype("f")
    assert place.fetch(F.topk(place.send(x), 4, largest=False).indices).tolist() == [77, 0, 1, 2]


@given(st.lists(st.floats(width=32), min_size=1, max_size=200), st.integers(0, 200), st.booleans())
def test_topk_of_any_values(values, k, largest):
    x, k = numpy.array(values, "f"), min(k, len(values))
    assert F.topk(x, k, largest=largest).indices.array.tolist() == stable_order(x, largest)[:k].tolist()


def gradient(place, function, values, *args, **kwargs):
    x = dynchain.Variable(place.send(numpy.array(values, "f")))
    y = function(x, *args, **kwargs)
    return place.fetch(y), place.fetch(dynchain.grad([y], [x])[0])


def test_only_the_last_of_repeated_writes_counts(place):
    target, indices = place.send(numpy.zeros(3, "f")), place.send(numpy.array([2, 0, -1], "i"))
    y, gx = gradient(place, lambda values: F.put_along_axis(target, indices, values), [5, 6, NAN])
    numpy.testing.assert_array_equal([y, gx], [[6, 0, NAN], [0, 1, 1]])


def test_segments(place):
    ids = place.send(numpy.array([0, 0, 0, 2, 3], "i"))
    y, gx = gradient(place, F.segment_max, [-3, -1, -1, -INF, NAN], ids, 4)
    numpy.testing.assert_array_equal(y, [-1, 0, -INF, NAN])
    assert gx.tolist() == [0, 0.5, 0.5, 1, 1]


def test_integers_and_booleans_keep_their_values():
    x = numpy.array([[2**60 + 1, 2], [3, 2**60 + 3]])
    assert F.tril(x).array.tolist() == numpy.tril(x).tolist()
    assert F.triu(x > 2).array.tolist() == [[True, False], [False, True]]
    assert F.sort(x, 0).array.tolist() == numpy.sort(x, 0).tolist()
    assert F.segment_sum(x, numpy.array([1, 1]), 2).array.tolist() == [[0, 0], [2**60 + 4, 2**60 + 5]]
    assert F.put_along_axis(x, numpy.array([[0]]), 2**60 + 5).array[:, 0].tolist() == [2**60 + 5] * 2


def test_a_triangle_drops_what_is_not_finite():
    assert F.tril(numpy.array([[1, NAN], [INF, 2]])).array.tolist() == [[1, 0], [INF, 2]]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_length_that_fits_is_found(place, scale):
    y, gx = gradient(place, F.norm, [3 * scale, 4 * scale])
    numpy.testing.assert_allclose([y / scale, *gx], [5, 0.6, 0.8], 1e-6)


@pytest.mark.parametrize("ord", [None, 1, 3, 0.5, -2, INF])
def test_the_norm_of_zeros_has_a_zero_gradient(ord):
    x = dynchain.Variable(numpy.zeros(3))
    (y := F.norm(x, ord)).backward()
    assert (y.item(), x.grad.tolist()) == (0, [0, 0, 0])


@pytest.mark.parametrize("ord", [None, 0, 1, -1, 2, 2.5, -2, INF, -INF])
def test_vector_norms(ord):
    x = numpy.array([[1, -2, 0.5], [0, 3, 4], [INF, 1, 2], [0, 0, 0]])
    with numpy.errstate(divide="ignore"):
        expected = numpy.linalg.norm(x, ord, 1)
    numpy.testing.assert_allclose(F.norm(x, ord, 1).array, expected)


def test_an_offset_does_not_blur_the_spread(place):
    y, gx = gradient(place, F.std, numpy.full(1000, 100.1))
    assert y == 0 and not gx.any()
    assert place.fetch(F.var(place.send(numpy.array([0, 1, 2, 3], "f") + 2**23))) == 1.25


def test_a_variance_without_freedom_is_nan():
    assert numpy.isnan([F.var(numpy.ones(1), ddof=1).item(), F.std(numpy.ones(0)).item()]).all()
