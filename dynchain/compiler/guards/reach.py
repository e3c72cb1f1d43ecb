"""The walk over everything that a step can reach. It raises `NotReplayable` at whatever it cannot account for."""

import abc
import builtins
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu
from dynchain.backends.devices import is_array
from dynchain.compiler.guards import identities, opaque, purity, relevance
from dynchain.compiler.guards.bytecode import names_all
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.slots import MISSING, Attributes, Members, Place, Slot, fact, read, shape_of, strides_of
from dynchain.compiler.guards.trace import GRADIENTS, NUMPY_AS_XP
from dynchain.compiler.guards.vocabulary import Path, Vocabulary, member_of, used_by_library_bases
from dynchain.compiler.guards.walk import Walk
from dynchain.compiler.trees import OWN_ATTRIBUTES, PLAIN_TYPES, has_creator
from dynchain.compiler.user_code import is_standard
from dynchain.core.function_node import FunctionNode
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.core.reporter import Reporter, current_reporter_or_none, get_current_reporter
from dynchain.core.variable import Variable
from dynchain.optimizers import Hyperparameter, HyperparameterProxy, Optimizer, UpdateRule

_OF_STAND_INS = {"__index__", "SupportsIndex", "__array_ufunc__"}
_LIBRARYS_OWN = OWN_ATTRIBUTES | {x for x in vars(Parameter) if x[0] == "_"} | {"update_rule", "initializer"}
"""The attributes that dynchain itself gives to Variables and Parameters."""
_OF_SCALING = {"is_safe_to_update", "_loss_scale", "_overflowed"}
_OF_EVERY_MODULE = {"__builtins__", "__loader__", "__spec__"}
_SLOTS_IN_C = (types.MethodWrapperType, types.WrapperDescriptorType, types.MethodDescriptorType)
_IN_EVERY_STEP = (Variable, Parameter, FunctionNode)


def _is_a_finalizer(reference: Any) -> bool:
    return type(reference) is weakref.ref and type(reference.__callback__) is weakref.finalize


def _of_the_reporter(words: Vocabulary) -> set[str]:
    """The attributes that the step may use of it. No guard reaches it, and an Evaluator has a new one each time."""
    reporter, used = current_reporter_or_none(), words.of_anything
    names = set() if reporter is None else set(dir(reporter)) - set(dir(Reporter))
    return names if words.reflects else names & (used.loaded | used.stored)


