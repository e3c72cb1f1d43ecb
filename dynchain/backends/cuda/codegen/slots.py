"""Generates what a hand-written kernel does to each cell that it loads, its opening, and to each result, its ending.

Such a kernel's threads keep to a few channels of a dense (cells, channels) matrix. Both groups have that shape.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynchain.backends.cuda.codegen import fused
from dynchain.backends.cuda.codegen.addressing import FULL, indented
from dynchain.backends.cuda.codegen.fused import Value, Writer
from dynchain.backends.cuda.codegen.tiling import Tiling, Unfit
from dynchain.backends.cuda.runtime.kernel import c_type
from dynchain.backends.ir.program import Call, Group, Indexed, Launcher
from dynchain.backends.ir.views import POSITIONS, Buffer, Storage, View

_MOST_VALUES, _MOST_BYTES = 10, 8


class Slot(NamedTuple):
    """`group` finds the kernel's cells in the registers `cells`. An opening leaves what is to be used in `result`."""

    group: Group
    cells: tuple[View, ...]
    result: View | None = None


def opening(group: Group, sources: Sequence[View], result: View) -> Slot:
    """The kernel itself moves those arrays."""
    registers = {view: view.on(Buffer(0, Storage.REGISTERS)) for view in (*sources, result)}
    group = group.with_views(lambda view: registers.get(view, view))
    return Slot(group, tuple([registers[view] for view in sources]), registers[result])


class Filling(NamedTuple):
    """What slots add to a kernel: the values that it holds for each channel, the bytes that it loads for each result,
    and source. That defines `Jobs`, which has a member for each filled slot.
    """

    values: int = 0
    loaded: int = 0
    source: str = "constexpr bool HAS_OPENING = false, HAS_ENDING = false;\nstruct Jobs {};\n"


