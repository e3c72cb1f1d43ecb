"""A step's launches as data. Instructions are immutable, and compared by identity."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar, dataclass_transform

from dynchain.backends.ir.expression import ScalarFunction
from dynchain.backends.ir.views import Buffer, Span, View, view_of
from dynchain.utils._dtypes import Shape

Change = Callable[[View], View]
Kind = TypeVar("Kind")


@dataclass_transform(eq_default=False)
def instruction(kind: type[Kind]) -> type[Kind]:
    return dataclasses.dataclass(frozen=True, eq=False)(kind)


class Instruction:
    """Each kind has `reads` and `writes`, a `name`, and the user's `line`."""

    name: str
    line: str
    reads: tuple[View, ...]
    writes: tuple[View, ...]

    @property
    def views(self) -> tuple[View, ...]:
        """Those that `with_views` changes."""
        return self.writes + self.reads

    @property
    def overwrites(self) -> tuple[View, ...]:
        """The views of which it surely writes every element."""
        return self.writes

    def with_views(self, read: Change, written: Change | None = None) -> Self:
        """The same work on other views. By default `read` changes those that are written too."""
        raise NotImplementedError

    def _set(self, **derived: Any) -> None:
        vars(self).update(derived)


@instruction
class Map(Instruction):
    """A formula at each element. All views have one shape; the other operands are numbers."""

    formula: ScalarFunction
    operands: tuple[Any, ...]
    writes: tuple[View, ...]
    line: str = ""

    def __post_init__(self) -> None:
        self._set(name=self.formula.name, reads=tuple([x for x in self.operands if type(x) is View]))

    @property
    def is_copy(self) -> bool:
        """Whether it only moves or casts its one view."""
        return len(self.operands) == 1 and self.formula.results == self.formula.operands

    def with_views(self, read: Change, written: Change | None = None) -> Map:
        operands = tuple([read(x) if type(x) is View else x for x in self.operands])
        return Map(self.formula, operands, tuple(map(written or read, self.writes)), self.line)


@instruction
class Reduce(Instruction):
    """The 'sum', 'prod', 'max' or 'min' of `source`, times `scale`, along the axes on which `result` does not move.

    With several `parts`, each block of a kernel leaves its own result, `result.size` elements after the one before.
    """

    name: str
    source: View
    result: View
    scale: float = 1
    line: str = ""
    parts: int = 1

    def __post_init__(self) -> None:
        written = self.result
        if self.parts > 1:
            written = written._replace(shape=(self.parts, *written.shape), strides=(written.size, *written.strides))
        self._set(reads=(self.source,), writes=(written,))

    @property
    def axes(self) -> frozenset[int]:
        return self.source.axes - self.result.axes

    def with_views(self, read: Change, written: Change | None = None) -> Reduce:
        return Reduce(self.name, read(self.source), (written or read)(self.result), self.scale, self.line, self.parts)


NOTHING_IGNORED = -(2**63)


class Rows(NamedTuple):
    """A table's `count` rows are `step` elements apart. The index `ignored` names none; with `wrap`, -1 is the last."""

    count: int  # type: ignore[assignment]
    step: int
    ignored: int
    wrap: bool


@instruction
class Indexed(Instruction):
    """Moves each element of `value` from or to a table: to `cell` in the row that `index` names."""

    cell: View
    index: View
    value: View
    rows: Rows
    line: str = ""

    @property
    def table(self) -> View:
        """All that it may touch. That has one axis more than the other views."""
        cell = self.cell
        return view_of(*cell[:2], (self.rows.count, *cell.shape), (self.rows.step, *cell.strides), cell.dtype)

    @property
    def views(self) -> tuple[View, ...]:
        return self.value, self.index, self.cell


class Gather(Indexed):
    """An ignored index gives 0, and one out of range NaN."""

    name = "gather"
    reads = property(lambda self: (self.index, self.table))
    writes = property(lambda self: (self.value,))

    def with_views(self, read: Change, written: Change | None = None) -> Gather:
        return Gather(read(self.cell), read(self.index), (written or read)(self.value), self.rows, self.line)


class Scatter(Indexed):
    """Adds to the table, in any order. An index out of range makes row 0 NaN."""

    name = "scatter"
    reads = property(lambda self: (self.value, self.index, self.table))
    writes = property(lambda self: (self.table,))
    overwrites = ()

    def with_views(self, read: Change, written: Change | None = None) -> Scatter:
        return Scatter((written or read)(self.cell), read(self.index), read(self.value), self.rows, self.line)


