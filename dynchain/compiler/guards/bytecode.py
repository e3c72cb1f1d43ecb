"""The names that each line of a function uses."""

import collections
import dataclasses
import dis
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dynchain.compiler.guards.branches import branching_lines

_BY_NAME = {"getattr", "hasattr", "setattr", "delattr", "vars"}
_WHOLE_OBJECT = {"__dict__", "__getattribute__", "__getattr__", "__setattr__", "__getstate__", "__reduce_ex__"}
_WHOLE_OBJECT |= {"__reduce__", "get_field", "vformat"}
_LOADS = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM", "DELETE_ATTR"}
_NAMING = "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF"
_UNCOUNTED = "CALL_FUNCTION_EX", "LOAD_SUPER_ATTR", "SWAP"
_ARRAYS = {"array", "data"}
_MEASURES = {"shape", "size", "ndim", "dtype"}
_SUBSCRIPT = "BINARY_OP", 26  # From Python 3.14 on.
_CONSTANTS = "LOAD_CONST", "LOAD_SMALL_INT"
_TEXT_MAKERS = {"str", "repr", "ascii", "format", "format_map"}
_READING_METHODS = {"get", "keys", "values", "items", "index", "count", "copy"}
READERS = {"len", "sum", "min", "max", "any", "all", "list", "tuple", "set", "sorted", "reversed", "enumerate", "zip"}
"""Built-ins that neither change a container nor hand it on."""
ANY = "*"
"""Among names: one that is worked out while the code runs."""


@dataclasses.dataclass
class Names:
    """Attributes that are `loaded` or `stored`."""

    loaded: set[str] = dataclasses.field(default_factory=set)
    stored: set[str] = dataclasses.field(default_factory=set)

    def update(self, other: "Names") -> None:
        self.loaded |= other.loaded
        self.stored |= other.stored


class Operand(NamedTuple):
    """A variable, and then the names of attributes, and keys in tuples of one; or the result of calling a global."""

    name: str
    is_local: bool
    path: tuple[Any, ...] = ()
    is_called: bool = False


@dataclasses.dataclass
class Uses:
    """`paths` start with a global, and go on with the attributes that are taken of it straight away."""

    paths: set[tuple[str, ...]] = dataclasses.field(default_factory=set)
    of_self: Names = dataclasses.field(default_factory=Names)
    of_anything: Names = dataclasses.field(default_factory=Names)
    imports: set[str] = dataclasses.field(default_factory=set)
    strings: set[str] = dataclasses.field(default_factory=set)
    taken: set[str] = dataclasses.field(default_factory=set)
    """The globals, attributes and cells of which it takes more than the length, shape or dtype, or `items`."""
    items: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    """Such a name, and a key that is written beside it."""
    handled: set[str] = dataclasses.field(default_factory=set)
    """Those with whose values it may do more than look into them, were they containers."""
    rebound: set[str] = dataclasses.field(default_factory=set)
    """Those that it assigns to or deletes."""
    compares_identities: bool = False
    identified: set[tuple[Operand, ...]] = dataclasses.field(default_factory=set)
    """For each `is` that is not with None or a bool, those of its operands that can be looked up."""
    makes_text: bool = False
    line: int | None = None
    typed_locals: set[str] = dataclasses.field(default_factory=set)
    """The local variables that it gives to `type`."""
    asks_for_types: bool = False
    """Whether it uses `type` in any other way."""
    reads_values: bool = False
    """Whether it makes a Python number of a Variable's array."""


class _Step(NamedTuple):
    name: str
    value: Any
    line: int | None
    is_target: bool
    effect: int
    offset: int


