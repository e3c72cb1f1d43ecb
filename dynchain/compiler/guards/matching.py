"""Generated code for what runs at every replay. Straight code is several times faster than any loop."""

import functools
import keyword
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.compiler.guards.slots import MISSING, Attributes, Fact, Members, Slot, strides_of
from dynchain.compiler.trees import (
    OWN_ATTRIBUTES,
    PLAIN_TYPES,
    Constant,
    Hole,
    Tensor,
    array_of,
    has_creator,
    same,
)
from dynchain.core.variable import Variable

_compiled = functools.lru_cache(16)(functools.partial(compile, filename="<guards>", mode="exec"))
"""The recordings of one step for many shapes have the same text."""


class Source:
    """The body of a function that gives None as soon as a test fails."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.leaves: list[str] = []
        self.holes: list[str] = []
        self.containers: list[str] = []
        self._scope: dict[str, Any] = {"__name__": __name__}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        if value is None or type(value) is bool:
            return repr(value)
        if (name := self._names.get(id(value))) is None:
            self._scope[name := self._names.setdefault(id(value), f"v{len(self._names)}")] = value
        return name

    def local(self, expression: str) -> str:
        self.lines.append(f"x{len(self.lines)} = {expression}")
        return f"x{len(self.lines) - 1}"

    def require(self, test: str) -> None:
        self.lines.append(f"if not ({test}): return")

    def require_same(self, expression: str, value: Any) -> None:
        name = self.name(value)
        is_unique = value is None or type(value) is bool or type(value) not in (*PLAIN_TYPES, tuple, slice, _METHOD)
        self.require(f"{expression} is {name}" + f" or {self.name(same)}({expression}, {name})" * (not is_unique))

    def read(self, slot: Slot) -> str:
        container, key = slot.container, slot.key
        if type(container) is Attributes and key.isidentifier() and not keyword.iskeyword(key):
            return f"{self.name(container.owner)}.{key}"
        container = container.members if type(container) is Members else container
        return f"{self.name(container)}[{repr(key) if type(key) in (str, int) else self.name(key)}]"

    def require_unchanged(self, slot: Slot) -> None:
        if slot.value is not MISSING:
            self.require_same(self.read(slot), slot.value)
        elif type(slot.container) is dict:
            self.require(f"{slot.key!r} not in {self.name(slot.container)}")
        else:
            self.require(f"{self.name(slot.current)}() is {self.name(MISSING)}")

    def require_fact(self, fact: Fact) -> None:
        measure, subject, value = fact.measure, self.name(fact.subject), self.name(fact.value)
        if measure in (tuple, len) and not fact.value:
            self.require(f"not {subject}")
        elif measure is strides_of:
            self.require(f"{subject}.strides == {value}")
        elif measure is type:
            self.require(f"type({subject}) is {value}")
        elif measure is len:
            self.require(f"len({subject}) == {fact.value}")
        else:
            self.require(f"{self.name(measure)}({subject}) == {value}")

    def match(self, expression: str, description: Any, examples: Iterator[Any]) -> None:
        """Test that `flatten` would give this description. `examples` are the leaves that it gave with it."""
        if type(description) is Constant:
            self.require_same(expression, description.value)
            return
        x = self.local(expression)
        if type(description) is Tensor:
            self._match_tensor(x, description, type(array_of(next(examples))))
        elif type(description) is Hole:
            self.holes.append(x)
            self.require(f"type({x}) is {self.name(description.kind)}")
            if description.shape is not None:
                self.require(
                    f"{x}.shape == {self.name(description.shape)} and {x}.dtype == {self.name(description.dtype)}"
                )
                self.require(f"{x}.flags.fnc == {description.is_fortran}")
        else:
            kind, keys, *parts = description
            self.require(f"type({x}) is {self.name(kind)} and len({x}) == {len(parts)}")
            self.containers += [f"id({x})"] * (not issubclass(kind, tuple))
            if keys:
                names = self.local(f"tuple({x})")
                for i, key in enumerate(keys):
                    self.require_same(f"{names}[{i}]", key.value)
            for i, part in enumerate(parts):
                self.match(f"{x}[{self.name(keys[i].value) if keys else i}]", part, examples)

    def require_plain_variable(self, x: str) -> None:
        """Of no subclass, and with no attribute of the user's."""
        self.require(f"type({x}) is {self.name(Variable)} and {self.name(OWN_ATTRIBUTES.issuperset)}({x}.__dict__)")

    def _match_tensor(self, x: str, tensor: Tensor, kind: type) -> None:
        self.leaves.append(x)
        name = self.name
        if (flags := tensor.flags) is not None:
            self.require_plain_variable(x)
            self.require(f"{x}._requires_grad == {flags.requires_grad} and {x}._name == {name(flags.name)}")
            self.require(
                f"{x}._grad_var is {'not ' * flags.has_gradient}None and {x}.__dict__.get('_outdated_by') is None"
            )
            has_one = f"{name(has_creator)}({x})"
            self.require(has_one if flags.has_creator else f"{x}._node is None or not {has_one}")
            x = self.local(f"{x}._data[0]")
        self.require(f"type({x}) is {name(kind)} and {x}.shape == {name(tensor.shape)}")
        self.require(f"{x}.strides == {name(tensor.strides)} and {x}.dtype == {name(tensor.dtype)}")
        if tensor.device is not None:
            self.require(f"{x}.data.device_id == {tensor.device}")

    def built(self, description: Any, leaves: Iterator[str], constant: Callable[[Any], str]) -> str:
        """The expression that makes what `description` describes."""
        if type(description) is Tensor:
            return next(leaves)
        if type(description) is Constant:
            return constant(description.value)
        kind, keys, *parts = description
        items = [self.built(part, leaves, constant) for part in parts]
        if keys is not None:
            text = f"{{{', '.join(f'{self.name(key.value)}: {item}' for key, item in zip(keys, items))}}}"
        else:
            text = f"[{', '.join(items)}]" if kind is list else f"({''.join(f'{item}, ' for item in items)})"
        return text if kind in (tuple, list, dict) else f"{self.name(getattr(kind, '_make', kind))}({text})"

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        exec(_compiled("\n ".join([f"def run({parameters}):", *self.lines, f"return {result}"])), self._scope)
        return self._scope.pop("run")

    def test(self, parameters: str) -> Callable[..., Any]:
        """A function that gives the leaves and the holes that were matched, and the ids of the lists and dicts."""
        found = [f"[{', '.join(each)}]" for each in (self.leaves, self.holes, self.containers)]
        return self.function(parameters, ", ".join(found))


_METHOD = type(Source().name)
