"""Settings that an optimizer shares with its rules, and that each rule can override."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dynchain.core.variable import Variable

_Value = TypeVar("_Value")

USUAL_NAMES = (
    *("alpha", "amsgrad", "beta1", "beta2", "beta_1", "beta_2", "betas", "decay", "eps", "epsilon", "eta"),
    *("learning_rate", "lr", "momentum", "nesterov", "rho", "weight_decay", "weight_decay_rate"),
)
"""What hyperparameters are called, here and in other libraries."""


def is_built_in(definition: Callable[..., Any]) -> bool:
    return definition.__module__.startswith("dynchain.")


def warn_if_misnamed(owner: str, name: str, declared: Collection[str], stacklevel: int) -> None:
    """`name` has been set, and is not among those `declared`. One that looks like none of them is the user's own."""
    if name in USUAL_NAMES or difflib.get_close_matches(name, declared, 1, 0.8):
        message = f"Setting {name!r} has no effect: the hyperparameters of {owner} are {', '.join(declared)}"
        warnings.warn(message, stacklevel=stacklevel)


def require_setting(owner: str, name: str, value: Any) -> Any:
    """`value`, unless it is a model or its parameters, as another library's optimizers take them."""
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(x, Variable | dict) or hasattr(x, "namedparams") or hasattr(x, "__next__") for x in items):
        raise TypeError(
            f"{owner}: {name} must be a number, got a {type(value).__name__}. An optimizer takes hyperparameters "
            f"alone, and is given its model afterwards: {owner}().setup(model)"
        )
    return value


class Hyperparameter:
    """A namespace that looks in `parent` for the attributes it lacks."""

    _parent: Hyperparameter | None = None

    def __init__(self, parent: Hyperparameter | None = None) -> None:
        self._parent = parent

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if self._parent is None or name.startswith("__"):
            raise AttributeError(f"there is no hyperparameter named {name!r}")
        return getattr(self._parent, name)

    def _nearest(self) -> Hyperparameter:
        """The parent if this overrides nothing. Its attributes are found several times faster."""
        own = self.__dict__
        return self if len(own) > 1 else own.get("_parent") or self

    def __repr__(self) -> str:
        return f"Hyperparameter({', '.join(f'{name}={value}' for name, value in sorted(self.get_dict().items()))})"

    @property
    def parent(self) -> Hyperparameter | None:
        return self._parent

    def get_dict(self) -> dict[str, Any]:
        """All values by name, inherited ones included."""
        inherited = {} if self._parent is None else self._parent.get_dict()
        return inherited | {name: value for name, value in vars(self).items() if name != "_parent"}


class DeclaredHyperparameter(Hyperparameter):
    """Those of a built-in optimizer or rule, which reads no others."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, name):
            warn_if_misnamed("this optimizer", name, self.get_dict(), stacklevel=3)
        self.__dict__[name] = value


def optional_setting(settings: Hyperparameter, name: str, default: Any) -> Any:
    """`getattr`, which takes ten times as long to fail."""
    is_root = type(settings) is DeclaredHyperparameter and (own := settings.__dict__).get("_parent") is None
    return own.get(name, default) if is_root else getattr(settings, name, default)


class HyperparameterProxy(Generic[_Value]):
    """A class attribute that makes `optimizer.name` stand for `optimizer.hyperparam.name`."""

    def __init__(self, attr_name: str) -> None:
        self._name = attr_name
        self.__doc__ = f"Stands for `hyperparam.{attr_name}`."

    def __get__(self, owner: Any, owner_type: type | None = None) -> _Value:
        return self if owner is None else getattr(owner.hyperparam, self._name)  # type: ignore[return-value]

    def __set__(self, owner: Any, value: _Value) -> None:
        setattr(owner.hyperparam, self._name, value)
