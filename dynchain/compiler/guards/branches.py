"""What a line skips, as `if verbose: print(x)` may. Tracing shows only that a line runs, and the tracing of single
instructions drops events in some versions of Python. So simple conditions are worked out as the line starts."""

import dis
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from dynchain.compiler.changing import value_of

_IDLE = {"NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN"}
_OPERATORS: dict[str, Any] = {"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne}
_OPERATORS |= {">": operator.gt, ">=": operator.ge, "%": operator.mod, "[]": operator.getitem}
_SIMPLE = (type(None), bool, int, float, str)
_USUAL_LOOKUPS = [kind.__getattribute__ for kind in (object, types.ModuleType, types.SimpleNamespace)]


class Branching(NamedTuple):
    """A line's first run of instructions. Those of the `optional` ones that run count as lines of their own, each with
    the number `~offset`."""

    instructions: list[dis.Instruction]
    optional: frozenset[int]

    def may_run(self, frame: types.FrameType) -> frozenset[int]:
        first = next(each for each in self.instructions if each.opname not in _IDLE)
        if not self.instructions[0].offset <= frame.f_lasti <= first.offset:
            return self.optional
        return self.optional.difference([~offset for each in self._jumps(frame) for offset in each])

    def _jumps(self, frame: types.FrameType) -> Iterator[range]:
        """Those that are taken before the first instruction whose outcome cannot be told without running code."""
        stack: list[Any] = []
        target = 0
        for each in self.instructions:
            try:
                if each.offset < target or each.opname in _IDLE:
                    continue
                if not _is_branch(each):
                    stack.append(_result(each, stack, frame))
                elif _is_taken(each.opname, stack):
                    yield range(each.offset, target := each.argval)
            except (LookupError, AttributeError, TypeError, ArithmeticError, ValueError):
                return


def _is_branch(each: dis.Instruction) -> bool:
    return "JUMP" in each.opname and "_IF_" in each.opname and each.argval > each.offset


def _simple(value: Any) -> Any:
    if not any(type(value) is kind for kind in _SIMPLE):
        raise TypeError
    return value


def _is_taken(name: str, stack: list[Any]) -> bool:
    value = stack.pop()
    is_taken = (value is None) != ("NOT" in name) if "NONE" in name else bool(_simple(value)) == ("TRUE" in name)
    stack += [value] * (is_taken and name.endswith("OR_POP"))
    return is_taken


def _result(each: dis.Instruction, stack: list[Any], frame: types.FrameType) -> Any:
    name = each.opname
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return each.argval
    if name in ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF"):
        return value_of(frame.f_locals[each.argval])
    if name == "LOAD_GLOBAL" and type(frame.f_globals) is dict:
        return value_of(frame.f_globals[each.argval])
    if name == "LOAD_ATTR":
        return value_of(attribute(stack.pop(), each.argval))
    if name == "COPY":
        return stack[-each.argval]
    if name in ("TO_BOOL", "UNARY_NOT"):
        return bool(_simple(stack.pop())) == (name == "TO_BOOL")
    right, left = stack.pop(), stack.pop()
    if name == "IS_OP" and (right is None or type(right) is bool):
        return (left is right) != each.argval
    symbol = {"BINARY_SUBSCR": "[]", "BINARY_OP": each.argrepr, "COMPARE_OP": each.argval}[name]
    left = left if type(left) is dict and symbol == "[]" else _simple(left)
    return value_of(_OPERATORS[symbol](left, _simple(right)))


def attribute(owner: Any, name: str) -> Any:
    """Raises TypeError if taking it might run code."""
    kind: Any = type(owner)
    member = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    if kind.__getattribute__ not in _USUAL_LOOKUPS or hasattr(type(member), "__get__"):
        raise TypeError
    return object.__getattribute__(owner, name)


@functools.lru_cache(4096)
def branching_lines(code: types.CodeType) -> dict[int | None, Branching]:
    """The lines that take a global or an attribute after a branch."""
    if not code.co_flags & inspect.CO_OPTIMIZED or not {*code.co_varnames}.isdisjoint(code.co_freevars):
        return {}  # A name in `f_locals` could be another variable's.
    runs: dict[int | None, list[dis.Instruction]] = {}
    for line, run in itertools.groupby(dis.get_instructions(code), lambda x: x.positions and x.positions.lineno):
        runs.setdefault(line, list(run))
    found: dict[int | None, Branching] = {}
    for line, instructions in runs.items():
        later = itertools.dropwhile(lambda each: not _is_branch(each), instructions)
        if line and (optional := [~x.offset for x in later if x.opname.endswith(("_GLOBAL", "_ATTR", "_METHOD"))]):
            found[line] = Branching(instructions, frozenset(optional))
    return found
