"""Where a replay could part from an eager call: sums in a narrow dtype, and writes between forward and backward."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends import array_ops
from dynchain.backends.ir.program import Matmul
from dynchain.compiler import trials
from tests.compiler.test_long_sums import normal
from tests.compiler.test_tilings import replayed
from tests.operations.harness import TOLERANCE, assert_close
from tests.places import KERNEL_PLACES

pytestmark = pytest.mark.parametrize("at", KERNEL_PLACES[:2])


def both_ways(at, step, *arrays):
    """The eager results, a replay's, and its program. Each call has arrays of its own to write to."""
    with at.active():
        first, second = ([at.send(x.copy()) for x in arrays] for _ in range(2))
        return list(map(at.fetch, step(*first))), *replayed(at, lambda: step(*second))


def products_in(program):
    return [x for each in program.instructions if type(x := getattr(each, "product", each)) is Matmul]


def factors(dtype, *values):
    """For each value, two matrices whose product is 1,024 times that throughout."""
    return [F.cast(numpy.full((16, 16), x), dtype).array for value in values for x in (value, 64.0)]


def product(a, b):
    return F.matmul(dynchain.Variable(a) * 2, dynchain.Variable(b) / 2)


@pytest.mark.parametrize(
    ("narrow", "wide", "values", "count"),
    [
        ("float16", "f", (40, 40), 1),
        ("bfloat16", "f", (512, 1), 1),
        ("float16", "d", (40, 40), 2),
        ("float32", "d", (2.0**117, 2.0**117), 2),
    ],
)
def test_products_that_are_widened_and_added(at, narrow, wide, values, count):
    def step(a, b, c, d):
        return [(F.cast(product(a, b), wide) + F.cast(product(c, d), wide)).array]

    # Each product fits the narrow dtype, and their sum does not.
    eager, actual, program = both_ways(at, step, *factors(narrow, *values))
    assert numpy.isfinite(eager[0]).all() and (actual[0] == eager[0]).all()
    assert len(products_in(program)) == count


@pytest.mark.parametrize("steps", [4, 8])
def test_a_scaled_gradient_of_a_float32_weight_in_float16(at, steps):
    def step(x, W, gy):
        W = dynchain.Variable(W)
        with dynchain.autocast("float16"):
            ys = [F.matmul(each * 2, W) for each in F.separate(x)]
        return [dynchain.grad(ys, [W], [y.array for y in F.separate(F.cast(gy, "e"))])[0].array]

    x, gy = (numpy.full((steps, 32, 16), value, "f") for value in (0.5, 1024))
    eager, actual, program = both_ways(at, step, x, normal(16, 16), gy)
    assert (eager[0] == 32768 * steps).all() and (actual[0] == eager[0]).all()
    assert len(products_in(program)) == 1


@pytest.mark.parametrize(("kinds", "values"), [("PfP", (40, -40, 40)), ("Pss", (-40, 40, 40))])
def test_float16_terms_whose_partial_sums_fit_only_in_their_order(at, kinds, values, monkeypatch):
    """P is a product, f a formula's result, and s a stored array."""

    def step(*arrays):
        makers = {"P": product, "f": lambda a, b: dynchain.Variable(b) / 64 * a, "s": lambda a, b: a}
        terms = [makers[kind](a, b) for kind, a, b in zip(kinds, arrays[::2], arrays[1::2])]
        return [(terms[0] + terms[1] + terms[2]).array]

    monkeypatch.setattr(trials, "faster_together", lambda choices, program: [False] * len(choices))
    arrays = factors("e", *[value if kind == "P" else 1024 * value for kind, value in zip(kinds, values)])
    eager, actual, program = both_ways(at, step, *arrays)
    assert (eager[0] == 40960).all() and (actual[0] == 40960).all()
    assert len(products_in(program)) == 1


def test_a_layer_norms_input_is_changed_before_backward(at):
    def step(x, gamma, gy):
        x, gamma = dynchain.Variable(x), dynchain.Variable(gamma)
        y = F.layer_normalization(x, gamma, gamma.array)
        array_ops.multiply(x.array, 3.0, out=x.array)
        return [each.array for each in dynchain.grad([y], [x, gamma], [gy])]

    arrays = normal(6, 8), normal(8, seed=1), normal(6, 8, seed=2)
    x, gamma, gy = (each.astype(float) for each in arrays)
    # Backward reads the new cells, with the statistics of the old.
    deviation, g = numpy.sqrt(x.var(1, keepdims=True) + 1e-5), gy * gamma
    h = (3 * x - x.mean(1, keepdims=True)) / deviation
    gx = (g - g.mean(1, keepdims=True) - h * (g * h).mean(1, keepdims=True)) / deviation
    for results in (step(*map(numpy.copy, arrays)), *both_ways(at, step, *arrays)[:2]):
        assert_close(results, [gx, (gy * h).sum(0)], TOLERANCE["float32"], "gradient")


@pytest.mark.parametrize(
    ("classes", "labels", "is_weighted", "reduce"),
    [
        (10, "int32", False, "mean"),
        (10, "int64", False, "no"),
        (10, "int8", True, "no"),
        (1031, "int32", False, "mean"),
        (1031, "int64", True, "mean"),
    ],
)
def test_labels_are_refilled_before_backward(at, classes, labels, is_weighted, reduce):
    def step(x, t, weights, refills=True):
        x = dynchain.Variable(x)
        loss = F.softmax_cross_entropy(x, t, class_weight=weights if is_weighted else None, reduce=reduce)
        if refills:
            array_ops.fill(t, 3)
            array_ops.fill(weights, 7)
        # The second gradient reads what the first one's kernel has saved, if that was joined with forward.
        return [dynchain.grad([F.sum(loss) * factor], [x])[0].array for factor in (64, 32)]

    x, t, weights = normal(5, classes), numpy.array([0, -1, 9, 4, -1], labels), numpy.linspace(1, 2, classes, dtype="f")
    expected = step(x.astype(float), t, weights.astype(float), refills=False)
    eager, actual, program = both_ways(at, step, x, t, weights)
    for results in (step(x, t.copy(), weights.copy()), eager, actual):
        assert_close(results, expected, TOLERANCE["float32"], "gradient")
    assert any(each.name == "cross_entropy_at_once" for each in program.instructions) == (classes > 1024)
