"""Settings that an optimizer shares with its rules, and that each rule can override."""

from __future__ import annotations

from typing import Any


class Hyperparameter:
    """A namespace that looks in `parent` for the attributes it lacks."""

    _parent: Hyperparameter | None = None

    def __init__(self, parent: Hyperparameter | None = None) -> None:
        self._parent = parent

    def __getattr__(self, name: str) -> Any:
        if self._parent is None or name.startswith("__"):
            raise AttributeError(f"there is no hyperparameter named {name!r}")
        return getattr(self._parent, name)

    def _nearest(self) -> Hyperparameter:
        """The parent if this overrides nothing. Its attributes are found several times faster."""
        return self if len(self.__dict__) > 1 or self._parent is None else self._parent

    def __repr__(self) -> str:
        return f"Hyperparameter({', '.join(f'{name}={value}' for name, value in sorted(self.get_dict().items()))})"

    @property
    def parent(self) -> Hyperparameter | None:
        return self._parent

    def get_dict(self) -> dict[str, Any]:
        """All values by name, inherited ones included."""
        inherited = {} if self._parent is None else self._parent.get_dict()
        return inherited | {name: value for name, value in vars(self).items() if name != "_parent"}


class HyperparameterProxy:
    """A class attribute that makes `optimizer.name` stand for `optimizer.hyperparam.name`."""

    def __init__(self, attr_name: str) -> None:
        self._name = attr_name
        self.__doc__ = f"Stands for `hyperparam.{attr_name}`."

    def __get__(self, owner: Any, owner_type: type | None = None) -> Any:
        return self if owner is None else getattr(owner.hyperparam, self._name)

    def __set__(self, owner: Any, value: Any) -> None:
        setattr(owner.hyperparam, self._name, value)
