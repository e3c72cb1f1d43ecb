"""Activations that act on each element alone."""

from __future__ import annotations

import math
from typing import Any

from dynchain.backends import cudnn, formulas
from dynchain.backends.formulas import Formula, formula
from dynchain.backends.ir import scalar
from dynchain.backends.ir.erf import normal_cdf
from dynchain.backends.ir.limits import damped, gated, vanishing
from dynchain.backends.ir.scalar import Primitive, expm1, maximum, minimum, numpy_maximum, numpy_minimum, where
from dynchain.backends.ops.routes import Routes
from dynchain.configuration import config
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, wrap
from dynchain.functions._elementwise import Elementwise, unary
from dynchain.utils._checks import as_real, checked, delegating, require_choice
from dynchain.utils._dtypes import Array

_FROM_AUTO = Routes(formulas, formulas, "activation_declines")
_ONLY_IF_ALWAYS = Routes(formulas, formulas, "activation_declines", "==always")


class _Activation(Elementwise):
    """A formula that cuDNN has too, under the same name."""

    def __init__(self, definition: Formula, routes: Routes, *numbers: float) -> None:
        self._formula, self._numbers, self._integers, self.name = definition, numbers, False, definition.name
        self._routes = routes

    def _evaluate(self, xs: tuple[Array, ...]) -> Array:
        (x,) = xs
        is_lowered = config.autocast is not None and x.itemsize == 2 and config.use_cudnn == "auto"
        refusal = "calling cuDNN takes longer than launching a kernel" if is_lowered else None
        self._route = self._gradient_route = route = self._routes.choose(x, refuse_cudnn=refusal)
        if route is cudnn:
            return cudnn.activation_forward(x, self.name, *self._numbers)
        return self._formula.evaluate(xs, self._numbers)

    def _gradients(self, indexes: Indexes, grad_outputs: Gradients) -> list[Any]:
        if self._route is not cudnn or not arrays_suffice():
            return super()._gradients(indexes, grad_outputs)
        (y,), gy = self._retained_outputs, grad_outputs[0]._data[0]
        return [wrap(cudnn.activation_backward(None, y, gy, self.name, *self._numbers))]

    def _derivative_node(self, formula: Formula) -> Elementwise:
        return _CudnnGradient(formula, self) if self._route is cudnn else super()._derivative_node(formula)


class _CudnnGradient(Elementwise):
    """The gradient formula of (gy, y), computed by cuDNN and differentiated as any other."""

    _route = cudnn

    def __init__(self, definition: Formula, activation: _Activation) -> None:
        super().__init__(definition, *activation._numbers)
        self._mode = activation.name

    def _evaluate(self, xs: tuple[Array, ...]) -> Array:
        gy, y = xs
        return cudnn.activation_backward(None, y, gy, self._mode, *self._numbers)


# These two derive their gradient from the result, so that the input can be freed.
_rectify = Primitive(
    "relu", lambda x: numpy_maximum(x, 0), "maximum({0}, T(0))", lambda g, y, x: where(y > 0, g, 0), chooses_from=0
)
_rectify_below = Primitive(
    "clipped_relu",
    lambda x, z: numpy_minimum(numpy_maximum(x, 0), z),
    "minimum(maximum({0}, T(0)), {1})",
    lambda g, y, x, z: (where((y > 0) & (y < z), g, 0), None),
)


@formula
def _relu(x: Any) -> Any:
    return _rectify(x)


@formula
def _clipped_relu(x: Any, z: Any) -> Any:
    return _rectify_below(x, z)


@formula
def _sigmoid(x: Any) -> Any:
    return scalar.sigmoid(x)


@formula
def _tanh(x: Any) -> Any:
    return scalar.tanh(x)


def relu(x: Input) -> Variable:
    """`max(x, 0)`. The gradient at 0 is 0."""
    return _Activation(_relu, _FROM_AUTO).apply((x,))[0]


def clipped_relu(x: Input, z: float = 20.0) -> Variable:
    """`min(max(x, 0), z)`. The gradient at both ends is 0."""
    if not z > 0:
        raise ValueError(f"clipped_relu: z must be positive, got {z!r}")
    # Rounded as the result will be, so that a clipped element is recognised in backward.
    return _Activation(_clipped_relu, _ONLY_IF_ALWAYS, as_real(z, checked(x).dtype)).apply((x,))[0]


