"""Delayed expressions that can print themselves, from which `type_check` makes its messages."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from dynchain.utils._checks import InvalidType

# Python's precedence, which decides where a printed expression needs parentheses.
_COMPARISON, _OR, _XOR, _AND, _SHIFT, _SUM, _PRODUCT, _UNARY, _POWER, _ATOM = range(10)


def evaluate(value: Any) -> Any:
    """`value` with every expression in it replaced by its result."""
    if isinstance(value, Expr):
        return value.eval()
    if type(value) in (tuple, list):
        return type(value)(map(evaluate, value))
    if isinstance(value, slice):
        return slice(*evaluate((value.start, value.stop, value.step)))
    return value


def show(value: Any, priority: int = _COMPARISON) -> str:
    """Source text for `value`, in parentheses if it binds less tightly than `priority`."""
    if isinstance(value, Expr):
        return f"({value})" if value.priority < priority else str(value)
    if isinstance(value, tuple):
        return f"({', '.join(map(show, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, list):
        return f"[{', '.join(map(show, value))}]"
    if isinstance(value, slice):
        parts = (value.start, value.stop) if value.step is None else (value.start, value.stop, value.step)
        return ":".join("" if part is None else show(part) for part in parts)
    if isinstance(value, type):
        return value.__name__
    return "..." if value is Ellipsis else str(value)


def _unary(symbol: str, function: Callable[[Any], Any]) -> Any:
    return lambda self: _Operation(_UNARY, function, (self,), lambda: symbol + show(self, _UNARY))


def _binary(symbol: str, priority: int, function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method for `symbol`, and its reflection."""
    left, right = (priority + 1, priority) if priority == _POWER else (priority, priority + 1)

    def method(a: Any, b: Any) -> Expr:
        return _Operation(priority, function, (a, b), lambda: f"{show(a, left)} {symbol} {show(b, right)}")

    return method, lambda b, a: method(a, b)


def _comparison(symbol: str, opposite: str, function: Callable[[Any, Any], Any]) -> Any:
    return lambda a, b: Comparison(a, b, symbol, opposite, function)


class Expr:
    """A delayed value. Operators, attributes, subscripts and calls on it make further expressions."""

    __array_ufunc__ = None

    def __init__(self, priority: int) -> None:
        self.priority = priority

    def eval(self) -> Any:
        """The value that the expression stands for."""
        raise NotImplementedError(f"{type(self).__name__} does not define eval()")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Operation(_ATOM, getattr, (self, name), lambda: f"{show(self, _ATOM)}.{name}")

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) and len(key) > 1 else (key,)
        return _Operation(
            _ATOM, operator.getitem, (self, key), lambda: f"{show(self, _ATOM)}[{', '.join(map(show, keys))}]"
        )

    def __iter__(self) -> Any:
        # Python's fallback to __getitem__ would never end.
        return (self[index] for index in range(len(self.eval())))

    def __call__(self, *args: Any) -> Any:
        return _Operation(
            _ATOM, operator.call, (self, *args), lambda: f"{show(self, _ATOM)}({', '.join(map(show, args))})"
        )

    def __bool__(self) -> bool:
        raise RuntimeError(f"The expression `{self}` has no truth value. Pass it to type_check.eval() first.")

    __nonzero__ = __bool__
    __eq__ = _comparison("==", "!=", operator.eq)
    __ne__ = _comparison("!=", "==", operator.ne)
    __lt__ = _comparison("<", ">=", operator.lt)
    __le__ = _comparison("<=", ">", operator.le)
    __gt__ = _comparison(">", "<=", operator.gt)
    __ge__ = _comparison(">=", "<", operator.ge)
    __or__, __ror__ = _binary("|", _OR, operator.or_)
    __xor__, __rxor__ = _binary("^", _XOR, operator.xor)
    __and__, __rand__ = _binary("&", _AND, operator.and_)
    __lshift__, __rlshift__ = _binary("<<", _SHIFT, operator.lshift)
    __rshift__, __rrshift__ = _binary(">>", _SHIFT, operator.rshift)
    __add__, __radd__ = _binary("+", _SUM, operator.add)
    __sub__, __rsub__ = _binary("-", _SUM, operator.sub)
    __mul__, __rmul__ = _binary("*", _PRODUCT, operator.mul)
    __truediv__, __rtruediv__ = _binary("/", _PRODUCT, operator.truediv)
    __floordiv__, __rfloordiv__ = _binary("//", _PRODUCT, operator.floordiv)
    __mod__, __rmod__ = _binary("%", _PRODUCT, operator.mod)
    __pow__, __rpow__ = _binary("**", _POWER, operator.pow)
    __neg__ = _unary("-", operator.neg)
    __pos__ = _unary("+", operator.pos)
    __invert__ = _unary("~", operator.invert)


class Variable(Expr):
    """A value that messages call `name`."""

    def __init__(self, value: Any, name: str) -> None:
        super().__init__(_ATOM)
        self.value, self.name = value, name

    def __str__(self) -> str:
        return self.name

    def eval(self) -> Any:
        return self.value


class Constant(Variable):
    """A value that messages spell out."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, show(value))


class _Operation(Expr):
    def __init__(self, priority: int, function: Callable[..., Any], operands: tuple, text: Callable[[], str]) -> None:
        super().__init__(priority)
        self._function, self._operands, self._text = function, operands, text

    def __str__(self) -> str:
        return self._text()

    def eval(self) -> Any:
        return self._function(*evaluate(self._operands))


class Comparison(_Operation):
    """A comparison, which can say what held instead."""

    def __init__(self, a: Any, b: Any, symbol: str, opposite: str, function: Callable[[Any, Any], Any]) -> None:
        super().__init__(_COMPARISON, function, (a, b), lambda: f"{show(a, _OR)} {symbol} {show(b, _OR)}")
        self._opposite = opposite

    def expect(self) -> None:
        """Raise InvalidType unless the comparison holds."""
        a, b = evaluate(self._operands)
        if not self._function(a, b):
            raise InvalidType(str(self), f"{show(a)} {self._opposite} {show(b)}")
