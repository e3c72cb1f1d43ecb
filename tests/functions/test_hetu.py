"""Hetu's operator set in float32, at sizes of hundreds by thousands, against NumPy in float64."""

import numpy
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import dynchain
import dynchain.functions as F
from dynchain.testing import record_routes
from tests.places import PLACES

pytestmark = pytest.mark.parametrize("at", [place for place in PLACES if place.id != "host_kernels"])

MATRIX = (300, 2000)
IMAGES = (100, 3, 28, 28)


def draw(*shapes):
    rng = numpy.random.default_rng(0)
    return [rng.uniform(-2, 2, shape).astype("float32") for shape in shapes]


def assert_close(at, actual, expected):
    """Within 1e-5 of each element, or, as sums cancel, of a typical one."""
    actual = at.fetch(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, "float32")
    numpy.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5 * numpy.sqrt(numpy.mean(expected**2)))


def softmax(x):
    return numpy.exp(x) / numpy.exp(x).sum(1, keepdims=True)


def standardized(x):
    return (x - x.mean((2, 3), keepdims=True)) / numpy.sqrt(x.var((2, 3), keepdims=True) + 1e-5)


def windows(x, ksize, stride, pad, padding=0):
    """(N, C, out_height, out_width, ksize, ksize)."""
    x = numpy.pad(x, ((0, 0), (0, 0), (pad, pad), (pad, pad)), constant_values=padding)
    return sliding_window_view(x, (ksize, ksize), (2, 3))[:, :, ::stride, ::stride]


def windows_put_back(cells, stride, pad):
    x = numpy.zeros((*cells.shape[:2], 28 + 2 * pad, 28 + 2 * pad))
    for i, j in numpy.ndindex(cells.shape[4:]):
        x[:, :, i::stride, j::stride][:, :, : cells.shape[2], : cells.shape[3]] += cells[..., i, j]
    return x[:, :, pad:-pad, pad:-pad]


def both(function, *shapes):
    return function, function, shapes


def named(name, *shapes, **options):
    return lambda *xs: getattr(F, name)(*xs, **options), lambda *xs: getattr(numpy, name)(*xs, **options), shapes


def product(function, transa, transb, *batch):
    shapes = (*batch, *(200, 1000)[:: -1 if transa else 1]), (*batch, *(1000, 300)[:: -1 if transb else 1])
    return (
        lambda a, b: function(a, b, transa, transb),
        lambda a, b: (a.swapaxes(-1, -2) if transa else a) @ (b.swapaxes(-1, -2) if transb else b),
        shapes,
    )