@delegating
def relu6(x: Input) -> Variable:
    """`clipped_relu` at 6."""
    return clipped_relu(x, 6.0)


def sigmoid(x: Input) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return _Activation(_sigmoid, _ONLY_IF_ALWAYS).apply((x,))[0]


def tanh(x: Input) -> Variable:
    """The hyperbolic tangent."""
    return _Activation(_tanh, _ONLY_IF_ALWAYS).apply((x,))[0]


@formula
def _leaky_relu(x: Any, slope: Any) -> Any:
    return where(x > 0, x, damped(x, slope))


# With a positive slope the result has the sign of x, so the gradient can follow from it, as relu's does.
_leak = Primitive(
    "leaky_relu",
    lambda x, slope: numpy_maximum(x, 0) + slope * numpy_minimum(x, 0),
    "{0} > 0 ? T({0}) : {1} * {0}",
    lambda g, y, x, slope: (where(y > 0, g, slope * g), None),
)
_rising_leaky_relu = formula(lambda x, slope: _leak(x, slope))
_rising_leaky_relu.name = "leaky_relu"


def leaky_relu(x: Input, slope: float = 0.2) -> Variable:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return Elementwise(_rising_leaky_relu if 0 < slope < math.inf else _leaky_relu, as_real(slope))(x)


@formula
def _elu(x: Any, alpha: Any, scale: Any) -> Any:
    return scale * where(x > 0, x, alpha * expm1(minimum(x, 0)))


def elu(x: Input, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return Elementwise(_elu, as_real(alpha), 1.0)(x)


@delegating
def selu(x: Input, alpha: float = 1.6732632423543772, scale: float = 1.0507009873554805) -> Variable:
    """`scale * elu(x, alpha)`."""
    return Elementwise(_elu, as_real(alpha), as_real(scale))(x)


@formula
def _softplus(x: Any, beta: Any) -> Any:
    return scalar.softplus(beta * x) / beta


def softplus(x: Input, beta: float = 1.0) -> Variable:
    """`log(1 + exp(beta * x)) / beta`."""
    if beta == 0:
        raise ValueError("softplus: beta must not be 0")
    return Elementwise(_softplus, as_real(beta))(x)


_NORMAL_PEAK, _LINEAR, _CUBIC = 1 / math.sqrt(2 * math.pi), 2 * math.sqrt(2 / math.pi), 0.044715
_times_normal_cdf = gated(normal_cdf, lambda x, s: s + _NORMAL_PEAK * vanishing(x, scalar.exp(-0.5 * x * x)))
# (1 + tanh(u)) / 2 is sigmoid(2 u), which is cheaper and does not cancel for negative x.
_times_tanh_form = gated(
    lambda x: scalar.sigmoid(x * (_LINEAR + _LINEAR * _CUBIC * (x * x))),
    lambda x, s: s + vanishing(x * (_LINEAR + 3 * _LINEAR * _CUBIC * (x * x)), s * (1 - s)),
)


@formula
def _gelu(x: Any) -> Any:
    return _times_normal_cdf(x)


@formula
def _gelu_tanh(x: Any) -> Any:
    return _times_tanh_form(x)


def gelu(x: Input, approximate: str = "none") -> Variable:
    """`x` times the standard normal distribution function at `x`; `approximate='tanh'` is GPT-2's form."""
    require_choice("gelu", "approximate", approximate, ("none", "tanh"))
    return Elementwise(_gelu if approximate == "none" else _gelu_tanh).apply((x,))[0]


silu = unary("silu", gated(scalar.sigmoid, lambda x, s: s + vanishing(x, s * (1 - s))), "`x * sigmoid(x)`.")
hard_sigmoid = unary(
    "hard_sigmoid",
    lambda x: where(abs(x) >= 2.5, maximum(scalar.sign(x), 0), 0.2 * x + 0.5),
    "`0.2 * x + 0.5`, clipped to [0, 1].",
)