class Reach(Walk):
    """Follows the step's names through modules, functions, classes, Variables and objects."""

    def __init__(
        self, roots: Iterable[tuple[str, Any]], words: Vocabulary, moving: Container[Place] = (), on_host: bool = False
    ) -> None:
        super().__init__(words, moving, on_host)
        self._alike: set[frozenset[str]] = set()
        known, used = None, words.of_anything
        # The walk may come upon `getattr` under another name.
        while known != (known := (len(used.loaded), len(used.stored), len(self._alike), words.identifies_values)):
            try:
                self._walk(roots)
            except Exception as error:  # An object may answer anything to a question about itself.
                raise NotReplayable(f"something that it reaches cannot be inspected ({error!r:.200})") from None
        of_arrays = purity.WHERE_AN_ARRAY_LIES - words.stored - words.strings - self._keys()
        if names := (purity.IMPURE_ATTRIBUTES | of_arrays) & words.of_anything.loaded - self._users_attributes:
            raise NotReplayable(purity.complaint(None, f"the attribute {min(names)}"))
        if id(get_current_reporter) in self.seen and (names := _of_the_reporter(words)):
            raise NotReplayable(purity.complaint(None, f"the current reporter's {min(names)}"))
        for key in words.codes.keys() - self._functions - words.made_by_the_step():
            code = words.codes[key]
            raise NotReplayable(f"no guard reaches {code.co_qualname} at {code.co_filename}:{code.co_firstlineno}")
        self.leave_to_other_threads()
        self.handed_on = {key: x for key, x in self.handed_on.items() if key not in self._librarys_books}
        self.facts += identities.facts_of(self.slots) if words.identifies_values else []
        self.sees_stand_ins = words.asks_for_types or not _OF_STAND_INS.isdisjoint(words.taken)
        """Whether the step could tell a changing number, or a NumPy argument, from what stands for it."""

    def _walk(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.start(roots)
        self._functions: set[int] = set()
        self._shapes_of_state_matter = not {"state", "_state"}.isdisjoint(self.words.taken)
        self._namespaces: dict[frozenset[str], dict[str, Any]] = {}
        self._users_attributes: set[str] = set()
        self._librarys_classes: list[type] = []
        self._librarys_books: set[int] = set()
        """The ids of what links and optimizers keep for themselves, and no other thread has any business with."""
        self._of_parameters: list[dict[str, Any]] = []
        self.pending += [(kind, kind.__name__, -1) for kind in _IN_EVERY_STEP]
        self.watch(sys.modules, sorted(self.words.imports), "{}{}", "", -1)
        if not {"xp", "get_array_module"}.isdisjoint(self._mentioned()) and not self._on_host:
            self.pending += [(sys.modules[name], "xp", -1) for name in ("cupy", "numpy") if name in sys.modules][:1]
        if NUMPY_AS_XP in self.words.habits:
            self.pending.append((sys.modules["numpy"], "xp", -1))
        self._finish()
        for path in self.words.paths.values():
            self.line = f" at {path.line}"
            self._follow(path)
            self._finish()
        self.allow_no_new_names(self._of_parameters, _LIBRARYS_OWN, "a parameter", -1)
        self.pin_members(self._librarys_classes, "one of dynchain's classes")

    def _keys(self) -> set[str]:
        """A configuration may give its items as attributes."""
        return {slot.key for slot in self.slots if type(slot.key) is str and slot.value is not MISSING}

    def _mentioned(self) -> Iterator[str]:
        yield from self.words.names_for(object).loaded
        yield from [path.names[-1] for path in self.words.paths.values()]

    def _finish(self) -> None:
        while self.pending:
            self._visit(*self.pending.popleft())

    def _follow(self, path: Path) -> None:
        container, label = path.scope, ""
        if self._on_host and path.names[0] == "xp":
            return
        if path.names[0] not in container and hasattr(builtins, path.names[0]):
            self.slots.append(Slot(container, path.names[0], MISSING, path.names[0]))
            container = vars(builtins)
        for name in path.names[:-1]:
            module = read(container, name)
            if isinstance(module, types.ModuleType):
                self.slots.append(Slot(container, name, module, label := f"{label}.{name}".lstrip(".")))
                container = self._namespace(module, path.names[label.count(".") + 1], label)
        self.watch(container, path.names[-1:], ".".join(path.names), "", -1, "")

    def _namespace(self, module: types.ModuleType, name: str, path: str) -> Any:
        if name in vars(module):
            return vars(module)
        if purity.is_trusted(module.__name__):
            if (member := member_of(module, name)) is not None:
                self.pending.append((member, f"{path}.{name}", -1))
        elif "__getattr__" in vars(module):
            self.watch(vars(module), ["__getattr__"], "{}.{}", path, -1)
        return vars(module)

    def _visit(self, value: Any, path: str, parent: int) -> None:
        kind = type(value)
        if kind in PLAIN_TYPES or value is MISSING:
            return
        self.note_visit(value, parent)
        if parent < 0 or self.slots[parent].value is not value:
            self.outside_slots.add(id(value))
        if kind is tuple:
            self.visit_items(value, path, parent)
        elif issubclass(kind, Variable) and not issubclass(kind, Parameter):
            self.variables.append(Slot(None, None, value, path, parent))
            self._visit_variable(value, path, parent)  # Not marked as seen: the step may replace this path to it alone.
        elif is_array(value) and (self._on_host or on_gpu(value)):
            self.gpu_arrays.append(Slot(None, None, value, path, parent))
            self._pin_layout(value, path, parent)
        elif id(value) not in self.seen:
            self.seen[id(value)] = value
            if purity.tells_identity(value):
                self.words.compares_identities = True
                self.words.identifies_values = self.words.identifies_values or f"with {path}"
            if kind in _SLOTS_IN_C and (value.__name__ == "__init__" or names_all({value.__name__})):
                self.words.reflect(value.__name__)
            if purity.reflects(value):
                self.words.reflect()
                if isinstance(value, operator.attrgetter | operator.methodcaller):
                    self.visit_items(gc.get_referents(value), path, parent)
            elif issubclass(kind, Parameter):
                self._pin_class(value, path, parent)
                self._visit_variable(value, path, parent)
            elif kind is types.FunctionType:
                self._visit_function(value, path, parent)
            elif issubclass(kind, type):
                self._visit_class(value, path, parent)
            elif issubclass(kind, types.ModuleType):
                self._visit_module(value, path, parent)
            elif not opaque.visit(self, value, path, parent):
                self._visit_object(value, path, parent)

    def _pin_layout(self, array: Any, path: str, parent: int) -> None:
        """CuPy lets only `shape` be assigned to. That changes the strides, unless the array is empty."""
        if "._state[" in path and not (self._shapes_of_state_matter or self.words.reflects):
            return
        restore = functools.partial(setattr, array, "shape", array.shape)
        self.facts.append(fact(strides_of if array.size else shape_of, array, f"the shape of {path}", parent, restore))

    def _visit_variable(self, variable: Variable, path: str, parent: int) -> None:
        if has_creator(variable):
            raise NotReplayable(f"{path} has a graph from before the step (unchain it first)")
        attributes, names = vars(variable), self.words.names_for(type(variable))
        found = attributes if names_all(names.loaded) else attributes.keys() & (names.loaded | names.stored)
        own = [name for name in sorted(found) if name not in _LIBRARYS_OWN or name == "initializer"]
        own += ["_name"] * ("name" in names.loaded or "name" in names.stored)
        self.watch(attributes, ["_requires_grad", *own], "{}.{}", path, parent)
        if isinstance(variable, Parameter) and _LIBRARYS_OWN.issuperset(attributes):
            self._of_parameters.append(attributes)
        else:
            self.allow_no_new_names([attributes], _LIBRARYS_OWN.union(attributes), path, parent)
        self.slots.append(Slot(attributes, "_data", variable._data, f"{path}.array", parent))
        self.watch(variable._data, (0,), "{}.array", path, parent)
        if type(variable) not in (Variable, Parameter):
            self.pending.append((type(variable), type(variable).__name__, parent))
        if GRADIENTS in self.words.habits or "update_rule" in names.loaded:
            self.watch(Attributes(variable), ["_grad_var"], "{}.grad", path, parent)
            self.watch(attributes, ["update_rule"] * isinstance(variable, Parameter), "{}.{}", path, parent)
            books = ("_loss_scale", "_last_update")
            self.unguarded += [Slot(attributes, name, read(attributes, name), path) for name in books]

    def _visit_function(self, function: types.FunctionType, path: str, parent: int) -> None:
        code, module = function.__code__, function.__globals__.get("__name__")
        cells = zip(code.co_freevars, function.__closure__ or ())
        if purity.is_trusted(module):
            self.watch_named(function, path, parent)
        if is_traced := id(code) in self.words.codes:
            self._functions.add(id(code))
            self.watch(Attributes(function), ("__code__", "__defaults__", "__kwdefaults__"), "{}.{}", path, parent)
        elif purity.is_trusted(module):
            if not purity.is_pure(module, code.co_name):
                self.refuse(module, path)
            defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
            self.slots += [Slot(Attributes(function), x, getattr(function, x), f"{path}.{x}", parent) for x in defaults]
            # A decorator's wrapper may be a library's, and still lead to the user's function.
            wrapped: Any = getattr(function, "__wrapped__", None)
            if purity.is_trusted(getattr(wrapped, "__globals__", {}).get("__name__")):
                return
            if "memo" in code.co_freevars and hasattr(wrapped, "__code__"):
                self.once_only.add(id(wrapped.__code__))
        elif module is not None and is_standard(module) and "." not in code.co_qualname:
            self.refuse(module, path)  # A library may have called it, unseen.
        else:
            cells = zip((), ())
        for name, cell in cells:
            self.watch(Attributes(cell), ("cell_contents",), "{}", name, parent, name if is_traced else None)
        self.watch(Attributes(function), relevance.labels(function, self.words), "{}.{}", path, parent)
        if not purity.is_trusted(module):
            self._visit_attributes(function, vars(function), path, parent)

    def _visit_module(self, module: types.ModuleType, path: str, parent: int) -> None:
        """One that the step has in hand, and may take any of its names from."""
        names = self.words.of_anything
        wanted = names.loaded | names.stored
        # dynchain's functions are traced or trusted when they run, and `xp` is nobody's way to a file.
        if self.words.reflects and module.__name__.partition(".")[0] != "dynchain" and not path.endswith("xp"):
            wanted = wanted | {name for name in vars(module) if name[0] != "_" and name.isidentifier()}
        if self._on_host and module.__name__ == "numpy" and path.endswith("xp"):
            return
        is_trusted = purity.is_trusted(module.__name__)
        found = [name for name in sorted(wanted) if name in vars(module) and name not in _OF_EVERY_MODULE]
        self.watch(vars(module), found, "{}.{}", path, parent)
        if not is_trusted:
            self.pin_names(vars(module), path, parent)
        if not is_trusted or module.__name__.startswith("dynchain") or module.__name__ == "numpy":
            for name in sorted(wanted - vars(module).keys()):
                if module.__name__ != "numpy" or name == "random":
                    self._namespace(module, name, path)
        if is_trusted:  # A library adds names of its own as it goes.
            missing = frozenset(wanted - vars(module).keys())
            self.facts.append(fact(vars(module).keys().isdisjoint, missing, f"the attributes of {path}", parent))

    def _visit_class(self, kind: type, path: str, parent: int) -> None:
        module, members = purity.module_of(kind), vars(kind)
        is_trusted = purity.is_trusted_class(kind)
        if (is_trusted or not purity.is_written_in_python(kind)) and not purity.is_pure(module, kind.__name__):
            self.refuse(module, path)
        if is_trusted and (not (module or "").startswith("dynchain") or (module or "").startswith(opaque.SEALED)):
            return
        self._users_attributes.update(() if is_trusted else members)
        for name, member in members.items():
            if isinstance(member, HyperparameterProxy):
                self.words.alias(kind, name, member._name)
        self.watch(Members(kind), relevance.members(kind, self.words), "{}.{}", path, parent)
        if is_trusted:
            self._librarys_classes.append(kind)
        else:
            self.pin_names(members, path, parent, Members(kind))
            self.watch(Attributes(kind), ["__bases__", *relevance.labels(kind, self.words)], "{}.{}", path, parent)
            if isinstance(kind, abc.ABCMeta) and not {"isinstance", "issubclass"}.isdisjoint(self.words.taken):
                self.facts.append(fact(operator.call, abc.get_cache_token, "the registry of abstract classes", parent))
            self.pending.append((type(kind), path, parent))
        self.pending += [(base, base.__name__, parent) for base in kind.__bases__]

    def _visit_object(self, value: Any, path: str, parent: int) -> None:
        kind: Any = type(value)
        if not purity.is_written_in_python(kind) and kind not in (types.SimpleNamespace, threading.local):
            if kind is not types.MethodType:  # It shows its function's.
                self.watch_named(value, path, parent)
            return
        self.pending.append((kind, kind.__name__, parent))
        names, is_users = self.words.names_for(kind), not purity.is_trusted(purity.module_of(kind))
        if (is_users and hasattr(kind, "__del__")) or any(map(_is_a_finalizer, weakref.getweakrefs(value))):
            raise NotReplayable(f"it reaches {path}, whose finalizer a recording would put off")
        if isinstance(value, threading.local):  # Each thread sees attributes of its own.
            wanted = names.loaded | names.stored | (vars(value).keys() if names_all(names.loaded) else set())
            self.watch(Attributes(value), sorted(wanted - set(dir(kind))), "{}.{}", path, parent)
            self.facts.append(fact(lambda local: len(vars(local)), value, f"the attributes of {path}", parent))
            return
        self.watch(Attributes(value), relevance.cells(kind, self.words), "{}.{}", path, parent)
        if is_users or not (kind is Hyperparameter or path.endswith("._hooks")):
            self._pin_class(value, path, parent)
        if kind.__dictoffset__ and isinstance(attributes := object.__getattribute__(value, "__dict__"), dict):
            if (is_users or isinstance(value, Link)) and kind.__getattribute__ is object.__getattribute__:
                self.slots.append(Slot(Attributes(value), "__dict__", attributes, f"the attributes of {path}", parent))
            if attributes is not value:
                self._visit_attributes(value, attributes, path, parent)

    def _pin_class(self, value: Any, path: str, parent: int) -> None:
        restore = functools.partial(object.__setattr__, value, "__class__", type(value))
        self.facts.append(fact(type, value, f"the class of {path}", parent, restore))

    def _is_used_whole(self, kind: type, namespace: dict[str, Any]) -> bool:
        """Its `repr`, `==` and `__init__` are written in C. It can equal only another with the same names."""
        if self._namespaces.setdefault(names := frozenset(namespace), namespace) is not namespace:
            self._alike.add(names)
        return self.words.makes_text or names in self._alike or "__init__" in self.words.names_for(kind).loaded

    def _visit_attributes(self, value: Any, attributes: dict[str, Any], path: str, parent: int) -> None:
        names = self.words.names_for(type(value))
        if type(attributes) is not dict:
            self.pending.append((attributes, path, parent))
            return
        loaded = relevance.attributes(value, attributes, self.words)
        if isinstance(value, types.SimpleNamespace) and self._is_used_whole(type(value), attributes):
            loaded = list(attributes)
        if isinstance(value, Optimizer) and attributes.get("_loss_scale_growth") and _OF_SCALING & names.loaded:
            raise NotReplayable(f"it reads the dynamic loss scale of {path}, which is known only after the step")
        self._shapes_of_state_matter |= isinstance(value, UpdateRule) and not type(value).is_elementwise
        self.sets_rates |= isinstance(value, Hyperparameter) and relevance.may_be_set(attributes, self.words)
        if not (path.endswith("._hooks") and purity.is_trusted_class(type(value))):
            self.count_entries(attributes, path, parent)
        kind: type = type(value)
        of_library = used_by_library_bases(kind)
        books = loaded if path.endswith("._hooks") else [x for x in loaded if x[0] == "_" and x in of_library]
        self._librarys_books.update([id(attributes.get(name)) for name in books])
        private = set(relevance.read_by_name_alone(value, loaded, self.words))
        for name in loaded:
            self.watch(attributes, [name], "{}.{}", path, parent, "" if name in private else None)
        self.read_only.update([(id(attributes), name) for name in relevance.read_only(value, loaded, self.words)])
        if not purity.is_trusted(purity.module_of(type(value))):
            self._users_attributes.update(attributes)
        others = [
            Slot(attributes, x, attributes[x], f"{path}.{x}", parent, False) for x in attributes.keys() - set(loaded)
        ]
        self.slots += [slot for slot in others if slot.key in names.stored]
        others = [slot for slot in others if slot.key not in names.stored]
        if isinstance(value, (Optimizer, UpdateRule)):
            self.unguarded += others
        elif others and not isinstance(value, Hyperparameter):
            # With the count, this shows that no attribute has come in the place of another.
            rest = frozenset([slot.key for slot in others])
            self.facts.append(fact(attributes.keys().__ge__, rest, f"the attributes of {path}", parent))
