"""An operation with its own GPU kernel, and its tests. Run them with `pytest examples/custom_operation.py`."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain import gradient_check, testing
from dynchain.backends import cuda
from dynchain.utils import type_check


class Mish(dynchain.FunctionNode):
    """x * tanh(softplus(x))"""

    def check_type_forward(self, in_types):
        type_check.expect(in_types.size() == 1, in_types[0].dtype.kind == "f")

    def forward_cpu(self, inputs):
        self.retain_inputs((0,))
        (x,) = inputs
        return (x * numpy.tanh(numpy.logaddexp(0, x)),)

    def forward_gpu(self, inputs):
        self.retain_inputs((0,))
        kernel = cuda.elementwise("T x", "T y", "y = x * tanh(log1p(exp(x)))", "mish_forward")
        return (kernel(*inputs),)

    def backward(self, target_input_indexes, grad_outputs):
        # Written in dynchain's functions, this also gives higher derivatives and forward mode.
        (x,) = self.get_retained_inputs()
        t = F.tanh(F.softplus(x))
        return (grad_outputs[0] * (t + x * (1 - t * t) * F.sigmoid(x)),)


def mish(x):
    return Mish().apply((x,))[0]


@pytest.fixture(params=[-1, pytest.param(0, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def device(request):
    return dynchain.get_device(request.param)


def draw(device):
    return device.send(numpy.random.uniform(-3, 3, (2, 5)))


def test_values(device):
    y = mish(device.send(numpy.array([-1000.0, -1.0, 0.0, 1.0, 1000.0])))
    testing.assert_allclose(y.array, numpy.array([0, -0.303401, 0, 0.865098, 1000]))


def test_first_and_second_derivatives(device):
    gradient_check.check_backward(mish, draw(device), draw(device))
    gradient_check.check_double_backward(mish, draw(device), draw(device), draw(device))


@pytest.mark.parametrize("use_cudnn", ["always", "auto", "never"])
def test_dispatch(device, use_cudnn):
    """`testing.patch` counts calls and lets them through."""
    x = dynchain.Variable(draw(device))
    on_gpu = device.xp is not numpy
    with (
        dynchain.using_config("use_cudnn", use_cudnn),
        testing.patch("dynchain.backends.cuda.elementwise") as kernel,
        testing.patch("cupy.cudnn.activation_forward") as cudnn,
    ):
        y = mish(x)
        assert kernel.called == on_gpu
        assert not cudnn.called
        F.sum(y).backward()  # Its tanh and sigmoid go to cuDNN under 'always' alone.
        assert cudnn.called == (on_gpu and dynchain.should_use_cudnn("==always"))
