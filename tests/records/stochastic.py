"""Activations with slopes or pools, and noise. Where nothing can be given in place of a draw, the record covers a
setting in which the draw does not matter; tests/functions/test_noise.py has the rest."""

import numpy

import dynchain
from tests.records.kit import Bad, Case, F, InvalidType, Record, Tensor, given, labels, real


def wide(*shape):
    return real(*shape, low=-4, high=4)


def fixed(*shape, low=-1.0, high=1.0):
    return real(*shape, low=low, high=high, differentiable=False)


def mask(*shape):
    return Tensor(lambda rng: rng.uniform(size=shape) < 0.6, False, True)


def aligned(parameter, x):
    return parameter.reshape(parameter.shape + (1,) * (x.ndim - 1 - parameter.ndim))


def parametric(name, reference):
    cases = [Case(wide(2, 3, 4, 5), real(3)), Case(wide(6), real()), Case(wide(2, 3, 4), real(3, 4))]
    bad = [Bad(InvalidType, f"{name}(.|\n)*batch", real(2, 3), real(1)), Bad(InvalidType, "batch", real(), real())]
    return Record(name, lambda x, p: reference(x, aligned(p, x)), [*cases, Case(wide(0, 3), real(3))], bad)


def rrelu(x, l=1 / 8, u=1 / 3, r=None):
    with dynchain.using_config("train", r is not None):
        return F.rrelu(x, l, u, r=r)


def maxout(x, pool_size, axis=1):
    return numpy.max([x.take(range(i, x.shape[axis], pool_size), axis) for i in range(pool_size)], 0)


def dropconnect(x, W, b=None, ratio=0.5, train=True, mask=None, use_batchwise_mask=True):
    weights = W * (1 if mask is None else mask) / (1 - ratio * train)
    return (weights @ x.reshape(len(x), -1, 1))[..., 0] + (0 if b is None else b)


RECORDS = [
    parametric("prelu", lambda x, W: numpy.maximum(x, 0) + W * numpy.minimum(x, 0)),
    parametric("swish", lambda x, beta: x / (1 + numpy.exp(-beta * x))),
    Record(
        "rrelu",
        lambda x, l=1 / 8, u=1 / 3, r=None: numpy.where(x < 0, x * ((l + u) / 2 if r is None else r), x),
        [Case(wide(4, 6), r=fixed(4, 6, low=0)), Case(wide(4, 6), 0.1, 0.7)],
        [Bad(ValueError, "0.5 and 0.2", real(2), 0.5, 0.2), Bad(InvalidType, "one shape", real(2), r=fixed(1))],
        function=rrelu,
    ),
    Record(
        "crelu",
        lambda x, axis=1: numpy.concatenate([x, -x], axis).clip(0),
        [Case(wide(2, 3, 4, 5)), Case(wide(3, 2), 0), Case(wide(3, 2), axis=-1)],
        [Bad(InvalidType, "crelu(.|\n)*axis", real(3)), Bad(InvalidType, "int32", labels(2, 2, high=2))],
    ),
    Record(
        "maxout",
        maxout,
        [
            Case(given(numpy.arange(24.0).reshape(2, 6, 2) * 7 % 24), 3),
            Case(given([1.0, 3.0, 2.0, 0.0]), 2, 0),
            Case(given([[1.0, 3.0, 2.0, 0.0]]), 4, -1).unlike_chainer("it takes no negative axis"),
        ],
        [Bad(InvalidType, "pool_size 3", real(2, 4), 3), Bad(ValueError, "pool_size", real(2, 4), 0)],
    ),
    Record(
        "gaussian",
        lambda mean, ln_var, eps: mean + numpy.exp(ln_var) ** 0.5 * eps,
        [Case(wide(4, 6), real(4, 6), eps=fixed(4, 6)), Case(wide(2, 3), real(2, 3), eps=fixed(3))],
        [Bad(InvalidType, "one shape", real(2), real(1))],
    ),
    Record(
        "gumbel_softmax",
        lambda log_pi, tau=0.1, axis=1: (log_pi == log_pi.max(axis, keepdims=True)).astype(float),
        [Case(given([[0.0, 900.0, -900.0], [900.0, 0.0, 1.0]])), Case(given([[0.0, 900.0], [900.0, 0.0]]), 2.0, 0)],
        [Bad(ValueError, "tau", real(2, 2), 0), Bad(InvalidType, "int32", labels(2, 2, high=2))],
    ),
    Record(
        "zoneout",
        lambda h, x, ratio: h if ratio else x,
        [Case(wide(4, 6), wide(4, 6), 0), Case(wide(4, 6), wide(4, 6), 1)],
        [Bad(ValueError, "1.5", real(2), real(2), 1.5), Bad(InvalidType, "broadcast", real(2), real(3))],
    ),
    Record(
        "simplified_dropconnect",
        dropconnect,
        [
            Case(real(2, 8), real(3, 8), real(3), 0.3, mask=mask(2, 3, 8)),
            Case(real(2, 2, 4), real(3, 8), mask=mask(3, 8), use_batchwise_mask=False),
            Case(real(2, 8), real(3, 8), real(3), train=False),
            Case(real(2, 8), real(3, 8), train=False, mask=fixed(2, 3, 8)),
        ],
        [
            Bad(InvalidType, r"mask of shape \(2, 3, 8\)", real(2, 8), real(3, 8), mask=mask(3, 8)),
            Bad(InvalidType, "W of", real(2, 8), real(3, 7)),
            Bad(ValueError, "ratio", real(2, 8), real(3, 8), ratio=1),
        ],
    ),
]