def _steps(code: types.CodeType) -> Iterator[_Step]:
    is_target = False
    for each in dis.get_instructions(code):
        is_target |= each.is_jump_target
        name, line = each.opname, each.positions and each.positions.lineno
        if name in ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL", "KW_NAMES"):
            continue
        if "FAST" in name and type(each.argval) is tuple:  # Two instructions in one.
            first = "STORE_FAST" if name.startswith("STORE") else "LOAD_FAST"
            second = "STORE_FAST" if name.endswith("STORE_FAST") else "LOAD_FAST"
            yield _Step(first, each.argval[0], line, is_target, 1 if first == "LOAD_FAST" else -1, each.offset)
            yield _Step(second, each.argval[1], line, False, 1 if second == "LOAD_FAST" else -1, each.offset)
        else:
            yield _Step(name, each.argval, line, is_target, _effect(each), each.offset)
        is_target = False


def _effect(instruction: dis.Instruction) -> int:
    """On the stack's depth, with a callable as one entry. Versions of Python differ in what lies beside it."""
    if instruction.opname == "LOAD_GLOBAL":
        return 1
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return 0
    if instruction.opname in ("CALL", "CALL_KW"):
        return -instruction.argval - (instruction.opname == "CALL_KW")
    return dis.stack_effect(instruction.opcode, instruction.arg)


def _arguments(steps: Sequence[_Step], at: int) -> list[Sequence[_Step]]:
    """The instructions of each argument that the callable loaded by `steps[at]` gets; none unless that is plain."""
    depth, ends = 0, dict[int, int]()
    for i in range(at + 1, len(steps)):
        step = steps[i]
        if step.is_target or "JUMP" in step.name or step.name in _UNCOUNTED:
            return []
        if depth + step.effect <= 0:
            bounds = [at, *[ends.get(n, -1) for n in range(1, depth + 1)]]
            is_plain = step.name == "CALL" and step.value == depth and bounds == sorted(bounds)
            return [steps[a + 1 : b + 1] for a, b in itertools.pairwise(bounds)] if is_plain else []
        depth += step.effect
        ends[depth] = i
    return []


def _settled_local(steps: Sequence[_Step], at: int) -> str | None:
    """The one argument of the call that starts at `steps[at]`, if it is a local that this line does not assign to."""
    if list(map(len, arguments := _arguments(steps, at))) != [1]:
        return None
    (given,) = arguments[0]
    return given.value if _is_settled(steps, given, steps[at].line) else None


def _is_settled(steps: Sequence[_Step], given: _Step, line: int | None) -> bool:
    is_assigned = any(x.name.startswith("STORE") and x[1:3] == given[1:3] for x in steps)
    return given.name.startswith(("LOAD_FAST", "LOAD_DEREF")) and given.line == line and not is_assigned


def _takes_a_written_key(steps: Sequence[_Step], at: int) -> bool:
    is_subscript = steps[at].name == "BINARY_SUBSCR" or steps[at][:2] == _SUBSCRIPT
    return is_subscript and steps[at - 1].name.startswith(_CONSTANTS) and type(steps[at - 1].value) in (int, str)


def _operands(steps: Sequence[_Step], at: int) -> Iterator[Operand]:
    """Of the comparison `steps[at]`, from the right, for as long as they are simple."""
    end, line = at, steps[at].line
    for _ in range(2):
        start, path = end - 1, list[Any]()
        while (is_item := _takes_a_written_key(steps, start)) or steps[start].name == "LOAD_ATTR":
            path.insert(0, (steps[start - 1].value,) if is_item else steps[start].value)
            start -= 1 + is_item
        if steps[end - 1].name == "CALL":
            calls = (i for i in range(end - 3, -1, -1) if steps[i].name == "LOAD_GLOBAL")
            start = next((i for i in calls if i + 2 + sum(map(len, _arguments(steps, i))) == end), start)
        first = steps[start]
        is_local = _is_settled(steps, first, line)
        if any(x.is_target for x in steps[start + 1 : at + 1]) or first.effect != 1:
            return
        if is_local or first.name == "LOAD_GLOBAL":
            yield Operand(first.value, is_local, tuple(path), steps[end - 1].name == "CALL")
        elif not first.name.startswith(("LOAD_FAST", "LOAD_DEREF", *_CONSTANTS)):
            return
        end = start


