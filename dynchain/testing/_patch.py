"""`unittest.mock.patch` that lets the real call through, so that a test can see which entry point fired."""

import contextlib
import functools
import inspect
import pkgutil
import re
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

_ARRAY_LEVEL = "dynchain.backends.cudnn"
_LIBRARY_LEVEL = "dynchain.backends.cudnn.libcudnn"
_SPELLINGS = {
    r"chainer": "dynchain",
    r"cupy\.cudnn|dynchain\.(backends\.)?cuda\.cudnn": _ARRAY_LEVEL,
    r"cupy\.cuda\.cudnn|dynchain\.(backends\.)?cuda\.(libcudnn|cuda\.cudnn)": _LIBRARY_LEVEL,
}


def patch(target: str, *args: Any, **kwargs: Any) -> Any:
    """`unittest.mock.patch`, except that the mock calls the original unless `wraps` is given (`wraps=None` too).

    A leading `chainer.` means `dynchain.`. `cupy.cudnn` means `dynchain.backends.cudnn`; `cupy.cuda.cudnn` and any
    function module's `libcudnn` mean `dynchain.backends.cudnn.libcudnn`. Patching one of those two modules as a
    whole gives a mock with a child for each function, and with the real constants. Such patches can be nested.
    """
    target = _real_target(target)
    make: Callable[..., Any]
    if target in (_ARRAY_LEVEL, _LIBRARY_LEVEL):
        patcher, make = functools.partial(mock.patch.object, _ModuleInPlace(target), "module"), _module_mock
    else:
        patcher, make = functools.partial(mock.patch, target), _attribute_mock
    if args or "new" in kwargs or "new_callable" in kwargs:
        return patcher(*args, **kwargs)
    return patcher(create=kwargs.pop("create", False), new_callable=lambda: make(target, **kwargs))


def _real_target(target: str) -> str:
    if not isinstance(target, str) or "." not in target:
        raise TypeError(f"patch: target must be a dotted name such as 'cupy.cudnn.pooling_forward', got {target!r}")
    for spelling, real in _SPELLINGS.items():
        target = re.sub(rf"^({spelling})(?=\.|$)", real, target)
    if match := re.fullmatch(r"(dynchain\.functions\..+)\.libcudnn(\..+)?", target):
        pkgutil.resolve_name(match[1])  # A misspelt module is an error.
        return _LIBRARY_LEVEL + (match[2] or "")
    return target


class _Proxy:
    """Calls `call`, and shows the attributes of whatever `subject()` is now."""

    def __init__(self, call: Callable[..., Any], subject: Callable[[], Any]) -> None:
        vars(self).update(_call=call, _subject=subject)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._subject(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._subject(), name, value)


class _Spy(mock.MagicMock):
    """A mock that can check a signature and stand in for a method.

    `create_autospec` is not used: it refuses to be nested, and drops `wraps` in some versions of Python.
    """

    _signature: inspect.Signature | None = None
    _bind: Any = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._signature is not None:
            self._signature.bind(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if self._bind is None else self._bind(instance, owner)

    def _get_child_mock(self, /, **kwargs: Any) -> mock.MagicMock:
        return mock.MagicMock(**kwargs)


def _unpatched(value: Any) -> Any:
    while isinstance(value, _Proxy | _Spy) and hasattr(value, "__wrapped__"):
        value = value.__wrapped__
    return value


def _spy(original: Any, name: str, autospec: Any = None, **options: Any) -> _Spy:
    real = _unpatched(original)
    if autospec:
        options["spec_set" if options.get("spec_set") else "spec"] = real if autospec is True else autospec
    options.update({key: real for key in ("spec", "spec_set") if options.get(key) is True})
    spy = _Spy(**{"name": name, "wraps": original, **options})
    spy.__dict__.update(__wrapped__=real, __name__=name)
    if autospec:
        with contextlib.suppress(TypeError, ValueError):  # Not everything has a signature.
            spy.__dict__["_signature"] = inspect.signature(real if autospec is True else autospec)
    return spy


def _attribute_mock(target: str, **options: Any) -> _Spy:
    path, name = target.rsplit(".", 1)
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name, None)  # mock.patch has already refused a missing name, unless `create` is set.
    method = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else None
    is_static = isinstance(method, staticmethod) or (isinstance(method, _Spy) and method._bind is None)
    if is_static or not callable(original) or not hasattr(type(method), "__get__"):
        return _spy(original, name, **options)

    # As with mock.patch, a recorded call has no `cls`, and has `self` only under autospec. The original needs both.
    current = threading.local()

    def call_original(*args: Any, **kwargs: Any) -> Any:
        return (vars(current).pop("bound", None) or original)(*args, **kwargs)

    def bind(instance: Any, cls: type | None) -> Any:
        takes_self = inspect.isfunction(_unpatched(original))
        if takes_self and instance is None:
            return spy
        if takes_self and options.get("autospec"):
            return _Proxy(functools.partial(spy, instance), lambda: spy)

        def call(*args: Any, **kwargs: Any) -> Any:
            current.bound = method.__get__(instance, cls)  # type: ignore[union-attr]
            try:
                return spy(*args, **kwargs)
            finally:
                current.bound = None

        return _Proxy(call, lambda: spy)

    spy = _spy(original, name, **{"wraps": call_original, **options})
    spy.__dict__["_bind"] = bind
    return spy


def _functions(module: Any) -> dict[str, Any]:
    members = {name: getattr(module, name) for name in dir(module) if not name.startswith("_")}
    return {
        name: value
        for name, value in members.items()
        if callable(value) and not isinstance(value, type) and type(value).__module__ != "typing"
    }


def _module_mock(target: str, autospec: Any = None, **options: Any) -> mock.NonCallableMagicMock:
    module = pkgutil.resolve_name(target)
    wraps = options.pop("wraps", module)
    options.pop("spec", None)
    whole = mock.NonCallableMagicMock(spec=dir(module), name=target)
    functions = _functions(module)
    for name in dir(module):
        if name in functions:
            whole.attach_mock(_spy(functions[name], name, autospec, wraps=getattr(wraps, name, None)), name)
        elif not name.startswith("_"):
            setattr(whole, name, getattr(module, name))
    whole.configure_mock(**options)
    return whole


class _ModuleInPlace:
    """Setting `module` sends the real module's functions to the value's, until it is deleted.

    Callers hold the module itself, so binding its name to a mock somewhere would change nothing for them.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._active: list[contextlib.ExitStack] = []

    @property
    def module(self) -> Any:
        return pkgutil.resolve_name(self._path)

    @module.setter
    def module(self, stand_in: Any) -> None:
        def forward(name: str) -> _Proxy:
            function = functools.partial(getattr, stand_in, name)
            return _Proxy(lambda *args, **kwargs: function()(*args, **kwargs), function)

        with contextlib.ExitStack() as patches:
            for name in _functions(self.module):
                patches.enter_context(mock.patch.object(self.module, name, forward(name)))
            self._active.append(patches.pop_all())

    @module.deleter
    def module(self) -> None:
        self._active.pop().close()
