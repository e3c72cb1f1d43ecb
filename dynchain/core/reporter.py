"""Collecting named values from a running model, and averaging them."""

from __future__ import annotations

import contextlib
import json
import math
import numbers
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy

from dynchain.backends import cuda
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.devices import is_cupy_array
from dynchain.backends.formulas import formula
from dynchain.configuration import config
from dynchain.core.variable import Variable
from dynchain.utils._dtypes import Array


class _Active(threading.local):
    def __init__(self) -> None:
        self.reporters: list[Reporter] = []


_active = _Active()


class Reporter:
    """Collects reported values in the dictionary `observation`, under `observer name/key`.

    `with reporter:` makes it the one that `report` writes to in this thread.
    """

    _counts_labels = False

    def __init__(self) -> None:
        self.observation: dict[str, Any] = {}
        self._observer_names: dict[int, str] = {}
        self._observers: dict[int, Any] = {}  # Kept alive, so that no other object can take over an id.

    def __enter__(self) -> Reporter:
        _active.reporters.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reporters.pop()

    def scope(self, observation: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
        """Context manager under which this reporter is current, and writes to `observation`."""
        return _Scope(self, observation)

    def add_observer(self, name: str, observer: Any) -> None:
        """Put `name/` before the keys that `observer`, usually a link, reports."""
        for each in (observer, getattr(observer, "__wrapped__", observer)):  # A compiled link reports as the link.
            self._observer_names[id(each)] = name
            self._observers[id(each)] = each

    def add_observers(self, prefix: str, observers: Iterable[tuple[str, Any]]) -> None:
        """Register `(name, observer)` pairs, each as `prefix + name`."""
        for name, observer in observers:
            self.add_observer(prefix + name, observer)

    def report(self, values: Mapping[str, Any], observer: Any = None) -> None:
        """Store `values`. Variables lose their graph, unless `config.keep_graph_on_report` is set."""
        prefix = ""
        if observer is not None:
            if id(observer) not in self._observer_names:
                raise KeyError(
                    f"report: this {type(observer).__name__} is not registered with the current reporter. Make it "
                    "part of the optimizer's or evaluator's target, or call reporter.add_observer(name, observer)."
                )
            prefix = self._observer_names[id(observer)] + "/"
        keep_graph = config.keep_graph_on_report
        for key, value in values.items():
            self.observation[f"{prefix}{key}" if prefix else key] = value if keep_graph else _without_graph(value)


class _Scope(contextlib.ContextDecorator):
    """A generator that was abandoned would end its scope at some later time, after `kept_reporters` has."""

    def __init__(self, reporter: Reporter, observation: dict[str, Any]) -> None:
        self._reporter, self._observation, self._previous = reporter, observation, list[dict[str, Any]]()

    def __enter__(self) -> None:
        self._previous.append(self._reporter.observation)
        self._reporter.observation = self._observation
        self._reporter.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._reporter.__exit__(*exception)
        self._reporter.observation = self._previous.pop()


@contextlib.contextmanager
def kept_reporters() -> Iterator[None]:
    """Any that this block leaves active are made inactive."""
    before = list(_active.reporters)
    try:
        yield
    finally:
        _active.reporters[:] = before


def _without_graph(value: Any) -> Any:
    if isinstance(value, Variable):
        bare = Variable(value.array, name=value.name, requires_grad=value.requires_grad)
        if value._label_count is not None:
            bare._label_count = value._label_count
        return bare
    return tuple(map(_without_graph, value)) if type(value) is tuple else value


def get_current_reporter() -> Reporter:
    """The innermost active reporter of this thread. Raises IndexError if there is none."""
    if not _active.reporters:
        raise IndexError("no reporter is active in this thread")
    return _active.reporters[-1]


def current_reporter_or_none() -> Reporter | None:
    return _active.reporters[-1] if _active.reporters else None


def report(values: Mapping[str, Any], observer: Any = None) -> None:
    """Hand a dictionary of values to the current reporter, if there is one, in the name of `observer`."""
    if _active.reporters:
        _active.reporters[-1].report(values, observer)


def report_scope(observation: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Context manager under which the current reporter writes to `observation`."""
    return get_current_reporter().scope(observation)


def _unwrap(value: Any) -> Any:
    return value.array if isinstance(value, Variable) else value


def _is_scalar(value: Any) -> bool:
    return getattr(value, "ndim", None) == 0 or isinstance(value, numbers.Real)


def as_float(value: Any) -> float:
    """A reported number, array of one element or Variable, as a float. This waits for the device."""
    value = _unwrap(value)
    if is_cupy_array(value):
        value = cuda.to_cpu(value)
    return float(value.item() if isinstance(value, numpy.ndarray) else value)


@formula
def _add_to_sums(x: Any, x2: Any, n: Any, value: Any, weight: Any) -> Any:
    return x + weight * value, x2 + weight * value * value, n + weight


class Summary:
    """The running, weighted mean and standard deviation of scalars.

    Sums are kept in float64. Values on a GPU are added up there, and read only when a result is asked for.
    """

    def __init__(self) -> None:
        self._x = self._x2 = self._n = 0.0
        self._device_sums: dict[int, tuple[Array, ...]] = {}

    def add(self, value: Any, weight: Any = 1) -> None:
        """Count a number, an array of shape () or such a Variable, `weight` times."""
        value, weight = _unwrap(value), _unwrap(weight)
        if is_cupy_array(value) or is_cupy_array(weight):
            self._add_on_device(value, weight)
            return
        value, weight = as_float(value), as_float(weight)
        self._x += weight * value
        self._x2 += weight * value * value
        self._n += weight

    def _add_on_device(self, value: Any, weight: Any) -> None:
        with (value if is_cupy_array(value) else weight).device as device:
            if device.id not in self._device_sums:
                self._device_sums[device.id] = tuple(runtime.xp.zeros((), numpy.float64) for _ in range(3))
            sums = self._device_sums[device.id]
            operands = [x.reshape(()) if is_cupy_array(x) else float(x) for x in (value, weight)]
            _add_to_sums(*sums, *operands, out=sums)

    def _collect(self) -> None:
        while self._device_sums:
            x, x2, n = map(as_float, self._device_sums.popitem()[1])
            self._x, self._x2, self._n = self._x + x, self._x2 + x2, self._n + n

    def compute_mean(self) -> numpy.float64:
        """The mean so far."""
        self._collect()
        return numpy.float64(self._x / self._n)

    def make_statistics(self) -> tuple[numpy.float64, numpy.float64]:
        """The mean and the (biased) standard deviation so far."""
        mean = float(self.compute_mean())
        variance = self._x2 / self._n - mean * mean
        return numpy.float64(mean), numpy.float64(0.0 if variance < 0 else math.sqrt(variance))

    def serialize(self, serializer: Any) -> None:
        self._collect()
        self._x = float(serializer("_x", self._x))
        self._x2 = float(serializer("_x2", self._x2))
        self._n = float(serializer("_n", self._n))


class DictSummary:
    """One `Summary` for each key of the dictionaries added."""

    def __init__(self) -> None:
        self._summaries: dict[str, Summary] = {}

    def add(self, d: Mapping[str, Any]) -> None:
        """Count each scalar, or `(scalar, weight)` pair, of `d`. Other values are passed over."""
        for key, value in d.items():
            weight = 1
            if isinstance(value, tuple):
                value, weight = value[:2]
                if not _is_scalar(_unwrap(weight)):
                    raise ValueError(f"DictSummary: the weight of {key!r} must be a scalar, got {weight!r}")
            value = _unwrap(value)
            if _is_scalar(value):
                if key not in self._summaries:
                    self._summaries[key] = Summary()
                self._summaries[key].add(value, weight)

    def compute_mean(self) -> dict[str, Any]:
        """The mean under each key."""
        return {key: summary.compute_mean() for key, summary in self._summaries.items()}

    def make_statistics(self) -> dict[str, Any]:
        """The mean under each key, and the standard deviation under `key.std`."""
        statistics = {}
        for key, summary in self._summaries.items():
            statistics[key], statistics[f"{key}.std"] = summary.make_statistics()
        return statistics

    def serialize(self, serializer: Any) -> None:
        names = json.loads(str(serializer("_names", json.dumps(list(self._summaries)))))
        self._summaries = {name: self._summaries.get(name) or Summary() for name in names}
        for index, summary in enumerate(self._summaries.values()):
            summary.serialize(serializer["_summaries"][str(index)])
