import numpy as np
import pytest

import dynchain
from dynchain.gradient_check import NondifferentiableError, check_backward, check_double_backward, numerical_grad

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75]], np.float32)
GY = np.array([[1.0, 0.5, -0.5], [-1.0, 2.0, 0.75]], np.float32)


@pytest.fixture(params=["@numpy", pytest.param("@cupy:0", marks=pytest.mark.gpu)])
def send(request):
    np.random.seed(0)
    return lambda array: dynchain.get_device(request.param).send(array.copy())


class Cube(dynchain.FunctionNode):
    """x ** 3, whose gradient is `gradient(x, gy)`."""

    def __init__(self, gradient):
        self.gradient = gradient

    def forward(self, inputs):
        self.retain_inputs((0,))
        return (inputs[0] ** 3,)

    def backward(self, indexes, gys):
        return (self.gradient(self.get_retained_inputs()[0], gys[0]),)


def cube(gradient=lambda x, gy: 3 * x * x * gy):
    return lambda x: Cube(gradient).apply((x,))[0]


def test_numerical_grad(send):
    x, w = send(X.astype("d")).T, send(np.array(3.0))
    gx, gw = numerical_grad(lambda: (x * x * w, x, x), (x, w), (send(GY).T, 2, None))
    assert type(gx) is type(gw) is type(x)
    dynchain.testing.assert_allclose(gx, (6 * X * GY + 2).T, atol=1e-9)
    dynchain.testing.assert_allclose(gw, (X * X * GY).sum())
    assert x.T.tolist() == X.tolist()


def test_numerical_grad_restores_the_input_after_an_error():
    x = X.copy()
    with pytest.raises(ZeroDivisionError):
        numerical_grad(lambda: 1 / 0, (x,), (GY,))
    assert x.tolist() == X.tolist()


def test_numerical_grad_refuses_a_step_that_rounds_away():
    x = np.array([1e6], np.float32)
    with pytest.raises(ValueError, match="too small"):
        numerical_grad(lambda: (x,), (x,), (1,))


@pytest.mark.parametrize("f", [abs, np.sign, lambda x: np.where(x > 0, np.inf, 0)])
def test_kinks_are_detected(f):
    x = np.array([1e-4])
    with pytest.raises(NondifferentiableError):
        numerical_grad(lambda: (f(x),), (x,), (1,), detect_nondifferentiable=True)
    x += 1
    assert numerical_grad(lambda: (f(x),), (x,), (1,), detect_nondifferentiable=True)[0] == pytest.approx(
        float(f is abs)
    )


def test_right_gradients_pass(send):
    check_backward(cube(), send(X), send(GY), dtype="d", detect_nondifferentiable=True)
    check_backward(cube(), send(X), send(GY), atol=1e-3)
    check_double_backward(cube(), send(X), send(GY), send(GY[::-1]), dtype="d")
    check_double_backward(lambda x: x * 2, send(X), send(GY), send(GY), dtype="d")
    check_backward(lambda x: x * x, send(X[0, 0, ...]), None, dtype="d")


ONE_CELL = np.array([[1, 1, 1], [1, 1.05, 1]], np.float32)


@pytest.mark.parametrize(
    "gradient",
    [
        lambda x, gy: 3.03 * x * x * gy,
        lambda x, gy: 3 * x * x,
        lambda x, gy: 3 * x * x * gy * x.xp.asarray(ONE_CELL),
        lambda x, gy: gy * np.nan,
        lambda x, gy: gy * np.inf,
        lambda x, gy: None,
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_wrong_gradients_fail(send, gradient):
    with pytest.raises(AssertionError, match="check_backward"):
        check_backward(cube(gradient), send(X), send(GY), dtype="d")


@pytest.mark.parametrize("gradient", [lambda x, gy: 3 * x * x.array * gy, lambda x, gy: 3 * x * x * gy.array])
def test_a_wrong_second_derivative_fails(send, gradient):
    check_backward(cube(gradient), send(X), send(GY), dtype="d")
    with pytest.raises(AssertionError, match="check_double_backward"):
        check_double_backward(cube(gradient), send(X), send(GY), send(GY), dtype="d")


def test_a_step_that_rounds_away_cannot_pass_a_wrong_gradient():
    with pytest.raises(AssertionError):
        check_backward(lambda x: x * 2, np.full(3, 100, np.float16), np.ones(3, np.float16))


def test_parameters_are_checked_and_restored(send):
    w = dynchain.Parameter(send(GY))
    array = w.array
    check_backward(lambda x: x * w * w, send(X), send(GY), w, dtype="d")
    check_double_backward(lambda x: x * w * w, send(X), send(GY), send(X), w, send(GY), dtype="d")
    with pytest.raises(AssertionError):
        check_backward(lambda x: x * w * w.array, send(X), send(GY), w, dtype="d")
    assert w.array is array
    assert array.tolist() == GY.tolist()


def test_odd_inputs_and_outputs(send):
    def func(x, label, nothing, constant):
        y = x * x * constant.array
        return y, y, x, y * 2

    xs = send(X), send(np.zeros(2, np.int32)), None, send(GY)
    gys = send(GY), send(X), send(GY), None
    check_backward(func, xs, gys, no_grads=[False, True, True, True], dtype="d")
    check_double_backward(func, xs, gys, send(X), no_grads=[False, True, True, True], dtype="d")
    assert [gy.tolist() for gy in gys[:3]] == [GY.tolist(), X.tolist(), GY.tolist()]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"y_grad": None}, ValueError),
        ({"y_grad": (GY, GY)}, ValueError),
        ({"y_grad": GY.astype("d")}, ValueError),
        ({"dtype": "i"}, ValueError),
        ({"eps": 0}, ValueError),
        ({"no_grads": [False, False]}, ValueError),
        ({"no_grads": [True]}, RuntimeError),
        ({"func": lambda x: x.array}, TypeError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error, match="check_backward"):
        check_backward(**{"func": cube(), "x_data": X, "y_grad": GY} | options)
