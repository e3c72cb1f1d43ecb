"""Stores projections of real Theano's pooling, and of real Chainer's pooling of regions in float32.

THEANO_FLAGS=cxx=,optimizer=None oracle/bin/python -m tests.oracle.record_pooling
"""

import json
import sys
from pathlib import Path

import chainer
import numpy
import theano
from theano.tensor.signal.pool import Pool

sys.modules["dynchain"] = chainer
from tests.functions.pooling.cases import REGION_CASES, draw, pool_regions, projection, theano_cases  # noqa: E402
from tests.records.kit import digest  # noqa: E402


def run_theano(shape, ksize, stride, pad, mode, ignore_border):
    """The output's shape, and projections of it, of the gradient, and of the gradient's gradient and the R-operator."""
    x, gy, v = (theano.tensor.TensorType("float64", (False,) * len(shape))() for _ in range(3))
    y = Pool(ignore_border, mode, len(ksize))(x, ksize, stride, pad)
    given = {x: draw(shape, 0), v: draw(shape, 2)}
    output = y.eval({x: given[x]})
    given[gy], results = draw(output.shape, 1), []
    if mode != "average_exc_pad" or not any(pad):
        results.append(theano.grad(None, x, known_grads={y: gy}))
    if mode == "max":
        results += [theano.grad(None, gy, known_grads={results[0]: v}), theano.tensor.Rop(y, x, v)]
    arrays = theano.function(list(given), results, on_unused_input="ignore")(*given.values())
    return [output.shape, *map(projection, [output, *arrays])]


theano_results = {}
for case in theano_cases():
    try:
        theano_results[repr(case)] = run_theano(*case)
    except Exception as error:
        print(f"{case}: Theano raised {type(error).__name__}: {str(error)[:80]!r}")
regions = {repr(case): [digest(v.array) for v in pool_regions(chainer, numpy.asarray, *case)] for case in REGION_CASES}
for name, results in (("theano_pooling", theano_results), ("chainer_regions", regions)):
    lines = [f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in results.items()]
    (Path(__file__).parents[1] / "data" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
