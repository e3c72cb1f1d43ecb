"""Python numbers that differ from call to call, as data.

While a step is recorded, each is replaced by a `Changing`. That is no float, so C code cannot read it unnoticed. It can
be computed with, compared, and given to operations. Any other use raises `Converted`, and from then on the number's
value is guarded.
"""

import collections
import contextlib
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.backends.ir.program import Instruction, Map, Program, Reduce
from dynchain.backends.ir.views import View
from dynchain.compiler.trees import NUMBER_TYPES
from dynchain.utils._dtypes import Array, float32, float64, is_floating


class Converted(BaseException):
    """The step needs the very value of something that was to be data."""


class _Active(threading.local):
    arithmetic: "Arithmetic | None" = None
    has_recorded = False


_active = _Active()


class _Step(NamedTuple):
    """`function` of the operands, among which a `Changing` stands for its value, must give a value like `example`."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    example: Any


class Arithmetic:
    """What one recording computes on the host from its changing numbers. `values` are those of the latest call."""

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self.values: list[Any] = []
        self.origins: list[Any] = []
        """Of the first values, from which the others are computed."""
        self.converted: set[Any] = set()
        """The origins of the numbers that cannot be data."""
        self.on_device: list[Changing] = []
        self._steps: list[_Step] = []
        self._is_paused: Callable[[], bool] | None = is_paused

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _active.arithmetic, _active.has_recorded = self, True
        try:
            yield
        finally:
            _active.arithmetic = self._is_paused = None

    def source(self, value: Any, origin: Any) -> "Changing":
        """Before all else."""
        self.values.append(value)
        self.origins.append(origin)
        return Changing(self, len(self.values) - 1, frozenset([origin]))

    def _apply(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
        origins = frozenset[Any]().union(*[x._origins for x in operands if type(x) is Changing])
        try:
            value = _result(function, operands)
        except Exception:  # The step may catch it, and would take that path for every number.
            self.refuse(origins)
        self._steps.append(_Step(function, operands, value))
        self.values.append(value)
        if type(value) not in (*NUMBER_TYPES, bool, numpy.bool_):
            self.refuse(origins)
        return Changing(self, len(self.values) - 1, origins) if type(value) in NUMBER_TYPES else value

    def refuse(self, origins: Any) -> None:
        self.converted.update(origins)
        raise Converted

    def evaluate(self, sources: list[Any]) -> bool:
        """Take a new call's numbers. False if some comparison comes out otherwise for them."""
        self.values = values = sources
        try:
            for function, operands, example in self._steps:
                values.append(value := _result(function, operands))
                if type(value) is not type(example) or (type(value) not in NUMBER_TYPES and value != example):
                    return False
        except (ArithmeticError, TypeError, ValueError):
            return False
        return True

    def goes_alike_for(self, numbers: Mapping[Any, Any]) -> bool:
        """Whether the comparisons so far would come out the same for these, which are given by origin."""
        latest = self.values
        try:
            return numbers.keys() >= {*self.origins} and self.evaluate([numbers[x] for x in self.origins])
        finally:
            self.values = latest

    def as_data(self, program: Program, cell: Callable[[int, Any], View]) -> Program:
        """The program with its numbers on the device. `cell(i, dtype)` will hold the value of `on_device[i]`."""
        numbers: dict[int, int] = {}

        def replaced(each: Instruction) -> Instruction:
            if type(each) is Reduce and type(each.scale) is Changing:
                self.refuse(each.scale._origins)
            if type(each) is not Map or not (found := [x for x in each.operands if type(x) is Changing]):
                return each
            dtypes = [view.dtype for view in each.reads + each.writes]
            floats = [dtype for dtype in dtypes if is_floating(dtype)]
            if each.reads and not floats:  # Integers' arithmetic would become that of floats.
                self.refuse(found[0]._origins)
            for x in found:
                if numbers.setdefault(id(x), len(self.on_device)) == len(self.on_device):
                    self.on_device.append(x)
            dtype, shape = float32 if floats and float64 not in floats else float64, each.writes[0].shape
            operands = [
                cell(numbers[id(x)], dtype).broadcast_to(shape) if id(x) in numbers else x for x in each.operands
            ]
            return Map(each.formula, tuple(operands), each.writes, each.line)

        return program.with_instructions(map(replaced, program.instructions))


def value_of(x: Any) -> Any:
    return x._arithmetic.values[x._index] if type(x) is Changing else x


