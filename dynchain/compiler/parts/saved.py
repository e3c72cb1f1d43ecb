"""What one call's backward needs. It lies at the recording's addresses until another call wants those."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import graphs
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.intake import Copier
from dynchain.backends.ir.views import Span
from dynchain.compiler.inputs import Ranges, overlapping, span
from dynchain.compiler.memory import nobody
from dynchain.compiler.replay import Replay
from dynchain.utils._dtypes import Array


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Those with hardly anything between them become one."""
    runs = overlapping([(low, high + -high % 512 + 1) for low, high in spans])
    return [(spans[run[0]][0], max(spans[i][1] for i in run)) for run in runs]


class Layout:
    """Where a recording leaves what backward needs. `results` are the spans of the blocks that it copies out.

    Those and its inputs are copied in again from the call's own arrays, since eager backward would read these.
    """

    def __init__(self, replay: Replay, results: Sequence[Span]) -> None:
        assert replay.placement is not None
        self.inputs, self.memory, self.arithmetic = replay.inputs, replay.memory, replay.arithmetic
        self.homes = replay.homes
        in_use = [(start, start + size) for start, size in replay.placement.in_use()]
        self.ranges = Ranges(in_use)
        self.results = [i for i, each in enumerate(results) if self.ranges.meet(*each)]
        outer = [*[span(each.buffer) for each in self.inputs.copies], *[results[i] for i in self.results]]
        inner = _joined(sorted(set(in_use) - set(outer)))
        self.outer, self.inner = [low for low, _ in outer], [low for low, _ in inner]
        outer_sizes, sizes = ([high - low for low, high in spans] for spans in (outer, inner))
        *self.offsets, self.size = itertools.accumulate([size + -size % 16 for size in sizes], initial=0)
        self.sizes = outer_sizes + sizes
        self.copy_inner, self.copy_outer = Copier(sizes), Copier(outer_sizes)
        is_apart = not any(itertools.starmap(Ranges(inner).meet, outer))
        self.copy_both = Copier(sizes + outer_sizes) if is_apart else None


class Saved:
    """Made right after the call's launch."""

    __slots__ = ("__weakref__", "_arrays", "_blocks", "_copy", "_layout", "_numbers", "_weights", "cut")

    def __init__(self, layout: Layout, arrays: list[Array], blocks: list[Array]) -> None:
        self._layout, self._arrays, self._blocks, self._numbers = layout, arrays, blocks, layout.arithmetic.values
        self._weights = layout.homes.given
        self._copy: Array = None
        self.cut: frozenset[Any] = frozenset()
        """The recorded graph's functions that have been unchained, for this call."""
        layout.memory.occupant = weakref.ref(self)

    def move_out(self) -> None:
        layout = self._layout
        if self._copy is None and layout.size:
            copy = runtime.empty(layout.size, numpy.uint8)
            start = runtime.pointer(copy)
            layout.copy_inner([start + offset for offset in layout.offsets], layout.inner)
            self._copy = copy

    def move_in(self) -> None:
        layout = self._layout
        memory, layout.arithmetic.values = layout.memory, self._numbers
        layout.homes.bring(self._weights)
        _sources, addresses = layout.inputs.sources(self._arrays, list(map(runtime.pointer, self._arrays)))
        addresses += [runtime.pointer(self._blocks[i]) for i in layout.results]
        if memory.occupant() is self or not layout.size:
            if memory.occupant() is not self:
                memory.vacate()
            layout.copy_outer(layout.outer, addresses)
        else:
            memory.vacate()
            start = runtime.pointer(self._copy)
            copied = [start + offset for offset in layout.offsets]
            if layout.copy_both is not None:
                layout.copy_both(layout.inner + layout.outer, copied + addresses)
            else:
                layout.copy_inner(layout.inner, copied)
                layout.copy_outer(layout.outer, addresses)
        memory.occupant = weakref.ref(self)

    def relocation(self) -> Callable[[Array], Array]:
        """Gives, for an array of the recording, the same view of memory that is this call's for good."""
        self.move_in()  # The call's own arrays may have been edited since.
        self._copy = None
        self.move_out()
        layout = self._layout
        owners = [(self._arrays[each.first], each.offset) for each in layout.inputs.copies]
        owners += [(self._blocks[i], 0) for i in layout.results] + [(self._copy, offset) for offset in layout.offsets]
        places = list(zip(layout.outer + layout.inner, layout.sizes, owners, strict=True))
        weights = zip(layout.homes.arrays, self._weights)
        places += [(runtime.pointer(home), home.nbytes, (x, 0)) for home, x in weights if x is not home]

        def relocate(array: Array) -> Array:
            low, high = span(array)
            for start, size, (owner, offset) in places:
                if start <= low < high <= start + size:
                    at = offset + runtime.pointer(array) - start
                    return graphs.view(owner, at, array.shape, array.dtype, array.strides)
            return array

        return relocate

    def protect(self) -> None:
        """Before work that may write over what is saved, which a second backward would need."""
        self.move_out()
        self._layout.memory.occupant = nobody
