"""Moves a small last launch, mostly the copy of the loss, up to what it needs. It then runs beside the rest."""

from dynchain.backends.ir.program import Call, Program
from dynchain.compiler.analysis.costs import LAUNCH, cost
from dynchain.compiler.analysis.order import dependencies


def tail(program: Program) -> Program:
    instructions = program.instructions
    if not instructions or type(last := instructions[-1]) is not Call or last.communicates or cost(last) > 2 * LAUNCH:
        return program
    at = max(dependencies(instructions)[-1], default=-1) + 1
    return program.with_instructions([*instructions[:at], last, *instructions[at:-1]])
