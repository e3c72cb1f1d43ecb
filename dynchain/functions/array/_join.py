"""Joining arrays and cutting them apart. Any number of pieces is one node, in both directions."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.backends.ops import scatter
from dynchain.configuration import config
from dynchain.core.function_node import Gradients, Indexes
from dynchain.core.operation import Operation
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, as_array, wrap
from dynchain.functions.array._slice import Slice, along, kept_order
from dynchain.functions.array._take import take_constant
from dynchain.functions.array._views import reshape
from dynchain.utils._checks import Described, as_integer, autocast_joins, axis_of, invalid, normalize_axis
from dynchain.utils._dtypes import Array, Shape

Places = Sequence[tuple[Any, ...]]
"""Basic indices that do not overlap. Each has an ellipsis, so that it gives an array."""
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Join(Operation):
    """An array of `shape` with each input at its place, and `fill` in any cells that those leave."""

    def __init__(self, name: str, shape: Shape, places: Places, order: Shape | None, fill: Any = None) -> None:
        self.name, self.shape, self.places, self.order, self.fill = name, shape, tuple(places), order, fill

    def compute(self, *xs: Array) -> Array:
        return scatter.joined(self.shape, self.order, self.places, xs, self.fill)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if arrays_suffice():
            return self._backward_on_arrays(target_input_indexes, grad_outputs)
        return Split(f"{self.name}_grad", [self.places[i] for i in target_input_indexes]).apply(grad_outputs)

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        gy, places = grad_outputs[0]._data[0], self.places
        return [wrap(gy[places[i]]) for i in indexes]

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return [_join_derivatives(self.name, self.shape, self.places, self.order, tangents)]


class Split(Operation):
    """The views `x[place]`."""

    _lowered_by_autocast = ()

    def __init__(self, name: str, places: Places) -> None:
        self.name, self.places = name, tuple(places)

    def compute(self, x: Array) -> tuple[Array, ...]:
        self.shape, self.order = x.shape, kept_order(x)
        return tuple(map(x.__getitem__, self.places))

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        name = f"{self.name}_grad"
        return [_join_derivatives(name, self.shape, self.places, self.order, grad_outputs, arrays_suffice())]

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return self.again().apply(tangents)


def _join_derivatives(
    name: str, shape: Shape, places: Places, order: Shape | None, pieces: Gradients, on_arrays: bool = False
) -> Variable:
    filled, given, arrays, size = [], [], [], 0
    for place, piece in zip(places, pieces):
        if piece is not None:
            filled.append(place)
            given.append(piece)
            arrays.append(array := piece._data[0])
            size += array.size
    fill = None if size == math.prod(shape) else 0
    if on_arrays:
        return wrap(scatter.joined(shape, order, filled, arrays, fill))
    return Join(name, shape, filled, order, fill).apply(given)[0]


def _pieces(name: str, xs: Iterable[Input]) -> list[Input]:
    xs = list(xs)
    if not xs:
        raise invalid(name, "at least one input", xs=xs)
    for x in xs:
        if not (isinstance(x, Variable) or is_array(x)):
            raise TypeError(f"{name}: inputs must be Variables, or NumPy or CuPy arrays, got {type(x).__name__}")
    return xs


def _fits(dtype: Any, first: Any) -> bool:
    return dtype == first or autocast_joins({dtype, first})


def _lengths(name: str, xs: Sequence[Input], axis: int) -> list[int]:
    """The inputs' lengths along `axis`, after checking that they agree in all else."""
    first = as_array(xs[0])
    dtype, ndim, before, after = first.dtype, first.ndim, first.shape[:axis], first.shape[axis + 1 :]
    lengths = []
    for i, x in enumerate(map(as_array, xs)):
        shape = x.shape
        if not _fits(x.dtype, dtype) or len(shape) != ndim or shape[:axis] != before or shape[axis + 1 :] != after:
            expected = f"inputs of one dtype, and of one shape except along axis {axis}"
            raise invalid(name, expected, **{"xs[0]": first, f"xs[{i}]": x})
        lengths.append(shape[axis])
    return lengths


@functools.lru_cache(256)
def _spans(axis: int, bounds: tuple[int, ...]) -> Places:
    before = (slice(None),) * axis
    return tuple([(*before, slice(start, stop), ...) for start, stop in itertools.pairwise(bounds)])


@functools.lru_cache(256)
def _concatenation(name: str, axis: int, autocast: Any, *described: tuple) -> tuple[Shape, Places]:
    """The result's shape and the inputs' places. `autocast` is here because it changes which dtypes may be mixed."""
    shape = described[0][0]
    bounds = tuple(itertools.accumulate(_lengths(name, [Described(*each) for each in described], axis), initial=0))
    return (*shape[:axis], bounds[-1], *shape[axis + 1 :]), _spans(axis, bounds)


def concatenate(name: str, xs: Sequence[Input], axis: int) -> Variable:
    arrays = [*map(as_array, xs)]
    axis = normalize_axis(name, axis, arrays[0].ndim)
    shape, places = _concatenation(name, axis, config.autocast, *map(_shape_and_dtype, arrays))
    order = next(filter(None, map(kept_order, arrays)), None) if len(shape) > 2 else None
    return Join(name, shape, places, order).apply(xs)[0]


def concat(xs: Iterable[Input], axis: int = 1) -> Variable:
    """The inputs joined along `axis`, the only one on which their shapes may differ."""
    return concatenate("concat", _pieces("concat", xs), axis)


