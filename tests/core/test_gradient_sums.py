"""The short paths of eager steps: sums in place, slices and pieces joined at once, and products by address."""

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.utils._dtypes import as_dtype
from tests.places import NUMPY

BOUND = st.none() | st.integers(-6, 6)
PARTS = st.integers(-5, 4) | st.builds(slice, BOUND, BOUND, st.sampled_from([None, 2, -1]))
AROUND = [lambda p: (p,), lambda p: (..., p), lambda p: (1, p), lambda p: (None, p), lambda p: (p, ..., slice(2))]


def check_slices(place, indices):
    x = dynchain.Variable(place.send(numpy.zeros((5, 6), "f")))
    expected, ys = numpy.zeros((5, 6), "f"), [x[index] for index in indices]
    gys = [numpy.random.randint(1, 99, y.shape).astype("f") for y in ys]
    for index, gy in zip(indices, gys):
        expected[index] += gy
    dynchain.backward(ys, place.send(gys))
    numpy.testing.assert_array_equal(place.fetch(x.grad), expected)


@settings(max_examples=200)
@given(st.lists(PARTS, min_size=1, max_size=4), st.sampled_from(AROUND))
def test_slices_that_may_overlap(parts, around):
    check_slices(NUMPY, [around(part) for part in parts])


@pytest.mark.parametrize("parts", [(slice(3), slice(3, 6)), (slice(3), slice(2, 5)), (slice(3),), range(6)])
def test_slices_on_each_route(place, parts):
    check_slices(place, [(..., part) for part in parts])


def test_sums_leave_their_terms_alone(place):
    """Addition hands one gradient to both inputs, so a sum in place must not start from it."""
    x, z = (dynchain.Variable(place.send(numpy.zeros(4, "f"))) for _ in range(2))
    h = x + z
    y = h + h + h + x + x + x
    y.grad = seed = place.send(numpy.arange(4, dtype="f"))
    y.backward()
    for found, factor in (seed, 1), (z.grad, 3), (x.grad, 6):
        numpy.testing.assert_array_equal(place.fetch(found), factor * numpy.arange(4))


def test_pieces_of_several_shapes(place):
    xs = [numpy.random.rand(3, width).astype("f") for width in (4, 2, 4, 4, 0, 4, 4, 2)]
    numpy.testing.assert_array_equal(place.fetch(F.concat(place.send(xs))), numpy.concatenate(xs, 1))


@pytest.mark.parametrize("turned", ["", "x", "W", "gy"])
def test_linear_with_operands_that_are_not_contiguous(place, turned):
    shapes = {"x": (2, 3, 4), "W": (5, 4), "b": (5,), "gy": (2, 3, 5)}
    given = {name: numpy.random.randint(-4, 5, shape).astype("f") for name, shape in shapes.items()}
    x, W, b, gy = (
        dynchain.Variable(place.send(array.T.copy()).T if name == turned else place.send(array))
        for name, array in given.items()
    )
    y = F.linear(x, W, b, n_batch_axes=2)
    expected = (
        given["x"] @ given["W"].T + given["b"],
        given["gy"] @ given["W"],
        numpy.einsum("abo,abi->oi", given["gy"], given["x"]),
        given["gy"].sum((0, 1)),
    )
    for keeps_graph in False, True:
        gradients = dynchain.grad([y], [x, W, b], [gy], enable_double_backprop=keeps_graph)
        for found, wanted in zip((y, *gradients), expected):
            numpy.testing.assert_array_equal(place.fetch(found), wanted)


def small_integers(*shape):
    return numpy.random.randint(-2, 3, shape).astype("f")


def rounded_and_back(x):
    return F.cast(F.cast(x, "float16"), "float32")


