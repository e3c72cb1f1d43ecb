"""Decorators for tests that need hardware or time. They work under pytest and under unittest."""

import sys
import unittest
from collections.abc import Callable
from typing import Any

from dynchain.testing._cases import decorate
from dynchain.testing._plugin import skip_reason
from dynchain.utils._optional import require

__all__ = ["chainerx", "check_available", "cudnn", "gpu", "ideep", "multi_gpu", "slow"]


def _pytest_mark(test: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    pytest = sys.modules.get("pytest")
    return decorate(test, getattr(pytest.mark, name).with_args(*args, **kwargs)) if pytest else test


def _skip(test: Any, reason: str | None) -> Any:
    return test if reason is None else decorate(_pytest_mark(test, "skip", reason=reason), unittest.skip(reason))


def _mark(test: Any, name: str, *args: Any) -> Any:
    return _skip(_pytest_mark(test, name, *args), skip_reason(name, *args))


def gpu(f: Any) -> Any:
    """Mark a test or a class as `gpu`, and skip it, with the reason, where no GPU can be used."""
    return _mark(f, "gpu")


def cudnn(f: Any) -> Any:
    """Mark a test or a class as `cudnn` and `gpu`, and skip it, with the reason, where cuDNN cannot be used."""
    return gpu(_mark(f, "cudnn"))


def multi_gpu(gpu_num: int) -> Callable[[Any], Any]:
    """A decorator that marks a test as `multi_gpu` and `gpu`, and skips it with fewer than `gpu_num` GPUs."""
    return lambda f: gpu(_mark(f, "multi_gpu", gpu_num))


def slow(f: Any) -> Any:
    """Mark a test or a class as `slow`, which `pytest -m 'not slow'` leaves out."""
    return _mark(f, "slow")


def chainerx(f: Any) -> Any:
    """Skip a test of ChainerX."""
    return _skip(f, "ChainerX is out of dynchain's scope")


def ideep(f: Any) -> Any:
    """Skip a test of iDeep."""
    return _skip(f, "iDeep is out of dynchain's scope")


def check_available() -> None:
    """Raise an ImportError unless pytest is installed. For markers of your own: the ones here do not need it."""
    require("pytest", "test", "A pytest marker")


def _dummy_callable(test: Any) -> Any:
    """What ChainerCV imports to stand for its own markers when pytest is missing."""
    return test