def _measured(steps: Sequence[_Step]) -> set[int]:
    """The instructions whose value goes straight to `len`, or to `.shape` or the like."""
    found = set()
    for at, step in enumerate(steps):
        if step.name == "LOAD_ATTR" and step.value in _MEASURES:
            found.add(at - 1)
        elif step.name == "LOAD_GLOBAL" and step.value == "len" and len(arguments := _arguments(steps, at)) == 1:
            found.add(at + len(arguments[0]))
    return found


def _is_subscripted(steps: Sequence[_Step], at: int) -> bool:
    depth = 0
    for step in steps[at + 1 :]:
        is_push = step.name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", *_CONSTANTS))
        if step.is_target or "JUMP" in step.name or step.name in ("COPY", *_UNCOUNTED) or not (depth or is_push):
            return False
        if (depth := depth + step.effect) <= 0:
            return depth == 0 and (step.name in ("BINARY_SUBSCR", "BINARY_SLICE") or step[:2] == _SUBSCRIPT)
    return False


def _looked_into(steps: Sequence[_Step]) -> set[int]:
    """The instructions whose value, if it is a built-in container, goes straight to something that only reads it."""
    found = set()
    for at, (step, after) in enumerate(itertools.pairwise(steps)):
        is_read = after.name.startswith(("GET_ITER", "CONTAINS_OP", "UNPACK_", "POP_JUMP", "TO_BOOL", "UNARY_NOT"))
        is_read |= after.name in ("LOAD_ATTR", "LOAD_METHOD") and after.value in _READING_METHODS
        if is_read or (step.name in _NAMING and _is_subscripted(steps, at)):
            found.add(at)
        if step.name == "LOAD_GLOBAL" and step.value in READERS:
            ends = list(itertools.accumulate(map(len, _arguments(steps, at)), initial=at))[1:]
            found.update(ends if step.value == "zip" or len(ends) == 1 else ())  # `max(a, b)` gives one of the two.
    return found


def _key_after(steps: Sequence[_Step], at: int) -> str | None:
    """If the value of `steps[at]` is only asked for the item with a key that is written out, that key."""
    first, second = (*steps[at + 1 : at + 3], steps[at], steps[at])[:2]
    if second.name == "BINARY_SUBSCR" or (second.name, second.value) == _SUBSCRIPT:
        key: Sequence[_Step] = [first]
    elif first.name in ("LOAD_ATTR", "LOAD_METHOD") and first.value == "get":
        key = (*_arguments(steps, at + 1), ())[0]
    else:
        return None
    return key[0].value if [(x.name, type(x.value)) for x in key] == [("LOAD_CONST", str)] else None


def _branches_on_an_array(steps: Sequence[_Step]) -> bool:
    """Whether they start as `if x.array > 0` does."""
    names = [x.name for x in steps if x.name != "TO_BOOL"]
    is_comparison = len(names) > 3 and _is_array(steps[0]) and type(steps[1].value) in (int, float)
    return is_comparison and names[2] == "COMPARE_OP" and names[3].startswith("POP_JUMP")