class Slots(NamedTuple):
    """A call's offer. It has two inputs, of which the first can have an opening, and an output.

    `plan(filling)` has the `kernel`, its threads' `vector`, the `parts` in which they would leave a sum, and
    `launch(*addresses, jobs)`; or it raises `Unfit`. `terms(*inputs, row)`, if set, gives two views of one shape, with
    the channels last, whose products add up to that row of the output.
    """

    kernel: str
    channels: int
    plan: Callable[[Filling], Any]
    has_ending: bool
    terms: Callable[[View, View, int], tuple[View, View] | None] | None
    opening: Slot | None = None

    def matrix(self, view: View) -> View:
        return view._replace(shape=(view.size // self.channels, self.channels), strides=(self.channels, 1))

    def tiling_for(self, ending: Slot) -> Tiling:
        plan = self.plan(_demands(self.opening, ending))
        return _tiling(plan.vector, plan.parts)

    def filled(self, inputs: tuple[View, ...], output: View, line: str, ending: Slot | None = None) -> Call:
        """The call with its opening and that ending. Raises `Unfit`."""
        slots = {name: slot for name, slot in (("opening", self.opening), ("ending", ending)) if slot}
        demands = _demands(self.opening, ending)
        vector = self.plan(demands).vector
        written = {name: source_of(slot, vector) for name, slot in slots.items()}
        source = [f"namespace of_{name} {{\n{text}}}\n" for name, (text, _) in written.items()]
        source += [f"constexpr bool HAS_{name.upper()} = {name in slots:d};\n" for name in ("opening", "ending")]
        source += ["struct Jobs { ", *[f"of_{name}::Job {name}; " for name in slots], "};\n"]
        plan = self.plan(demands._replace(source="".join(source)))
        assert not ending or ending.group.tiling.chunks == plan.parts
        inputs = *inputs[:2], *[view for slot in slots.values() for view in slot.group.reads]
        outputs = ending.group.writes if ending else (output,)

        def launch(*addresses: int) -> None:
            # By buffer and offset, since a job has only the first of a reduction's parts.
            known = {view[:2]: address for view, address in zip(inputs + outputs, addresses)}
            jobs = b"".join(job(lambda view: known[view[:2]]) for _, job in written.values())
            plan.launch(*addresses[:2], 0 if ending else addresses[-1], jobs=jobs)

        names = [slot.group.name for slot in slots.values()]
        names.insert(bool(self.opening), self.kernel)
        return Call("+".join(names), lambda views: Launcher(launch, 0, plan.kernel), inputs, outputs, line, slots=self)


def source_of(slot: Slot, vector: int) -> tuple[str, fused.Job]:
    return _SlotWriter(slot, _tiling(vector, 1)).work("I channel, I chunk, Run run")


def _tiling(vector: int, parts: int) -> Tiling:
    return Tiling((1,), (0,), (), vector, 1, 1, 1, 1, 1, parts, streams=True)


def _demands(*slots: Slot | None) -> Filling:
    values = loaded = 0
    for group in [slot.group for slot in slots if slot]:
        require_local(group)
        on_cells = [each for each in group.members if any(0 in view.axes for view in each.reads)]
        values += len({view for each in on_cells for view in each.reads if view.axes == {1}}) + len(group.reductions)
        loaded += sum(view.dtype.itemsize for view in group.reads if 0 in view.axes)
    if values > _MOST_VALUES or loaded > _MOST_BYTES:
        raise Unfit("its operands would not stay in registers")
    return Filling(values, loaded)


def require_local(group: Group) -> None:
    used = {view for member in group.members for view in member.reads}
    if any(isinstance(each, Indexed) for each in group.members) or POSITIONS in {view.buffer for view in used}:
        raise Unfit("it needs to know where a cell is")
    if any(each.source.axes != {0, 1} or each.axes != {0} or each.result in used for each in group.reductions):
        raise Unfit("a reduction needs other threads' cells")
    for view in filter(group.spans, group.reads + group.writes):
        if 0 in view.axes and (view.strides != (group.shape[1], 1) or view.start % 16):
            raise Unfit("an array does not lie as the kernel's own do")
        if 0 not in view.axes and view in group.writes and any(map(view.overlaps, group.reads)):
            raise Unfit("it writes over what other threads read")


class _SlotWriter(Writer):
    """Its `work` calls `run(send_for, apply)`. The kernel gives `apply` a cell's offset, what `send_for` has loaded
    for that some time before, and the cells. An opening's result replaces the first.
    """

    head, wait = "template <class Run> ", ()

    def __init__(self, slot: Slot, tiling: Tiling) -> None:
        super().__init__(slot.group, tiling)
        self.result = slot.result
        self.used.update(filter(None, [slot.result]))
        for number, view in enumerate(slot.cells):
            cell = f"cells[{number}][{{i}}]"
            self.values[view] = Value(cell if slot.result else f"rounded<{c_type(view.dtype)}>({cell})", FULL)
        self.loaded: list[str] = []
        self.sending: list[str] = []

    def _place_across(self) -> list[str]:
        zero = self._integer("zero", 0)  # A job with no field would still take room.
        return [
            f"const I x1[] = {{channel}}, lane = channel, row = 0, tile = 0, zero = {zero};",
            "const bool in_width[] = {true}, in_depth[] = {true};",
        ]

    def _place_down(self) -> list[str]:
        return []

    def _offset(self, view: View, j: str = "j", i: str | None = None) -> str:
        return "at" if 0 in view.axes else super()._offset(view, j, i)

    def _load(self, view: View) -> Value:
        if 0 not in view.axes:
            return super()._load(view)
        name, kind = next(self.names), c_type(view.dtype)
        self.loaded.append(f"PackBits<{kind}, VEC> {name};")
        self.sending.append(f"fetch(loaded.{name}, {self._address(view)});")
        return Value(f"Acc<{kind}>(loaded.{name}.pack[{{i}}])", FULL)

    def _combine_down(self, pack: str, operation: str) -> list[str]:
        return []

    def _going_round(self, going_down: list[str], inside: list[str]) -> list[str]:
        if self.result:
            inside = [*inside, f"EACH(i, VEC) cells[0][i] = {self.values[self.result].at('0', '0')};"]
        return [
            f"struct Loaded {{ {' '.join(self.loaded)} }};",
            f"auto send_for = [&](auto at) {{ Loaded loaded; {' '.join(self.sending)} return loaded; }};",
            "run(send_for, [&](auto at, const Loaded& loaded, auto* cells) {",
            *indented(inside),
            "});",
        ]
