"""Runs the operation records under real Chainer 7.8.1, and stores digests of its values and gradients.

    oracle/bin/python -m tests.oracle.record_operations [MODULE ...]

docs/testing.md says how to make that environment.
"""

import json
import sys
from pathlib import Path

import chainer
import numpy

sys.modules["dynchain"] = chainer
from tests.records import kit  # noqa: E402

DATA = Path(__file__).parents[1] / "data" / "chainer_operations"


def run(record, case):
    tensors = case.tensors()
    arrays = [a if t.fixed_dtype else a.astype(record.dtypes[0]) for a, t in zip(kit.draw(record, case), tensors)]
    values = [chainer.Variable(a) if t.differentiable else a for a, t in zip(arrays, tensors)]
    outputs = [y for y in kit.flatten(case.call(record.function, values)) if y is not None]
    result = {"outputs": [kit.digest(numpy.asarray(chainer.as_array(y))) for y in outputs]}
    ys = [y for y in outputs if isinstance(y, chainer.Variable) and y.dtype.kind == "f"]
    xs = [x for x in values if isinstance(x, chainer.Variable)]
    if record.differentiable:
        gys = [chainer.Variable(gy.astype(y.dtype)) for gy, y in zip(kit.directions(ys, "gy"), ys)]
        gxs = chainer.grad(ys, xs, gys)
        result["gradients"] = [kit.digest(numpy.zeros_like(x.array) if g is None else g.array) for x, g in zip(xs, gxs)]
    return result


for module in sys.argv[1:] or kit.modules():
    lines = []
    for record in kit.records_of(module):
        for index, case in enumerate(record.cases):
            if not (record.not_in_chainer or case.not_in_chainer):
                try:
                    lines.append(f'"{record.name}-{index}": {json.dumps(run(record, case), separators=(",", ":"))}')
                except Exception as error:
                    print(f"{record.name}-{index}: Chainer raised {type(error).__name__}: {str(error)[:300]}")
    (DATA / f"{module}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
