"""The cross entropy and its gradient in one kernel, against float64."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from tests.compiler.test_tilings import replayed
from tests.operations.harness import TOLERANCE, assert_close
from tests.places import KERNEL_PLACES


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("shape", "dtype", "normalize", "is_weighted", "power"),
    [
        ((19, 2056), "bfloat16", True, False, 1),
        ((19, 2056), "bfloat16", True, False, 2),
        ((9, 1031), "float32", False, False, 1),
        ((40, 1032), "float16", True, False, 1),
        ((5, 10000), "float32", True, False, 1),
        ((6, 60000), "float16", True, False, 1),
        ((17, 1028), "float32", True, True, 1),
    ],
)
def test_against_float64(at, shape, dtype, normalize, is_weighted, power):
    rng = numpy.random.RandomState(0)
    x, t = F.cast(3 * rng.randn(*shape), dtype).array, rng.randint(shape[1], size=(shape[0], *shape[2:]), dtype="i")
    t[::4] = -1
    weights = numpy.linspace(0, 2, shape[1]).astype(x.dtype) if is_weighted else None

    def work(x, t, weights=None):
        x = dynchain.Variable(x)
        loss = F.softmax_cross_entropy(x * 2, t, normalize, class_weight=weights)
        return [loss.array, dynchain.grad([loss * 64 if power == 1 else loss * loss], [x])[0].array]

    expected = work(x.astype(float), t, weights.astype(float) if is_weighted else None)
    with at.active():
        arrays = [at.send(each) for each in (x, t, weights) if each is not None]
        actual, program = replayed(at, lambda: work(*arrays))
    assert_close(actual, expected, TOLERANCE[dtype], "result")
    # A gradient that depends on the loss has to wait for it.
    assert any(each.name == "cross_entropy_at_once" for each in program.instructions) == (power == 1)
