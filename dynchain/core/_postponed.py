"""Fusion inside a compiled step: an operation waits to see the next one, in case a single kernel can do both.

Any other operation, a read of an array, backward, an update or the step's end runs it.
The choice rests on the calls alone, so a warm-up and a captured step run the same kernels.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from dynchain.backends import _arrays
from dynchain.configuration import config
from dynchain.core._state import state
from dynchain.core._variable import Variable
from dynchain.utils._dtypes import Array


class _Postponed(Variable):
    """The result of a node that has not run, shaped like its first input. Once it has, this is an ordinary Variable."""

    def __init__(self, node: Any, inputs: Sequence[Variable], settings: dict[str, Any]) -> None:
        self._call = node, inputs, settings
        self._requires_grad = any(x._requires_grad for x in inputs)

    shape = property(lambda self: self._call[1][0].shape)
    dtype = property(lambda self: self._call[1][0].dtype)
    ndim = property(lambda self: self._call[1][0].ndim)
    size = property(lambda self: self._call[1][0].size)

    def _after_running(name: str) -> Any:  # type: ignore[misc]
        def get(self: Any) -> Any:
            state.postponed.settle()
            return getattr(self, name)

        return property(get)

    _data, _node = _after_running("_data"), _after_running("_node")

    def _run(self) -> None:
        node, inputs, settings = self.__dict__.pop("_call")
        self.__class__ = Variable  # type: ignore[assignment]
        self._data = [None]
        now = dict(vars(config))
        _replace_settings(settings)
        try:
            (result,) = node.apply(inputs)
        finally:
            _replace_settings(now)
        self._data, self._node = result._data, result._node
        if self._node is not None:
            self._node._variable = weakref.ref(self)


def _replace_settings(settings: dict[str, Any]) -> None:
    vars(config).clear()
    vars(config).update(settings)


class Waiting:
    """What `state.postponed` holds: the latest result, and the earlier ones that it took in."""

    def __init__(self, node: Any, inputs: Sequence[Variable]) -> None:
        node._may_wait = False
        self.latest: Any = _Postponed(node, inputs, dict(vars(config)))
        self._absorbed: list[weakref.ref[_Postponed]] = []
        self._lingers = True

    def offer(self, consumer: Any, inputs: Sequence[Any]) -> tuple[Variable, ...] | None:
        """The consumer's outputs, if it was fused. Otherwise None, and nothing is waiting any more."""
        latest = self.latest
        if latest is not None:
            node, own_inputs, settings = latest._call
            others = [x for x in inputs if x is not latest]
            fits = len(others) == len(inputs) - 1 and all(type(x) is Variable for x in others)
            if fits and consumer._is_built_in and settings == vars(config):
                fused = node.fused_with(consumer, own_inputs[0], *others)
                if fused is not None:
                    return self._absorb(fused, (*own_inputs, *others))
        elif self._lingers and consumer._is_built_in and not consumer._may_wait:
            # In `linear(norm(x))` the caller holds the result that autocast's cast took in, until linear has run.
            self._lingers = False
            return None
        self.settle()
        return None

    def _absorb(self, fused: Any, inputs: Sequence[Variable]) -> tuple[Variable, ...]:
        self._absorbed.append(weakref.ref(self.latest))
        if fused._may_wait:
            fused._may_wait = False
            self.latest = _Postponed(fused, inputs, self.latest._call[2])
            return (self.latest,)
        self.latest = state.postponed = None
        try:
            return fused.apply(inputs)
        finally:
            state.postponed = self

    def settle(self) -> None:
        """Run what is waiting. A result that was fused away is computed only if somebody still holds it."""
        state.postponed = None
        for result in (*(reference() for reference in self._absorbed), self.latest):
            if result is not None:
                result._run()


class Unsummed(Variable):
    """A gradient whose two terms the next kernel can add as it reads them. Once read, this is an ordinary Variable.

    Nobody else holds the second term, so the sum may be written over it.
    """

    _requires_grad = True

    def __init__(self, earlier: Array, own: Array) -> None:
        self.terms = earlier, own

    @property
    def _data(self) -> list[Array]:  # type: ignore[override]
        earlier, own = self.__dict__.pop("terms")
        self.__class__ = Variable  # type: ignore[assignment]
        self.__dict__.update(_data=[_arrays.add(earlier, own, out=own)], _requires_grad=True)
        return self._data
