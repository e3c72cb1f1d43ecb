"""Backward under `cudnn_deterministic`: its order, and its sums."""

import concurrent.futures
import functools
import operator
import weakref

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.core import ordering


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setattr(type(ordering.numbering), "may_mislead", False)
    with dynchain.using_config("cudnn_deterministic", True):
        yield


FACTORS = numpy.random.RandomState(0).randn(6, 64).astype("f")


def test_terms_are_added_from_the_latest_use_to_the_first():
    x, terms = dynchain.Variable(numpy.ones(64, "f")), []
    for factor, depth in zip(FACTORS, (2, 0, 5, 1, 4, 3)):
        other = dynchain.Variable(factor)
        for _ in range(depth):
            other = F.identity(other)
        terms.append(x * other)
    F.sum(F.stack(terms)).backward()
    numpy.testing.assert_array_equal(x.grad, functools.reduce(operator.add, FACTORS[::-1]))


def on_a_new_thread(function, *arguments):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def test_it_does_not_matter_which_thread_came_first():
    def gradient(turns):
        x, terms = dynchain.Variable(numpy.ones(64, "f")), {}
        h = F.identity(x)
        for i in turns:
            terms[i] = on_a_new_thread(operator.mul, h, FACTORS[i])
        on_a_new_thread(lambda: F.sum(F.stack([terms[i] for i in range(6)]))).backward()
        return x.grad

    numpy.testing.assert_array_equal(gradient(range(6)), gradient([3, 5, 0, 2, 1, 4]))
    numpy.testing.assert_allclose(gradient(range(6)), FACTORS.sum(0), atol=1e-5)


def test_a_creator_that_is_given_late_waits_for_all_terms():
    x, early = (dynchain.Variable(numpy.ones((), "f")) for _ in range(2))
    first = early * 2
    creator = (x * 3).creator
    creator.outputs, early.creator = (weakref.ref(early.node),), creator
    (first + early * 5).backward()
    assert x.grad == 21


@pytest.mark.parametrize("use", [lambda x, i: x, lambda x, i: x[1:], lambda x, i: x[1:] if i % 3 else x])
def test_many_half_precision_terms_do_not_drift(use):
    x = dynchain.Variable(numpy.ones(3, "e"))
    sum(F.sum(use(x, i) * 0.1).astype("f") for i in range(300)).backward()
    assert x.grad.dtype == "e" and abs(float(x.grad[2]) - 30) < 0.02


def test_a_slice_is_not_added_to_an_array_that_others_hold():
    x, y = (dynchain.Variable(numpy.ones(3, "f")) for _ in range(2))
    (F.sum(x[1:]) + F.sum((x + y) * 2)).backward()
    assert x.grad.tolist() == [2, 3, 3] and y.grad.tolist() == [2, 2, 2]