@functools.lru_cache(4096)
def uses_by_line(code: types.CodeType) -> dict[int | None, Uses]:
    steps, found = list(_steps(code)), collections.defaultdict[int | None, Uses](Uses)
    keeps_self = not any(x.name.startswith("STORE") and x.value == "self" for x in steps)

    def is_self(step: _Step) -> bool:
        return keeps_self and step.name.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.value == "self"

    def follows_super(at: int) -> bool:
        start = at - 4 if is_self(steps[at - 2]) else at - 2
        return keeps_self and start >= 0 and steps[start][:2] == ("LOAD_GLOBAL", "super")

    in_paths: set[int] = set()
    measured, looked_into = _measured(steps), _looked_into(steps)
    optional = {number for each in branching_lines(code).values() for number in each.optional}
    for at, step in enumerate(steps):
        uses, before = found[~step.offset if ~step.offset in optional else step.line], steps[at - 1]
        uses.line = step.line
        if type(step.value) is str:
            is_named = step.name in _NAMING
            uses.handled.update(() if is_named and at in looked_into else [step.value])
            uses.rebound.update([step.value] if step.name.startswith(("STORE_", "DELETE_")) else ())
            if is_named and (key := _key_after(steps, at)) is not None:
                uses.items.add((step.value, key))
            elif not (is_named and at in measured):
                uses.taken.add(step.value)
            uses.makes_text |= step.value in _TEXT_MAKERS or "%s" in step.value or "%r" in step.value
            if step.value == "type" and step.name in ("LOAD_GLOBAL", "LOAD_NAME"):
                local = _settled_local(steps, at)
                found[step.line].typed_locals.update([local] if local else [])
                uses.asks_for_types |= local is None
        uses.makes_text |= step.name.startswith("FORMAT_")
        if step.name.endswith(("_GLOBAL", "_GLOBALS", "_NAME")) and step.name != "IMPORT_NAME":
            arguments = _arguments(steps, at) if step.value in (*_BY_NAME, "float", "int", "bool") else []
            if arguments and step.value in _BY_NAME:
                owner, name = (*arguments, ())[:2]
                names = uses.of_self if len(owner) == 1 and is_self(owner[0]) else uses.of_anything
                text = str(name[0].value) if len(name) == 1 and name[0].name == "LOAD_CONST" else ANY
                names.loaded.add(text)
                names.stored.update([text] * (step.value == "setattr"))
                continue
            uses.reads_values |= (
                bool(arguments) and arguments[0][-1].name == "LOAD_ATTR" and _is_array(arguments[0][-1])
            )
            end = at + 1
            while step.name == "LOAD_GLOBAL" and steps[end].name in _LOADS and not steps[end].is_target:
                end += 1
            in_paths.update(range(at + 1, end))
            if step.value.isidentifier():  # pytest puts others into an `assert`, for when it fails.
                uses.paths.add(tuple([x.value for x in steps[at:end]]))
        elif step.name in _LOADS or step.name == "STORE_ATTR":
            uses.reads_values |= step.value in ("item", "tolist") and _is_array(before)
            uses.reads_values |= _branches_on_an_array(steps[at : at + 5])
            if at not in in_paths:
                is_own = is_self(before) or (step.value == "__init__" and follows_super(at))
                names = uses.of_self if is_own and not step.is_target else uses.of_anything
                (names.stored if step.name == "STORE_ATTR" else names.loaded).add(step.value)
        elif step.name == "IMPORT_NAME":
            uses.imports.add("." * steps[at - 2].value + step.value)
        elif step.name == "MATCH_CLASS":
            uses.of_anything.loaded.add(ANY)
        elif step.name == "IS_OP":
            is_constant = before.name == "LOAD_CONST" and not step.is_target
            uses.compares_identities |= not is_constant
            if not (is_constant and type(before.value) in (type(None), bool, type(...))):
                found[step.line].identified.add(tuple(_operands(steps, at)))
        elif step.name == "LOAD_CONST":
            constants = step.value if type(step.value) in (tuple, frozenset) else [step.value]
            uses.strings.update([x for x in constants if type(x) is str])
    return dict(found)


def only_called(code: types.CodeType, name: str) -> bool:
    """Whether all that the code does with this name is to call the global that has it."""
    steps = list(_steps(code))
    uses = [at for at, x in enumerate(steps) if type(x.value) is str and x.value == name and x.name != "LOAD_CONST"]
    return bool(uses) and all(steps[at].name == "LOAD_GLOBAL" and _arguments(steps, at) for at in uses)


def _is_array(step: _Step) -> bool:
    return step.name == "LOAD_ATTR" and step.value in _ARRAYS


def names_all(names: set[str]) -> bool:
    """Whether code that loads these names may get at any attribute."""
    return ANY in names or not _WHOLE_OBJECT.isdisjoint(names)


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """The functions and comprehensions that are written inside `code`."""
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield constant
            yield from nested_in(constant)
