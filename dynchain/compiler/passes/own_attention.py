"""Takes attention from cuDNN where our own kernels are faster: with a mask, and in training on all but many keys."""

import dataclasses
from typing import Any

from dynchain.backends.cuda.ops.attention import OwnAttention
from dynchain.backends.ir.program import Call, Program
from dynchain.compiler.analysis.order import Writes, readers


def own_attention(program: Program) -> Program:
    instructions: Any = program.instructions
    if not (calls := [(at, each) for at, each in enumerate(instructions) if type(each) is Call and each.attends]):
        return program
    writes, reading, outputs = Writes(instructions), readers(instructions), {view.buffer for view in program.outputs}
    edits: dict[int, list[Any]] = {}
    for at, forward in calls:
        (q, k, v, *bias), (y, statistics), (scale, lead) = forward.inputs, forward.outputs, instructions[at].attends
        # The two kinds keep different statistics, so all that reads those has to change with it.
        later = {i: instructions[i] for i in reading[statistics.buffer] if i > at}
        is_closed = statistics.buffer.is_temporary and statistics.buffer not in outputs
        is_closed &= all(
            each.name == "attention_backward"
            and (*each.inputs[:4], *each.inputs[5:]) == (q, k, v, y, statistics, *bias)
            and all(writes.is_unchanged(view, at, i) for view in bias)
            for i, each in later.items()
        )
        # A bias holds the causal order too.
        own = OwnAttention(q, k, v, next(iter(bias), None), scale, lead=None if bias else lead, y=y)
        if is_closed and not own.declines(bool(later)) and own.is_faster(bool(later)):
            own.forward(edits.setdefault(at, []))
            for i, each in later.items():
                own.backward(each.inputs[4], edits.setdefault(i, []), each.outputs)
    edits = {at: [dataclasses.replace(x, line=instructions[at].line) for x in new] for at, new in edits.items()}
    return program.with_instructions(new for at, each in enumerate(instructions) for new in edits.get(at, [each]))
