"""Generates the one kernel of a group. Its source depends on the tiling's kind, and not on sizes or strides.

A thread loads all its operands first, so that many loads are in flight. Each value then lives in an array `[j][k][i]`,
for the thread's places down, its places across, and a vector's elements. A value that does not vary along one of those
has a single entry there, and is computed once.
"""

import collections
import functools
import itertools
import math
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.codegen.addressing import FULL, Addressing, Level, indented
from dynchain.backends.cuda.codegen.reduction import STRUCTS, combined_in, identity
from dynchain.backends.cuda.codegen.scalar_source import device_function
from dynchain.backends.cuda.codegen.tiling import Tiling, bound
from dynchain.backends.cuda.runtime.kernel import WAIT, c_type
from dynchain.backends.ir.expression import compute_dtype, is_exact_product, only_selects
from dynchain.backends.ir.program import NOTHING_IGNORED, Gather, Group, Indexed, Map, Reduce, Scatter
from dynchain.backends.ir.scalar import multiply
from dynchain.backends.ir.views import Storage, View

Job = Callable[[Callable[[View], int]], bytes]

_TEMPLATE = """#include "fused.cuh"
{functions}
using I = {index};
constexpr int DEEP = {deep}, WIDE = {wide}, VEC = {vector};
struct Job {{
    {fields}
}};

{head}__device__ __forceinline__ void work(const Job& job, {place}) {{
    {body}
}}
"""
_ALONE = "KERNEL __launch_bounds__({bounds}) {name}(const Job job) {{ work(job, blockIdx.x); }}\n"
_BATCHED = """using Place = Pack<int, 2>;  // A block's job, and its number there.
KERNEL __launch_bounds__({bounds}) {name}(const Job* jobs, const Place* places) {{
    Place place = places[blockIdx.x];
    const Job job = jobs[place[0]];
    work(job, place[1]);
}}
"""


class Generated(NamedTuple):
    """`job(address)` is the kernel's argument, given a function from a view to its address."""

    name: str
    source: str
    grid: int
    threads: int
    job: Job
    shared_bytes: int = 0


class Value(NamedTuple):
    text: str
    """With {j}, {k} and {i} for the indices."""
    level: Level
    stage: int = 0
    """How many reductions, one after another, it follows."""

    def at(self, j: str = "j", k: str = "k", i: str = "i") -> str:
        return self.text.format(**{name: x if varies else 0 for name, x, varies in zip("jki", (j, k, i), self.level)})


class _Nest:
    """The loops over one level at one stage."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.each_element: list[str] = []
        self.each_vector: list[str] = []
        self.afterwards: list[str] = []

    def lines(self, level: Level) -> list[str]:
        inner = [f"{_loops((False, False, level[2]))}{{", *indented(self.each_element), "}"] * bool(self.each_element)
        loops = [f"{_loops((level[0], level[1], False))}{{", *indented(inner + self.each_vector), "}"]
        return self.declarations + loops * bool(inner or self.each_vector) + self.afterwards


def _loops(level: Level) -> str:
    return "".join(text for text, varies in zip(("EACH(j, DEEP) ", "EACH(k, WIDE) ", "EACH(i, VEC) "), level) if varies)


def _is_first(level: Level, part: str | None = None) -> str:
    """Of the threads that have the same value, the first stores it. With `part`, each block's first does."""
    down = "in_depth[j]" if level[0] else "row == 0" if part == "chunk" else "row == 0 && chunk == 0"
    across = "in_width[k]" if level[1] else "lane == 0" if part == "tile" else "lane == 0 && tile == 0"
    return f"{down} && {across}"


def _counts(level: Level) -> tuple[str, ...]:
    return tuple([name if varies else "1" for name, varies in zip(("DEEP", "WIDE", "VEC"), level)])


def kernel_name(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII)[:66].strip("_")


@functools.lru_cache(2048)
def _work(group: Group, tiling: Tiling) -> tuple[str, Job]:
    return Writer(group, tiling).work("I block")


def generate(group: Group, tiling: Tiling, batched: bool = False) -> Generated:
    (work, job), threads = _work(group, tiling), tiling.lanes * tiling.rows
    name = kernel_name(f"fused {group.name}")
    bounds = f"THREADS, {tiling.resident}" if tiling.resident > 1 else "THREADS"
    kernel = (_BATCHED if batched else _ALONE).format(name=name, bounds=bounds)
    grid = tiling.tiles * tiling.chunks * math.prod(group.shape[axis] for axis in tiling.outer)
    return Generated(name, f"constexpr int THREADS = {bound(threads)};\n{work}{kernel}", grid, threads, job)