def _result(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    if function is operator.eq and all(x != x for x in map(value_of, operands)):
        raise ValueError("`in` takes a NaN for equal to itself")
    return function(*map(value_of, operands))


def is_integer(x: Any) -> bool:
    return isinstance(x, int | numpy.integer) and not isinstance(x, bool)


def _terms(x: Any, factor: Any = 1) -> collections.Counter[Any]:
    """`factor * x` as a sum of multiples of what cannot be taken apart, and of None, which stands for 1."""
    if type(x) is not Changing:
        return collections.Counter({None: factor * x})
    steps = x._arithmetic._steps
    if (at := x._index - len(x._arithmetic.values) + len(steps)) < 0:
        return collections.Counter({x._index: factor})
    function, operands, _ = steps[at]
    if function in (operator.add, operator.sub) and is_integer(x):
        (terms := _terms(operands[0], factor)).update(_terms(operands[1], function(0, factor)))
        return terms
    for a, b in (operands, operands[::-1]) if function is operator.mul and is_integer(x) else ():
        if type(b) is not Changing:
            return _terms(a, factor * b)
    return collections.Counter({(function, *[frozenset(_terms(each).items()) for each in operands]): factor})


def fixed_difference(a: Any, b: Any) -> int | None:
    """`a - b` of two integers, if the way in which they were computed makes that the same in every call."""
    (terms := _terms(a)).update(_terms(b, -1))
    difference = int(terms.pop(None, 0))
    return difference if not any(terms.values()) and as_int(a) - as_int(b) == difference else None


def as_int(x: Any) -> Any:
    """NumPy's integers would overflow."""
    return x if type(value_of(x)) is int else apply(operator.index, [x])


def _recording() -> Arithmetic | None:
    arithmetic = _active.arithmetic
    return None if arithmetic is None or arithmetic._is_paused is None or arithmetic._is_paused() else arithmetic


def apply(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if (arithmetic := _recording()) is None:
        return function(*map(value_of, operands))
    return arithmetic._apply(function, tuple(operands))


def on_device(number: "Changing", like: Array, shape: Any, dtype: Any) -> Array:
    return array_ops.full(like, shape, number if _recording() else value_of(number), dtype)  # type: ignore[arg-type]


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[["Changing", Any], Any]:
    def method(self: "Changing", other: Any) -> Any:
        if type(other) is Changing or type(other) in NUMBER_TYPES or type(other) is bool:
            return apply(function, (other, self) if is_reflected else (self, other))
        if hasattr(other, "requires_grad"):
            return NotImplemented
        if is_array(other) and on_gpu(other) and other.dtype.kind in "fiu":
            own = on_device(self, other, (), numpy.result_type(other.dtype, value_of(self)))
        else:
            own = self._converted()
        return function(other, own) if is_reflected else function(own, other)

    return method


def _on_values(_: Any, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
    return getattr(ufunc, method)(*map(value_of, operands), **options)


class _Ufuncs:
    """With None, arrays leave their operators to a `Changing`. Another thread, such as a loader's, may come upon one in
    shared state, and must be able to compute with it as with a number."""

    def __get__(self, number: Any, kind: type) -> Any:
        return None if _active.has_recorded else _on_values.__get__(number, kind)


class Changing:
    """Stands for a number. Outside a recording it behaves as that of the latest call."""

    __slots__ = ("_arithmetic", "_index", "_origins")
    __array_ufunc__ = _Ufuncs()
    stands_for_a_number = True

    def __init__(self, arithmetic: Arithmetic, index: int, origins: frozenset[Any]) -> None:
        self._arithmetic, self._index, self._origins = arithmetic, index, origins

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(value_of(self))

    def _converted(self) -> Any:
        if (arithmetic := _recording()) is not None:
            arithmetic.refuse(self._origins)
        return value_of(self)

    def _mapped(self, function: Callable[..., Any], *others: Any) -> Any:
        return apply(function, [self, *others])

    def __getattr__(self, name: str) -> Any:
        if name == "__array_struct__":  # NumPy would otherwise make an array of objects, with another arithmetic.
            return numpy.asarray(self._converted()).__array_struct__
        if not hasattr(value_of(self), name):
            raise AttributeError(f"{type(value_of(self)).__name__!r} object has no attribute {name!r}")
        return getattr(value_of(self) if name in ("dtype", "ndim", "shape", "size") else self._converted(), name)

    def __float__(self) -> float:
        return float(self._converted())

    def __int__(self) -> int:
        return int(self._converted())

    def __index__(self) -> int:
        return operator.index(self._converted())

    def __hash__(self) -> int:
        return hash(self._converted())

    def __repr__(self) -> str:
        return repr(self._converted())

    def __format__(self, specification: str) -> str:
        return format(self._converted(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(value := self._converted()), (value,)

    def __bool__(self) -> bool:
        return apply(bool, [self])

    def __neg__(self) -> Any:
        return apply(operator.neg, [self])

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply(abs, [self])

    def __round__(self, *digits: Any) -> Any:
        return apply(round, [self, *digits])


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Changing, f"__{_name}__", _binary(getattr(operator, _name), False))
    setattr(Changing, f"__r{_name}__", _binary(getattr(operator, _name), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Changing, f"__{_name}__", _binary(getattr(operator, _name), False))


class HostArgument:
    """Stands for a NumPy array among the arguments, which the step may send to the GPU, and do nothing else with."""

    __slots__ = ("_arithmetic", "_origin", "dtype", "ndim", "number", "shape", "size")
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, arithmetic: Arithmetic, example: numpy.ndarray, number: int, origin: Any) -> None:
        self._arithmetic, self._origin, self.number = arithmetic, origin, number
        self.shape, self.dtype, self.ndim, self.size = example.shape, example.dtype, example.ndim, example.size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return numpy.ndarray

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> Any:
        if not hasattr(numpy.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        self._refuse()

    def _refuse(self, *anything: Any) -> Any:
        self._arithmetic.refuse([self._origin])

    __eq__ = __ne__ = __bool__ = __repr__ = __iter__ = __getitem__ = __reduce_ex__ = _refuse


def require_values(values: Iterable[Any]) -> None:
    """The step is about to ask for their exact classes, which no stand-in could answer."""
    for each in values:
        if type(each) is Changing:
            each._converted()
        elif type(each) is HostArgument:
            each._refuse()
