import numpy
from scipy import special

import dynchain
from tests.records.kit import Bad, Case, F, InvalidType, Record, Tensor, given, labels, positive, real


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


def rounding(name):
    return Record(
        name,
        getattr(numpy, name),
        [Case(given([-2.5, -0.25, 0.75, 3.5])), Case(given([-2, 0, 3]))],
        differentiable=False,
    )


def invertible(*shape):
    """Well conditioned, with the large entries off the diagonal, so that rows must be exchanged."""
    return Tensor(lambda rng: rng.uniform(-1, 1, shape) / shape[-1] + numpy.roll(numpy.eye(shape[-1]), 1, 0))


def cholesky_of(module):
    return lambda a: module.cholesky(a @ a.T)


def fourier(name):
    def reference(x):
        z = getattr(numpy.fft, name)(x[0] + 1j * x[1])
        return z.real, z.imag

    cases = [Case((real(2, 6), real(2, 6))), Case((real(5), real(5, differentiable=False)))]
    return Record(name, reference, cases, [Bad(InvalidType, "one shape", (real(2), real(3)))])


def sparse_product(data, row, col, shape, dense, sparse_first=True, **options):
    matrix = dynchain.utils.CooMatrix(dynchain.as_array(data), row, col, shape)
    matrix.data = dynchain.as_variable(data)
    return F.sparse_matmul(*((matrix, dense) if sparse_first else (dense, matrix)), **options)


def dense_product(data, row, col, shape, dense, sparse_first=True, transa=False, transb=False):
    matrix = numpy.zeros((*data.shape[:-1], *shape))
    for at in numpy.ndindex(data.shape):
        if row[at] >= 0:
            matrix[(*at[:-1], row[at], col[at])] += data[at]
    a, b = (matrix, dense) if sparse_first else (dense, matrix)
    return (a.swapaxes(-1, -2) if transa else a) @ (b.swapaxes(-1, -2) if transb else b)


ONE_SPARSE = real(4), given([0, 2, 2, 0]), given([1, 3, 0, 1]), (3, 4)
TWO_SPARSE = real(2, 3), given([[0, 1, 2], [1, 2, -1]]), given([[3, 0, 0], [2, 1, -1]]), (3, 4)
WITH_ZEROS = given([[2.0, 0.0, 3.0, 0.5], [0.0, 1.5, 0.0, -1.0]])

RECORDS = [
    unary("exp", numpy.exp),
    unary("log", numpy.log, 0.2),
    unary("sqrt", numpy.sqrt, 0.2),
    unary("rsqrt", lambda x: x**-0.5, 0.2),
    unary("square", numpy.square),
    *[unary(name, getattr(numpy, name)) for name in ("expm1", "sin", "cos", "arctan", "sinh", "cosh")],
    *[unary(name, getattr(numpy, name), 0.2) for name in ("log1p", "log2", "log10")],
    *[unary(name, getattr(numpy, name), -0.8, 0.8) for name in ("tan", "arcsin", "arccos", "arctanh")],
    *[unary(name, getattr(special, name)) for name in ("erf", "erfc", "ndtr", "log_ndtr")],
    *[unary(name, getattr(special, name), 0.15, 0.85) for name in ("erfinv", "erfcinv", "ndtri")],
    unary("erfcx", special.erfcx, -1.0),
    unary("lgamma", special.gammaln, 0.3, 12.0),
    unary("digamma", special.digamma, 0.3, 12.0),
    Record(
        "polygamma",
        special.polygamma,
        [Case(given([0, 1, 2, 3]), positive(4))],
        [Bad(InvalidType, "integer", real(2), real(2))],
    ),
    Record(
        "zeta", special.zeta, [Case(2.5, positive(3, 4)), Case(given([2.0, 3.5], differentiable=False), positive(2))]
    ),
    *map(rounding, ("floor", "ceil", "fix", "sign")),
    Record("arctan2", numpy.arctan2, [Case(given([1.0, -0.5, 0.25, -2.0]), given([0.5, 1.5, -1.0, -0.75]))]),
    Record("fmod", numpy.fmod, [Case(given([5.0, -5.0, 0.5, 7.25]), given([3.0, 3.0, -2.0, -1.5]))]),
    Record(
        "inv",
        numpy.linalg.inv,
        [Case(invertible(4, 4)), Case(invertible(1, 1)), Case(invertible(50, 50))],
        [Bad(InvalidType, r"\(n, n\)", real(2, 3))],
    ),
    Record("batch_inv", numpy.linalg.inv, [Case(invertible(2, 3, 3))], [Bad(InvalidType, "batch", real(2, 2))]),
    Record("det", numpy.linalg.det, [Case(invertible(4, 4))]),
    Record("batch_det", numpy.linalg.det, [Case(invertible(2, 3, 3))]),
    Record(
        "cholesky",
        cholesky_of(numpy.linalg),
        [Case(invertible(4, 4))],
        function=lambda a: cholesky_of(F)(a),
    ),
    fourier("fft"),
    fourier("ifft"),
    Record(
        "einsum",
        numpy.einsum,
        [
            Case("bij,bkj->bki", real(2, 3, 4), real(2, 5, 4)),
            Case("iji", real(3, 2, 3)),
            Case("...i, ...i", real(2, 3, 4), real(2, 3, 4)),
            Case("ij,jk,kl,->l", real(2, 3), real(3, 4), real(4, 2), real()),
            Case(real(2), [1], real(3), [0]),
        ],
        [
            Bad(InvalidType, "one length", "i,i", real(2), real(3)),
            Bad(ValueError, "does not fit", "i", real(2, 2)),
            Bad(ValueError, "distinct", "i->ii", real(2)),
            Bad(ValueError, "2 operands", "i,j", real(2)),
        ],
    ),
    Record(
        "tensordot",
        numpy.tensordot,
        [Case(real(2, 3, 4), real(3, 4, 5)), Case(real(2, 3, 4), real(4, 5, 2), axes=([0, 2], [2, 0]))],
        [Bad(ValueError, "match", real(2, 3), real(2, 2), 1)],
    ),
    Record(
        "sparse_matmul",
        dense_product,
        [
            Case(*ONE_SPARSE, real(4, 8)),
            Case(*TWO_SPARSE, real(2, 2, 3), transa=True, transb=True),
            Case(*ONE_SPARSE, real(2, 3), False),
        ],
        [
            Bad(InvalidType, "inner", *ONE_SPARSE, real(3, 2)),
            Bad(IndexError, "sparse_matmul: index 2", *TWO_SPARSE[:3], (2, 4), real(2, 4, 2)),
        ],
        function=sparse_product,
    ),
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
