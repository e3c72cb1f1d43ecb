"""The interface of what a Trainer calls between steps."""

from collections.abc import Callable
from typing import Any

PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100


class Extension:
    """Base of a Trainer's extensions. `trigger` says when one is called, and a higher `priority` goes first."""

    trigger: Any = (1, "iteration")
    priority = PRIORITY_READER
    name: str | None = None

    @property
    def default_name(self) -> str:
        """The name used when `Trainer.extend` is given none."""
        return type(self).__name__

    def __call__(self, trainer: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define __call__")

    def __getattr__(self, name: str) -> Any:
        if name == "invoke_before_training":
            raise AttributeError("invoke_before_training no longer exists; define `initialize` instead")
        return object.__getattribute__(self, name)

    def initialize(self, trainer: Any) -> None:
        """Called before the loop, also in a resumed run."""

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        """Called when the loop raises, before `finalize`."""

    def finalize(self) -> None:
        """Called after the loop, however it ended."""

    def serialize(self, serializer: Any) -> None:
        """Save or load the extension's state."""


def reject_keywords(operation: str, keywords: dict[str, Any]) -> None:
    if "invoke_before_training" in keywords:
        raise ValueError(f"{operation}: invoke_before_training no longer exists; give an initializer instead")
    if keywords:
        raise TypeError(f"{operation}() got unexpected keyword arguments: {', '.join(keywords)}")


def make_extension(
    trigger: Any = None,
    default_name: str | None = None,
    priority: int | None = None,
    finalizer: Callable[[], Any] | None = None,
    initializer: Callable[[Any], Any] | None = None,
    on_error: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Callable[[Any], Any]:
    """Decorator that gives a function of the trainer the attributes of an `Extension`."""
    reject_keywords("make_extension", kwargs)

    def decorate(function: Any) -> Any:
        function.trigger = Extension.trigger if trigger is None else trigger
        function.default_name = default_name or function.__name__
        function.priority = Extension.priority if priority is None else priority
        function.finalize, function.initialize, function.on_error = finalizer, initializer, on_error
        return function

    return decorate
