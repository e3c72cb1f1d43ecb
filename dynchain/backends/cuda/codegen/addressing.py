"""The source by which a generated kernel's thread finds its places and their addresses, from the fields of its job."""

import math
import struct
from collections.abc import Container
from typing import Any

import numpy

from dynchain.backends.cuda.codegen.tiling import Tiling
from dynchain.backends.cuda.runtime.kernel import blocks, c_type
from dynchain.backends.ir.program import Group
from dynchain.backends.ir.views import View

Level = tuple[bool, bool, bool]
"""Whether something varies with j, with k, and with i."""
FULL: Level = True, True, True


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Addressing:
    def __init__(self, group: Group, tiling: Tiling) -> None:
        self.group, self.tiling = group, tiling
        self.fields: dict[Any, tuple[str, str, bytes | View]] = {}
        self.places = {axis: f"x{axis}[{{k}}]" for axis in tiling.across}
        self.places |= {axis: f"y{axis}[{{j}}]" for axis in tiling.down} | {axis: f"z{axis}" for axis in tiling.outer}
        self.sums_across = any(map(tiling.is_across, group.reductions))

    def _field(self, key: Any, declared: str, content: bytes | View) -> str:
        return "job." + self.fields.setdefault(key, (f"f{len(self.fields)}", declared, content))[0]

    def _integer(self, key: Any, value: int) -> str:
        return f"I({self._field(key, 'Index', struct.pack('q', value))})"

    def _divisor(self, key: Any, value: int) -> str:
        shift = (value - 1).bit_length()
        return self._field(key, "Divisor", struct.pack("3q", value, (((1 << shift) - value) << 32) // value + 1, shift))

    def _number(self, value: Any, dtype: numpy.dtype) -> str:
        with numpy.errstate(over="ignore"):
            content = dtype.type(value).tobytes().ljust(8, b"\0")
        return self._field(object(), f"alignas(8) {c_type(dtype)}", content)

    def _size(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.group.shape[axis] for axis in axes)

    def _turns(self) -> str:
        return self._integer("turns", blocks(self._size(self.tiling.down), self.tiling.rows * self.tiling.deep))

    def _chunks(self) -> str:
        return f"I({self._divisor('chunks', self.tiling.chunks)}.value)"

    def _split(self, index: str, axes: tuple[int, ...]) -> list[str]:
        """Lines that turn an index into a place on each axis."""
        places = [self.places[axis].format(j="j", k="k") for axis in axes]
        divisors = [self._divisor(("size", axis), self.group.shape[axis]) for axis in axes[1:]]
        lines = [f"{place} = divide({index}, {by});" for place, by in zip(places[:0:-1], divisors[::-1])]
        return lines + [f"{place} = {index};" for place in places[:1]]

    def _place_thread(self) -> list[str]:
        tiling = self.tiling
        tiles, backwards = self._divisor("tiles", tiling.tiles), self._integer("backwards", tiling.backwards)
        if self.sums_across and not tiling.is_general:
            lines = [
                f"constexpr int lanes = {tiling.lanes};",
                "int lane = threadIdx.x % lanes, row = threadIdx.x / lanes;",
            ]
        else:
            lanes = self._divisor("lanes", tiling.lanes)
            lines = [f"int row = threadIdx.x, lane = divide(row, {lanes}), lanes = {lanes}.value;"]
        return [
            *lines,
            f"int rows = {self._integer('rows', tiling.rows)};",
            f"I tile = divide(block, {tiles}), chunk = divide(block, {self._divisor('chunks', tiling.chunks)});",
            f"if ({backwards}) tile = I({tiles}.value) - 1 - tile;",
            *[f"I z{axis};" for axis in tiling.outer],
            *self._split("block", tiling.outer),
        ]

    def _step(self) -> str:
        turn = "turn" if self.tiling.streams else "chunk"
        return f"{self._integer('backwards', self.tiling.backwards)} ? {self._turns()} - 1 - {turn} : {turn}"

    def _place_across(self) -> list[str]:
        tiling = self.tiling
        width = self._integer("width", self._size(tiling.across))
        lines = [
            *self._place_thread(),
            *[f"I x{axis}[WIDE];" for axis in tiling.across],
            "bool in_width[WIDE];",
            "EACH(k, WIDE) {",
            "    I x = ((tile * WIDE + k) * lanes + lane) * VEC;",
            f"    in_width[k] = x < {width};",
            f"    x = min(x, {width} - VEC);",
        ]
        return [*lines, *indented(self._split("x", tiling.across)), "}"]

    def _place_down(self) -> list[str]:
        """A thread beyond the edge works on the last place, and keeps nothing."""
        tiling = self.tiling
        depth = self._integer("depth", self._size(tiling.down))
        lines = [
            f"I step = {self._step()};",
            *[f"I y{axis}[DEEP];" for axis in tiling.down],
            "bool in_depth[DEEP];",
            "EACH(j, DEEP) {",
            f"    I y = (step * rows + row) * DEEP{' + j' * tiling.in_runs};"
            if tiling.transposes or tiling.in_runs
            else "    I y = (step * DEEP + j) * rows + row;",
            f"    in_depth[j] = y < {depth};",
            f"    y = min(y, {depth} - DEEP) + j;" if tiling.transposes else f"    y = min(y, {depth} - 1);",
        ]
        return [*lines, *indented(self._split("y", tiling.down)), "}"]

    def _level(self, view: View) -> Level:
        across, down = self.tiling.across, self.tiling.down
        return not view.axes.isdisjoint(down), not view.axes.isdisjoint(across), across[-1] in view.axes

    def _offset(self, view: View, j: str = "j", i: str | None = None) -> str:
        terms = []
        for axis in sorted(view.axes):
            place, step = self.places[axis].format(j=j, k="k"), view.strides[axis]
            place = f"({place} + {i})" if i and axis == self.tiling.across[-1] else place
            terms.append(place if step == 1 else f"{place} * {self._integer((axis, step), step)}")
        return " + ".join(terms) or "0"

    def _address(self, view: View, j: str = "j", i: str | None = None) -> str:
        return f"{self._field(view, f'{c_type(view.dtype)}*', view)} + ({self._offset(view, j, i)})"

    def _is_packed(self, view: View, axis: int, count: int) -> bool:
        """Whether each `count` elements along `axis` can be moved at once."""
        unit = min(count * view.dtype.itemsize, 16)
        others = [step * view.dtype.itemsize for at, step in enumerate(view.strides) if at != axis]
        return view.strides[axis] == 1 and not any(n % unit for n in (view.start, *others))

    def _interleaved(self, view: View, among: Container[View]) -> tuple[View, ...]:
        """It and the views whose elements take turns with its own, as gates do, if a vector of each moves at once."""
        axis, size = self.tiling.across[-1], view.dtype.itemsize
        if (count := view.strides[axis]) not in (2, 4) or not view.buffer.is_in_memory:
            return ()
        first = view.offset - view.start % (count * size)
        views = tuple([view._replace(offset=first + i * size) for i in range(count)])
        joined = views[0]._replace(strides=(*view.strides[:axis], 1, *view.strides[axis + 1 :]))
        is_packed = self._is_packed(joined, axis, count * self.tiling.vector) and not self._is_packed_down(view)
        return views if is_packed and all(each in among for each in views) else ()

    def _is_packed_down(self, view: View) -> bool:
        tiling = self.tiling
        return tiling.transposes and self._level(view) == FULL and self._is_packed(view, tiling.down[0], tiling.deep)
