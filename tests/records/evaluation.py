import numpy

import dynchain
from tests.records.kit import Bad, Case, InvalidType, Record, Tensor, given, labels, real


def scores(*shape):
    """All different in every dtype, so that each has one peak."""
    return Tensor(lambda rng: rng.permutation(numpy.prod(shape)).reshape(shape) - 9.0, False)


def values(*shape):
    return real(*shape, differentiable=False)


def summary(y, t, label_num=None, beta=1.0, ignore_label=-1):
    counted = t != ignore_label
    classes = numpy.arange(t.max() + 1 if label_num is None else label_num)[:, None]
    chosen, labelled = y.argmax(1)[counted] == classes, t[counted] == classes
    with numpy.errstate(invalid="ignore"):
        precision, recall = ((chosen & labelled).sum(1) / each.sum(1) for each in (chosen, labelled))
        return precision, recall, (1 + beta**2) * precision * recall / (beta**2 * precision + recall), labelled.sum(1)


def rate(name, index, *more, **options):
    cases = [
        Case(scores(20, 3), labels(20, low=-1, high=3)),
        Case(scores(20, 3), labels(20, high=3), 4, ignore_label=1),
    ]
    return Record(
        name, lambda *a, **k: summary(*a, **k)[index :: 3 - index], [*cases, *more], differentiable=False, **options
    )


def fbeta_score(*args, **kwargs):
    return dynchain.functions.evaluation.classification_summary.fbeta_score(*args, **kwargs)


def r2_score(pred, true, sample_weight=None, multioutput="uniform_average"):
    def mean(x):
        return numpy.average(x, 0, sample_weight)

    constant = numpy.ptp(true, 0) == 0
    raw = numpy.where(constant, 0, 1 - mean((pred - true) ** 2) / (mean((true - mean(true)) ** 2) + constant))
    return raw if multioutput == "raw_values" else raw.mean()


RECORDS = [
    Record(
        "binary_accuracy",
        lambda y, t: ((y >= 0) == t).sum() / max((t != -1).sum(), 1),
        [Case(scores(4, 6), labels(4, 6, low=-1, high=2)), Case(scores(2), given([-1, -1]))],
        [Bad(InvalidType, "one shape", scores(2, 1), labels(2, high=2))],
        differentiable=False,
    ),
    Record(
        "classification_summary",
        summary,
        [
            Case(scores(20, 4), labels(20, low=-1, high=4)),
            Case(scores(20, 4), labels(20, high=4), 2, 2.0, None),
            Case(scores(3, 4, 5), labels(3, 5, high=3), 6, 0.5, 2),
        ],
        [
            Bad(IndexError, "label -2 is outside", scores(2, 3), given([0, -2]), 3),
            Bad(InvalidType, "classification_summary", scores(2, 3), labels(3, high=2)),
        ],
        differentiable=False,
    ),
    rate("precision", 0),
    rate("recall", 1),
    rate("f1_score", 2),
    rate("fbeta_score", 2, Case(scores(20, 3), labels(20, high=3), beta=2.0), function=fbeta_score),
    Record(
        "r2_score",
        r2_score,
        [
            Case(values(8, 3), values(8, 3)),
            Case(values(8), values(8)),
            Case(values(8, 3), values(8, 3), multioutput="raw_values"),
            Case(values(3), given([0.1] * 3, differentiable=False)).unlike_chainer("it divides by a rounding error"),
            Case(values(8, 3), values(8, 3), labels(8, low=1, high=4)).unlike_chainer("it takes no weights"),
        ],
        [
            Bad(ValueError, "multioutput", values(2), values(2), None, "x"),
            Bad(InvalidType, "one shape", values(2), values(3)),
        ],
        differentiable=False,
    ),
]
