import pickle
import threading

import numpy as np
import pytest

from dynchain.utils import type_check as T

X = np.zeros((2, 3), np.float32)
a, b, shape = T.Variable(7, "a"), T.Variable(2, "b"), T.Variable((4, 5, 6), "shape")


@pytest.mark.parametrize(
    "source",
    [
        *(f"a {op} b" for op in ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^"]),
        *(f"3 {op} b" for op in ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^"]),
        *(f"a {op} b" for op in ["==", "!=", "<", "<=", ">", ">="]),
        *["-a", "+a", "~a", "-(a + 1) * 2", "a - (b - 1)", "a - b - 1", "(a ** b) ** 2", "a ** b ** 2", "(-a) ** 2"],
        *["shape[b]", "shape[:b]", "shape[::-1]", "shape[1:] + (a,)", "shape.index(b + 3)", "(a + b).real"],
    ],
)
def test_an_expression_prints_and_evaluates_as_python_does(source):
    expression = eval(source)
    assert str(expression) == source
    assert expression.eval() == eval(source, {"a": 7, "b": 2, "shape": (4, 5, 6)})


def test_an_expression_has_no_truth_value_and_a_finite_length():
    with pytest.raises(RuntimeError, match="a == 7"):
        bool(a == 7)
    assert T.eval(list(shape)) == [4, 5, 6]


def test_a_passing_check_runs_once_on_plain_values():
    seen = []
    T.check_node("Mine", lambda types: seen.append((types.size(), types[0].ndim, T.prod(types[0].shape))), (X,))
    assert seen == [(1, 2, 6)]


@pytest.mark.parametrize(
    ("check", "message"),
    [
        (lambda t: T.expect(t.size() == 2), "Expect: in_types.size == 2\nActual: 1 != 2"),
        (lambda t: T.expect(t[0].ndim > 2, t[0].shape[2] == 1), "Expect: in_types[0].ndim > 2\nActual: 2 <= 2"),
        (lambda t: T.expect(t[0].dtype == np.float64), "Actual: float32 != float64"),
        (lambda t: T.expect(T.prod(t[0].shape) == T.make_variable(5, "n")), "prod(in_types[0].shape) == n"),
        (lambda t: T.expect((t[0].ndim == 1) | (t[0].size == 1)), "(in_types[0].ndim == 1) | (in_types[0].size"),
        (lambda t: (T.argname(t, ["x"]), T.expect(t[0].dtype.kind == "i")), "Expect: x.dtype.kind == i"),
        (lambda t: T.argname(t, ["x", "y"]), "Expect: 2 argument(s)"),
        (lambda t: T.expect_broadcast_shapes(t[0].shape, (4,)), "Actual: (2, 3), (4,)"),
    ],
)
def test_a_failing_check_names_the_node_and_the_values(check, message):
    with pytest.raises(T.InvalidType, match="Mine") as caught:
        T.check_node("Mine", check, (X,))
    assert message in str(pickle.loads(pickle.dumps(caught.value)))
    assert not T.in_light_mode()


def test_an_error_in_the_check_itself_is_not_hidden():
    with pytest.raises(ZeroDivisionError):
        T.check_node("Mine", lambda types: 1 / 0, (X,))


def test_light_mode_is_per_thread():
    seen = []
    with T.light_mode:
        thread = threading.Thread(target=lambda: seen.append(T.in_light_mode()))
        thread.start()
        thread.join()
        assert T.in_light_mode()
    assert seen == [False]


def test_same_types():
    assert T.same_types(X, X)
    assert not T.same_types(X, None)
