"""Decorators that run a test several times, with its `tearDown` and `setUp` in between."""

import functools
import inspect
import sys
import unittest
from collections.abc import Callable
from typing import Any

__all__ = ["repeat", "repeat_with_success_at_least", "retry"]


def _set_up_again(case: Any, test: Callable[..., Any]) -> None:
    if isinstance(case, unittest.TestCase):
        case.tearDown()
        case.setUp()
        return
    for name in ("teardown_method", "setup_method"):
        if method := getattr(case, name, None):
            method(*[test][: len(inspect.signature(method).parameters)])


def repeat_with_success_at_least(times: int, min_success: int) -> Callable[[Any], Any]:
    """Pass once `min_success` runs have passed, and fail once that cannot happen in `times` runs."""
    if not 0 < min_success <= times:
        raise ValueError(f"repeat_with_success_at_least: expected 0 < min_success <= times, got {min_success}, {times}")

    def decorator(test: Callable[..., Any]) -> Callable[..., None]:
        @functools.wraps(test)
        def repeated(*args: Any, **kwargs: Any) -> None:
            pytest = sys.modules.get("pytest")
            failure = (Exception, pytest.fail.Exception) if pytest else (Exception,)
            passed = 0
            errors: list[BaseException] = []
            while passed < min_success:
                if args and (passed or errors):
                    _set_up_again(args[0], test)
                try:
                    test(*args, **kwargs)
                except unittest.SkipTest:
                    raise
                except failure as error:
                    errors.append(error)
                else:
                    passed += 1
                if len(errors) > times - min_success:
                    summary = f"Failed {len(errors)} times and passed {passed}. The first failure: {errors[0]!r}"
                    raise AssertionError(summary) from errors[0]

        return repeated

    return decorator


def repeat(times: int) -> Callable[[Any], Any]:
    """Pass only if all of `times` runs pass."""
    return repeat_with_success_at_least(times, times)


def retry(times: int) -> Callable[[Any], Any]:
    """Pass if one of up to `times` runs passes."""
    return repeat_with_success_at_least(times, 1)
