"""Linear, activation and loss links, run alike under dynchain and under real Chainer 7.8.1. To record the latter:

oracle/bin/python -m tests.oracle.layer_cases
"""

import json
import sys
from pathlib import Path

import numpy

DATA = Path(__file__).parents[1] / "data" / "layer_cases.json"
LABELS = numpy.array([2, 0, -1, 1], "int32")


def steps(*shape):
    return numpy.linspace(-1, 1, numpy.prod(shape), dtype="float32").reshape(shape)


def negative_sampling(L):
    link = L.NegativeSampling(5, [10, 3, 7, 1, 25], 6, power=0.5)
    link.W.array[...] = steps(5, 5)
    return link


def without_accuracy(classifier):
    classifier.compute_accuracy = False
    return classifier


# Name: (the link, from the modules of links and functions; the input's shape; how to call it).
CASES = {
    "Linear": (lambda L, F: L.Linear(5, 3), (4, 5), None),
    "Linear lazy": (lambda L, F: L.Linear(3, initial_bias=0.5), (4, 2, 3), None),
    "Linear nobias": (lambda L, F: L.Linear(None, 3, True, steps(3, 5)), (2, 4, 5), lambda f, x: f(x, n_batch_axes=2)),
    "Linear.from_params": (lambda L, F: L.Linear.from_params(steps(3, 5), steps(3)), (4, 5), None),
    "Classifier": (lambda L, F: L.Classifier(L.Linear(3)), (4, 5), lambda f, x: f(x, LABELS)),
    "Classifier, labels first": (
        lambda L, F: L.Classifier(L.Linear(3), label_key=0),
        (4, 5),
        lambda f, x: f(LABELS, x),
    ),
    "Classifier, labels by name": (
        lambda L, F: L.Classifier(L.Linear(3), F.hinge, lambda y, t: F.accuracy(y, t, -1), "t"),
        (4, 5),
        lambda f, x: f(x=x, t=LABELS),
    ),
    "Classifier of values": (
        lambda L, F: without_accuracy(L.Classifier(L.Linear(3), F.mean_squared_error)),
        (4, 5),
        lambda f, x: f(x, steps(4, 3)),
    ),
    "PReLU": (lambda L, F: L.PReLU(), (4, 5), None),
    "PReLU by channel": (lambda L, F: L.PReLU((3,), steps(3)), (2, 3, 4), None),
    "Swish": (lambda L, F: L.Swish(3, 2.0), (2, 3, 4), None),
    "Swish lazy": (lambda L, F: L.Swish(None), (2, 3, 4), None),
    "Maxout": (lambda L, F: L.Maxout(5, 3, 2), (4, 5), None),
    "Maxout from arrays": (lambda L, F: L.Maxout(5, 3, 2, steps(3, 2, 5), steps(3, 2)), (4, 5), None),
    "Maxout lazy, no bias": (lambda L, F: L.Maxout(None, 2, 3, initial_bias=None), (4, 2, 3), None),
    "SimplifiedDropconnect": (lambda L, F: L.SimplifiedDropconnect(5, 3, 0.3, initial_bias=1), (4, 5), None),
    "SimplifiedDropconnect lazy": (
        lambda L, F: L.SimplifiedDropconnect(None, 3, nobias=True),
        (4, 2, 3),
        lambda f, x: f(x, use_batchwise_mask=False),
    ),
    "NegativeSampling": (lambda L, F: negative_sampling(L), (4, 5), lambda f, x: f(x, LABELS)),
    "NegativeSampling, no sum": (lambda L, F: negative_sampling(L), (4, 5), lambda f, x: f(x, LABELS, "no")),
}


def run(framework, name):
    """Digests of a seeded link's parameters, its output, what it reports, and all gradients."""
    from tests.records.kit import digest, directions, generator

    make, shape, call = CASES[name]
    x = framework.Variable(generator(name).uniform(-1, 1, shape).astype("float32"))
    numpy.random.seed(0)
    link, reporter, reported = make(framework.links, framework.functions), framework.Reporter(), {}
    link.cleargrads()
    reporter.add_observer("main", link)
    with reporter.scope(reported):
        y = link(x) if call is None else call(link, x)
    y.grad = directions([y], "gy")[0].astype(y.dtype)
    y.backward()
    variables = {**dict(link.namedparams()), "x": x}
    results = {key: digest(value.array) for key, value in {"y": y, **reported}.items()}
    return {**results, **{key: digest(v.array) + digest(v.grad)[2:] for key, v in variables.items()}}


if __name__ == "__main__":
    import chainer

    sys.modules["dynchain"] = chainer
    lines = [f'"{name}": {json.dumps(run(chainer, name), separators=(",", ":"))}' for name in CASES]
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n")
