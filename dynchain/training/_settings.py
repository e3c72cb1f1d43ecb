"""Links' fractional settings, such as a dropout ratio, and optimizers' hooks, where a run has changed them."""

import functools
import warnings
import zlib
from typing import Any

import numpy

from dynchain.backends.devices import CPU, get_device_from_array, is_array
from dynchain.core.saved_state import is_loading, serialize_json
from dynchain.core.serializer import undo_on_failure

_KEY, _UNSAVED_KEY = "_settings", "_unsaved"
_SAMPLED = 4096
_FRACTIONS = (float, numpy.floating)
_NUMBERS = (int, numpy.integer, *_FRACTIONS)


def _attributes(optimizers: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """The links' public attributes that are not persistent."""
    return {
        f"{name}{path}:{attribute}": (link, attribute)
        for name, optimizer in optimizers.items()
        for path, link in optimizer.target.namedlinks()
        for attribute in vars(link)
        if not attribute.startswith("_") and attribute not in link._persistent
    }


def _numbers(optimizers: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    return {key: place for key, place in _attributes(optimizers).items() if isinstance(getattr(*place), _NUMBERS)}


def _unsaved(optimizers: dict[str, Any]) -> dict[str, int]:
    """Each count and flag, and a checksum of some elements of each array."""
    found = {}
    for key, place in _attributes(optimizers).items():
        if isinstance(value := getattr(*place), int | numpy.integer):
            found[key] = int(value)
        elif is_array(value) and not value.dtype.hasobject:
            with get_device_from_array(value).create_context():
                found[key] = zlib.crc32(CPU.send(value.ravel()[:: (value.size // _SAMPLED) | 1]).tobytes())
    return found


def _parts(optimizers: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Each hook, with the dict that holds it and its name there; and each group, with None."""
    parts: dict[str, tuple[Any, str]] = {}
    for name, optimizer in optimizers.items():
        rules = {f"{path} in ": param.update_rule for path, param in optimizer.target.namedparams()}
        for place, owner in ({"": optimizer} | rules).items():
            hooks = getattr(owner, "_hooks", None)
            for held in () if hooks is None else (hooks.pre, hooks.post):
                parts |= {f"the hook {hook} of {place}the optimizer {name}": (held, hook) for hook in held}
        parts |= {
            f"group {i} of the optimizer {name}": (None, "") for i in range(len(getattr(optimizer, "groups", ())))
        }
    return parts


def _refill(held: dict[str, Any], contents: dict[str, Any]) -> None:
    held.clear()
    held.update(contents)


class Settings:
    def __init__(self) -> None:
        self._starts: dict[str, Any] = {}
        self._first_parts: set[str] | None = None
        self._first_unsaved: dict[str, int] = {}

    def start(self, optimizers: dict[str, Any]) -> None:
        self._starts = {key: getattr(*place) for key, place in _numbers(optimizers).items()} | self._starts
        self._first_unsaved = _unsaved(optimizers)
        if self._first_parts is None:
            self._first_parts = set(_parts(optimizers))

    def serialize(self, serializer: Any, optimizers: dict[str, Any]) -> None:
        """A load repeats a change only where the program starts as the saved run did."""
        numbers, parts = _numbers(optimizers), _parts(optimizers)
        if is_loading(serializer):
            self._load(serializer, numbers, parts)
        elif self._first_parts is not None:
            now = {key: getattr(*numbers[key]) for key in self._starts if key in numbers}
            # A count or a flag may describe state that is not saved, and so must start afresh with that.
            pairs = {key: [self._starts[key], x] for key, x in now.items() if x != self._starts[key]}
            changes = {
                "numbers": {key: pair for key, pair in pairs.items() if any(isinstance(x, _FRACTIONS) for x in pair)},
                "removed": sorted(self._first_parts - parts.keys()),
                "added": sorted(parts.keys() - self._first_parts),
            }
            if any(changes.values()):
                serialize_json(serializer, _KEY, changes)

    def serialize_unsaved(self, serializer: Any, optimizers: dict[str, Any]) -> None:
        """Note what else the run has changed in its links. A load warns of what they have not restored by now."""
        now, first = _unsaved(optimizers), self._first_unsaved
        if not is_loading(serializer):
            if changed := {key: value for key, value in now.items() if first.get(key, value) != value}:
                serialize_json(serializer, _UNSAVED_KEY, changed)
            return
        saved = serialize_json(serializer, _UNSAVED_KEY, {})
        if lost := [key.replace(":", ".") for key, value in now.items() if saved.get(key, value) != value]:
            some = " and ".join(lost[:3]) + " and more" * (len(lost) > 3)
            message = f"The saved run changed {some} as it went, which a snapshot does not hold."
            warnings.warn(f"{message} If that must outlast a resume, use the link's add_persistent.", stacklevel=2)

    def _load(self, serializer: Any, numbers: dict[str, Any], parts: dict[str, Any]) -> None:
        changes = serialize_json(serializer, _KEY, {})
        for key, (start, value) in changes.get("numbers", {}).items():
            link, attribute = numbers.get(key, (None, ""))
            if link is not None and getattr(link, attribute) == start:
                undo_on_failure(serializer, functools.partial(setattr, link, attribute, start))
                setattr(link, attribute, value)
                self._starts[key] = start
        for key in parts.keys() & changes.get("removed", ()):
            held, name = parts[key]
            if held is not None:
                undo_on_failure(serializer, functools.partial(_refill, held, held.copy()))
                del held[name]
                self._first_parts = self._first_parts or set(parts)
        if missing := [key for key in changes.get("added", ()) if key not in parts]:
            some = " and ".join(missing[:3]) + " and more" * (len(missing) > 3)
            message = f"The saved run added {some} as it went, which a snapshot cannot bring back."
            warnings.warn(f"{message} Add that again before you load.", stacklevel=2)
