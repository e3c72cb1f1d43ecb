"""Gives a temporary a new buffer whenever all of it is written over, so that most are written once."""

from dynchain.backends.ir.program import Map, Program, Reduce
from dynchain.backends.ir.views import Buffer, View


def version(program: Program) -> Program:
    latest: dict[Buffer, Buffer] = {}

    def current(view: View) -> View:
        return view.on(latest[view.buffer]) if view.buffer in latest else view

    instructions, written = [], set[Buffer]()
    for each in program.instructions:
        renewed = {}
        if isinstance(each, (Map, Reduce)) or not {x.buffer for x in each.reads} & {x.buffer for x in each.writes}:
            whole = [x.buffer for x in each.overwrites if x.buffer in written and x.buffer.is_temporary and _covers(x)]
            renewed = {buffer: Buffer(buffer.size) for buffer in whole}
        written.update(view.buffer for view in each.writes)
        if renewed or any(view.buffer in latest for view in each.reads + each.writes):
            each = each.with_views(current, lambda x: x.on(renewed[x.buffer]) if x.buffer in renewed else current(x))  # noqa: B023
        latest |= renewed
        instructions.append(each)
    return Program(tuple(instructions), tuple(map(current, program.outputs)))


def _covers(view: View) -> bool:
    """Whether it is all of its buffer, forwards or backwards. The gradient of a flip is added to such a view."""
    return view._replace(offset=view.span[0], strides=tuple(map(abs, view.strides))).is_whole
