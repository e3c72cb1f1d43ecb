"""Users' FunctionNode and Function subclasses, in reverse and forward mode."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import Variable
from dynchain.utils import type_check


class Cube(dynchain.FunctionNode):
    def check_type_forward(self, in_types):
        type_check.expect(in_types[0].dtype.kind == "f")

    def forward(self, inputs):
        assert inputs[0].flags.c_contiguous
        self.retain_inputs((0,))
        return (inputs[0] ** 3,)

    def backward(self, indexes, grad_outputs):
        (x,) = self.get_retained_inputs()
        return (3 * x * x * grad_outputs[0],)


class HalfOnArrays(Cube):
    def backward(self, indexes, grad_outputs):
        (x,), (gy,) = self.get_retained_inputs(), grad_outputs
        return (1.5 * x * x * gy + 1.5 * x * x * gy.array,)


class ExpAndDouble(dynchain.FunctionNode):
    """Returns (exp x, 2 exp x), and derives both gradients from the first."""

    def forward_cpu(self, inputs):
        self.retain_outputs((0,))
        return numpy.exp(inputs[0]), 2 * numpy.exp(inputs[0])

    def backward(self, indexes, grad_outputs):
        (y,) = self.get_retained_outputs()
        return (sum(scale * y * gy for scale, gy in zip((1, 2), grad_outputs) if gy is not None),)


class OldProduct(dynchain.Function):
    def forward(self, inputs):
        return (inputs[0] * inputs[1],)

    def backward(self, inputs, grad_outputs):
        return grad_outputs[0] * inputs[1], grad_outputs[0] * inputs[0]


def cube(x):
    return Cube().apply((x,))[0]


def gradient_of(function):
    return lambda x: dynchain.grad([F.sum(function(x))], [x], enable_double_backprop=True)[0]


X, V = numpy.array([1.0, 2.0]), numpy.array([1.0, -1.0])


def test_a_node_gets_contiguous_arrays_and_has_higher_orders(place):
    x = Variable(place.send(numpy.arange(6.0).reshape(2, 3)))
    second = gradient_of(gradient_of(lambda x: cube(x.T)))(x)
    numpy.testing.assert_allclose(place.fetch(second), 6 * place.fetch(x))


def test_a_retained_output_that_nobody_kept_still_carries_higher_orders():
    def doubled(x):
        return ExpAndDouble().apply((x,))[1]

    numpy.testing.assert_allclose(gradient_of(gradient_of(doubled))(Variable(X)).array, 2 * numpy.exp(X))
    numpy.testing.assert_allclose(dynchain.jvp(gradient_of(doubled), (X,), (V,))[1].array, 2 * numpy.exp(X) * V)


def test_gradients_set_on_sibling_outputs_are_used():
    x = Variable(numpy.zeros(2))
    a, b = ExpAndDouble().apply((x,))
    a.grad, b.grad = numpy.ones(2), numpy.ones(2)
    a.backward()
    assert x.grad.tolist() == [3, 3]


def test_errors_name_the_node():
    with pytest.raises(type_check.InvalidType, match="Cube"):
        cube(numpy.arange(2))

    class WrongShape(Cube):
        def backward(self, indexes, grad_outputs):
            return (F.sum(grad_outputs[0]),)

    with pytest.raises(ValueError, match=r"WrongShape: backward gave input 0, which is \(2,\)") as caught:
        F.sum(WrongShape().apply((Variable(X),))[0]).backward()
    assert "backward of WrongShape" in caught.value.__notes__[0]


def test_debug_mode_finds_nan_and_the_line():
    with dynchain.using_config("debug", True), numpy.errstate(all="ignore"):
        with pytest.raises(RuntimeError, match=r"NaN .* log"):
            F.log(Variable(-X))
        y = F.sum(F.sqrt(Variable(X * 0)) * 0)
        with pytest.raises(RuntimeError, match=r"NaN .* sqrt") as caught:
            y.backward()
    assert "F.sum(F.sqrt(" in caught.value.__notes__[0]


def test_an_old_style_function_can_be_reused():
    product, a, b = OldProduct(), Variable(X), Variable(V)
    y = product(product(a, b), b)
    assert y.creator is product
    F.sum(y).backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([1, 1], [2, -4])


def test_an_old_style_function_refuses_higher_orders():
    def square(x):
        return OldProduct()(x, x)

    assert gradient_of(square)(Variable(X)).array.tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="second derivative is not possible through OldProduct"):
        gradient_of(gradient_of(square))(Variable(X))
    with pytest.raises(RuntimeError, match="jvp is not possible through OldProduct"):
        dynchain.jvp(square, (X,), (V,))


def test_forward_mode_is_derived_from_backward(place):
    y, tangent = dynchain.jvp(cube, (place.send(X),), (place.send(V),))
    assert (place.fetch(y).tolist(), place.fetch(tangent).tolist()) == ([1, 8], [3, -12])


def test_forward_mode_refuses_a_backward_that_leaves_the_graph():
    with pytest.raises(RuntimeError, match="through HalfOnArrays"):
        dynchain.jvp(lambda x: HalfOnArrays().apply((x,))[0], (X,), (V,))


def test_a_nodes_own_forward_rule_is_used():
    class WithRule(HalfOnArrays):
        def jvp(self, inputs, outputs, tangents):
            return (3 * inputs[0] ** 2 * tangents[0],)

    assert dynchain.jvp(lambda x: WithRule().apply((x,))[0], (X,), (V,))[1].array.tolist() == [3, -12]


def test_forward_mode_nests_without_confusing_levels():
    def outer(x):
        return x * dynchain.jvp(lambda y: x + y, (x,), (numpy.ones(2),))[1]

    assert dynchain.jvp(outer, (X,), (V,))[1].array.tolist() == V.tolist()
    second = dynchain.jvp(lambda x: dynchain.jvp(cube, (x,), (V,))[1], (X,), (V,))[1]
    numpy.testing.assert_allclose(second.array, 6 * X)


def test_reverse_mode_goes_through_forward_mode():
    x, v = Variable(X), Variable(V)
    F.sum(dynchain.jvp(cube, (x,), (v,))[1]).backward()
    assert (x.grad.tolist(), v.grad.tolist()) == ([6, -12], [3, 12])


def test_forward_mode_keeps_the_results_structure():
    constant = Variable(X)
    _, tangents = dynchain.jvp(lambda a, b: {"both": [a * b, (constant,)]}, (constant, X), (V, None))
    product, (zero,) = tangents["both"]
    assert (product.array.tolist(), zero.array.tolist()) == ([1, -2], [0, 0])
    with pytest.raises(type_check.InvalidType, match=r"tangent is float64 \(3,\)"):
        dynchain.jvp(cube, (X,), (numpy.ones(3),))


def test_one_node_can_be_applied_again_and_again():
    class Square(dynchain.FunctionNode):
        def forward(self, inputs):
            self.x = inputs[0]
            return (self.x**2,)

        def backward(self, indexes, gys):
            return (gys[0] * 2 * self.x,)

    node, x = Square(), dynchain.Variable(numpy.array([3.0]))
    node.apply(node.apply((x,)))[0].backward()
    assert x.grad == 4 * 3**3


def test_a_function_may_leave_out_the_gradients_of_trailing_constants():
    class Scale(dynchain.Function):
        def forward(self, inputs):
            return (inputs[0] * inputs[1],)

        def backward(self, inputs, gys):
            return (gys[0] * inputs[1],)

    x = dynchain.Variable(numpy.array([3.0]))
    Scale()(x, numpy.array([2.0])).backward()
    assert x.grad == 2
    with pytest.raises(ValueError, match="one entry for each input"):
        Scale()(x, x).backward()
