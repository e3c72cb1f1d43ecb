"""The state that a function under `forget` started from, so that its second run starts from the same."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.devices import get_device_from_array
from dynchain.core.link_hook import LinkHook
from dynchain.utils._dtypes import Array
from dynchain.utils._origins import is_users_code


class _Runs(threading.local):
    recording: tuple[list[Array], ...] = ()
    replaying: Iterator[Array] | None = None


_runs = _Runs()


def as_in_first_run(array: Array) -> Array:
    """To read an array that is about to be changed in place. A second run gets what the first one read here."""
    if _runs.replaying is not None and (array := next(_runs.replaying, None)) is None:
        raise RuntimeError("forget: func reads more running statistics than it first did")
    if _runs.recording:
        with get_device_from_array(array).create_context():
            kept = array_ops.copy(array)
        for arrays in _runs.recording:
            arrays.append(kept)
    return array


class FirstRun(LinkHook):
    """Notes, inside its block, each link's attributes when it is first called, and what `as_in_first_run` gives."""

    def __init__(self, on_users_link: Callable[[Any], Any]) -> None:
        self.name, self._on_users_link = f"forget-{id(self)}", on_users_link
        self._attributes: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._arrays: list[Array] = []
        self._lazy: list[Any] = []

    def added(self, link: Any) -> None:
        _runs.recording = (*_runs.recording, self._arrays)

    def deleted(self, link: Any) -> None:
        _runs.recording = _runs.recording[:-1]

    def forward_preprocess(self, args: Any) -> None:
        if id(link := args.link) not in self._attributes:
            self._attributes[id(link)] = link, vars(link).copy()
            if is_users_code(type(link).__module__):
                self._on_users_link(link)
            self._lazy += [parameter for parameter in link.params() if parameter.array is None]

    @property
    def initialized_parameters(self) -> bool:
        return any(parameter.array is not None for parameter in self._lazy)

    @contextlib.contextmanager
    def replay(self) -> Iterator[None]:
        """Inside this block, that state is back. Afterwards the links go on as if it had not run."""
        present = [(link, vars(link).copy()) for link, _ in self._attributes.values()]
        outer = _runs.recording, _runs.replaying
        _set_attributes(self._attributes.values())
        _runs.recording, _runs.replaying = (), iter(self._arrays)
        try:
            yield
        finally:
            _runs.recording, _runs.replaying = outer
            _set_attributes(present)


def _set_attributes(pairs: Any) -> None:
    for link, attributes in pairs:
        vars(link).update(attributes)
        for name in vars(link).keys() - attributes.keys():
            del vars(link)[name]