def stack(xs: Iterable[Input], axis: int = 0) -> Variable:
    """Inputs of one shape, joined along a new axis, which is `axis` of the result."""
    xs = _pieces("stack", xs)
    shape, dtype = xs[0].shape, xs[0].dtype
    axis = normalize_axis("stack", axis, len(shape) + 1)
    for i, x in enumerate(xs):
        if x.shape != shape or not _fits(x.dtype, dtype):
            raise invalid("stack", "inputs of one shape and dtype", **{"xs[0]": xs[0], f"xs[{i}]": x})
    places = [along(axis, i) for i in range(len(xs))]
    return Join("stack", (*shape[:axis], len(xs), *shape[axis:]), places, None).apply(xs)[0]


def hstack(xs: Iterable[Input]) -> Variable:
    """The inputs joined along axis 1; vectors and scalars end to end."""
    xs = [x if x.ndim else reshape(x, (1,)) for x in _pieces("hstack", xs)]
    return concatenate("hstack", xs, min(xs[0].ndim - 1, 1))


def vstack(xs: Iterable[Input]) -> Variable:
    """The inputs joined along axis 0. A vector (N,) counts as (1, N)."""
    return concatenate("vstack", [x if x.ndim > 1 else reshape(x, (1, x.size)) for x in _pieces("vstack", xs)], 0)


def dstack(xs: Iterable[Input]) -> Variable:
    """The inputs joined along axis 2. A matrix (M, N) counts as (M, N, 1), and a vector (N,) as (1, N, 1)."""
    xs = [x if x.ndim > 2 else reshape(x, (*(1, 1, *x.shape)[-2:], 1)) for x in _pieces("dstack", xs)]
    return concatenate("dstack", xs, 2)


def split_axis(x: Input, indices_or_sections: Any, axis: int, force_tuple: bool = True) -> Any:
    """Views of `x` cut along `axis`: into that many equal pieces, or at each of a sequence of positions.

    The result is a tuple, unless `force_tuple` is off and there is one piece.
    """
    name = "split_axis"
    axis = axis_of(name, axis, x)
    length, cuts = x.shape[axis], as_array(indices_or_sections)
    cuts = cuts.tolist() if type(cuts) is not int and is_array(cuts) else cuts
    if type(cuts) is not int and isinstance(cuts, Iterable):
        bounds = [as_integer(name, "each position", cut) for cut in cuts]
        if max(bounds, default=0) > length:
            raise invalid(name, f"positions within axis {axis}", x=x, indices_or_sections=cuts)
        bounds = [0, *[cut if cut >= 0 else max(cut + length, 0) for cut in bounds], length]
    else:
        sections = as_integer(name, "indices_or_sections", cuts)
        if sections < 1 or length % sections:
            raise invalid(name, f"a number of pieces that divides axis {axis}", x=x, indices_or_sections=cuts)
        bounds = [*range(0, length + 1, length // sections)] if length else [0] * (sections + 1)
    if bounds == sorted(bounds):
        ys = Split(name, _spans(axis, tuple(bounds))).apply((x,))
    else:
        ys = tuple([Slice(name, place)(x) for place in _spans(axis, tuple(bounds))])  # These overlap.
    return ys if force_tuple or len(ys) > 1 else ys[0]


def separate(x: Input, axis: int = 0) -> tuple[Variable, ...]:
    """The views of `x` at each position of `axis`, without that axis."""
    axis = axis_of("separate", axis, x)
    return Split("separate", [along(axis, i) for i in range(x.shape[axis])]).apply((x,))


def _sequence_lengths(name: str, xs: Sequence[Input]) -> list[int]:
    if xs[0].ndim == 0:
        raise invalid(name, "sequences of at least one axis", **{"xs[0]": xs[0]})
    return _lengths(name, xs, 0)


def transpose_sequence(xs: Iterable[Input]) -> tuple[Variable, ...]:
    """Sequences (length, ...), longest first, as one batch for each step: `ys[t][i]` is `xs[i][t]`."""
    name = "transpose_sequence"
    if not (xs := list(xs)):
        return ()
    lengths = _sequence_lengths(name, _pieces(name, xs))
    if lengths != sorted(lengths, reverse=True):
        raise invalid(name, "sequences sorted from longest to shortest", lengths=lengths)
    if lengths[0] == 0:
        return ()
    steps, sequences = numpy.nonzero(numpy.arange(lengths[0])[:, None] < lengths)
    starts = numpy.cumsum([0, *lengths])
    packed = take_constant(name, concatenate(name, xs, 0), 0, starts[sequences] + steps)
    return Split(name, _spans(0, (0, *numpy.bincount(steps).cumsum().tolist()))).apply((packed,))


def pad_sequence(xs: Iterable[Input], length: int | None = None, padding: float = 0) -> Variable:
    """N sequences (their own length, ...) as (N, length, ...), filled up with `padding`; by default to the longest."""
    name = "pad_sequence"
    xs = _pieces(name, xs)
    lengths = _sequence_lengths(name, xs)
    length = max(lengths) if length is None else as_integer(name, "length", length)
    if length < max(lengths):
        raise invalid(name, f"a length of at least the longest sequence's, {max(lengths)}", length=length)
    places = [(i, slice(n), ...) for i, n in enumerate(lengths)]
    with numpy.errstate(invalid="ignore"):
        fill = None if min(lengths) == length else numpy.array(padding).astype(xs[0].dtype).item()
    if fill is not None and xs[0].dtype.kind in "biu" and fill != padding:
        raise ValueError(f"{name}: the padding {padding!r} does not fit the sequences' dtype {xs[0].dtype}")
    return Join(name, (len(xs), length, *xs[0].shape[1:]), places, None, fill).apply(xs)[0]
