import numpy

from tests.records.kit import Bad, Case, F, InvalidType, Record, given, labels, real


def wide(*shape):
    return real(*shape, low=-4, high=4)


def softplus(x):
    return numpy.logaddexp(x, 0)


def reduced(terms, reduce):
    return terms if reduce == "no" else getattr(terms, reduce)()


def sample_from(x, t, W, samples, reduce="sum"):
    return F.negative_sampling(x, t, W, lambda shape: samples.copy(), samples.shape[1] - 1, reduce)


def negative_sampling(x, t, W, samples, reduce="sum"):
    losses = numpy.zeros(len(x))
    for i in numpy.flatnonzero(t != -1):
        losses[i] = softplus(-W[t[i]] @ x[i]) + softplus(W[samples[i, 1:]] @ x[i]).sum()
    return reduced(losses, reduce)


def sigmoid_cross_entropy(x, t, normalize=True, reduce="mean"):
    losses = (t != -1) * (softplus(x) - t * x)
    return losses if reduce == "no" else losses.sum() / max((t != -1).sum() if normalize else len(x), 1)


def huber_loss(x, t, delta, reduce="sum"):
    losses = numpy.where(abs(x - t) < delta, (x - t) ** 2 / 2, delta * (abs(x - t) - delta / 2))
    return losses if reduce == "no" else losses.sum(1)


def gaussian_nll(x, mean, ln_var, reduce="sum"):
    variance = numpy.exp(ln_var)
    return reduced(numpy.log(2 * numpy.pi * variance) / 2 + (x - mean) ** 2 / (2 * variance), reduce)


def difference(name, reference, *more):
    bad = [
        Bad(InvalidType, f"{name}(.|\n)*one shape", real(2, 1), real(2)),
        Bad(InvalidType, "float64", real(1), given([1.0], "float64")),
        Bad(InvalidType, "int32", labels(2, high=2), labels(2, high=2)),
    ]
    return Record(name, reference, [Case(wide(2, 3, 4), wide(2, 3, 4)), Case(wide(), wide()), *more], bad)


RECORDS = [
    Record(
        "negative_sampling",
        negative_sampling,
        [
            Case(real(5, 8), given([0, 3, -1, 3, 2]), real(4, 8), labels(5, 4, high=4)),
            Case(real(3, 5), given([1, -1, 6]), real(7, 5), labels(3, 3, high=7), "no"),
            Case(real(2, 8), given([1, 0]), real(2, 8), labels(2, 1, high=2)),
            Case(real(2, 8), given([-1, -1]), real(2, 8), labels(2, 3, high=2)),
            Case(real(0, 8), labels(0, high=2), real(2, 8), labels(0, 3, high=2)).unlike_chainer("an empty batch"),
        ],
        [
            Bad(IndexError, r"label 3 is outside the range \[0, 3\)", real(1, 8), given([3]), real(3, 8), given([[0]])),
            Bad(IndexError, "label -2 is outside", real(1, 8), given([-2]), real(3, 8), given([[0]])),
            Bad(IndexError, "label -1 is outside", real(1, 8), given([0]), real(3, 8), given([[0, -1]])),
            Bad(InvalidType, "W is float32 .3, 7", real(1, 8), given([0]), real(3, 7), given([[0]])),
            Bad(InvalidType, "sampler", real(1, 8), given([0]), real(3, 8), given([[0], [0]])),
            Bad(ValueError, "'mean'", real(1, 8), given([0]), real(3, 8), given([[0]]), "mean"),
        ],
        function=sample_from,
    ),
    Record(
        "sigmoid_cross_entropy",
        sigmoid_cross_entropy,
        [
            Case(wide(4, 6), labels(4, 6, low=-1, high=2)),
            Case(wide(4, 2, 3), labels(4, 2, 3, low=-1, high=2, dtype="int8"), normalize=False),
            Case(wide(4, 6), labels(4, 6, low=-1, high=2), reduce="no"),
            Case(given([0.0, 0.0, 90.0, -90.0]), given([0, 1, 0, 1])),
            Case(wide(2), given([-1, -1])),
            Case(wide(), given(1)).unlike_chainer("its gradient fails on a scalar"),
        ],
        [
            Bad(InvalidType, "t of a signed integer", real(2), real(2)),
            Bad(InvalidType, "one shape", real(2, 1), labels(2, high=2)),
            Bad(ValueError, "'sum'", real(2), labels(2, high=2), reduce="sum"),
        ],
    ),
    difference("squared_error", lambda a, b: (a - b) ** 2, Case(real(0, 2), real(0, 2))),
    difference("absolute_error", lambda a, b: abs(a - b), Case(real(0, 2), real(0, 2))),
    difference("mean_squared_error", lambda a, b: ((a - b) ** 2).mean()),
    difference("mean_absolute_error", lambda a, b: abs(a - b).mean()),
    Record(
        "huber_loss",
        huber_loss,
        [
            Case(wide(4, 6), real(4, 6), 1.5),
            Case(wide(2, 3, 4), real(2, 3, 4), 1),
            Case(given([0.0, 3.0, -0.25]), given([0.0, 0.0, 0.0]), 0.5, reduce="no"),
        ],
        [Bad(InvalidType, "second axis", real(2), real(2), 1), Bad(ValueError, "-1", real(2, 2), real(2, 2), -1)],
    ),
    Record(
        "bernoulli_nll",
        lambda x, y, reduce="sum": reduced(softplus(y) - x * y, reduce),
        [
            Case(real(4, 6, low=0), wide(4, 6)),
            Case(given([0.0, 1.0, 0.5]), wide(2, 3), "no"),
            Case(labels(4, 6, high=2), wide(4, 6), "mean"),
        ],
        [
            Bad(InvalidType, "bernoulli_nll(.|\n)*broadcast", real(2), real(3)),
            Bad(ValueError, "'x'", real(), real(), "x"),
        ],
    ),
    Record(
        "gaussian_nll",
        gaussian_nll,
        [Case(wide(4, 6), real(4, 6), real(4, 6)), Case(wide(2, 3), real(3), real(1), "no")],
    ),
    Record(
        "gaussian_kl_divergence",
        lambda mean, ln_var, reduce="sum": reduced((mean**2 + numpy.exp(ln_var) - ln_var - 1) / 2, reduce),
        [Case(wide(4, 6), real(4, 6)), Case(wide(2, 3), real(2, 3), "mean"), Case(wide(3), real(3), "no")],
    ),
]
