import numpy as np
import pytest

import dynchain
from dynchain import testing

CONFIGS = [{}, {"use_cuda": True}]
CPU = testing.BackendConfig({})


class Square(dynchain.FunctionNode):
    """Correct unless `fault` says otherwise."""

    def __init__(self, fault=None):
        self.fault = fault

    def forward(self, inputs):
        (x,) = inputs
        self.retain_inputs((0,))
        y = x * x + (self.fault == "value")
        if self.fault == "overwrites":
            x *= -1
        return (dynchain.utils.force_array(y, "d" if self.fault == "dtype" else None),)

    def backward(self, indexes, gys):
        (x,) = self.get_retained_inputs()
        return (gys[0] * (x.array if self.fault == "second" else x) * (3 if self.fault == "first" else 2),)


class SquareCase:
    fault = None

    def generate_inputs(self):
        return (np.random.uniform(1, 2, (2, 3)).astype("f"),)

    def forward(self, inputs, device):
        assert inputs[0].xp is device.xp
        return Square(self.fault).apply(inputs)

    def forward_expected(self, inputs):
        return (inputs[0] ** 2,)


@testing.fix_random()
@testing.inject_backend_tests(None, CONFIGS)
@testing.parameterize({"contiguous": None}, {"contiguous": "C"})
class TestFunction(SquareCase, testing.FunctionTestCase):
    pass


@testing.fix_random()
@pytest.mark.parametrize(
    ("fault", "check"),
    [("value", "forward"), ("dtype", "forward"), ("overwrites", "forward"), ("first", "backward"),
     ("second", "double_backward")],
)  # fmt: skip
def test_a_planted_fault_fails(fault, check):
    case = type("Case", (SquareCase, testing.FunctionTestCase), {"fault": fault, "contiguous": "C"})()
    with pytest.raises(testing.FunctionTestError):
        getattr(case, f"test_{check}")(CPU)


@testing.fix_random()
def test_a_kink_is_dodged():
    points = [0.0, 1.0]

    class Case(testing.FunctionTestCase):
        dodge_nondifferentiable = True

        def generate_inputs(self):
            return (np.array([points.pop(0)]),)

        def forward(self, inputs, device=None):
            return (abs(inputs[0]),)

        forward_expected = forward

    Case().test_backward(CPU)
    assert points == []


@testing.fix_random()
@testing.unary_math_function_unittest(Square(), label_expected="Square")
class TestUnary:
    pass


class Scale(dynchain.Link):
    def __init__(self, initial):
        super().__init__()
        with self.init_scope():
            self.w = dynchain.Parameter(5 if initial is None else initial)

    def forward(self, x):
        if self.w.array is None:
            self.w.initialize(x.shape)
        return x * self.w


class ScaleCase:
    param_names = ("w",)

    def generate_params(self):
        return (dynchain.initializers.Uniform(1),)

    def create_link(self, initializers):
        return Scale(*initializers)

    def generate_inputs(self):
        return (np.random.uniform(1, 2, 3).astype("f"),)

    def forward_expected(self, link, inputs):
        return (inputs[0] * link.w.array,)

    def get_initializers(self):
        return ([2, dynchain.initializers.One(), testing.InitializerArgument(None, 5)],)


@testing.fix_random()
@testing.inject_backend_tests(None, CONFIGS)
class TestLink(ScaleCase, testing.LinkTestCase):
    pass


@testing.inject_backend_tests(None, CONFIGS)
class TestInitializers(ScaleCase, testing.LinkInitializersTestCase):
    pass


def test_an_ignored_initializer_fails():
    case = type("Case", (ScaleCase, testing.LinkInitializersTestCase), {"create_link": lambda self, _: Scale(2)})()
    with pytest.raises(testing.LinkTestError, match="w does not follow"):
        case.test_initializers(CPU)
