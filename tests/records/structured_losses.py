"""The references enumerate every path."""

import itertools

import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, labels, real


def softmax(x):
    e = numpy.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def reduced(losses, reduce):
    return numpy.mean(losses) if reduce == "mean" else numpy.array(losses)


def ctc(x, t, blank, input_length=None, label_length=None, reduce="mean"):
    losses = []
    for row, target in enumerate(t.tolist()):
        p = softmax(numpy.stack(x)[: None if input_length is None else input_length[row], row])
        target = target[: None if label_length is None else label_length[row]]
        paths = itertools.product(range(p.shape[1]), repeat=len(p))
        fitting = [path for path in paths if [s for s, _ in itertools.groupby(path) if s != blank] == target]
        losses.append(-numpy.log(sum(p[range(len(p)), path].prod() for path in fitting)))
    return reduced(losses, reduce)


def path_scores(cost, xs, row):
    x = [step[row] for step in xs if row < len(step)]
    return {
        path: sum(step[y] for step, y in zip(x, path)) + cost[path[:-1], path[1:]].sum()
        for path in itertools.product(range(len(cost)), repeat=len(x))
    }


def crf1d(cost, xs, ys, reduce="mean"):
    losses = []
    for row in range(len(xs[0])):
        scores = path_scores(cost, xs, row)
        gold = tuple(step[row] for step in ys if row < len(step))
        losses.append(numpy.logaddexp.reduce(list(scores.values())) - scores[gold])
    return reduced(losses, reduce)


def argmax_crf1d(cost, xs):
    best = [max(path_scores(cost, xs, row).items(), key=lambda item: item[1]) for row in range(len(xs[0]))]
    steps = [numpy.array([path[t] for path, _ in best if t < len(path)]) for t in range(len(xs))]
    return numpy.array([score for _, score in best]), steps


def black_out(x, t, W, samples, reduce="mean"):
    p = softmax(numpy.einsum("bkd,bd->bk", W[numpy.c_[t, samples]], x))
    return reduced(-numpy.log(p[:, 0]) - numpy.log1p(-p[:, 1:]).sum(1), reduce)


def steps(*batches):
    return [real(batch, 3) for batch in batches]


def tags(*batches):
    return [labels(batch, high=3) for batch in batches]


CTC = "connectionist_temporal_classification"
RECORDS = [
    Record(
        CTC,
        ctc,
        [
            Case(
                steps(3, 3, 3, 3, 3),
                given([[1, 2, 1], [1, 1, -1], [2, 0, 0]]),
                0,
                given([5, 4, 2]),
                given([3, 2, 0]),
                "no",
            ),
            Case(steps(2, 2, 2), given([[0, 0], [1, 0]]), 2),
            Case(steps(1), given([[1]]), 0),
        ],
        [
            Bad(IndexError, r"label 3 is outside the range \[0, 3\)", steps(1, 1), given([[3]]), 0),
            Bad(IndexError, r"label -1 is outside", steps(1, 1), given([[-1]]), 0),
            Bad(IndexError, r"input_length 3 is outside", steps(1, 1), given([[1]]), 0, given([3])),
            Bad(IndexError, r"label_length 2 is outside", steps(1, 1), given([[1]]), 0, None, given([2])),
            Bad(ValueError, "blank_symbol.*got 3", steps(1), given([[1]]), 3),
            Bad(ValueError, "reduce.*'sum'", steps(1), given([[1]]), 0, reduce="sum"),
            Bad(TypeError, "x must be a list", real(2, 1, 3), given([[1]]), 0),
            Bad(InvalidType, "each of 2 sequences", steps(2), given([[1]]), 0),
        ],
    ),
    Record(
        "crf1d",
        crf1d,
        [
            Case(real(3, 3), steps(4, 3, 3, 1), tags(4, 3, 3, 1), "no"),
            Case(real(3, 3), steps(2, 2), tags(2, 2)),
            Case(real(3, 3), steps(2), tags(2)),
        ],
        [
            Bad(
                IndexError,
                r"label -2 is outside the range \[0, 3\)",
                real(3, 3),
                steps(1, 1),
                [given([0]), given([-2])],
            ),
            Bad(InvalidType, "never rise", real(3, 3), steps(1, 2), tags(1, 2)),
            Bad(InvalidType, "same batch sizes", real(3, 3), steps(2, 2), tags(3, 1)),
            Bad(InvalidType, r"cost is float32 \(3, 2\)", real(3, 2), steps(2), tags(2)),
        ],
    ),
    Record(
        "argmax_crf1d",
        argmax_crf1d,
        [Case(real(3, 3), steps(4, 3, 3, 1)), Case(real(3, 3), steps(2))],
        [Bad(InvalidType, "argmax_crf1d", real(2, 2), steps(2))],
    ),
    Record(
        "black_out",
        black_out,
        [
            Case(real(4, 3), labels(4, high=5), real(5, 3), labels(4, 3, high=5)),
            Case(given([[3.0], [-3.0]]), given([0, 0]), given([[0.0], [1.0], [0.1]]), given([[1, 2], [1, 1]]), "no"),
        ],
        [
            Bad(IndexError, r"5 is outside the range \[0, 5\)", real(1, 3), given([5]), real(5, 3), given([[0]])),
            Bad(InvalidType, "black_out", real(2, 3), given([1]), real(5, 3), given([[0]])),
        ],
    ),
]
