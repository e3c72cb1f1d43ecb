"""Indexing at a position that changes from call to call, as in `table[t]` and `data[i * n : (i + 1) * n]`.

A view's address is part of a graph, so a kernel that is told the position copies the slice instead. If the step could
tell that copy from a view, the position is not taken for data.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.ops.scatter import MOST_SLICE_AXES, copy_slice
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Call, Program
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import Span
from dynchain.compiler.changing import Arithmetic, Changing, as_int, fixed_difference, is_integer, on_device
from dynchain.compiler.inputs import span
from dynchain.utils._dtypes import Array


class _Read(NamedTuple):
    origins: frozenset[Any]
    whole: Span
    copy: Span
    foreign_before: int


class Positions:
    """The moving slices of one recording. `foreign` grows by the addresses that its undescribed work is given."""

    def __init__(self, arithmetic: Arithmetic, foreign: Sequence[Span]) -> None:
        self._arithmetic, self._foreign = arithmetic, foreign
        self._reads: list[_Read] = []
        self._held: list[Array] = []
        """So that no other array gets their addresses."""

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        scope.positions = self if self._arithmetic.values else None
        try:
            yield
        finally:
            scope.positions, self._held = None, []

    def slice_of(self, array: Any, index: Any) -> "MovingSlice | None":
        """None unless `index` is basic, has a changing position, and selects the same shape wherever that is."""
        shape, parts = array.shape, index if type(index) is tuple else (index,)
        bounds = [x for part in parts for x in ((part.start, part.stop) if type(part) is slice else (part,))]
        if not any(type(x) is Changing for x in bounds):
            return None
        spare = len(shape) - sum(part is not None and part is not ... for part in parts)
        is_basic = all(x is None or x is ... or is_integer(x) for x in bounds)
        if not is_basic or spare < 0 or array.dtype.itemsize > 8:
            return None
        place, starts, axis = list[Any](), dict[int, Changing](), 0
        for part in parts:
            start: Any = part.start if type(part) is slice else part
            if not hasattr(start, "stands_for_a_number"):
                place.append(part)
            elif axis >= len(shape):
                return None
            elif type(part) is slice:
                length = None if part.stop is None or part.step is not None else fixed_difference(part.stop, start)
                if length is None or not (length > 0 and start >= 0 and part.stop <= shape[axis]):
                    return None
                starts[axis] = as_int(start)
                place.append(slice(length))
            elif -shape[axis] <= start < shape[axis]:
                starts[axis] = as_int(start) % shape[axis]
                place.append(0)
            else:
                return None
            axis += spare if part is ... else part is not None
        place += [...] * all(part is not ... for part in parts)
        if not starts or not (first := numpy.broadcast_to(0, shape)[tuple(place)]).size:
            return None
        return MovingSlice(self, tuple(place), starts) if first.ndim <= MOST_SLICE_AXES else None

    def note_read(self, origins: frozenset[Any], whole: Array, copy: Array) -> None:
        if scope.positions is self:
            self._held += [whole, copy]
            self._reads.append(_Read(origins, span(whole), span(copy), len(self._foreign)))

    def require_not_among(self, arrays: Iterable[Array]) -> None:
        """What outlives the step could be written to, or could show a later write."""
        starts = [runtime.pointer(x) for x in arrays if x is not None and x.size] if self._reads else []
        for read in self._reads:
            if any(read.copy[0] <= start < read.copy[1] for start in starts):
                self._arithmetic.refuse(read.origins)

    def require_copies_to_pass(self, program: Program) -> None:
        """Nothing may write to a copy, nor to its original while the copy is in use."""
        instructions = program.instructions
        places = [at for at, each in enumerate(instructions) if type(each) is Call and each.name == "read_slice"]
        last_reads = {view.buffer: at for at, each in enumerate(instructions if places else ()) for view in each.reads}
        for read, at in zip(self._reads, places):
            whole, copy = instructions[at].reads[0], instructions[at].writes[0]
            for later, each in enumerate(instructions[at + 1 :], at + 1):
                guarded = (copy, whole) if later <= last_reads[copy.buffer] else (copy,)
                if any(view.overlaps(other) for view in each.writes for other in guarded):
                    self._arithmetic.refuse(read.origins)
            for low, high in self._foreign[read.foreign_before :]:
                if any(low < end and start < high for start, end in (read.whole, read.copy)):
                    self._arithmetic.refuse(read.origins)


class MovingSlice(NamedTuple):
    """`x[place]`, moved along some axes of `x` by `starts`."""

    positions: Positions
    place: tuple[Any, ...]
    starts: dict[int, Changing]

    def _first(self, whole: Array, part: Array) -> Array:
        """On the device: how many elements after that of `whole` the slice starts."""
        steps: list[Any] = [step // whole.itemsize for step in whole.strides]
        unmoved: Any = (runtime.pointer(part) - runtime.pointer(whole)) // whole.itemsize
        first = sum([start * steps[axis] for axis, start in self.starts.items()], unmoved)
        return on_device(first, whole, (), numpy.int64)

    def read(self, whole: Array) -> Array:
        part = whole[self.place]
        copy, first = runtime.empty(part.shape, whole.dtype), self._first(whole, part)
        copy_slice(whole, part.strides, first, copy, writes=False)
        self.positions.note_read(frozenset().union(*[x._origins for x in self.starts.values()]), whole, copy)
        return copy

    def write(self, whole: Array, value: Array) -> Array:
        part = whole[self.place]
        copy = array_ops.copy_into(runtime.empty(part.shape, whole.dtype), value)
        copy_slice(whole, part.strides, self._first(whole, part), copy, writes=True)
        return whole