Member = Map | Reduce | Gather | Scatter


@instruction
class Group(Instruction):
    """Members of one shape, in order, that become one kernel. `tiling` is set once that has been chosen."""

    shape: Shape
    members: tuple[Member, ...]
    tiling: Any = None

    def __post_init__(self) -> None:
        written: dict[View, None] = {}
        loaded: dict[View, None] = {}
        for member in self.members:
            loaded.update({view: None for view in member.reads if view not in written})
            written.update(dict.fromkeys(member.writes))
        reads, writes = (tuple([view for view in views if view.buffer.is_in_memory]) for views in (loaded, written))
        self._set(reads=reads, writes=writes, line=self.members[0].line)

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return "+".join(dict.fromkeys(member.name for member in self.members))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def chunks(self) -> set[int]:
        return {view.buffer.chunk for view in self.reads + self.writes} - {-1}

    @property
    def overwrites(self) -> tuple[View, ...]:
        return tuple(filter(self.spans, self.writes))

    def spans(self, view: View) -> bool:
        """Whether a view that it reads or writes has its shape, as all do but tables and the parts of reductions."""
        return len(view.shape) == len(self.shape)

    @property
    def reductions(self) -> list[Reduce]:
        return [member for member in self.members if type(member) is Reduce]

    def with_views(self, read: Change, written: Change | None = None) -> Group:
        assert written is None, "a group reads what it writes"
        return Group(self.shape, tuple([member.with_views(read) for member in self.members]), self.tiling)


@instruction
class Batch(Instruction):
    """Independent groups that have one kernel, in one launch."""

    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        self._set(name=f"{len(self.groups)} x {self.groups[0].name}", line=self.groups[0].line)
        self._set(reads=tuple([view for group in self.groups for view in group.reads]))
        self._set(writes=tuple([view for group in self.groups for view in group.writes]))

    def with_views(self, read: Change, written: Change | None = None) -> Batch:
        return Batch(tuple([group.with_views(read, written) for group in self.groups]))


@instruction
class Matmul(Instruction):
    """`result = a @ b + bias`, plus its old value if it `accumulates`. `settings` are the library's."""

    a: View
    b: View
    result: View
    bias: View | None = None
    accumulates: bool = False
    settings: Any = None
    line: str = ""
    may_go_to_cudnn: bool = False
    name = "matmul"

    def __post_init__(self) -> None:
        others = (self.bias,) * (self.bias is not None) + (self.result,) * self.accumulates
        self._set(reads=(self.a, self.b, *others), writes=(self.result,))

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.result.shape) * self.a.shape[-1]

    def with_views(self, read: Change, written: Change | None = None) -> Matmul:
        result, bias = (written or read)(self.result), self.bias and read(self.bias)
        return dataclasses.replace(self, a=read(self.a), b=read(self.b), result=result, bias=bias)


@instruction
class FusedMatmul(Instruction):
    """A product whose result goes straight to `group`, which reads equal `pieces` of its columns as registers.

    `template` is the module that generates its kernel. A `prologue` makes the product's `a`, and stores that.
    """

    product: Matmul
    group: Group
    pieces: tuple[View, ...]
    template: Any
    prologue: Group | None = None

    def __post_init__(self) -> None:
        operands = self.product.reads[bool(self.prologue) :]
        self._set(name=f"{f'{self.prologue.name}+' if self.prologue else ''}matmul+{self.group.name}")
        self._set(reads=operands + tuple([view for group in self.groups for view in group.reads]))
        self._set(writes=tuple([view for group in self.groups for view in group.writes]), line=self.product.line)

    @property
    def groups(self) -> tuple[Group, ...]:
        return (self.prologue, self.group) if self.prologue else (self.group,)

    @property
    def operations(self) -> int:
        return self.product.operations

    def with_views(self, read: Change, written: Change | None = None) -> FusedMatmul:
        prologue, group = self.prologue and self.prologue.with_views(read), self.group.with_views(read, written)
        return dataclasses.replace(self, product=self.product.with_views(read), group=group, prologue=prologue)


class Launcher(NamedTuple):
    """`launch` takes the address of each of a call's views, and then that of a workspace if it asks for one."""

    launch: Callable[..., Any]
    workspace: int = 0
    kernel: Any = None
    """What has to be built before the first launch."""


