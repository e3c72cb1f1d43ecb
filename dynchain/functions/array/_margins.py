"""Padding with copies of an array's own cells, in one pass over it."""

from collections.abc import Iterator, Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.layout import empty
from dynchain.core.operation import LinearOperation
from dynchain.functions.array._slice import kept_order
from dynchain.utils._dtypes import Array, Shape


def margins_fit(shape: Shape, widths: Sequence[Sequence[int]], mode: str) -> bool:
    """Whether each margin is a single image of cells inside."""
    spare = [n - (mode == "reflect") for n in shape]
    return 0 not in shape and (mode == "edge" or all(max(pair) <= n for n, pair in zip(spare, widths)))


class Margins(LinearOperation):
    """`mode` is 'edge', 'wrap', 'reflect' or 'symmetric', for which `margins_fit`."""

    name = "pad"

    def __init__(self, widths: Sequence[Sequence[int]], mode: str) -> None:
        self.widths, self.mode = tuple(map(tuple, widths)), mode

    def _inside(self) -> tuple[Any, ...]:
        return *[slice(before, before + n) for n, (before, _) in zip(self.x_shape, self.widths)], ...

    def _images(self, y: Array) -> Iterator[tuple[Array, Array]]:
        """Each margin and what it shows, which includes the margins of earlier axes."""
        for axis, (length, (before, after)) in enumerate(zip(self.x_shape, self.widths)):
            earlier, later = (slice(None),) * axis, self._inside()[axis + 1 :]
            for end, width in enumerate((before, after)):
                if width:
                    margin = slice(before + length, None) if end else slice(before)
                    shown = _shown(range(before, before + length), end, width, self.mode)
                    yield y[*earlier, margin, *later], y[*earlier, shown, *later]

    def compute(self, x: Array) -> Array:
        y = empty(x, tuple([n + sum(pair) for n, pair in zip(x.shape, self.widths)]), x.dtype, kept_order(x))
        array_ops.copy_into(y[self._inside()], x)
        for margin, shown in self._images(y):
            array_ops.copy_into(margin, shown)
        return y

    def compute_adjoint(self, gy: Array) -> Array:
        total = array_ops.copy(gy)
        for margin, shown in reversed([*self._images(total)]):
            array_ops.add_into(shown, array_ops.sum_to(margin, shown.shape))
        return total[self._inside()]


def _shown(cells: range, end: int, width: int, mode: str) -> slice:
    """Which of the `cells` the margin before (`end` 0) or after (1) them has."""
    if mode == "edge":
        cells = cells[-1:] if end else cells[:1]
    elif mode == "wrap":
        cells = cells[:width] if end else cells[-width:]
    else:
        skip = int(mode == "reflect")
        cells = cells[::-1][skip : skip + width] if end else cells[skip : skip + width][::-1]
    return slice(cells.start, None if cells.stop < 0 else cells.stop, cells.step)
