"""Which attributes of an object or a class can matter to a step. A counter that it never names is no reason to stop."""

import functools
import types
from typing import Any

from dynchain.compiler.guards import purity
from dynchain.compiler.guards.bytecode import ANY, Names, names_all
from dynchain.compiler.guards.counts import COPYING_ALL
from dynchain.compiler.guards.trace import COUNTS, ITEMS
from dynchain.compiler.guards.vocabulary import Vocabulary, used_by_library_bases
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.optimizers import Hyperparameter, Optimizer, UpdateRule

_MIXINS = ("abc", "typing", "collections.abc", "contextlib")
_OF_CLASSES = ("__name__", "__qualname__", "__doc__")
_OF_FUNCTIONS = (*_OF_CLASSES, "__module__", "__annotations__", "__code__", "__defaults__", "__kwdefaults__")


def attributes(value: Any, present: dict[str, Any], words: Vocabulary) -> list[str]:
    """Those of an instance's that the step may read."""
    kind: type = type(value)
    names = words.names_for(kind)
    named, is_open = names.loaded, names_all(names.loaded)
    # A replay reads hyperparameters anew and advances `t` itself, so they matter only if the step uses them.
    if isinstance(value, Hyperparameter):
        used = _of_optimizers(words)
        named = named | used.loaded | used.stored
        is_open |= COUNTS in words.habits or "get_dict" in named or names_all(named)
        return [name for name in present if is_open or name in named or name == "_parent"]
    if isinstance(value, (Optimizer, UpdateRule)):
        is_noted = words.may_read_counts and COPYING_ALL.isdisjoint(named)
        named = named - {"t"} if is_noted else named
        counts = COUNTS in words.habits or (is_open and not is_noted)
        books = {"_prepared_for", "_joined_late", *["epoch"] * (not is_open), *["t"] * (not counts)}
        if getattr(value, "_loss_scale_growth", None) is not None:
            books |= {"_loss_scale", "_overflowed", "_ever_overflowed"}
        return [name for name in present if name in named or name in names.stored or name not in books]
    if isinstance(value, Link):
        is_open |= ITEMS in words.habits
        named = named | used_by_library_bases(kind) | present.get("_persistent", set())
        return [name for name, x in present.items() if is_open or name in named or isinstance(x, Link | Parameter)]
    return [name for name in present if is_open or name in named or _has_library_state(kind)]


def read_by_name_alone(value: Any, loaded: list[str], words: Vocabulary) -> list[str]:
    """Those that no library reads, and that the step cannot get at without naming them."""
    kind: type = type(value)
    if names_all(words.names_for(kind).loaded) or isinstance(value, types.SimpleNamespace):
        return []
    if isinstance(value, Link) and ITEMS not in words.habits:
        return [x for x in loaded if x not in used_by_library_bases(kind) and x not in value._persistent]
    return [] if _has_library_state(kind) else loaded


def read_only(value: Any, loaded: list[str], words: Vocabulary) -> list[str]:
    kind: type = type(value)
    names = words.names_for(kind)
    is_open = names_all(names.loaded) or _has_library_state(kind) or isinstance(value, types.FunctionType)
    is_open |= isinstance(value, types.SimpleNamespace) and "__init__" in names.loaded
    return [] if is_open else [name for name in loaded if name not in names.stored]


def _of_optimizers(words: Vocabulary) -> Names:
    names = Names()
    names.update(words.names_for(Optimizer))
    names.update(words.names_for(UpdateRule))
    return names


def may_be_set(hyperparameters: dict[str, Any], words: Vocabulary) -> bool:
    return not _of_optimizers(words).stored.isdisjoint([*hyperparameters, ANY])


def labels(owner: Any, words: Vocabulary) -> list[str]:
    """What a function or a class has outside its `__dict__`."""
    names, present = words.of_anything, _OF_FUNCTIONS if type(owner) is types.FunctionType else _OF_CLASSES
    return [name for name in present if name in names.loaded or name in names.stored]


def cells(kind: type, words: Vocabulary) -> list[str]:
    """Those of an instance's `__slots__`."""
    names, bases = words.names_for(kind), filter(purity.is_written_in_python, kind.__mro__)
    found = {name for base in bases for name, x in vars(base).items() if type(x) is types.MemberDescriptorType}
    is_ours = (purity.module_of(kind) or "").startswith("dynchain")
    is_open = names_all(names.loaded) or (_has_library_state(kind) and not is_ours)
    return sorted(found if is_open else found & (names.loaded | names.stored))


def members(kind: type, words: Vocabulary) -> list[str]:
    """Those of a class's own."""
    names, is_trusted = words.names_for(kind), purity.is_trusted_class(kind)
    named, inherited = names.loaded | names.stored, used_by_library_bases(kind)

    def matters(name: str, member: Any) -> bool:
        if type(member) is types.FunctionType:
            has_run = id(member.__code__) in words.codes
            if has_run or is_trusted:
                return has_run or name in named or name in ("forward", "__call__")
        if is_trusted:
            is_data = not (name[0] == "_" or callable(member) or hasattr(type(member), "__get__"))
            return is_data and name in named
        if name[:2] == "__" and not (name in named and type(member) is not types.GetSetDescriptorType):
            return callable(member) or isinstance(member, staticmethod | classmethod)
        is_setting = type(member) in (str, bool)  # As the `timing` of a hook is, which only a library reads.
        return name != "_abc_impl" and (name in named or name in inherited or is_setting or names_all(names.loaded))

    return [name for name, member in vars(kind).items() if matters(name, member)]


@functools.lru_cache(4096)
def _has_library_state(kind: type) -> bool:
    """Whether code that is not traced may read anything of its instances."""
    modules = [purity.module_of(base) for base in kind.__mro__ if purity.is_written_in_python(base)]
    return any(purity.is_trusted(module) and module not in _MIXINS for module in modules)