USES = {
    "product": (lambda x, W: x * W, lambda x, W, g: (g * W, g * x)),
    "square": (lambda x, W: x * x - W, lambda x, W, g: (2 * g * x, -g)),
    "broadcast": (lambda x, W: x * F.sum(W, 0), lambda x, W, g: (g * W.sum(0), (g * x).sum(0) + 0 * W)),
    "cast": (lambda x, W: rounded_and_back(x) + rounded_and_back(W), lambda x, W, g: (g, g)),
    "linear": (F.linear, lambda x, W, g: (g @ W, g.T @ x)),
    "linear of itself": (lambda x, W: F.linear(x, x) + W, lambda x, W, g: (g @ x + g.T @ x, g)),
    "matmul": (F.matmul, lambda x, W, g: (g @ W.T, x.T @ g)),
    "transposed": (lambda x, W: F.matmul(x, W, True, True).T, lambda x, W, g: (W.T @ g, g @ x.T)),
}


@pytest.mark.parametrize("names", [*[[name] * 4 for name in USES], [*USES, *reversed(USES)]], ids=lambda n: n[0])
def test_many_uses_add_up(place, names):
    arrays, gys = small_integers(2, 4, 4), small_integers(len(names), 4, 4)
    x, W = (dynchain.Variable(place.send(array)) for array in arrays)
    seeds = place.send([*gys.copy()])
    dynchain.backward([USES[name][0](x, W) for name in names], seeds)
    expected = sum(numpy.array(USES[name][1](*arrays, gy)) for name, gy in zip(names, gys))
    numpy.testing.assert_array_equal([place.fetch(x.grad), place.fetch(W.grad)], expected)
    numpy.testing.assert_array_equal([place.fetch(seed) for seed in seeds], gys)


def test_one_result_for_two_inputs_is_added_to_neither_sum_twice(place):
    x, z = (dynchain.Variable(place.send(numpy.ones(4, "f"))) for _ in range(2))
    F.sum(dynchain.elementwise(lambda a, b: (a + b) * 3)(x, z) + x * 10 + z * 100).backward()
    numpy.testing.assert_array_equal([place.fetch(x.grad), place.fetch(z.grad)], [[13] * 4, [103] * 4])


@pytest.mark.parametrize("use", [lambda x, W: x * W, F.linear, F.matmul])
def test_sums_do_not_go_on_in_half_precision(place, use):
    """In float16, 2048 + 1 is 2048."""
    x, W = dynchain.Variable(place.send(numpy.ones((1, 1), "e"))), place.send(numpy.ones((1, 1), "e"))
    terms = [2048, 0, 0, 0] + [1] * 8
    dynchain.backward([use(x, W) for _ in terms], place.send([numpy.full((1, 1), term, "e") for term in terms]))
    assert place.fetch(x.grad) == 2056


@pytest.mark.parametrize("index", [(slice(None), None), (None, ..., slice(9)), (slice(None, None, -1),), (0,)])
def test_slices_of_every_element(place, index):
    for shape in (1, 3), (2, 3):
        x, expected = dynchain.Variable(place.send(numpy.zeros(shape, "f"))), numpy.zeros(shape, "f")
        expected[index] = gy = numpy.random.rand(*expected[index].shape).astype("f")
        for keeps_graph in False, True:
            (gx,) = dynchain.grad([x[index]], [x], [place.send(gy)], enable_double_backprop=keeps_graph)
            numpy.testing.assert_array_equal(place.fetch(gx), expected)


def test_joins_that_differ_only_in_their_places(place):
    for parts in (slice(2), slice(2, 4)), (slice(2, 4), slice(2)), (slice(1, 3), slice(-2, None)):
        check_slices(place, [(..., part) for part in parts])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_term_is_rounded_before_it_is_added(place, dtype):
    a, b, gy = numpy.random.uniform(1, 2, (3, 64)).astype(as_dtype(dtype))
    x = dynchain.Variable(place.send(numpy.ones_like(gy)))
    dynchain.backward([x * place.send(a), x * place.send(b)], place.send([gy, gy]))
    numpy.testing.assert_array_equal(place.fetch(x.grad), gy * a + gy * b)
