"""Memoised builders of CuPy's kernels, for users' own operations, and a key for dynchain's own caches."""

import functools
from collections.abc import Callable
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import runtime, unavailable_reason

_memos: list[dict[Any, Any]] = []


class QuickKey(tuple):
    """A nested tuple that its owner keeps, and looks plans up by. It is hashed by identity, so a copy plans anew."""

    __slots__ = ()
    __hash__ = object.__hash__


def memoize(for_each_device: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorator that remembers a function's result for each set of arguments, and for each GPU if asked."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        memo: dict[Any, Any] = {}
        _memos.append(memo)

        @functools.wraps(function)
        def remembered(*args: Any, **kwargs: Any) -> Any:
            device = runtime.device_id() if for_each_device and unavailable_reason() is None else -1
            key = device, args, frozenset(kwargs.items())
            if key not in memo:
                memo[key] = function(*args, **kwargs)
            return memo[key]

        return remembered

    return decorate


def clear_memo() -> None:
    """Forget everything that `memoize` remembered."""
    for memo in _memos:
        memo.clear()


@memoize()
def elementwise(in_params: str, out_params: str, operation: str, name: str, **kwargs: Any) -> Any:
    """A `cupy.ElementwiseKernel`, built once for each set of arguments."""
    return runtime.xp.ElementwiseKernel(in_params, out_params, operation, name, **kwargs)


@memoize()
def reduce(
    in_params: str,
    out_params: str,
    map_expr: str,
    reduce_expr: str,
    post_map_expr: str,
    identity: Any,
    name: str,
    **kwargs: Any,
) -> Any:
    """A `cupy.ReductionKernel`, built once for each set of arguments."""
    return runtime.xp.ReductionKernel(
        in_params, out_params, map_expr, reduce_expr, post_map_expr, identity, name, **kwargs
    )


@memoize()
def raw(code: str, name: str, *args: Any, **kwargs: Any) -> Any:
    """A `cupy.RawKernel`, built once for each set of arguments."""
    return runtime.xp.RawKernel(code, name, *args, **kwargs)


def fuse(*args: Any, **kwargs: Any) -> Any:
    """Decorator: `cupy.fuse` where there is a GPU, and otherwise the function as it is."""
    if unavailable_reason() is None:
        return runtime.xp.fuse(*args, **kwargs)
    return args[0] if args and callable(args[0]) else lambda function: function
