import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, real

GATES = {"rnn": 1, "gru": 3, "lstm": 4}


def sigmoid(x):
    return 1 / (1 + numpy.exp(-x))


def step(kind, x, h, c, w, b):
    """One step of one sequence."""
    half = len(w) // 2
    p = [w[j] @ (x if j < half else h) + b[j] for j in range(len(w))]
    if kind == "lstm":
        c = sigmoid(p[0] + p[4]) * numpy.tanh(p[2] + p[6]) + sigmoid(p[1] + p[5]) * c
        return sigmoid(p[3] + p[7]) * numpy.tanh(c), c
    if kind == "gru":
        z = sigmoid(p[1] + p[4])
        return (1 - z) * numpy.tanh(p[2] + sigmoid(p[0] + p[3]) * p[5]) + z * h, c
    return numpy.tanh(p[0] + p[1]) if kind == "tanh" else numpy.maximum(p[0] + p[1], 0), c


def n_step(kind, directions):
    def reference(n_layers, ratio, *args, activation="tanh"):
        *states, ws, bs, xs = args
        hy, cy = states[0].copy(), states[-1].copy()
        outputs = []
        for row in range(len(xs[0])):
            sequence = [x[row].ravel() for x in xs if row < len(x)]
            for layer in range(n_layers):
                ys = numpy.zeros((len(sequence), directions, hy.shape[2]))
                for d in range(directions):
                    at = layer * directions + d
                    for t in range(len(sequence))[:: 1 - 2 * d]:
                        cell = activation if kind == "rnn" else kind
                        hy[at, row], cy[at, row] = step(cell, sequence[t], hy[at, row], cy[at, row], ws[at], bs[at])
                        ys[t, d] = hy[at, row]
                sequence = ys.reshape(len(sequence), -1)
            outputs.append(sequence)
        steps = [numpy.stack([y[t] for y in outputs if t < len(y)]) for t in range(len(xs))]
        return (*(hy, cy)[: len(states)], steps)

    return reference


def arguments(kind, directions, layers, batches, in_size=(3,), size=4, rows=None):
    count, width = layers * directions, int(numpy.prod(in_size))
    widths = [width if at < directions else directions * size for at in range(count)]
    ws = [[real(size, n, low=-0.6, high=0.6) for n in [own] * GATES[kind] + [size] * GATES[kind]] for own in widths]
    bs = [[real(size, low=-0.5, high=0.5) for _ in group] for group in ws]
    states = [real(count, rows or batches[0], size) for _ in range(1 + (kind == "lstm"))]
    return [layers, 0.0, *states, ws, bs, [real(batch, *in_size) for batch in batches]]


def changed(args, position, value):
    args = list(args)
    args[position] = value
    return args


def clear_of_zero(args):
    """Biases that keep each ReLU on one side of its kink, which rounding between steps could otherwise cross."""
    return changed(args, -2, [[given([3.0, -3.0, 2.0, -4.0]), b] for _, b in args[-2]])


def stack_record(kind, directions, more=(), bad=()):
    name = f"n_step_{'bi' * (directions - 1)}{kind}"
    good = arguments(kind, directions, 1, (2, 1))
    return Record(
        name,
        n_step(kind, directions),
        [Case(*arguments(kind, directions, 2, (3, 2, 2, 1))).on_cudnn(), *more],
        [
            Bad(InvalidType, rf"{name}(.|\n)*never rise(.|\n)*\(1, 2\)", *changed(good, -1, [real(1, 3), real(2, 3)])),
            Bad(InvalidType, rf"{name}(.|\n)*hx of shape", *changed(good, 2, real(directions, 1, 4))),
            *bad,
        ],
        conditioning=2,
    )


def interleaved(x):
    return [x[:, k::4] for k in range(4)]


def lstm(c_prev, x):
    a, i, f, o = interleaved(x)
    c = numpy.tanh(a) * sigmoid(i) + sigmoid(f) * c_prev[: len(x)]
    return numpy.concatenate([c, c_prev[len(x) :]]), sigmoid(o) * numpy.tanh(c)


def slstm(c1, c2, x1, x2):
    c = lstm(c1, x1)[0] + lstm(c2, x2)[0]
    return c, sigmoid(interleaved(x1 + x2)[3]) * numpy.tanh(c)