class Joining(NamedTuple):
    """`joined` does the work of a call and of the `earlier` one, which is known by its `prepare`. For each of its
    views, `sources` has the places where that stands among the reads of the earlier call and then the later."""

    earlier: Any
    joined: Call
    sources: list[list[int]]


@instruction
class Call(Instruction):
    """A hand-written kernel, or a library's. It may read its `outputs` too, and need not write all of them.

    `prepare(views)` gives the `Launcher` for its inputs and outputs. Their strides stay as they are, but for
    those numbered in `any_rows`, which may have any that keep the last axis dense and rows at multiples of 16 bytes.
    """

    name: str
    prepare: Callable[[tuple[View, ...]], Launcher]
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    line: str = ""
    any_rows: tuple[int, ...] = ()
    communicates: bool = False
    may_overwrite: tuple[int, int] | None = None
    """An input and an output that may be the same memory."""
    operations: int = 0
    is_repeatable: bool = False
    """Whether it gives the same bits whenever it gets the same arrays."""
    only_checks: Any = None
    """If set, a second call with the same value here and the same inputs does nothing new."""
    lines: tuple[int, int, int] | None = None
    """If set, it gives the flat index of one cell in each line along the middle axis of an array of this shape, in
    order. Where it reports a bad index, it gives a number far below zero."""
    constant: bytes | None = None
    """If set, all that it does is to fill its one output with these."""
    as_matmul: Callable[..., Matmul] | None = None
    """If set, it gives the product that does the same, from the inputs and outputs."""
    with_key_heads: Callable[..., Call] | None = None
    """For attention: gives the call for other inputs and outputs, in which keys and values may have fewer heads."""
    attends: tuple[float, int | None] | None = None
    """For a forward attention that other kernels may do: its scale; and if it is causal, the first query's last key."""
    joining: Joining | None = None
    slots: Any = None
    """If set, the `Slots` in which its kernel takes generated code."""

    def __post_init__(self) -> None:
        self._set(reads=self.inputs + self.outputs, writes=self.outputs)

    @property
    def overwrites(self) -> tuple[View, ...]:
        return ()

    def with_views(self, read: Change, written: Change | None = None) -> Call:
        inputs, outputs = tuple(map(read, self.inputs)), tuple(map(written or read, self.outputs))
        return dataclasses.replace(self, inputs=inputs, outputs=outputs)


@instruction
class Foreign(Instruction):
    """Captured work that nobody described, such as CuPy's own. It may read and write fixed buffers."""

    graph: Any
    line: str = ""
    addresses: Sequence[int] | None = None
    """If known: sorted numbers, among which is an address in every array that it touches."""
    name = "foreign"
    reads = writes = ()

    def with_views(self, read: Change, written: Change | None = None) -> Foreign:
        return self

    def may_touch(self, span: Span) -> bool:
        if self.addresses is None:
            return True
        at = bisect.bisect_left(self.addresses, span[0])
        return at < len(self.addresses) and self.addresses[at] < span[1]


class Program(NamedTuple):
    """`outputs` are read after the last instruction."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[View, ...] = ()

    def with_instructions(self, instructions: Iterable[Instruction | None]) -> Program:
        return Program(tuple(filter(None, instructions)), self.outputs)

    def with_views(self, change: Change) -> Program:
        return Program(tuple([each.with_views(change) for each in self.instructions]), tuple(map(change, self.outputs)))

    def lines(self) -> Iterator[str]:
        """One for each instruction. Buffers are numbered in order of appearance: t is a temporary, and p is fixed."""
        numbers: dict[Buffer, int] = collections.defaultdict(lambda: len(numbers))

        def show(view: View) -> str:
            shape = "x".join(str(n) for n, step in zip(view.shape, view.strides) if step) or "1"
            start = f"+{view.offset}" if view.offset else ""
            return f"{view.buffer.storage.value}{numbers[view.buffer]}{start}:{view.dtype.name}[{shape}]"

        for each in self.instructions:
            reads = ", ".join(map(show, (each.inputs if isinstance(each, Call) else each.reads)[:12]))
            writes = ", ".join(map(show, each.writes[:12]))
            yield f"{writes or '_'} = {each.name}({reads})" + f"  # {each.line}" * bool(each.line)

    def __str__(self) -> str:
        return "\n".join(self.lines())
