"""Reading keyword arguments out of `**kwargs`."""

import sys
from typing import Any

__all__ = ["assert_kwargs_empty", "check_unexpected_kwargs", "parse_kwargs"]


def check_unexpected_kwargs(kwargs: dict[str, Any], **unexpected: str) -> None:
    """Raise a ValueError with the message `unexpected[name]` if `kwargs` has `name`."""
    for name, message in unexpected.items():
        if name in kwargs:
            raise ValueError(message)


def parse_kwargs(kwargs: dict[str, Any], *name_and_values: tuple[str, Any], **unexpected: str) -> tuple:
    """Pop one value for each `(name, default)`. Any keyword left over is an error."""
    values = tuple(kwargs.pop(name, default) for name, default in name_and_values)
    check_unexpected_kwargs(kwargs, **unexpected)
    _refuse(kwargs)
    return values


def assert_kwargs_empty(kwargs: dict[str, Any]) -> None:
    """Raise a TypeError in the caller's name if `kwargs` has anything in it."""
    _refuse(kwargs)


def _refuse(kwargs: dict[str, Any]) -> None:
    if kwargs:
        caller = sys._getframe(2).f_code.co_name
        raise TypeError(f"{caller}() got unexpected keyword argument(s) {', '.join(map(repr, kwargs))}")
