"""Draws on several cores are NumPy's own."""

import concurrent.futures
from unittest import mock

import hypothesis
import numpy
import pytest
from hypothesis import strategies as st

from dynchain import initializers
from dynchain.initializers import _gaussian


@hypothesis.given(
    seed=st.integers(0, 2**31), before=st.integers(0, 3), size=st.integers(0, 3000), guess=st.sampled_from([1.2, 1.6])
)
def test_the_values_and_the_state_are_those_of_one_call(seed, before, size, guess):
    numpy.random.seed(seed)
    numpy.random.normal(size=before)
    with mock.patch.multiple(_gaussian, _FEWEST_ATTEMPTS=32, _YIELD=guess), mock.patch("os.cpu_count", lambda: 8):
        initializers.Normal(0.3)(array := numpy.empty(size))
    reference = numpy.random.RandomState(seed)
    numpy.testing.assert_array_equal(array, reference.normal(0, 0.3, before + size)[before:])
    numpy.testing.assert_array_equal(numpy.random.normal(size=3), reference.normal(size=3))


@hypothesis.given(before=st.integers(0, 1300), count=st.integers(1, 2000))
@hypothesis.example(before=0, count=624)
@hypothesis.example(before=1, count=1248)
def test_skipping_words_leaves_the_state_that_drawing_them_does(before, count):
    skipping, drawing = numpy.random.MT19937(1), numpy.random.MT19937(1)
    skipping.random_raw(before)
    drawing.random_raw(before + count)
    assert _gaussian._can_skip()
    _gaussian._skip(skipping, count)
    numpy.testing.assert_equal(skipping.state, drawing.state)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::2], lambda x: x[0, 0, ...]])
def test_any_layout_is_filled_in_c_order(view):
    numpy.random.seed(0)
    initializers.Normal(1)(array := view(numpy.zeros((4, 3), "f")))
    numpy.testing.assert_array_equal(array, numpy.random.RandomState(0).normal(size=array.shape).astype("f"))


@mock.patch("os.cpu_count", lambda: 8)
@mock.patch.object(_gaussian, "_FEWEST_ATTEMPTS", 1 << 10)
def test_threads_never_draw_the_same_values():
    arrays = numpy.empty((16, 50_000))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(initializers.Normal(1), arrays))
    assert numpy.unique(arrays).size == arrays.size


@mock.patch("os.cpu_count", lambda: 8)
@mock.patch("concurrent.futures.thread._shutdown", True)
def test_a_thread_that_outlives_the_main_one_draws_alone():
    numpy.random.seed(0)
    initializers.Normal(1)(array := numpy.empty(300_000))
    numpy.testing.assert_array_equal(array, numpy.random.RandomState(0).normal(size=array.size))


@mock.patch("os.cpu_count", lambda: 8)
@pytest.mark.filterwarnings("error")
def test_an_overflow_is_handled_as_the_caller_has_asked():
    numpy.random.seed(0)
    with numpy.errstate(over="ignore"):
        initializers.Normal(1e5)(array := numpy.empty(300_000, "float16"))
        expected = numpy.random.RandomState(0).normal(0, 1e5, array.size).astype("float16")
    numpy.testing.assert_array_equal(array, expected)
    with numpy.errstate(over="raise"), pytest.raises(FloatingPointError):
        initializers.Normal(1e5)(array)
