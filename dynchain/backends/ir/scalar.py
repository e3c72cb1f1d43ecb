"""The scalar language that formulas are written in: each primitive with its NumPy form, CUDA form and derivative."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends.buffers import call_ufunc


@dataclasses.dataclass(frozen=True, eq=False)
class Primitive:
    """`numpy` is a function, or a template of Python operators; `cuda` is a template in which `T` is the compute type.

    `vjp(g, y, *args)` gives the gradient of each argument, or None where that is zero, from the result `y` and its
    gradient `g`. `header` is a file in `cuda/kernels` that the template needs. `cost` is about how many instructions
    it takes. If the result is 0 or one of the arguments from some number on, up to its sign, that is `chooses_from`.
    """

    name: str
    numpy: Callable[..., Any] | str
    cuda: str
    vjp: Callable[..., Any] | None = None
    header: str | None = None
    cost: int = 1
    chooses_from: int | None = None

    def __call__(self, *args: Expr | float) -> Expr:
        return Expr.make(self, tuple(map(as_expr, args)))


class Expr:
    """A node of a formula. Equal expressions are one object, so common parts are computed once."""

    __slots__ = ("args", "op", "value")
    op: Primitive | None
    args: tuple[Expr, ...]
    value: Any
    """At a leaf: an operand's name, or a constant."""

    _known: dict[Any, Expr] = {}

    @classmethod
    def make(cls, op: Primitive | None, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        expr = cls()
        expr.op, expr.args, expr.value = op, args, value
        return cls._known.setdefault((op, args, repr(value)), expr)

    @property
    def is_operand(self) -> bool:
        return isinstance(self.value, str)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its operands; use where(condition, a, b)")

    def __neg__(self) -> Expr:
        return negative(self)

    def __abs__(self) -> Expr:
        return absolute(self)

    def __add__(self, other: Expr | float) -> Expr:
        return add(self, other)

    def __radd__(self, other: float) -> Expr:
        return add(other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return subtract(self, other)

    def __rsub__(self, other: float) -> Expr:
        return subtract(other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return multiply(self, other)

    def __rmul__(self, other: float) -> Expr:
        return multiply(other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return divide(self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return divide(other, self)

    def __pow__(self, other: Expr | float) -> Expr:
        return self * self if other == 2 else power(self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return less(self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return less_equal(self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return less(other, self)

    def __ge__(self, other: Expr | float) -> Expr:
        return less_equal(other, self)

    def __and__(self, other: Expr) -> Expr:
        return logical_and(self, other)

    def __or__(self, other: Expr) -> Expr:
        return logical_or(self, other)

    def __invert__(self) -> Expr:
        return logical_not(self)


def operand(name: str) -> Expr:
    return Expr.make(None, value=name)


def as_expr(value: Expr | float) -> Expr:
    if isinstance(value, Expr):
        return value
    return Expr.make(None, value=value if type(value) is int else float(value))


def ordered(roots: tuple[Expr, ...]) -> list[Expr]:
    """Every node under `roots`, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for arg in expr.args:
                visit(arg)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


def substitute(roots: tuple[Expr, ...], replacements: dict[Expr, Expr]) -> tuple[Expr, ...]:
    rebuilt = dict(replacements)
    for expr in ordered(roots):
        if expr not in rebuilt:
            rebuilt[expr] = expr.op(*[rebuilt[arg] for arg in expr.args]) if expr.op else expr
    return tuple(rebuilt[root] for root in roots)


def backpropagate(seeds: list[tuple[Expr, Expr]]) -> dict[Expr, Expr]:
    """From (expression, its gradient) pairs, the gradient of every node that they depend on."""
    gradients: dict[Expr, Expr] = {}

    def accumulate(expr: Expr, gradient: Expr | None) -> None:
        if gradient is not None:
            gradients[expr] = gradients[expr] + gradient if expr in gradients else gradient

    for expr, gradient in seeds:
        accumulate(expr, gradient)
    for expr in reversed(ordered(tuple(expr for expr, _ in seeds))):
        if expr in gradients and expr.op and expr.op.vjp:
            parts = expr.op.vjp(gradients[expr], expr, *expr.args)
            for arg, part in zip(expr.args, parts if isinstance(parts, tuple) else (parts,), strict=True):
                accumulate(arg, part)
    return gradients


def where(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    """`a` where `condition` holds, else `b`. The side not taken leaves no NaN behind."""
    if as_expr(b).value == 0:
        return _keep(condition, a)
    if as_expr(a).value == 0:
        return _keep(~condition, b)
    return _select(condition, a, b)


_ONE = numpy.ones((), "f")  # NumPy takes a 0-d array quicker than a number.
_BITS = {size: numpy.dtype(f"i{size}") for size in (2, 4, 8)}


def _numpy_keep(condition: Any, value: Any) -> Any:
    value = numpy.asarray(value)
    if value.dtype.kind != "f":
        return value * condition
    if value.size < 256 and getattr(condition, "size", 1) < 256:
        return numpy.where(condition, value, 0)
    # Multiplying the bits is exact for NaN and infinity, and several times faster than numpy.where's branches.
    return call_ufunc(numpy.multiply, value.view(_BITS[value.itemsize]), condition).view(value.dtype)


def _in_long_runs(ufunc: numpy.ufunc) -> Callable[[Any, Any], Any]:
    """NumPy's maximum and minimum are vectorised for two runs of memory, but not for a run and a number."""

    def bound(a: Any, b: Any) -> Any:
        if getattr(a, "size", 0) > 4096 and len(a) > 3 and a.strides[0] // a.itemsize > 64 and not numpy.ndim(b):
            b = numpy.full_like(a[:1], b, numpy.result_type(a, b))
        return call_ufunc(ufunc, a, b)

    return bound


numpy_maximum, numpy_minimum = _in_long_runs(numpy.maximum), _in_long_runs(numpy.minimum)


@numpy.errstate(over="ignore")
def _numpy_sigmoid(x: Any) -> Any:
    return numpy.reciprocal(numpy.exp(-x) + _ONE)


def numpy_inverse_deviation(x: Any) -> Any:
    return numpy.sqrt(x) / x


def _power_vjp(g: Expr, y: Expr, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    # At a = 0 the limits are 0, where the plain formulas give 0 * inf.
    by_base = g * b * power(a, where(equal(b, 0), 1, b) - 1)
    return by_base, g * y * log(where(equal(a, 0) & (b >= 0), 1, a))


def unless_overflowed(squares: Expr) -> Expr:
    """A sum of squares, or NaN if it is infinite: dividing by its root would give 0, which would pass for an answer."""
    return where(squares < numpy.inf, squares, numpy.nan)


def math_function(name: str, on_cpu: Callable[..., Any], vjp: Callable[..., Any] | None = None) -> Primitive:
    """A primitive of one argument that CUDA's math library has under `name`."""
    return Primitive(name, on_cpu, name + "(T({0}))", vjp, cost=14)


add = Primitive("add", "({0} + {1})", "{0} + {1}", lambda g, y, a, b: (g, g))
subtract = Primitive("subtract", "({0} - {1})", "{0} - {1}", lambda g, y, a, b: (g, -g))
multiply = Primitive("multiply", "({0} * {1})", "{0} * {1}", lambda g, y, a, b: (g * b, g * a))
divide = Primitive(
    "divide", "({0} / {1})", "quotient(T({0}), T({1}))", lambda g, y, a, b: (g / b, -(g / b) * y), cost=8
)
floor_divide = Primitive("floor_divide", "({0} // {1})", "floor_quotient(T({0}), T({1}))", cost=40)
fmod = Primitive("fmod", numpy.fmod, "fmod(T({0}), T({1}))", lambda g, y, a, b: (g, -g * rint((a - y) / b)))
negative = Primitive("negative", "(-{0})", "-{0}", lambda g, y, x: -g, chooses_from=0)
power = Primitive("power", numpy.power, "power(T({0}), T({1}))", _power_vjp, cost=60)
absolute = Primitive("absolute", numpy.abs, "magnitude({0})", lambda g, y, x: g * sign(x), chooses_from=0)
sign: Primitive = Primitive("sign", numpy.sign, "{0} != {0} ? T({0}) : T(({0} > 0) - ({0} < 0))")
# Both pass NaN on, and give a tie's whole gradient to the first argument.
maximum = Primitive(
    "maximum",
    numpy.maximum,
    "maximum(T({0}), T({1}))",
    lambda g, y, a, b: (where(a < b, 0, g), where(a < b, g, 0)),
    chooses_from=0,
)
minimum = Primitive(
    "minimum",
    numpy.minimum,
    "minimum(T({0}), T({1}))",
    lambda g, y, a, b: (where(a > b, 0, g), where(a > b, g, 0)),
    chooses_from=0,
)

less = Primitive("less", "({0} < {1})", "{0} < {1}")
less_equal = Primitive("less_equal", "({0} <= {1})", "{0} <= {1}")
equal = Primitive("equal", "({0} == {1})", "{0} == {1}")
not_equal = Primitive("not_equal", "({0} != {1})", "{0} != {1}")
logical_and = Primitive("logical_and", numpy.logical_and, "{0} && {1}")
logical_or = Primitive("logical_or", numpy.logical_or, "{0} || {1}")
logical_not = Primitive("logical_not", numpy.logical_not, "!{0}")
_keep = Primitive("keep", _numpy_keep, "{0} ? {1} : 0", lambda g, y, c, a: (None, where(c, g, 0)), chooses_from=1)
_select = Primitive(
    "select",
    numpy.where,
    "{0} ? {1} : {2}",
    lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    chooses_from=1,
)

exp = math_function("exp", numpy.exp, lambda g, y, x: g * y)
expm1 = math_function("expm1", numpy.expm1, lambda g, y, x: g * exp(x))
log = math_function("log", numpy.log, lambda g, y, x: g / x)
log1p = math_function("log1p", numpy.log1p, lambda g, y, x: g / (1 + x))
sqrt = math_function("sqrt", numpy.sqrt, lambda g, y, x: g / (2 * y))
rsqrt = math_function("rsqrt", lambda x: numpy.reciprocal(numpy.sqrt(x)), lambda g, y, x: -0.5 * g * y * y * y)
inverse_deviation = Primitive(
    "inverse_deviation", numpy_inverse_deviation, "rsqrt(T({0})) + 0 * T({0})", rsqrt.vjp, cost=rsqrt.cost
)
"""`rsqrt` of a mean of squares, but NaN if that has overflowed, where 0 would pass for an answer."""
sin = math_function("sin", numpy.sin, lambda g, y, x: g * cos(x))
cos: Primitive = math_function("cos", numpy.cos, lambda g, y, x: -g * sin(x))
tanh = math_function("tanh", numpy.tanh, lambda g, y, x: g * (1 - y * y))
sigmoid = math_function("sigmoid", _numpy_sigmoid, lambda g, y, x: g * y * (1 - y))
floor = math_function("floor", numpy.floor)
rint: Primitive = math_function("rint", numpy.rint)
softplus = math_function(
    "softplus", lambda x: numpy_maximum(x, 0) + numpy.log1p(numpy.exp(-numpy.abs(x))), lambda g, y, x: g * sigmoid(x)
)
"""log(1 + exp(x)), without overflow."""
