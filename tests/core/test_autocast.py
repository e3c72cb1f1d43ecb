import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from tests.operations.harness import TOLERANCE, assert_close


class Doubled(dynchain.Function):
    def forward(self, inputs):
        assert inputs[0].dtype == "f"
        return (inputs[0] * 2,)

    def backward(self, inputs, gradients):
        return (gradients[0] * 2,)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_matrix_work_is_lowered_and_parameters_stay_float32(place, dtype, backward_inside):
    model = dynchain.ChainList(L.Linear(8, 8), L.Linear(16, 4)).to_device(place.device)
    x, t = place.send((numpy.random.rand(8, 8).astype("f"), numpy.arange(8, dtype="i") % 4))

    def run(precision):
        model.cleargrads()
        with dynchain.autocast(precision):
            h = F.tanh(model[0](x))
            mixed = [h * dynchain.Variable(x), F.concat([h, x]), Doubled()(h), h @ model[0].W]
            loss = F.softmax_cross_entropy(model[1](mixed[1]), t) + F.mean(mixed[0] + mixed[2] + mixed[3])
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        results = [loss, *(param.grad for param in model.params())]
        return [y.dtype.name for y in (h, *mixed)], [place.fetch(y) for y in results]

    (dtypes, results), (_, exact) = run(dtype), run(None)
    assert dtypes == [dtype, "float32", "float32", "float32", dtype]
    assert {result.dtype.name for result in results} == {"float32"}
    assert_close(results, exact, TOLERANCE[dtype], "loss or gradient")


def test_higher_orders_under_autocast():
    W = dynchain.Variable(numpy.random.rand(3, 3).astype("f"))

    def curvature(precision):
        with dynchain.autocast(precision):
            y, tangent = dynchain.jvp(lambda W: F.sum(F.tanh(F.linear(W, W, W[0])) * W), (W,), (W.array,))
        (g,) = dynchain.grad([y], [W], enable_double_backprop=True)
        return [tangent.array, dynchain.grad([g * g], [W])[0].array]

    assert_close(curvature("bfloat16"), curvature(None), TOLERANCE["bfloat16"], "derivative")


def test_float64_is_left_alone_and_other_dtypes_are_refused():
    with dynchain.autocast():
        assert F.matmul(numpy.ones((2, 2)), numpy.ones((2, 2))).dtype == "d"
    with pytest.raises(ValueError, match="float32"):
        dynchain.autocast("float32")