class Writer(Addressing):
    head = ""
    wait: tuple[str, ...] = (WAIT,)
    """It follows the thread's arithmetic on its place, which the end of the kernel before then hides."""

    def __init__(self, group: Group, tiling: Tiling) -> None:
        super().__init__(group, tiling)
        self.functions: dict[str, str] = {}
        self.names = (f"v{number}" for number in itertools.count())
        self.values: dict[View, Value] = {}
        self.interleaved: dict[tuple[View, ...], str] = {}
        self.unstored: dict[View, Value] = {}
        """Results that wait for those with which they are interleaved."""
        self.last_writers = {view: member for member in group.members for view in member.writes}
        self.used = {view for member in group.members for view in member.reads}
        self.before_the_loop: list[str] = []
        self.loads: list[str] = []
        self.at_once: list[str] = []
        self.after_loading: list[str] = []
        self.nests: dict[tuple[int, int, Level], _Nest] = collections.defaultdict(_Nest)
        self.at_the_end: list[str] = []
        self.once_loaded = ["let_the_next_kernel_in();"] * bool(self.wait)

    def work(self, place: str) -> tuple[str, Job]:
        """The source of the function `work`, whose parameters `place` say where it is, and its job."""
        group, tiling = self.group, self.tiling
        opening, going_down = self._place_across(), self._place_down()
        for member in group.members:
            stored = [view.buffer.is_in_memory and self.last_writers[view] is member for view in member.writes]
            write: Any = {Map: self._map, Reduce: self._reduce, Gather: self._gather, Scatter: self._scatter}[
                type(member)
            ]
            write(member, *stored)
        inside = self.loads + self.after_loading
        if self.at_once:  # The assembler cannot know that this loop has one turn, so it moves nothing in or out.
            again = f"}} while (--left > {self._integer('none', 0)});"
            inside += ['int left = 1; _Pragma("unroll 1") do {', *indented([*self.at_once, "__syncwarp();"]), again]
        inside += self.once_loaded * (not tiling.streams)
        for (stage, _, level), nest in sorted(self.nests.items(), key=lambda item: item[0]):
            (inside if stage or level[0] or not tiling.streams else self.before_the_loop).extend(nest.lines(level))
        if tiling.streams:
            going_down, inside = [], self._going_round(going_down, inside)
        views = [view for member in group.members for view in member.reads + member.writes]
        reach = max(group.size, *[max(map(abs, view.span)) // view.dtype.itemsize for view in views])
        source = _TEMPLATE.format(
            functions="".join(f"namespace {name} {{\n{text}}}\n" for text, name in self.functions.items()),
            index="int" if reach < 2**31 - 2**20 else "Index",
            deep=tiling.deep,
            wide=tiling.wide,
            vector=tiling.vector,
            head=self.head,
            place=place,
            fields="\n    ".join(f"{declared} {name};" for name, declared, _ in self.fields.values()),
            body="\n    ".join(
                [
                    *opening,
                    *going_down,
                    *self.wait,
                    *self.before_the_loop,
                    *inside,
                    *self.once_loaded * tiling.streams,
                    *self.at_the_end,
                ]
            ),
        )
        contents: Any = [content for _, _, content in self.fields.values()]
        return source, lambda address: b"".join(
            x if type(x) is bytes else struct.pack("Q", address(x)) for x in contents
        )

    def _going_round(self, going_down: list[str], inside: list[str]) -> list[str]:
        loop = f"for (I turn = chunk; turn < {self._turns()}; turn += {self._chunks()}) {{"
        return [loop, *indented(going_down + inside), "}"]

    def _value(self, view: View) -> Value:
        if view not in self.values:
            self.values[view] = self._positions(view) if view.buffer.storage is Storage.POSITIONS else self._load(view)
        return self.values[view]

    def _positions(self, view: View) -> Value:
        name, level, tiling = next(self.names), self._level(view), self.tiling
        start = self._integer(("start", view), view.offset // view.dtype.itemsize)
        position = f"{start} + {self._offset(view, i='i')}"
        if self._is_packed(
            view._replace(dtype=numpy.dtype("i1"), offset=view.offset // view.dtype.itemsize),
            tiling.across[-1],
            tiling.vector,
        ):
            position = f"(({start} + {self._offset(view)}) & -VEC) | i"  # This lets neighbours share a random draw.
        lines = self.loads if level[0] else self.before_the_loop
        value = Value(name + "[{j}][{k}][{i}]", level)
        lines += [
            f"{c_type(view.dtype)} {name}[{']['.join(_counts(level))}];",
            f"{_loops(level)}{value.at()} = {position};",
        ]
        return value

    def _load(self, view: View) -> Value:
        name, level, kind = next(self.names), self._level(view), c_type(view.dtype)
        lines, (deep, wide, vector) = self.loads if level[0] else self.before_the_loop, _counts(level)
        if self._is_packed_down(view):
            lines.append(f"PackBits<{kind}, DEEP> {name}[WIDE][VEC];")
            lines.append(f"EACH(k, WIDE) EACH(i, VEC) fetch({name}[k][i], {self._address(view, '0', 'i')});")
            return Value(f"Acc<{kind}>({name}[{{k}}][{{i}}].pack[{{j}}])", level)
        if views := self._interleaved(view, self.group.reads):
            if self.interleaved.setdefault(views, name) is name:
                lines.append(f"PackBits<{kind}, {len(views)} * VEC> {name}[{deep}][{wide}];")
                cell, address = Value(name + "[{j}][{k}]", level), self._address(views[0])
                lines = self.at_once if self.tiling.loads_at_once else lines
                lines.append(f"{_loops((*level[:2], False))}fetch({cell.at()}, {address});")
            place = f"{len(views)} * {{i}} + {views.index(view)}"
            return Value(f"Acc<{kind}>({self.interleaved[views]}[{{j}}][{{k}}].pack[{place}])", level)
        cell = Value(name + "[{j}][{k}]", level)
        lines.append(f"PackBits<{kind}, {vector}> {name}[{deep}][{wide}];")
        lines = self.at_once if self.tiling.loads_at_once else lines
        if self._is_packed(view, self.tiling.across[-1], self.tiling.vector):
            lines.append(f"{_loops((*level[:2], False))}fetch({cell.at()}, {self._address(view)});")
        else:
            lines.append(
                f"{_loops(level)}{cell.at()}.pack[{'i' if level[2] else 0}] = *({self._address(view, i='i')});"
            )
        return Value(f"Acc<{kind}>({cell.text}.pack[{{i}}])", level)

    def _nest(self, stage: int, level: Level) -> _Nest:
        return self.nests[stage, sum(level), level]

    def _new(self, dtype: numpy.dtype, level: Level, stage: int, declarations: list[str]) -> Value:
        name, (deep, wide, vector) = next(self.names), _counts(level)
        declarations.append(f"Pack<Acc<{c_type(dtype)}>, {vector}> {name}[{deep}][{wide}];")
        return Value(name + "[{j}][{k}][{i}]", level, stage)

    def _map(self, member: Map, *stored: bool) -> None:
        dtypes = tuple([x.dtype if type(x) is View else None for x in member.operands])
        results = tuple([view.dtype for view in member.writes])
        function = self.functions.setdefault(
            device_function(member.formula, dtypes, results), f"m{len(self.functions)}"
        )
        values = [self._value(view) for view in member.reads]
        level: Any = tuple([any(value.level[at] for value in values) for at in range(3)])
        stage = max([value.stage for value in values], default=0)
        nest, taken, compute = self._nest(stage, level), iter(values), compute_dtype(dtypes, results)
        arguments = [
            self._number(x, compute) if dtype is None else next(taken).at() for x, dtype in zip(member.operands, dtypes)
        ]
        made = [self._new(dtype, level, stage, nest.declarations) for dtype in results]
        nest.each_element.append(f"{function}::compute({', '.join(arguments + [value.at() for value in made])});")
        for result, view, value, is_stored in zip(member.formula.results, member.writes, made, stored):
            is_exact = only_selects(result, member.formula.operands, dtypes, view.dtype)
            # A sum may contract such a product. Elsewhere that made the assembler put loads off.
            if self.tiling.loads_at_once and is_exact_product(result, member.formula.operands, dtypes, view.dtype):
                is_exact = all(type(each) is Reduce for each in self.group.members if view in each.reads)
            if view in self.used and not is_exact:
                nest.each_element.append(f"{value.at()} = rounded<{c_type(view.dtype)}>({value.at()});")
            self.values[view] = value
            if is_stored:
                self._store(view, value, self._changes_memory(member))

    def _changes_memory(self, member: Map) -> str:
        """A factor of 1, which is what clipping mostly gives, need not write over the array that it scales."""
        if len(member.reads) == len(member.operands) == 2 and member.formula.results == (
            multiply(*member.formula.operands),
        ):
            (scaled, factor), (result,) = member.reads, member.writes
            is_loaded = scaled in self.group.reads and scaled not in self.group.writes and scaled[2:] == result[2:]
            if is_loaded and factor.size == 1 < scaled.size:
                source, target = (self._field(view, f"{c_type(view.dtype)}*", view) for view in (scaled, result))
                return f"{self._value(factor).at()} != 1 || {source} != {target}"
        return ""

    def _store(self, view: View, value: Value, condition: str = "") -> None:
        level, kind = self._level(view), c_type(view.dtype)
        nest = self._nest(value.stage, level)
        if self._is_packed_down(view):
            gathering = f"Pack<Acc<{kind}>, DEEP> out; EACH(j, DEEP) out[j] = {value.at()};"
            storing = f"if (in_depth[0] && in_width[k]) store({self._address(view, '0', 'i')}, out);"
            nest.afterwards.append(f"EACH(k, WIDE) EACH(i, VEC) {{ {gathering} {storing} }}")
        elif views := self._interleaved(view, [x for x, member in self.last_writers.items() if type(member) is Map]):
            self.unstored[view] = value
            if all(each in self.unstored for each in views):
                self._store_interleaved(views, list(map(self.unstored.pop, views)))
        else:
            nest.each_vector.append(f"if ({condition}) " * bool(condition) + self._storing(view, value))

    def _store_interleaved(self, views: tuple[View, ...], values: list[Value]) -> None:
        level, count = self._level(views[0]), len(views)
        filling = " ".join(f"out[{count} * i + {n}] = {value.at()};" for n, value in enumerate(values))
        storing = f"Pack<Acc<{c_type(views[0].dtype)}>, {count} * VEC> out; EACH(i, VEC) {{ {filling} }}"
        self._nest(max(value.stage for value in values), level).each_vector.append(
            f"if ({_is_first(level)}) {{ {storing} store({self._address(views[0])}, out); }}"
        )

    def _store_function(self, view: View) -> str:
        return "store"

    def _storing(self, view: View, value: Value, part: str | None = None) -> str:
        level, kind = self._level(view), c_type(view.dtype)
        skip = f" + {part} * {self._integer(('part', view.size), view.size)}" if part else ""
        if self._is_packed(view, self.tiling.across[-1], self.tiling.vector):
            storing = f"Pack<Acc<{kind}>, VEC> out; EACH(i, VEC) out[i] = {value.at()}; "
            storing += f"{self._store_function(view)}({self._address(view)}{skip}, out);"
        else:
            storing = f"{_loops((False, False, level[2]))}*({self._address(view, i='i')}{skip}) = {value.at()};"
        return f"if ({_is_first(level, part)}) {{ {storing} }}"

    def _reduce(self, member: Reduce, is_stored: bool) -> None:
        source, result, is_across = self._value(member.source), member.result, self.tiling.is_across(member)
        combined, operation = combined_in(member.source.dtype, result.dtype), f"{STRUCTS[member.name]}()"
        level, nest = self._level(result), self._nest(source.stage, self._level(member.source))
        start = nest.declarations if is_across else self.before_the_loop
        total = self._new(combined, level, 0, start)
        start.append(f"{_loops(level)}{total.at()} = {self._number(identity(member.name, combined), combined)};")
        adding = f"{total.at()} = {operation}({total.at()}, {c_type(combined)}({source.at()}));"
        nest.each_element.append(f"if ({'in_width[k]' if is_across else 'in_depth[j]'}) {adding}")

        end = nest.afterwards if is_across or result in self.used else self.at_the_end
        if is_across:
            end.append(f"{_loops(level)}{total.at()} = lanes_reduce({total.at()}, lanes, {operation});")
        else:
            end += self._combine_down(total.at().rpartition("[")[0], operation)
        value = self.values[result] = self._new(result.dtype, level, source.stage + 1, end)
        scaled = f"{total.at()} * {self._number(member.scale, combined)}"
        end.append(f"{_loops(level)}{value.at()} = rounded<{c_type(result.dtype)}>({scaled});")
        if is_stored:
            part = None if member.parts == 1 else "tile" if is_across else "chunk"
            end.append(f"{_loops((*level[:2], False))}{self._storing(result, value, part)}")

    def _combine_down(self, pack: str, operation: str) -> list[str]:
        return [f"EACH(k, WIDE) rows_reduce<THREADS>({pack}, lane, row, lanes, rows, {operation});"]

    def _in_table(self, member: Indexed, index: Value) -> tuple[bool, str, str]:
        """Whether whole vectors can be moved, the line that finds the row `found`, and the address in that row."""
        cell, rows, tiling = member.cell, member.rows, self.tiling
        is_packed = not index.level[2] and self._is_packed(member.table, tiling.across[-1] + 1, tiling.vector)
        bounds = numpy.iinfo(member.index.dtype)
        kind = "int" if bounds.max < 2**31 and rows.count < 2**31 else "Index"
        count, step = (self._number(n, numpy.dtype("int64")) for n in rows[:2])
        arguments = [index.at(), count]
        if max(bounds.min, NOTHING_IGNORED + 1) <= rows.ignored <= bounds.max:
            arguments.append(self._number(rows.ignored, member.index.dtype))
        finding = f"auto found = row_at<{rows.wrap:d}, {kind}>({', '.join(arguments)});"
        return (
            is_packed,
            finding,
            f"{self._address(cell, i=None if is_packed else 'i')} + I(found < 0 ? 0 : found) * I({step})",
        )

    def _gather(self, member: Gather, is_stored: bool) -> None:
        index, level, kind = self._value(member.index), self._level(member.value), c_type(member.value.dtype)
        stage = index.stage + (member.index not in self.group.reads)  # Its loads come before that stage's formulas.
        lines = self._nest(stage, level).declarations
        value, (is_packed, finding, address) = (
            self._new(member.value.dtype, level, stage, lines),
            self._in_table(member, index),
        )
        otherwise = f"found == IGNORED ? Acc<{kind}>(0) : spoiled<Acc<{kind}>>()"
        if is_packed:
            choosing = (
                f"auto got = load<VEC>({address}); EACH(i, VEC) {value.at()} = found >= 0 ? got[i] : {otherwise};"
            )
        else:
            choosing = f"Acc<{kind}> got = *({address}); {value.at()} = found >= 0 ? got : {otherwise};"
        lines.append(f"{_loops((*level[:2], level[2] and not is_packed))}{{ {finding} {choosing} }}")
        self.values[member.value] = value
        if is_stored:
            self._store(member.value, value)

    def _scatter(self, member: Scatter, is_stored: bool) -> None:
        value, index, level = self._value(member.value), self._value(member.index), self._level(member.value)
        (is_packed, finding, address), kind = self._in_table(member, index), c_type(member.cell.dtype)
        term = f"found >= 0 ? {kind}({value.at()}) : spoiled<{kind}>()"
        nest = self._nest(max(value.stage, index.stage), level)
        index_decides = index.level == (True, False, False) and not self._level(member.cell)[0]
        if is_packed and self.tiling.in_runs and level == FULL and index_decides:
            # Indices are often sorted, and neighbours with the same one then need one atomic addition.
            following = "j + 1 < DEEP ? j + 1 : j"
            goes_on = f"j + 1 < DEEP && in_depth[{following}] && {index.at(following)} == {index.at()}"
            adding = f"if (in_depth[j] && in_width[k] && found != IGNORED) add_atomically({address}, terms);"
            nest.afterwards += [
                f"EACH(k, WIDE) {{ Pack<{kind}, VEC> terms = {{}}; EACH(j, DEEP) {{",
                f"    {finding} EACH(i, VEC) terms[i] += {term};",
                f"    if (!({goes_on})) {{ {adding} terms = {{}}; }}",
                "} }",
            ]
            return
        if is_packed:
            adding = f"Pack<{kind}, VEC> terms; EACH(i, VEC) terms[i] = {term}; add_atomically({address}, terms);"
        else:
            adding = f"atomicAdd({address}, {term});"
        loop = _loops((False, False, level[2] and not is_packed))
        nest.each_vector.append(f"if ({_is_first(level)}) {loop}{{ {finding} if (found != IGNORED) {{ {adding} }} }}")
