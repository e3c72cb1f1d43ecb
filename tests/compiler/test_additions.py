"""Products that add themselves to what a formula has made."""

from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.compiler import trials
from tests.compiler.test_long_sums import normal, replayed
from tests.operations.harness import assert_close
from tests.places import KERNEL_PLACES


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
def test_the_gradient_of_a_gate(at):
    def step(x, W, gy):
        return dynchain.grad([F.linear(x, W) * F.tanh(x)], [x, W], [gy])

    arrays = normal(300, 64), normal(64, 64, seed=1), normal(300, 64, seed=2)
    with mock.patch.object(trials, "faster_together", lambda choices, program: [False] * len(choices)):
        actual, names = replayed(at, step, *arrays)
    x, W, gy = (each.astype(float) for each in arrays)
    gated = gy * numpy.tanh(x)
    assert "add" not in names.split("+")
    assert_close(actual, [gated @ W + gy * (x @ W.T) / numpy.cosh(x) ** 2, gated.T @ x], 1e-5, "gradients")
