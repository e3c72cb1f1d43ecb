"""Arithmetic that gives a formula its limit at infinity, where the plain kind gives NaN."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends.buffers import call_ufunc
from dynchain.backends.ir import scalar
from dynchain.backends.ir.scalar import Expr, Primitive, math_function


@numpy.errstate(invalid="raise")
def _numpy_damped(a: Any, factor: Any) -> Any:
    try:
        return a * factor
    except FloatingPointError:  # Only 0 * inf gets here, so the usual case costs no pass over the arrays.
        with numpy.errstate(invalid="ignore"):
            return numpy.where((factor == 0) & (a == a), 0, a * factor)


# These have the names of what they are on finite numbers, which is how they are exported.
damped: Primitive = Primitive(
    "multiply",
    _numpy_damped,
    "{1} == 0 && {0} == {0} ? T(0) : T({0} * {1})",
    lambda g, y, a, factor: (damped(g, factor), damped(a, g)),
    cost=3,
)
"""`damped(a, factor)` is `a * factor`, and 0 wherever the factor is, even for an infinite `a`."""

vanishing = dataclasses.replace(damped, cuda="{1} == 0 ? T(0) : T({0} * {1})", cost=2)
"""The same in fewer instructions, where `a` is NaN only if the factor is."""

damping_sigmoid = math_function("sigmoid", scalar.sigmoid.numpy, lambda g, y, x: damped(g, y * (1 - y)))  # type: ignore[arg-type]
"""The sigmoid, which far out takes an infinite gradient down to 0."""


@numpy.errstate(invalid="raise")
def _numpy_gap(a: Any, b: Any) -> Any:
    try:
        return call_ufunc(numpy.subtract, a, b)
    except FloatingPointError:
        with numpy.errstate(invalid="ignore"):
            return numpy.where(a == b, 0, a - b)


gap = Primitive("subtract", _numpy_gap, "{0} == {1} ? T(0) : T({0} - {1})", lambda g, y, a, b: (g, -g), cost=2)
"""`gap(a, b)` is `a - b`, and 0 for equal infinities."""

_at_least = Primitive("maximum", scalar.numpy_maximum, scalar.maximum.cuda, lambda g, y, x, bound: (g, None))


def above_minus_infinity(x: Expr) -> Expr:
    """`x`, with its gradient, as the smaller of two terms that grow apart. An infinite larger one then wins."""
    return _at_least(x, -3.4e38)


def gated(gate: Callable[[Expr], Expr], slope: Callable[[Expr, Expr], Expr]) -> Callable[[Expr], Expr]:
    """The function `x * gate(x)`, for a gate that rises from 0. `slope(x, gate(x))` is its derivative."""
    product = dataclasses.replace(vanishing, vjp=lambda g, y, x, s: (g * slope(x, s), None))
    return lambda x: product(x, gate(x))
