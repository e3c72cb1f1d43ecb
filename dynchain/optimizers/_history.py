"""What an optimizer remembers of its own past, and how changed hyperparameters get into its file."""

import inspect
import json
import numbers
from typing import Any

import numpy

from dynchain.core.saved_state import is_loading, serialize_optional
from dynchain.core.serializer import undo_on_failure
from dynchain.optimizers._hyperparameter import is_built_in

_LOSS_SCALE = "/loss_scale"


class Counting:
    """Base of what counts updates. The compiler patches it for a while, to see who uses the count."""

    t = 0


class History:
    """One for each `setup`. A compiled step's guards pass it by."""

    __slots__ = ("attributes", "first_gradients", "has_started", "starts")

    def __init__(self, hyperparam: Any) -> None:
        self.starts: dict[str, list[Any]] = {name: [value] for name, value in _plain(hyperparam.get_dict()).items()}
        """Each setting's values at `setup` and at the first update. A single rule's has a path before its name."""
        self.has_started = False
        self.first_gradients = -1
        """The clock's count when the model was last searched for layers that are not registered."""
        self.attributes: frozenset[str] = frozenset()
        """The optimizer's, when they were last checked for misspelt hyperparameters."""

    def start(self, optimizer: Any) -> None:
        self.has_started = True
        for key, value in _settings(optimizer).items():
            if value not in (starts := self.starts.setdefault(key, [])):
                starts.append(value)

    def serialize(self, optimizer: Any, serializer: Any) -> None:
        """Save the settings that have changed. A load restores those that the program has not given a new value."""
        now = _settings(optimizer)
        if is_loading(serializer):
            self._restore(optimizer, now, serializer)
            return
        keys = sorted(now.keys() | self.starts.keys() if self.has_started else self.starts)
        values = {key: (now.get(key), self.starts.get(key, [None])) for key in keys}
        if changed := {key: (value, starts) for key, (value, starts) in values.items() if starts != [value]}:
            # As bytes, since not every format has strings.
            serializer("_hyperparameters", numpy.frombuffer(json.dumps(changed).encode(), numpy.uint8).copy())

    def _restore(self, optimizer: Any, now: dict[str, Any], serializer: Any) -> None:
        if (stored := serialize_optional(serializer, "_hyperparameters", None)) is None:
            return
        try:
            saved = {key: (value, [*starts]) for key, (value, starts) in json.loads(stored.tobytes()).items()}
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"_hyperparameters is damaged: {error}") from None
        restored = {key: entry for key, entry in saved.items() if now.get(key) in entry[1]}
        before = {key: list(values) for key, values in self.starts.items()}, self.has_started

        def undo() -> None:
            _assign(optimizer, {key: now.get(key) for key in restored})
            self.starts, self.has_started = before

        undo_on_failure(serializer, undo)
        if not self.has_started:
            self.start(optimizer)
        self.starts |= {key: starts for key, (_, starts) in restored.items()}
        _assign(optimizer, {key: value for key, (value, _) in restored.items()})


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    values = {
        name: value.item() if isinstance(value, numpy.generic | numpy.ndarray) and value.size == 1 else value
        for name, value in settings.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, numbers.Real | str)}


def _holders(optimizer: Any) -> dict[str, Any]:
    """The Hyperparameters, by what comes before a name in a key."""
    holders = {"": optimizer.hyperparam} | {f"group {i}/": group for i, group in enumerate(optimizer.groups)}
    rules = ((path, param.update_rule) for path, param in optimizer.target.namedparams())
    return holders | {f"{path}/": rule.hyperparam for path, rule in rules if rule is not None}


def _hook_settings(optimizer: Any) -> dict[str, Any]:
    """The built-in hooks, under a key for each argument that they keep."""
    hooks = optimizer._require_setup()
    return {
        f"hook {name}/{argument}": hook
        for name, hook in (hooks.pre | hooks.post).items()
        if is_built_in(type(hook))
        for argument in inspect.signature(type(hook)).parameters
        if argument in vars(hook)
    }


def _settings(optimizer: Any) -> dict[str, Any]:
    settings = {
        prefix + name: value
        for prefix, holder in _holders(optimizer).items()
        for name, value in (vars(holder) if prefix else holder.get_dict()).items()
    }
    settings |= {key: getattr(hook, key.rpartition("/")[2]) for key, hook in _hook_settings(optimizer).items()}
    settings[_LOSS_SCALE] = optimizer._loss_scale if optimizer._loss_scale_growth is None else "dynamic"
    return _plain(settings)


def _assign(optimizer: Any, values: dict[str, Any]) -> None:
    holders, hooks = _holders(optimizer), _hook_settings(optimizer)
    for key, value in values.items():
        name = key.rpartition("/")[2]
        if key == _LOSS_SCALE:
            if value == "dynamic":
                optimizer.loss_scaling()
            else:
                optimizer._loss_scale, optimizer._loss_scale_growth = value, None
        elif key in hooks:
            if value is not None:  # Otherwise the saved run had removed the hook.
                setattr(hooks[key], name, value)
        elif (holder := holders.get(key.removesuffix(name))) is not None:
            if value is None and holder is not optimizer.hyperparam:
                vars(holder).pop(name, None)
            else:
                vars(holder)[name] = value
