"""All the names that a step's lines use, and so what it can read of each object."""

import collections
import contextlib
import functools
import importlib.util
import inspect
import re
import types
from typing import Any, NamedTuple

from dynchain.compiler.guards import purity
from dynchain.compiler.guards.bytecode import ANY, READERS, Names, Uses, names_all, nested_in, uses_by_line
from dynchain.compiler.guards.trace import IDENTIFIES, RANKS, WAITS, Ran, Trace

_FIELD = re.compile(r"\{[\w\[\]]*(\.|$)")
"""One that takes an attribute, or is to be completed while the step runs."""
_TO_A_GRAPH = {"creator", "creator_node"}


class Path(NamedTuple):
    """A global, and then attributes of modules. Code that takes only these of a module can get at no others."""

    scope: dict[str, Any]
    names: tuple[str, ...]
    line: str


class Vocabulary:
    def __init__(self, trace: Trace) -> None:
        self.habits = trace.habits
        self.codes = {id(ran.code): ran.code for ran in trace.functions.values()}
        self.of_anything = Names()
        self._of_instances: dict[type, Names] = collections.defaultdict(Names)
        self._by_class: dict[type, Names] = {}
        self.paths: dict[tuple[Any, ...], Path] = {}
        self.imports: set[str] = set()
        """The modules that its import statements ask for."""
        self.strings: set[str] = set()
        self.taken: set[str] = set()
        self.handled: set[str] = set()
        self.rebound: set[str] = set()
        self.stored: set[str] = set()
        """The attributes that it assigns to, of any object."""
        self.keys_of: dict[str, set[str]] = {}
        self.compares_identities = self.makes_text = self.asks_for_types = False
        self.identifies_values = f"at {trace.habits[IDENTIFIES]}" if IDENTIFIES in trace.habits else None
        """Where it may tell equal values apart."""
        self.reads_values_at = trace.habits.get(WAITS)
        for ran in trace.functions.values():
            for line, uses in uses_by_line(ran.code).items():
                if line in ran.lines:
                    self._add(ran, uses, f"{ran.code.co_filename}:{uses.line}")
        for text in list(self.strings):
            self.note_string(text)
        self.walks_graphs = RANKS in self.habits or not _TO_A_GRAPH.isdisjoint(self.of_anything.loaded)

    def _add(self, ran: Ran, uses: Uses, line: str) -> None:
        self.of_anything.update(uses.of_anything)
        for owner in ran.owners or [type]:
            is_namespace = issubclass(owner, (type, types.ModuleType))
            (self.of_anything if is_namespace else self._of_instances[owner]).update(uses.of_self)
        for names in uses.paths:
            value, length = ran.scope.get(names[0]), 1
            while length < len(names) and isinstance(value, types.ModuleType) and names[length][:2] != "__":
                value, length = member_of(value, names[length]), length + 1
            self.paths.setdefault((id(ran.scope), names[:length]), Path(ran.scope, names[:length], line))
            self.of_anything.loaded.update(names[length:])
        for name in uses.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, ran.scope.get("__package__"))
                self.imports |= {name, name.partition(".")[0]}
        self.strings |= uses.strings
        self.stored |= uses.of_anything.stored | uses.of_self.stored
        self.taken |= uses.taken | {ANY} if "len" in ran.scope else uses.taken
        self.handled |= uses.handled | {ANY for name in READERS & uses.taken if name in ran.scope}
        self.rebound |= uses.rebound | uses.of_anything.stored | uses.of_self.stored
        for name, key in uses.items:
            self.keys_of.setdefault(name, set()).add(key)
        self.compares_identities |= uses.compares_identities
        self.makes_text |= uses.makes_text
        self.asks_for_types |= uses.asks_for_types
        self.reads_values_at = self.reads_values_at or (line if uses.reads_values else None)

    def reflect(self, name: str = ANY) -> None:
        self.of_anything.loaded.add(name)
        self._by_class.clear()

    def alias(self, kind: type, name: str, other: str) -> None:
        """A library takes this attribute of the class's instances to mean that one, of some other object."""
        names = self.names_for(kind)
        for own, of_anything in (names.loaded, self.of_anything.loaded), (names.stored, self.of_anything.stored):
            if name in own and name != other and other not in of_anything:
                of_anything.add(other)
                self._by_class.clear()

    @property
    def reflects(self) -> bool:
        return names_all(self.of_anything.loaded)

    @property
    def may_read_counts(self) -> bool:
        """Of an optimizer's updates. `counts` then finds out whether it does."""
        return self.reflects or "t" in self.of_anything.loaded

    def only_measures(self, name: str) -> bool:
        """Whether the step takes nothing of what has this name but its size, and the items in `keys_of`."""
        return not (name in self.taken or ANY in self.taken or self.reflects)

    def only_looks_into(self, name: str) -> bool:
        return not (name in self.handled or ANY in self.handled or self.reflects)

    def may_rebind(self, name: str) -> bool:
        return not self.rebound.isdisjoint([name, ANY, "cell_contents"]) or self.reflects

    def note_string(self, text: str) -> None:
        """One that the step has in hand may name an attribute, as a field for `format`."""
        if "{" in text and not {"format", "format_map"}.isdisjoint(self.taken) and _FIELD.search(text):
            self.reflect()

    def names_for(self, kind: type) -> Names:
        """The attributes that the step may use of this class, and of its instances and its subclasses' ones."""
        if (names := self._by_class.get(kind)) is None:
            names = self._by_class[kind] = Names()
            for each in (self.of_anything, *[x for owner, x in self._of_instances.items() if kind in owner.__mro__]):
                names.update(each)
        return names

    def made_by_the_step(self) -> set[int]:
        """The ids of the code objects that its own functions may have made functions of."""
        return {id(inner) for code in self.codes.values() for inner in nested_in(code)}


def member_of(module: types.ModuleType, name: str) -> Any:
    """A library's module may supply it on demand. A user's `__getattr__` is traced like any function."""
    return getattr(module, name, None) if purity.is_trusted(module.__name__) else vars(module).get(name)


@functools.lru_cache(4096)
def used_by_library_bases(kind: type) -> frozenset[str]:
    """The attributes that the methods which it inherits from a library may use. Those are not traced."""
    names: set[str] = set()
    for base in kind.__mro__:
        if purity.is_trusted(purity.module_of(base)):
            for name, member in vars(base).items():
                names.add(name)
                names.update(member if name == "_state_names" else ())
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(function, types.FunctionType) and name != "__init__":
                    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
                    names.update([name for each in (code, *nested_in(code)) for name in each.co_names])
    return frozenset(names)