def tree_lstm(*inputs):
    a, i, o, *forgets = numpy.split(inputs[-1], len(inputs) + 2, 1)
    c = numpy.tanh(a) * sigmoid(i) + sum(sigmoid(f) * child for f, child in zip(forgets, inputs))
    return c, sigmoid(o) * numpy.tanh(c)


GOOD = arguments("lstm", 1, 1, (2, 1))
RECORDS = [
    stack_record(
        "rnn",
        1,
        [
            Case(*clear_of_zero(arguments("rnn", 1, 2, (2, 2, 1))), activation="relu").on_cudnn(),
            Case(*arguments("rnn", 1, 1, (2, 1), in_size=(3, 2)))
            .on_cudnn()
            .unlike_chainer("Chainer does not flatten steps"),
            Case(*arguments("rnn", 1, 1, (2, 1), rows=3)),
        ],
        [Bad(ValueError, "activation.*'sigmoid'", *arguments("rnn", 1, 1, (1,)), activation="sigmoid")],
    ),
    stack_record("rnn", 2, [Case(*clear_of_zero(arguments("rnn", 2, 1, (2, 1))), activation="relu").on_cudnn()]),
    stack_record("gru", 1),
    stack_record("gru", 2),
    stack_record(
        "lstm",
        1,
        [Case(*arguments("lstm", 1, 1, (2,), in_size=(1,), size=1)).on_cudnn()],
        [
            Bad(ValueError, "n_layers.*0", *changed(GOOD, 0, 0)),
            Bad(ValueError, r"ws must hold 2 lists", *changed(GOOD, 0, 2)),
            Bad(ValueError, r"dropout_ratio.*1\.0", *changed(GOOD, 1, 1.0)),
            Bad(InvalidType, r"cx of shape \(1, 2, 4\)", *changed(GOOD, 3, real(1, 2, 5))),
            Bad(InvalidType, r"cx is float64", *changed(GOOD, 3, given(numpy.zeros((1, 2, 4)), "float64"))),
            Bad(InvalidType, r"bs\[0\]\[7\] of shape \(4,\)", *changed(GOOD, 5, [[*GOOD[5][0][:7], real(1)]])),
            Bad(InvalidType, r"ws\[0\]\[0\] of shape \(4, 5\)", *changed(GOOD, 6, [real(2, 5)])),
            Bad(InvalidType, r"n_step_lstm(.|\n)*xs\[1\]", *changed(GOOD, 6, [real(2, 3), real(2, 4)])),
            Bad(ValueError, "xs is empty", *changed(GOOD, 6, [])),
        ],
    ),
    stack_record("lstm", 2),
    Record(
        "lstm",
        lstm,
        [
            Case(real(3, 4), real(3, 16)),
            Case(real(3, 2), real(2, 8)),
            Case(real(3, 2, 2), real(2, 8, 2)),
            Case(real(2, 2), real(0, 8)).unlike_chainer("Chainer cannot reshape an empty batch"),
        ],
        [
            Bad(InvalidType, r"lstm(.|\n)*\(3, 7\)", real(3, 2), real(3, 7)),
            Bad(InvalidType, "at most as many rows", real(2, 2), real(3, 8)),
        ],
    ),
    Record(
        "slstm",
        slstm,
        [Case(real(3, 2), real(3, 2), real(3, 8), real(3, 8)), Case(*[real(2, n, 2) for n in (1, 1, 4, 4)])],
        [
            Bad(InvalidType, "as many rows", real(3, 2), real(3, 2), real(3, 8), real(1, 8)),
            Bad(InvalidType, "of one shape", real(3, 2), real(1, 2), real(3, 8), real(1, 8)),
        ],
    ),
    Record(
        "tree_lstm",
        tree_lstm,
        [
            Case(real(3, 2), real(3, 2), real(3, 10)),
            Case(real(3, 2), real(3, 8)),
            Case(*[real(2, n, 2) for n in (1, 1, 1, 6)]).unlike_chainer("Chainer refuses more axes"),
        ],
        [
            Bad(InvalidType, "at least one cell", real(3, 6)),
            Bad(InvalidType, r"5 \* size", real(3, 2), real(3, 2), real(3, 8)),
        ],
    ),
]
