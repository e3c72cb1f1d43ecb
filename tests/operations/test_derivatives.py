"""Every record on the CPU: values against its reference and real Chainer, derivatives against finite differences."""

import json
from pathlib import Path

import numpy
import pytest

import dynchain
from dynchain.utils._dtypes import is_floating
from tests.operations.harness import RECORDS, Run, assert_close, parameters
from tests.records import kit

STEP = 1e-6
DIFFERENCE_TOLERANCE = 2e-6
CHAINER = {
    name: result
    for path in (Path(__file__).parents[1] / "data" / "chainer_operations").glob("*.json")
    for name, result in json.loads(path.read_text()).items()
}


def difference(function, primals, steps):
    ahead, behind = ([numpy.asarray(x + sign * STEP * v) for x, v in zip(primals, steps)] for sign in (1, -1))
    return [(a - b) / (2 * STEP) for a, b in zip(function(ahead), function(behind))]


def dot(xs, ys):
    return sum(float((x * y).sum()) for x, y in zip(xs, ys, strict=True))


def outputs_of(run):
    return lambda primals: run.fetch(run.call_differentiable(*run.variables(primals)))


def test_every_public_function_has_a_record():
    covered = {name for records in RECORDS.values() for record in records for name in record.covers}
    public = {name for name, value in vars(dynchain.functions).items() if callable(value) and name[0] != "_"}
    assert public - covered == set()


@pytest.mark.parametrize(("record", "case"), parameters(differentiable=True))
def test_gradient(record, case):
    run = Run(record, case)
    gradients, outputs = run.gradients(), outputs_of(run)
    gys = run.directions(outputs(run.primals), "gy")
    for i, v in enumerate(run.directions(run.primals, "v")):
        steps = [v if j == i else 0 for j in range(len(run.primals))]
        expected = dot(difference(outputs, run.primals, steps), gys)
        assert_close([dot([gradients[i]], [v])], [expected], DIFFERENCE_TOLERANCE * record.conditioning, f"input {i}")


@pytest.mark.parametrize(("record", "case"), parameters(differentiable=True))
def test_second_order_and_forward_mode(record, case):
    run = Run(record, case)
    steps, tolerance = run.directions(run.primals, "v"), DIFFERENCE_TOLERANCE * record.conditioning
    hessian_product = difference(run.gradients, run.primals, steps)
    tangents = difference(outputs_of(run), run.primals, steps)
    assert_close(run.second_gradients(), hessian_product + tangents, tolerance, "second gradient")
    assert_close(run.tangents(), tangents, tolerance, "tangent")
    with dynchain.no_backprop_mode():
        assert_close(run.tangents(), tangents, tolerance, "tangent without a graph")

    def gradients(*xs):
        ys = run.call_differentiable(*xs)
        gxs = dynchain.grad(ys, xs, run.variables(run.directions(ys, "gy")))
        return [x * 0 if gx is None else gx for x, gx in zip(xs, gxs)]

    assert_close(run.tangents(gradients), hessian_product, tolerance, "tangent of the gradient")


@pytest.mark.parametrize(("record", "case"), parameters(differentiable=True))
def test_gradients_of_some_inputs_from_some_outputs(record, case):
    run = Run(record, case)
    ys = outputs_of(run)(run.primals)
    gys = run.directions(ys, "gy")
    for i, j in {(0, len(ys) - 1), (len(run.primals) - 1, 0)}:
        xs = [dynchain.Variable(x, requires_grad=k == i) for k, x in enumerate(run.primals)]
        y = run.call_differentiable(*xs)[j]
        y.grad = gys[j]
        y.backward()
        expected = run.gradients(gys=[gy if k == j else numpy.zeros_like(gy) for k, gy in enumerate(gys)])
        assert_close(run.fetch([xs[i].grad], [xs[i]]), [expected[i]], run.tolerance, f"input {i}, output {j}")


@pytest.mark.parametrize(
    ("record", "case"), [p for p in parameters() if not (p.values[0].not_in_chainer or p.values[1].not_in_chainer)]
)
def test_agrees_with_chainer(record, case):
    run = Run(record, case)
    expected = CHAINER[f"{record.name}-{record.cases.index(case)}"]
    actual = {"outputs": run.values(), **({"gradients": run.gradients()} if record.differentiable else {})}
    for kind, arrays in actual.items():
        digests = [kit.digest(array) for array in arrays]
        assert [digest[:2] for digest in digests] == [digest[:2] for digest in expected[kind]], kind
        # Chainer's own float64 results carry float32 rounding in places.
        tolerance = 1e-6 if all(x.dtype == float for x in arrays if is_floating(x.dtype)) else 1e-4
        assert_close([d[2:] for d in digests], [d[2:] for d in expected[kind]], tolerance * record.conditioning, kind)
