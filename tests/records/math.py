import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, labels, positive, real


def unary(name, reference, low=-2.0, high=2.0, **options):
    bad = [Bad(InvalidType, f"{name}(.|\n)*int32", labels(2, high=2))]
    return Record(name, reference, [Case(real(3, 8, low=low, high=high))], bad, **options)


def aligned(combine):
    return lambda x, y, axis=1: combine(x, y.reshape(y.shape + (1,) * (x.ndim - axis - y.ndim)))


def batch_matmul(a, b, transa=False, transb=False):
    subscripts = ("nki" if transa else "nik") + "," + ("njk" if transb else "nkj") + "->nij"
    return numpy.einsum(subscripts, numpy.atleast_3d(a), numpy.atleast_3d(b))


def position(name):
    ties = given([[1.0, 3.0, 3.0, 1.0], [0.0, numpy.nan, 5.0, numpy.nan]])
    cases = [Case(real(3, 4, 5), axis=1), Case(real(3, 4)), Case(ties, axis=-1)]
    return Record(name, getattr(numpy, name), cases, [Bad(ValueError, name, real(0))], differentiable=False)


WITH_ZEROS = given([[2.0, 0.0, 3.0, 0.5], [0.0, 1.5, 0.0, -1.0]])

RECORDS = [
    unary("exp", numpy.exp),
    unary("log", numpy.log, 0.2),
    unary("sqrt", numpy.sqrt, 0.2),
    unary("rsqrt", lambda x: x**-0.5, 0.2),
    unary("square", numpy.square),
    Record("identity", lambda *xs: xs, [Case(real(2, 3)), Case(real(2), real(3))]),
    Record("maximum", numpy.maximum, [Case(real(3, 4), real(3, 4)), Case(real(3, 1), real(4))]),
    Record("minimum", numpy.minimum, [Case(real(3, 4), real(3, 4))]),
    Record(
        "clip",
        numpy.clip,
        [Case(real(3, 8), -0.5, 0.25), Case(real(3, 8), None, 0.5)],
        [Bad(ValueError, "below", real(2), 1, 1), Bad(ValueError, "None", real(2), None, None)],
    ),
    Record(
        "logsumexp",
        lambda x, axis=None: numpy.log(numpy.exp(x).sum(axis)),
        [Case(real(3, 8), axis=1), Case(real(2, 3, 4), axis=(0, -1)), Case(real(3, low=200, high=203))],
    ),
    position("argmax"),
    position("argmin"),
    Record(
        "prod",
        numpy.prod,
        [Case(positive(3, 4), axis=1), Case(real(2, 3, 2), axis=(0, 2), keepdims=True), Case(WITH_ZEROS, axis=1)],
    ),
    Record(
        "cumsum",
        numpy.cumsum,
        [Case(real(2, 40, 3), axis=1), Case(real(2, 3)), Case(real(1100), axis=-1), Case(real(0, 2), axis=0)],
    ),
    Record(
        "cumprod",
        numpy.cumprod,
        [Case(real(2, 40, 3, low=0.8, high=1.2), axis=1), Case(WITH_ZEROS, axis=1), Case(real(300, low=0.9, high=1.1))],
    ),
    Record(
        "bias",
        aligned(numpy.add),
        [Case(real(2, 3, 4), real(3)), Case(real(2, 3, 4), real(2, 3), axis=0)],
        [Bad(InvalidType, "bias", real(2, 3, 4), real(4))],
    ),
    Record("scale", aligned(numpy.multiply), [Case(real(2, 3, 4), real(3)), Case(real(2, 3, 4), real(4), axis=2)]),
    Record(
        "batch_matmul",
        batch_matmul,
        [
            Case(real(2, 3, 4), real(2, 4, 5)),
            Case(real(2, 4, 3), real(2, 4), transa=True),
            Case(real(2, 3), real(2, 4), transb=True),
        ],
        [Bad(InvalidType, "batch_matmul", real(3), real(3))],
        not_in_chainer="it takes float32 only",
    ),
    Record(
        "linear_interpolate",
        lambda p, x, y: y + p * (x - y),
        [Case(real(3, 4), real(3, 4), real(3, 4))],
        [Bad(InvalidType, "one shape", real(1), real(3), real(3))],
    ),
    Record("squared_difference", lambda a, b: (a - b) ** 2, [Case(real(3, 4), real(3, 4))]),
    Record("batch_l2_norm_squared", lambda x: (x * x).sum((1, 2)), [Case(real(2, 3, 4))]),
]
