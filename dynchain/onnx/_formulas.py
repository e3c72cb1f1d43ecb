"""Elementwise formulas as ONNX operators, one primitive at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends.ir.expression import ScalarFunction, compute_dtype
from dynchain.backends.ir.scalar import Expr, ordered
from dynchain.onnx._graph import Graph
from dynchain.onnx._steps import ExportError, Value

_BOOL = numpy.dtype(bool)


def _floor_divide(g: Graph, k: Any, a: Any, b: Any) -> Any:
    if k(0).dtype.kind != "f":
        return g.Div(g.Sub(a, g.Mod(a, b)), b)
    rest = g.Mod(a, b, fmod=1)  # The floor of the rounded quotient can be one too large.
    return g.Sub(g.Round(g.Div(g.Sub(a, rest), b)), g.Where(g.Less(g.Mul(rest, g.Sign(b)), k(0)), k(1), k(0)))


def _erfc(g: Graph, k: Any, x: Any) -> Any:
    return g.Sub(k(1), g.Erf(x))


_SAME_NAME = (
    "add",
    "sign",
    "less",
    "equal",
    "exp",
    "log",
    "sqrt",
    "sigmoid",
    "softplus",
    "relu",
    "floor",
    "ceil",
    "erf",
)
_TRIGONOMETRY = ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "atanh")
# An operator's name, or a function of the graph, a maker of constants, and the arguments.
_PRIMITIVES: dict[str, str | Callable[..., Any]] = {
    **{name: name.title() for name in _SAME_NAME + _TRIGONOMETRY},
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "power": "Pow",
    "absolute": "Abs",
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "select": "Where",
    "rint": "Round",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "floor_divide": _floor_divide,
    "fmod": lambda g, k, a, b: g.Mod(a, b, fmod=1),
    "trunc": lambda g, k, x: g.Mul(g.Sign(x), g.Floor(g.Abs(x))),
    "not_equal": lambda g, k, a, b: g.Not(g.Equal(a, b)),
    "keep": lambda g, k, condition, x: g.Where(condition, x, k(0)),
    "clipped_relu": lambda g, k, x, z: g.Clip(x, k(0), z),
    "leaky_relu": lambda g, k, x, slope: g.Where(g.Less(k(0), x), x, g.Mul(slope, x)),
    "rsqrt": lambda g, k, x: g.Reciprocal(g.Sqrt(x)),
    "inverse_deviation": lambda g, k, x: g.Div(g.Sqrt(x), x),
    "expm1": lambda g, k, x: g.Mul(g.Tanh(g.Div(x, k(2))), g.Add(g.Exp(x), k(1))),  # Accurate near 0.
    "log1p": lambda g, k, x: g.Log(g.Add(x, k(1))),
    "log2": lambda g, k, x: g.Div(g.Log(x), k(math.log(2))),
    "log10": lambda g, k, x: g.Div(g.Log(x), k(math.log(10))),
    "erfc": _erfc,
    "normcdf": lambda g, k, x: g.Mul(g.Add(g.Erf(g.Div(x, k(math.sqrt(2)))), k(1)), k(0.5)),
}
_CONDITIONS = {"logical_and": 2, "logical_or": 2, "logical_not": 1, "select": 1, "keep": 1}
"""How many of a primitive's first arguments are boolean."""
_PREDICATES = ("less", "less_equal", "equal", "not_equal", "logical_and", "logical_or", "logical_not")


def _cos_from_sin(g: Graph, k: Any, x: Any) -> Any:
    """ONNX Runtime 1.20 has only the sine in float64."""
    half = g.Sin(g.Div(x, k(2)))
    return g.Sub(k(1), g.Mul(g.Mul(half, half), k(2)))


def can_convert(formula: ScalarFunction) -> bool:
    return all(expr.op is None or expr.op.name in _PRIMITIVES for expr in ordered(formula.results))


def convert_formula(g: Graph, formula: ScalarFunction, operands: Sequence[Any], outputs: Sequence[Value]) -> list[Any]:
    """`operands` are values and Python numbers. As on every route, half precision is computed in float32."""
    arrays = {symbol: x for symbol, x in zip(formula.operands, operands) if isinstance(x, Value)}
    wide = compute_dtype(tuple(x.dtype for x in arrays.values()), [y.dtype for y in outputs])
    wide = wide if wide.kind == "f" or wide.itemsize >= 4 else numpy.dtype("int32")  # ONNX's are thinly supported.
    given = dict(zip(formula.operands, operands))
    found: dict[Expr, tuple[Any, numpy.dtype]] = {symbol: (x, x.dtype) for symbol, x in arrays.items()}

    def number(value: float) -> numpy.ndarray:
        return numpy.array(value, wide)

    def as_dtype(expr: Expr, dtype: numpy.dtype) -> Any:
        x, source = found.get(expr) or (number(given.get(expr, expr.value)), wide)
        return g.cast(x, dtype, source)

    for expr in ordered(formula.results):
        if expr.op is not None:
            name, rule = expr.op.name, _PRIMITIVES.get(expr.op.name)
            if rule is None:
                raise ExportError(g.label, f"ONNX has no {name}")
            if name == "cos" and wide == numpy.float64:
                rule = _cos_from_sin
            args = [as_dtype(arg, _BOOL if i < _CONDITIONS.get(name, 0) else wide) for i, arg in enumerate(expr.args)]
            y = getattr(g, rule)(*args) if isinstance(rule, str) else rule(g, number, *args)
            found[expr] = y, _BOOL if name in _PREDICATES else wide
    results = []
    for expr, y in zip(formula.results, outputs):
        reads_all = set(arrays) <= set(ordered((expr,)))
        results.append(as_dtype(expr, y.dtype) if reads_all else g.Expand(as_dtype(expr, y.dtype), list(y.shape)))
    return results