# Name: dynchain's function, NumPy's, and the inputs' shapes.
OPERATORS = {
    "add": both(lambda a, b: a + b, MATRIX, MATRIX),
    "add a constant": both(lambda a: a + 4.5, MATRIX),
    "multiply": both(lambda a, b: a * b, MATRIX, MATRIX),
    "multiply by a constant": both(lambda a: a * 0.3, MATRIX),
    "divide": both(lambda a, b: a / (b + 3), MATRIX, MATRIX),
    "divide by a constant": both(lambda a: a / 0.3, MATRIX),
    "divide a constant": both(lambda a: 0.3 / (a + 3), MATRIX),
    "negate": both(lambda a: -a, MATRIX),
    "sqrt": (lambda a: F.sqrt(a + 3), lambda a: (a + 3) ** 0.5, [MATRIX]),
    "rsqrt": (lambda a: F.rsqrt(a + 3), lambda a: (a + 3) ** -0.5, [MATRIX]),
    "where": (lambda a, b: F.where(a.array > 0, a, b), lambda a, b: numpy.where(a > 0, a, b), [MATRIX, MATRIX]),
    "broadcast to an array": (lambda a, b: F.broadcast(a, b)[0], lambda a, b: a + 0 * b, [(2000,), MATRIX]),
    "broadcast to a shape": named("broadcast_to", (300, 1), shape=(2, *MATRIX)),
    "sum_to": (lambda a: F.sum_to(a, (2000,)), lambda a: a.sum(0), [MATRIX]),
    **{
        f"{name} over {axis}, keepdims={keepdims}": named(name, (3, 200, 1000), axis=axis, keepdims=keepdims)
        for name in ("sum", "mean")
        for axis, keepdims in [(0, False), (1, True), (2, False), ((0, 2), True), ((0, 1), False)]
    },
    "sum of all": (lambda a: F.sum(a + 1), lambda a: (a + 1).sum(), [MATRIX]),
    **{
        f"{function.__name__}, transa={transa}, transb={transb}": product(function, transa, transb, *batch)
        for function, *batch in [(F.matmul,), (F.batch_matmul, 3)]
        for transa in (False, True)
        for transb in (False, True)
    },
    "relu": (F.relu, lambda a: numpy.maximum(a, 0), [MATRIX]),
    "leaky_relu": (lambda a: F.leaky_relu(a, 0.1), lambda a: numpy.maximum(a, 0.1 * a), [MATRIX]),
    "softmax": (F.softmax, softmax, [MATRIX]),
    "bias": (F.bias, lambda x, b: x + b[:, None, None], [IMAGES, (3,)]),
    "reshape": both(lambda a: a.T.reshape(600, -1), MATRIX),
    "pad": named("pad", MATRIX, pad_width=((1, 2), (3, 4)), mode="constant", constant_values=0.5),
    "concat": (lambda *xs: F.concat(xs), lambda *xs: numpy.hstack(xs), [MATRIX, (300, 1001)]),
    "transpose": named("transpose", (3, 200, 1000), axes=(2, 0, 1)),
    "slice": both(lambda a: a[17:250, 101:1900], MATRIX),
    "instance_normalization": (F.instance_normalization, standardized, [(20, 16, 40, 50)]),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(at, name):
    function, reference, shapes = OPERATORS[name]
    arrays = draw(*shapes)
    with at.active():
        y = function(*[dynchain.Variable(x) for x in at.send(arrays)])
    assert_close(at, y, reference(*[x.astype(float) for x in arrays]))


def test_fill(at):
    (x,) = at.send(draw(MATRIX))
    dynchain.initializers.Constant(2.5)(x)
    assert_close(at, x, numpy.full(MATRIX, 2.5))


def test_one_hot(at):
    t = numpy.random.randint(2000, size=300, dtype="int32")
    assert_close(at, F.one_hot(at.send(t), 2000), (t[:, None] == numpy.arange(2000)) * 1.0)


def differentiate(at, function, arrays, gy):
    """The output, the gradients, and the routes that ran."""
    xs = [dynchain.Variable(x) for x in at.send(arrays)]
    with at.active(), record_routes() as records:
        y = function(*xs)
        gxs = dynchain.grad([y], xs, [dynchain.Variable(at.send(gy))])
    return y, gxs, {record.route for record in records}


def by_im2col(x, W, b):
    columns = F.reshape(F.im2col(x, 5, 2, 1), (100, 75, -1))
    return F.bias(F.reshape(F.matmul(F.reshape(W, (16, 75)), columns), (100, 16, 13, 13)), b)


@pytest.mark.parametrize("convolve", [lambda *xs: F.convolution_2d(*xs, 2, 1), by_im2col], ids=["direct", "im2col"])
def test_convolution(at, convolve):
    arrays = draw(IMAGES, (16, 3, 5, 5), (16,), (100, 16, 13, 13))
    y, (gx, gW, gb), routes = differentiate(at, convolve, arrays[:3], arrays[3])
    assert convolve is by_im2col or at.route in routes
    x, W, b, gy = (array.astype(float) for array in arrays)
    cells = windows(x, 5, 2, 1)
    assert_close(at, y, numpy.einsum("nchwij,ocij->nohw", cells, W, optimize=True) + b[:, None, None])
    assert_close(at, gx, windows_put_back(numpy.einsum("nohw,ocij->nchwij", gy, W, optimize=True), 2, 1))
    assert_close(at, gW, numpy.einsum("nohw,nchwij->ocij", gy, cells, optimize=True))
    assert_close(at, gb, gy.sum((0, 2, 3)))


def test_col2im(at):
    (cells,) = draw((100, 3, 13, 13, 5, 5))
    columns = at.send(cells.transpose(0, 1, 4, 5, 2, 3).reshape(100, 75, 13, 13))
    assert_close(at, F.col2im(columns, 5, 2, 1, (28, 28)), windows_put_back(cells.astype(float), 2, 1))


@pytest.mark.parametrize("mode", ["max", "average"])
def test_pooling(at, mode):
    def pool(x):
        return F.max_pooling_2d(x, 3, 2, 1, cover_all=False) if mode == "max" else F.average_pooling_2d(x, 3, 2, 1)

    x, gy = draw(IMAGES, (100, 3, 14, 14))
    y, (gx,), routes = differentiate(at, pool, [x], gy)
    assert routes == {at.route}
    cells = windows(x.astype(float), 3, 2, 1, -9 if mode == "max" else 0)
    shares = cells == cells.max((4, 5), keepdims=True) if mode == "max" else numpy.full(cells.shape, 1 / 9)
    assert_close(at, y, (cells * shares).sum((4, 5)))
    assert_close(at, gx, windows_put_back(shares * gy[..., None, None], 2, 1))


@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy(at, soft):
    x, scores = draw(MATRIX, MATRIX)
    t = (softmax(scores) if soft else numpy.arange(2000) == scores.argmax(1)[:, None]).astype("float32")
    y, (gx,), _ = differentiate(at, lambda x: F.dense_softmax_cross_entropy(x, at.send(t)), [x], numpy.ones((), "f"))
    p, t = softmax(x.astype(float)), t.astype(float)
    assert_close(at, y, -(t * numpy.log(p)).sum(1).mean())
    assert_close(at, gx, (p * t.sum(1, keepdims=True) - t) / 300)


@pytest.mark.parametrize(("function", "shape"), [(F.dropout, MATRIX), (F.dropout_2d, (100, 200, 5, 6))])
def test_dropout_from_a_seed(at, function, shape):
    x, gy = draw(shape, shape)
    y, (gx,), _ = differentiate(at, lambda x: function(x, 0.3, seed=7), [x], gy)
    kept = function(numpy.ones(shape), 0.3, seed=7).array != 0
    assert abs(kept.mean() - 0.7) < 0.01
    assert (kept.any((*range(2, len(shape)),)) == kept.all((*range(2, len(shape)),))).all()
    assert_close(at, y, x.astype(float) * kept / 0.7)
    assert_close(at, gx, gy.astype(float) * kept / 0.7)
