"""Lets attention read keys and values from before they were repeated for several heads, and sum their gradients."""

import dataclasses
from typing import Any

from dynchain.backends.array_ops import COPY
from dynchain.backends.ir.program import Call, Map, Program, Reduce
from dynchain.backends.ir.views import View, view_of
from dynchain.backends.layout import HEADS_INSIDE, dense_view
from dynchain.compiler.analysis.axes import locate
from dynchain.compiler.analysis.order import Writes, readers


def shared_heads(program: Program) -> Program:
    instructions: list[Any] = list(program.instructions)
    writes, reading, outputs = Writes(instructions), readers(instructions), {view.buffer for view in program.outputs}

    def unrepeated(heads: View, at: int) -> View | None:
        source, written = writes.latest(heads, at)
        copy: Any = written and program.instructions[source]
        if type(copy) is not Map or not (copy.is_copy and copy.reads and copy.reads[0].dtype == heads.dtype):
            return None
        few = _one_of_each_group(heads, copy.writes[0], copy.reads[0])
        return few if few and few.has_aligned_rows and writes.is_unchanged(few, source, at) else None

    def summed(gradient: View, at: int) -> tuple[int, View] | None:
        users, buffer = set(reading[gradient.buffer]) - {at}, gradient.buffer
        if len(users) != 1 or not buffer.is_temporary or buffer in outputs or len(writes.to(buffer)) > 1:
            return None
        total: Any = program.instructions[user := users.pop()]
        if type(total) is not Reduce or (total.name, total.scale, total.source.size) != ("sum", 1, gradient.size):
            return None
        few = _one_of_each_group(gradient, total.source, total.result)
        return few and (user, few)

    for at, each in enumerate(program.instructions):
        if type(each) is not Call or each.with_key_heads is None:
            continue
        keys_and_values: Any = [unrepeated(view, at) for view in each.inputs[1:3]]
        sums: Any = [summed(view, at) for view in each.outputs[1:]] if len(each.outputs) == 3 else []
        if None in keys_and_values + sums or len({x.shape[1] for x in keys_and_values + [x for _, x in sums]}) > 1:
            continue
        results = list(each.outputs)
        for number, (user, total) in enumerate(sums, 1):
            results[number] = dense_view(total.shape, results[number].dtype, HEADS_INSIDE)
            instructions[user] = Map(COPY, (results[number],), (total,), instructions[user].line)
        call = each.with_key_heads(each.inputs[0], *keys_and_values, *each.inputs[3:], *results)
        instructions[at] = dataclasses.replace(call, line=each.line, attends=each.attends)
    return program.with_instructions(instructions)


def _one_of_each_group(heads: View, whole: View, beside: View) -> View | None:
    """`beside` has one element for several of `whole`. Its view as fewer heads, if those are neighbours in `heads`."""
    (batch, count, *rest), (batch_step, step, *steps), repeats = heads.shape, heads.strides, whole.size // beside.size
    if repeats < 2 or count % repeats:
        return None
    shape = batch, count // repeats, repeats, *rest
    grouped = view_of(heads.buffer, heads.offset, shape, (batch_step, step * repeats, step, *steps), heads.dtype)
    if (location := locate(grouped, whole)) is None or len(location.axes) != len(shape):
        return None
    moved = location.change(beside)
    few = moved._replace(shape=shape[:2] + shape[3:], strides=moved.strides[:2] + moved.strides[3:])
    return few if not moved.strides[2] and few.size * repeats == heads.size else None
